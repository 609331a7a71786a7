"""Measures the memory of real training steps, each time on a new model."""

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat, _rows
from keras_syncbn._advising.advice import Split
from keras_syncbn._advising.lines import Peak
from keras_syncbn._compat import Config, Model, Nest, experiments, keras
from keras_syncbn._conversion import conversion
from keras_syncbn._fit import holdings
from keras_syncbn._losses import imagined_replicas
from keras_syncbn._recomputing import savings
from keras_syncbn._verifying import builds

_MB = 2**20
# A peak varies from step to step. So a trial takes steps for these seconds, but only so many.
_SECONDS, _MOST_STEPS = 0.15, 12
# The first and last trials of `fit` take longer, as an update's or a loss's peak is seldom high.
_LONG_SECONDS, _LONG_STEPS = 1.5, (3, 40)


class Trials:
    """Runs steps on the first rows of one replica's batch.

    Attributes:
        weights_mb: The size of the latest model's trainable weights, and so of their gradients.
        holds_whole_loss: Whether that model kept its loss's arguments for all pieces.
        poor_saving: "little" or "no" if recomputing saved that much memory in it.
    """

    def __init__(self, build: builds.Build, batch: Nest, split: Split) -> None:
        self._build, self._batch = build, batch
        self._rows, self._replicas = split.own_rows, split.replicas
        self._batch_mb = _megabytes(_rows.between(batch, 0, self._rows))
        self.weights_mb, self.holds_whole_loss = 0.0, False
        self.poor_saving: str | None = None
        self._device = "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"
        try:
            self._reset_peak()
        except (ValueError, tf.errors.OpError) as error:
            raise ValueError(
                f"`memory_mb` needs TensorFlow to count the memory of {self._device}, which it "
                "does not do here. On a CPU, set the environment variable "
                "TF_CPU_ALLOCATOR_USE_BFC=true before TensorFlow runs its first op."
            ) from error
        gc.collect()  # Garbage that is freed in a trial would hide what its model holds.

    @contextlib.contextmanager
    def of(self, options: Config | None, any_rows: bool) -> Iterator[Callable[[int], Peak]]:
        """Yields a function that measures a step of a new model. Without options it is stock.

        With `any_rows`, one trace serves all numbers of rows. Else the step is that of `fit`.
        """
        before = self._in_use()
        model = builds.made_by("advise", self._build, tf.distribute.get_strategy())
        fewest_steps = _shorten_accumulation(model)
        sizes = [_megabytes(_compat.layers.raw(each)) for each in model.trainable_weights]
        self.weights_mb = sum(sizes)
        if options is not None:
            conversion.prepare(model, **options)
        tried: list[int] = []

        def measure(rows: int) -> Peak:
            batch = _rows.between(self._batch, 0, rows)
            is_long = not any_rows and (not tried or rows == self._rows)
            if retraces := rows == self._rows and _takes_whole_loss(model):
                model.train_function.retrace_whole_loss()
            # A GPU tunes its kernels in the first step of each shape, with memory to spare.
            if not tried or retraces or self._device != "CPU:0":
                steps(batch)
            tried.append(rows)
            sums_mb = self.weights_mb if "micro_batch_size" in (options or {}) else 0
            held = self._batch_mb + max(
                _megabytes(_variables(model)) + sums_mb, self._in_use() - before
            )
            end = time.monotonic() + (_LONG_SECONDS if is_long else _SECONDS)
            fewest, most = _LONG_STEPS if is_long else (fewest_steps, _MOST_STEPS)
            peaks: list[float] = []
            while len(peaks) < fewest or (len(peaks) < most and time.monotonic() < end):
                peaks.append(self._peak_of(lambda: steps(batch)))
            return Peak(held, max(peaks), max(sizes, default=0))

        with imagined_replicas.being_one_of(1 if options is None else self._replicas):
            steps = (
                _with_any_rows(model, self._batch)
                if any_rows
                else _as_in_fit(model, self._reset_peak)
            )
            yield functools.partial(self._explaining_errors, measure)
        self.holds_whole_loss = _takes_whole_loss(model)
        self.poor_saving = savings.poor_saving(model)
        # Keras's objects refer to each other, and whatever comes next needs their memory.
        model = steps = None  # type: ignore[assignment]
        gc.collect()

    def _reset_peak(self) -> None:
        tf.config.experimental.reset_memory_stats(self._device)

    def _in_use(self, kind: str = "current") -> float:
        return tf.config.experimental.get_memory_info(self._device)[kind] / _MB

    def _explaining_errors(self, measure: Callable[[int], Peak], rows: int) -> Peak:
        try:
            return measure(rows)
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            if rows == self._rows:
                raise
            raise ValueError(
                f"A step on {rows} of the batch's {self._rows} rows has failed, with the error "
                "above. To stay within `memory_mb`, `advise` tries fewer rows than the batch has. "
                "Have the loss take any number of them, which it can read with `tf.shape`. If it "
                "cannot, or a layer is stateful, ask without `memory_mb`."
            ) from error

    def _peak_of(self, step: Callable[[], object]) -> float:
        before = self._in_use()
        self._reset_peak()
        with contextlib.ExitStack() as stack:
            # Garbage that is freed in the step would hide some of its peak.
            stack.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
            step()
        tf.test.experimental.sync_devices()
        return max(0, self._in_use("peak") - before)


def _takes_whole_loss(model: Model) -> bool:
    return getattr(model.train_function, "takes_whole_loss", False)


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


def _as_in_fit(model: Model, reset_peak: Callable[[], None]) -> Callable[[Nest], object]:
    # Setting up a dataset copies the batch for a moment, which is no part of a step.
    reset = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: reset_peak())

    def step(batch: Nest) -> None:
        model.fit(tf.data.Dataset.from_tensors(batch), verbose=0, shuffle=False, callbacks=[reset])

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
