"""Finds the first way in which a batch fits a device's memory, by measuring real steps."""

import contextlib
import gc
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat, _rows
from keras_syncbn._advising.advice import Split
from keras_syncbn._advising.lines import GROWTH, Line, Peak
from keras_syncbn._compat import Config, Model, Nest, experiments
from keras_syncbn._conversion import conversion
from keras_syncbn._fit import holdings
from keras_syncbn._losses import imagined_replicas
from keras_syncbn._recomputing import savings
from keras_syncbn._verifying import builds

_MB = 2**20
# A piece is first tried at this part of the rows that a line allows, as a second try takes long.
_CAUTION = 0.85
# Trials start at this many rows, as oneDNN's convolutions are very slow on one.
_FEWEST = 2
# Without recomputing, a prepared model takes at most this many times the rows of a stock one.
_MOST_GAIN = 2.5
# A peak varies from step to step, so a trial takes up to this many, for as long as these seconds.
_MOST_STEPS, _SECONDS, _SECONDS_FOR_ALL_ROWS = 12, 0.15, 1.5
# The scratch space of a convolution may double a peak on few rows. More is due to the rows.
_TELLING_GROWTH = 2.5
# Pieces that fit are tried again if there is room for this many times their rows.
_WORTH_A_TRACE = 1.5
_OF_LOSS = (
    " The loss's arguments are held for the whole batch too. A loss that treats each row alone "
    "does not need that: compile one of Keras's own, or give `prepare` a `micro_batch_size` with "
    "`loss_splits=True`."
)


class Fitter:
    """Tries the ways in which one replica can take its rows of this batch."""

    def __init__(self, build: builds.Build, batch: Nest, split: Split, budget: float) -> None:
        self._build, self._batch, self._budget = build, batch, budget
        self._rows, self._replicas = split.own_rows, split.replicas
        self._device = "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
        try:
            tf.config.experimental.reset_memory_stats(self._device)
        except (ValueError, tf.errors.OpError) as error:
            raise ValueError(
                f"`memory_mb` needs TensorFlow to count the memory of {self._device}, which it "
                "does not do here. On a CPU, set the environment variable "
                "TF_CPU_ALLOCATOR_USE_BFC=true before TensorFlow runs its first op."
            ) from error
        gc.collect()  # Garbage that is freed in a trial would hide what its model holds.
        self._per_row = 0.0
        # The latest trials have shown these.
        self._holds_whole_loss = False
        self._poor_saving: str | None = None

    def first_that_fits(self) -> tuple[Config, float | None]:
        """Returns the options, which have yet to be confirmed, and the MB that stock Keras needs.

        Beyond the budget, the latter is extrapolated, or None if the trials have not shown how.
        """
        stock, of_stock = self._line(None, _FEWEST)
        is_known = self._rows <= 2 * max(stock.peaks) or stock.growth > _TELLING_GROWTH
        stock_mb = stock.total_at(self._rows) if is_known else None
        if of_stock == self._rows and self._replicas == 1:
            return {}, stock_mb
        # Stock Keras gathers no loss. What that adds on replicas is seen from fewer rows.
        first = max(_FEWEST, of_stock // (1 if self._replicas == 1 else GROWTH * self._replicas))
        if _MOST_GAIN * of_stock >= self._rows and self._line({}, first)[1] == self._rows:
            return {}, stock_mb
        options = {"recompute": True}
        line, rows = self._line(options, first)
        if rows == self._rows and self._poor_saving != "no":
            return options, stock_mb
        last = max(line.peaks)
        self._per_row = max(line.slope("with_room"), line.peaks[last].step / last / 4)
        # Pieces also hold the whole batch, and one more copy of the gradients.
        more = _megabytes(self._of_rows(self._rows)) * (1 - last / self._rows) + self._weights_mb
        size = round(_CAUTION * line.estimated_rows(self._budget - more))
        if line.is_bent:
            size //= 4  # The loss takes most of the memory, and the next trials have four pieces.
        return self._in_pieces(options, size), stock_mb

    def confirmed(self, options: Config) -> tuple[Config, float]:
        """Measures the real step with these options, and makes the pieces fit the budget."""
        best: tuple[Config, float] | None = None
        too_large = self._rows
        while True:
            size = options.get("micro_batch_size")
            with self._trials(options, any_rows=False) as measure:
                line = Line(measure)
                peak = line.run_up_to(2 * size if size else self._rows, self._rows, self._budget)
            unseen = _megabytes(self._of_rows(self._rows)) - _megabytes(
                self._of_rows(max(line.peaks))
            )
            peak = peak._replace(held=peak.held + unseen)
            if (needed := peak.with_room) <= self._budget:
                if size and self._poor_saving == "little":
                    options = self._in_pieces(options, size)
                    continue
                if self._poor_saving == "no":
                    del options["recompute"]
                best, fitting = (options, peak.total), size or self._rows
                spare = (self._budget - peak.held) / max(needed - peak.held, 1e-6)
                larger = min(int(_CAUTION * spare * fitting), too_large - 1)
                if larger < _WORTH_A_TRACE * fitting:
                    return best
                options = self._in_pieces(options, larger)
                continue
            if best:
                return best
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
            size = too_large = size or self._rows
            per_row = self._per_row or peak.step / self._rows
            fewer = max(1, math.ceil((needed - self._budget) / per_row), size // 16)
            options = self._in_pieces(options, max(size - fewer, size // 4))

    def _in_pieces(self, options: Config, size: int) -> Config:
        """Returns the options for the largest size up to this that leaves no very short piece."""
        size = max(1, min(size, self._rows - 1))
        while 0 < self._rows % size < size / 4:
            size -= 1
        recomputes = options.get("recompute") and not self._poor_saving
        return ({"recompute": True} if recomputes else {}) | {"micro_batch_size": size}

    def _line(self, options: Config | None, first: int) -> tuple[Line, int]:
        with self._trials(options, any_rows=True) as measure:
            line = Line(measure)
            return line, line.grow(first, self._rows, self._budget)

    @contextlib.contextmanager
    def _trials(self, options: Config | None, any_rows: bool) -> Iterator[Callable[[int], Peak]]:
        """Yields a function that measures a step of a new model. Without options it is stock."""
        before = self._in_use()
        model = builds.made_by("advise", self._build, tf.distribute.get_strategy())
        fewest_steps = _shorten_accumulation(model)
        self._weights_mb = _megabytes(list(map(_compat.layers.raw, model.trainable_weights)))
        if options is not None:
            conversion.prepare(model, **options)
        has_run = False

        def measure(rows: int) -> Peak:
            nonlocal has_run
            batch, pieces = self._of_rows(rows), (options or {}).get("micro_batch_size")
            # A GPU tunes its kernels in the first step of each shape, with memory to spare.
            if not has_run or self._device != "CPU:0":
                steps(batch)
            has_run = True
            counted = _megabytes(_variables(model)) + self._weights_mb * bool(pieces)
            held = _megabytes(batch) + max(counted, self._in_use() - before)
            is_last = rows == self._rows and not any_rows
            end = time.monotonic() + (_SECONDS_FOR_ALL_ROWS if is_last else _SECONDS)
            peaks = [self._peak_of(lambda: steps(batch)) for _ in range(fewest_steps)]
            while len(peaks) < _MOST_STEPS and time.monotonic() < end:
                peaks.append(self._peak_of(lambda: steps(batch)))
            return Peak(held, max(peaks))

        with imagined_replicas.being_one_of(1 if options is None else self._replicas):
            steps = _with_any_rows(model, self._batch) if any_rows else _as_in_fit(model)
            yield measure
        self._holds_whole_loss = getattr(model.train_function, "takes_whole_loss", False)
        self._poor_saving = savings.poor_saving(model)
        # Keras's objects refer to each other, and whatever comes next needs their memory.
        model = steps = None  # type: ignore[assignment]
        gc.collect()

    def _in_use(self, kind: str = "current") -> float:
        return tf.config.experimental.get_memory_info(self._device)[kind] / _MB

    def _peak_of(self, step: Callable[[], object]) -> float:
        before = self._in_use()
        tf.config.experimental.reset_memory_stats(self._device)
        with contextlib.ExitStack() as stack:
            # Garbage that is freed in the step would hide some of its peak.
            stack.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
            step()
        tf.test.experimental.sync_devices()
        return max(0, self._in_use("peak") - before)

    def _of_rows(self, rows: int) -> Nest:
        return _rows.between(self._batch, 0, rows)


def _shorten_accumulation(model: Model) -> int:
    """Has any two steps in a row hold an update. Returns how many steps a trial needs for one."""
    inner = holdings.inner_optimizers_in(model)
    accumulating = [each for each in inner if getattr(each, "gradient_accumulation_steps", None)]
    for optimizer in accumulating:
        optimizer.gradient_accumulation_steps = 2
    return 2 if accumulating else 1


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
    inner = holdings.inner_optimizers_in(model)
    state = [_compat.layers.raw(v) for each in inner for v in experiments.state_of(each)]
    return list(
        {id(v): v for v in [*state, *(v for _, v in holdings.variables_of(model))]}.values()
    )


def _megabytes(structure: Any) -> float:
    parts = _compat.tf_internals.tensors_among(structure)
    parts += [part for part in tf.nest.flatten(structure) if isinstance(part, tf.Variable)]
    return float(np.sum([part.shape.num_elements() * part.dtype.size for part in parts])) / _MB
