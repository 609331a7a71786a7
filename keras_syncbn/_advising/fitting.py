"""Finds the first way in which a batch fits a device's memory, by measuring real steps.

Trials start at a few rows, and each is as large as the line through the earlier ones allows.
"""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat, _rows
from keras_syncbn._compat import Config, Model, Nest, experiments
from keras_syncbn._conversion import conversion
from keras_syncbn._fit import holdings
from keras_syncbn._verifying import builds

_MB = 2**20
# A step's peak depends on the order in which its ops happen to run. This leaves room for that.
_ROOM = 1.12
# A trial has at most this many times the rows of the one before.
_GROWTH = 6
# A piece is first tried at this part of the rows that a line allows, as a second try takes long.
_CAUTION = 0.85
# Trials start at this many rows, as oneDNN's convolutions are very slow on one.
_FEWEST = 2
# No trial is run that is expected to need more than this many times the budget.
_MOST_EXCESS = 1.25
# A line is trusted for up to this many times the rows of its last trial.
_WORTH_A_TRIAL = 1.7
# A peak is level if twice the rows raise it by less than this.
_LEVEL = 1.1
# Without recomputing, a prepared model takes at most this many times the rows of a stock one.
_MOST_GAIN = 2.5
_OF_LOSS = (
    " The loss's arguments are held for the whole batch too. A loss that treats each row alone "
    "does not need that: compile one of Keras's own, or give `prepare` a `micro_batch_size` with "
    "`loss_splits=True`."
)


class Peak(NamedTuple):
    """The memory of one trial, in MB."""

    held: float  # the weights, the optimizer and the batch
    step: float

    @property
    def total(self) -> float:
        return self.held + self.step

    @property
    def with_room(self) -> float:
        return self.held + _ROOM * self.step


class Line:
    """The peaks that one kind of trial has had, by its number of rows."""

    def __init__(self, measure: Callable[[int], Peak]) -> None:
        self._measure = measure
        self.peaks: dict[int, Peak] = {}

    def grow(self, first: int, target: int, budget: float) -> int:
        """Measures ever more rows. Returns how many of the target fit."""
        rows = min(first, target)
        while (peak := self._at(rows)) and rows < target:
            if peak.with_room > budget:
                if self.rows_within(budget) or not self._is_level_at(rows):
                    break
                rows = min(2 * rows, target)
                continue
            if target <= _GROWTH * rows and self.total_at(target) <= _MOST_EXCESS * budget:
                rows = target  # A line may be off by that much, and the whole batch is best.
                continue
            most = self.rows_within(budget)
            if len(self._below_last()) > 1 and most < min(target, _WORTH_A_TRIAL * rows):
                break
            # The gradients of the weights may have hidden what the rows add so far.
            safe = rows * (_MOST_EXCESS * budget - peak.held) / max(peak.step, 1e-6)
            rows = max(rows + 1, int(min(most, safe, _GROWTH * rows, target)))
        return (
            target
            if rows == target and peak.with_room <= budget
            else min(self.rows_within(budget), target - 1)
        )

    def _is_level_at(self, rows: int) -> bool:
        """Whether the fewest rows take about as much as these, so that more are safe to try.

        Such a peak is scratch space, of which a convolution on a CPU may take more for fewer rows.
        """
        if rows > 1 and min(self.peaks) > rows // 2:
            self._at(rows // 2)
        fewest = sorted(fewer for fewer in self.peaks if fewer <= rows // 2)[:2]
        return any(self.peaks[rows].step < _LEVEL * self.peaks[fewer].step for fewer in fewest)

    def run_up_to(self, target: int, size: int, budget: float) -> Peak:
        """Measures ever more pieces of this size. Returns the target's peak, or one too high."""
        rows = min(2 * size, target)
        while (peak := self._at(rows)).with_room <= budget and rows < target:
            rows = min(4 * rows, target)
            if len(self.peaks) > 1 and self.total_at(rows) > _MOST_EXCESS * budget:
                return Peak(peak.held, self.total_at(target) - peak.held)
        return Peak(peak.held, max(each.step for each in self.peaks.values()))

    def _at(self, rows: int) -> Peak:
        self.peaks[rows] = self._measure(rows)
        return self.peaks[rows]

    def rows_within(self, budget: float) -> int:
        """Returns the most rows that fit, between two trials or beyond the last."""
        rows = max((n for n, peak in self.peaks.items() if peak.with_room <= budget), default=0)
        if not rows:
            return 0
        slope, own = self.slope("with_room"), self.peaks[rows].with_room
        if more := min((n for n in self.peaks if n > rows), default=0):
            slope = (self.peaks[more].with_room - own) / (more - rows)
        return math.floor(rows + (budget - own) / slope)

    def total_at(self, rows: int) -> float:
        last = max(self.peaks)
        return self.peaks[last].total + (rows - last) * self.slope("total")

    def slope(self, kind: str) -> float:
        """Returns the MB for each further row, from the last trial and the one before."""
        below, many = self._below_last(), max(self.peaks)
        # Scratch space that an earlier trial has needed is not due to the further rows.
        low = below[few := max(below)]._replace(step=max(peak.step for peak in below.values()))
        return max((getattr(self.peaks[many], kind) - getattr(low, kind)) / (many - few), 1e-6)

    def _below_last(self) -> dict[int, Peak]:
        """Returns the trials that took less than the last, and one of no rows.

        With only the latter, the step is taken to grow in proportion, the most that is usual.
        """
        *earlier, (_, last) = points = sorted(self.peaks.items())
        none = points[0][1]._replace(step=0)
        return {0: none} | {rows: peak for rows, peak in earlier if peak.step <= last.step}


class Fitter:
    """Tries the ways in which one replica can take its rows of this batch."""

    def __init__(self, build: builds.Build, batch: Nest, rows: int, budget: float) -> None:
        self._build, self._batch, self._rows, self._budget = build, batch, rows, budget
        self._device = "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
        try:
            tf.config.experimental.reset_memory_stats(self._device)
        except (ValueError, tf.errors.OpError) as error:
            raise ValueError(
                f"`memory_mb` needs TensorFlow to count the memory of {self._device}, which it "
                "does not do here. On a CPU, set the environment variable "
                "TF_CPU_ALLOCATOR_USE_BFC=true before TensorFlow runs its first op."
            ) from error
        self._per_row = 0.0
        self._holds_whole_loss = False  # in the latest trials

    def first_that_fits(self) -> tuple[Config, float]:
        """Returns the options, which have yet to be confirmed, and the MB that stock Keras needs.

        The latter is extrapolated if it is beyond the budget.
        """
        stock, of_stock = self._line(None, _FEWEST)
        stock_mb = stock.total_at(self._rows)
        if of_stock == self._rows:
            return {}, stock_mb
        if _MOST_GAIN * of_stock >= self._rows and self._line({}, of_stock)[1] == self._rows:
            return {}, stock_mb
        options = {"recompute": True}
        line, rows = self._line(options, max(_FEWEST, of_stock))
        if rows == self._rows:
            return options, stock_mb
        last = max(line.peaks)
        self._per_row = max(line.slope("with_room"), line.peaks[last].step / last / 4)
        # Pieces also hold the whole batch, and one more copy of the gradients.
        more = _megabytes(self._of_rows(self._rows)) * (1 - last / self._rows) + self._weights_mb
        size = round(_CAUTION * line.rows_within(self._budget - more))
        return options | {"micro_batch_size": self._even(size)}, stock_mb

    def confirmed(self, options: Config) -> tuple[Config, float]:
        """Measures the real step with these options, and makes the pieces smaller until it fits."""
        while True:
            size = options.get("micro_batch_size")
            with self._trials(options, any_rows=False) as measure:
                line = Line(measure)
                peak = line.run_up_to(self._rows, size or self._rows, self._budget)
            unseen = _megabytes(self._of_rows(self._rows)) - _megabytes(
                self._of_rows(max(line.peaks))
            )
            peak = peak._replace(held=peak.held + unseen)
            if (needed := peak.with_room) <= self._budget:
                return options, peak.total
            if size == 1 or (self._rows == 1 and "recompute" in options):
                raise ValueError(
                    f"Not even one row at a time fits `memory_mb={self._budget:g}`. That needs "
                    f"about {needed:.1f} MB, of which the weights, the optimizer and the batch "
                    f"take {peak.held:.1f}. Allow more memory, or use a smaller model, input or "
                    f"batch.{_OF_LOSS * self._holds_whole_loss}"
                )
            if size is None and "recompute" not in options:
                options = options | {"recompute": True}
                continue
            size, per_row = size or self._rows, self._per_row or peak.step / self._rows
            fewer = max(1, math.ceil((needed - self._budget) / per_row), size // 16)
            options = options | {"micro_batch_size": self._even(size - fewer)}

    def _even(self, size: int) -> int:
        """Returns the largest size up to this that leaves no very short last piece."""
        size = max(1, min(size, self._rows - 1))
        while 0 < self._rows % size < size / 4:
            size -= 1
        return size

    def _line(self, options: Config | None, first: int) -> tuple[Line, int]:
        with self._trials(options, any_rows=True) as measure:
            line = Line(measure)
            return line, line.grow(first, self._rows, self._budget)

    @contextlib.contextmanager
    def _trials(self, options: Config | None, any_rows: bool) -> Iterator[Callable[[int], Peak]]:
        """Yields a function that measures a step of a new model. Without options it is stock."""
        model = builds.made_by("advise", self._build, tf.distribute.get_strategy())
        self._weights_mb = _megabytes(list(map(_compat.layers.raw, model.trainable_weights)))
        if options is not None:
            conversion.prepare(model, **options)
        steps = _with_any_rows(model, self._batch) if any_rows else _as_in_fit(model)
        has_run = False

        def measure(rows: int) -> Peak:
            nonlocal has_run
            batch, pieces = self._of_rows(rows), (options or {}).get("micro_batch_size")
            # A GPU tunes its kernels in the first step of each shape, with memory to spare.
            if not has_run or self._device != "CPU:0":
                steps(batch)
            has_run = True
            held = _megabytes([batch, _variables(model)]) + self._weights_mb * bool(pieces)
            return Peak(held, self._peak_of(lambda: steps(batch)))

        yield measure
        self._holds_whole_loss = getattr(model.train_function, "takes_whole_loss", False)
        # Keras's objects refer to each other, and the next trial needs their memory.
        model = steps = None  # type: ignore[assignment]
        gc.collect()

    def _peak_of(self, step: Callable[[], object]) -> float:
        before = tf.config.experimental.get_memory_info(self._device)["current"]
        tf.config.experimental.reset_memory_stats(self._device)
        with contextlib.ExitStack() as stack:
            # Garbage that is freed in the step would hide some of its peak.
            stack.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
            step()
        tf.test.experimental.sync_devices()
        return max(0, tf.config.experimental.get_memory_info(self._device)["peak"] - before) / _MB

    def _of_rows(self, rows: int) -> Nest:
        return _rows.between(self._batch, 0, rows)


def _with_any_rows(model: Model, batch: Nest) -> Callable[[Nest], object]:
    """Returns the model's step, with one trace for all trials."""

    def step(data: Nest) -> None:
        with _compat.models.autograph_as_in_fit():
            _compat.models.as_keras_calls(model.train_step)(data)

    if model.run_eagerly:
        return step
    function = tf.function(step, autograph=False, jit_compile=bool(model.jit_compile))
    spec = _rows.with_any_rows(_compat.tf_internals.specs_of(batch))
    return function.get_concrete_function(spec)


def _as_in_fit(model: Model) -> Callable[[Nest], object]:
    def step(batch: Nest) -> None:
        model.fit(tf.data.Dataset.from_tensors(batch), verbose=0, shuffle=False)

    return step


def _variables(model: Model) -> list[tf.Variable]:
    inner = [getattr(each, "inner_optimizer", each) for each in holdings.optimizers_in(model)]
    state = [_compat.layers.raw(v) for each in inner for v in experiments.state_of(each)]
    return list(
        {id(v): v for v in [*state, *(v for _, v in holdings.variables_of(model))]}.values()
    )


def _megabytes(structure: Any) -> float:
    parts = _compat.tf_internals.tensors_among(structure)
    parts += [part for part in tf.nest.flatten(structure) if isinstance(part, tf.Variable)]
    return float(np.sum([part.shape.num_elements() * part.dtype.size for part in parts])) / _MB
