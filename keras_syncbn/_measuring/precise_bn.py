"""The `PreciseBN` callback."""

import weakref

from keras_syncbn import _arguments, _compat
from keras_syncbn._compat import Config, Nest, keras
from keras_syncbn._measuring.meter import Measurement, MomentMeter
from keras_syncbn._measuring.recalibration import set_statistics

_in_fit: weakref.WeakSet["PreciseBN"] = weakref.WeakSet()


class PreciseBN(keras.callbacks.Callback):
    """Runs `recalibrate` every so many epochs and after the last, on any model.

    It runs before that epoch's validation and checkpoint, and is traced once for each `fit`. If
    the training data's length is unknown and there is no validation, Keras shows the end of an
    epoch only through `on_epoch_end`. List this callback before the checkpoint in that case.

    With `SwapEMAWeights`, the statistics follow whichever weights are in the model, in any order.

    Args:
        data: Arrays or a dataset, as for `recalibrate`.
        steps: The most batches to use.
        batch_size: For arrays; 32 by default. Use the batch size of training.
        every: The number of epochs from one pass to the next.

    Example:
        >>> import numpy as np
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
        >>> model.compile("sgd", "mse")
        >>> x = np.arange(5.0)[:, None]
        >>> _ = model.fit(x, x, verbose=0, callbacks=[PreciseBN(x)])
        >>> model.layers[0].moving_mean.numpy().tolist()
        [2.0]
    """

    def __init__(
        self, data: Nest, *, steps: int | None = None, batch_size: int | None = None, every: int = 1
    ) -> None:
        super().__init__()
        self.data = data
        self.steps = _arguments.optional_count("steps", steps)
        self.batch_size = _arguments.optional_count("batch_size", batch_size)
        self.every = _arguments.count("every", every)
        self._meter: MomentMeter | None = None
        self._due = False  # whether the current epoch ends with a pass
        # These are the passes since the model last trained, by whether the weights were averaged.
        self._passes: dict[bool, list[Measurement]] = {}
        self._averaged = False  # whether `SwapEMAWeights` has put the averages into the model
        self._epoch = 0
        self._in_model: list[Measurement] | None = None
        self._last_batch = False

    def on_train_begin(self, logs: Config | None = None) -> None:
        # Bad data is reported now rather than after an epoch, if the model is built already.
        self._meter = self._new_meter() if self.model.built else None
        self._due = self._averaged = False
        _in_fit.add(self)

    def on_epoch_begin(self, epoch: int, logs: Config | None = None) -> None:
        self._epoch, self._due = epoch + 1, False

    def on_train_batch_begin(self, batch: int, logs: Config | None = None) -> None:
        self._due = self._epoch % self.every == 0 or self._epoch == self.params.get("epochs")
        steps = self.params.get("steps")
        following = batch + _compat.models.steps_per_execution(self.model)
        self._last_batch = steps is not None and following >= steps
        self._passes.clear()

    def on_train_batch_end(self, batch: int, logs: Config | None = None) -> None:
        if self._last_batch:
            self._run_if_due()

    def on_test_begin(self, logs: Config | None = None) -> None:
        self._run_if_due()

    def on_epoch_end(self, epoch: int, logs: Config | None = None) -> None:
        self._run_if_due()

    def on_train_end(self, logs: Config | None = None) -> None:
        # Training may have stopped early, and Keras has just put in any averaged weights.
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        if getattr(optimizer, "use_ema", False):
            self._passes.clear()
        self._due = True
        self._run_if_due()
        self._meter = None
        _in_fit.discard(self)

    def _new_meter(self) -> MomentMeter:
        return MomentMeter(
            "PreciseBN", self.model, self.data, self.steps, self.batch_size, repeated=True
        )

    def _run_if_due(self) -> None:
        if not self._due:
            return
        averaged = self._averaged
        if averaged not in self._passes:
            self._meter = self._meter or self._new_meter()
            self._passes[averaged] = self._meter.run()
        if self._in_model is not self._passes[averaged]:
            self._in_model = self._passes[averaged]
            set_statistics(self.model, self._in_model)


def _follow_swap(swap: keras.callbacks.Callback, averaged: bool) -> None:
    """Runs right after a swap, so that no callback sees the weights with the wrong statistics."""
    for callback in list(_in_fit):
        # The callbacks of one `fit` share their `params`.
        if callback.params is swap.params:
            callback._averaged = averaged
            callback._run_if_due()


_compat.models.after_each_swap(_follow_swap)
