"""Finds the first way in which a batch fits a device's memory, by trials of real steps."""

import math

from keras_syncbn._advising import lines
from keras_syncbn._advising.advice import Split
from keras_syncbn._advising.lines import Line, Peak
from keras_syncbn._advising.trials import Trials
from keras_syncbn._compat import Config

# Trials start at this many rows, as oneDNN's convolutions are very slow on one.
_FEWEST = 2
# Without recomputing, a prepared model takes at most this many times the rows of a stock one.
_MOST_GAIN = 2.5
# The scratch space of a convolution may double a peak on few rows. More is due to the rows.
_TELLING_GROWTH = 2.5
# Pieces of one size need only one trace. Such a size may be this part off the wanted one.
_LEEWAY = 0.15
# Each size of piece needs a trace, which takes long. So a size is tried at this part of its
# estimate, and after one that fits, only if it has this many times the rows.
_CAUTION, _WORTH_A_TRACE = 0.75, 1.2
_OF_LOSS = (
    " The loss's arguments are held for the whole batch too, which may need more still. A loss "
    "that treats each row alone does not need that: compile one of Keras's own, or give `prepare` "
    "a `micro_batch_size` with `loss_splits=True`."
)


class Fitter:
    """Tries the ways in which one replica can take its rows within a budget."""

    def __init__(self, trials: Trials, split: Split, budget: float) -> None:
        self._trials, self._budget = trials, budget
        self._rows, self._replicas = split.own_rows, split.replicas
        self._stock = self._line(None, _FEWEST)

    def stock_mb(self) -> float | None:
        """Returns what stock Keras needs, or None if the trials do not show how that grows."""
        stock = self._stock
        has_grown = stock[max(stock)].step > _TELLING_GROWTH * stock[min(stock)].step
        return stock.total_at(self._rows) if has_grown or self._rows <= 2 * max(stock) else None

    def first_that_fits(self) -> tuple[Config, Peak]:
        """Returns the options, and the peak that a step of `fit` has had with them."""
        of_stock = self._stock.most_that_fitted(self._budget)
        # Stock Keras gathers no loss, so this is where a gathered one has as many rows.
        first = max(_FEWEST, of_stock // self._replicas)
        if _MOST_GAIN * self._stock.rows_within(self._budget) >= self._rows:
            line = self._stock if first == self._rows else self._line({}, first)
            if peak := self._confirmed({}, line):
                return {}, peak
        line = self._line(options := {"recompute": True}, first)
        if self._trials.poor_saving != "no" and (peak := self._confirmed(options, line)):
            return options, peak
        # Pieces hold one more copy of the gradients.
        size = _CAUTION * line.rows_within(self._budget - self._trials.weights_mb)
        return self._in_pieces({} if self._trials.poor_saving else options, size, max(line))

    def _line(self, options: Config | None, first: int) -> Line:
        with self._trials.of(options, any_rows=True) as measure:
            return lines.of_rows_at_once(measure, first, self._rows, self._budget)

    def _confirmed(self, options: Config, line: Line) -> Peak | None:
        """Returns the peak of the whole batch in `fit`, if it fits there.

        The line only says whether that is safe to try. Its trace for any number of rows may peak
        a third higher, and its noise must not cost the user an exact result.
        """
        if not line.is_safe(self._rows, self._budget):
            return None
        with self._trials.of(options, any_rows=False) as measure:
            peak = measure(self._rows)
        return peak if peak.with_room <= self._budget else None

    def _in_pieces(self, options: Config, wanted: float, seen: int) -> tuple[Config, Peak]:
        """Tries sizes from the wanted one, until one fits and no much larger one is likely to."""
        sizes, budget, best = Line(), self._budget, 0
        while True:
            too_large = min((other for other in sizes if other > best), default=self._rows)
            size = self._size_near(wanted, too_large)
            if size < max(best + 1, _WORTH_A_TRACE * best):
                return options | {"micro_batch_size": best}, sizes[best]
            with self._trials.of(options | {"micro_batch_size": size}, any_rows=False) as measure:
                rows, peak = lines.of_pieces(measure, size, seen, self._rows, budget)
            seen = max(seen, rows)
            if options and self._trials.poor_saving:
                sizes, options, best = Line(), {}, 0
                continue
            # A lower peak than that of smaller pieces is chance.
            sizes[size] = lines.highest(peak, *(sizes[other] for other in sizes if other < size))
            best = sizes.most_that_fitted(budget)
            if best == max(sizes):
                wanted = _CAUTION * best * peak.spare(budget)
            elif best or len(sizes) == 1:
                wanted = _CAUTION * sizes.rows_within(budget)
            else:
                wanted = size / 4  # Fewer rows have helped less than in proportion.
            if size == 1 and not best:
                raise ValueError(
                    f"Not even one row at a time fits `memory_mb={budget:g}`. That needs about "
                    f"{peak.with_room:.1f} MB, of which the weights, the optimizer and the batch "
                    f"take {peak.held:.1f}. Allow more memory, or use a smaller model, input or "
                    f"batch.{_OF_LOSS * self._trials.holds_whole_loss}"
                )

    def _size_near(self, wanted: float, too_large: int) -> int:
        """Returns a size that cuts the batch evenly, or if none is near, leaves no tiny piece."""
        wanted = min(wanted, too_large)
        near = range(math.ceil((1 - _LEEWAY) * wanted), round((1 + _LEEWAY) * wanted) + 1)
        if even := [size for size in near if 0 < size < too_large and not self._rows % size]:
            return min(even, key=lambda size: abs(size - wanted))
        size = max(1, min(round(wanted), too_large - 1))
        while 0 < self._rows % size < size / 4:
            size -= 1
        return size
