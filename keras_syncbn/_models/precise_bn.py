"""The `PreciseBN` callback."""

from typing import Any

from keras_syncbn import _checks, _compat
from keras_syncbn._compat import keras
from keras_syncbn._models.measuring import MomentMeter
from keras_syncbn._models.recalibration import set_statistics


class PreciseBN(keras.callbacks.Callback):
    """Runs `recalibrate` every so many epochs and after the last, on any model.

    It runs before that epoch's validation and checkpoint, and is traced once for each `fit`. If
    the training data's length is unknown and there is no validation, Keras shows the end of an
    epoch only through `on_epoch_end`. List this callback before the checkpoint in that case.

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
        self, data: Any, *, steps: int | None = None, batch_size: int | None = None, every: int = 1
    ) -> None:
        super().__init__()
        self.data = data
        self.steps = _checks.optional_count("steps", steps)
        self.batch_size = _checks.optional_count("batch_size", batch_size)
        self.every = _checks.count("every", every)
        self._meter: MomentMeter | None = None
        self._due = False  # whether the current epoch ends with a pass
        self._stale = False  # whether the model has trained since the last pass
        self._last_batch = False

    def on_train_begin(self, logs: Any = None) -> None:
        # Bad data is reported now rather than after an epoch, if the model is built already.
        self._meter = self._new_meter() if self.model.built else None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._due = (epoch + 1) % self.every == 0 or epoch + 1 == self.params.get("epochs")
        self._stale = True

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        steps = self.params.get("steps")
        following = batch + _compat.models.steps_per_execution(self.model)
        self._last_batch, self._stale = steps is not None and following >= steps, True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._last_batch:
            self._run_if_due()

    def on_test_begin(self, logs: Any = None) -> None:
        self._run_if_due()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._run_if_due()

    def on_train_end(self, logs: Any = None) -> None:
        # Training may have stopped early, and Keras has just put in any averaged weights.
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        self._due, self._stale = True, self._stale or getattr(optimizer, "use_ema", False)
        self._run_if_due()
        self._meter = None

    def _new_meter(self) -> MomentMeter:
        return MomentMeter("PreciseBN", self.model, self.data, self.steps, self.batch_size)

    def _run_if_due(self) -> None:
        if self._due and self._stale:
            self._meter = self._meter or self._new_meter()
            set_statistics(self.model, self._meter.run())
            self._stale = False
