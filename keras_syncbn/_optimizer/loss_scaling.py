"""What a wrapped optimizer does about a loss scaler around it.

A micro-batch that overflows on any replica is dropped on all of them.
"""

import weakref
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _warnings
from keras_syncbn._compat import Optimizer, Pairs
from keras_syncbn._statistics import ownership


class LossScaling:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._scaler: weakref.ref[Any] | None = None
        self._scaler_is_wrapped = False

    def meet_scaler(self, scaler: Optimizer, wrapped: bool) -> None:
        self._scaler, self._scaler_is_wrapped = weakref.ref(scaler), wrapped

    def scale(self) -> tf.Tensor | None:
        """Returns the factor on the current step's loss, or None if there is none that is known."""
        scale = _compat.optimizers.loss_scale(self._optimizer, self._scaler and self._scaler())
        return None if scale is None else tf.cast(tf.convert_to_tensor(scale), tf.float32)

    def note_passed(self, pairs: Pairs) -> None:
        """The scaler may drop this micro-batch, which is no reason to warn of its layers."""
        for layer in ownership.owners(v for gradient, v in pairs if gradient is not None):
            layer.delivery.note_arrival()

    def all_finite(self, finite_here: tf.Tensor) -> tf.Tensor:
        return tf.equal(_collectives.sum_on_host(tf.cast(~finite_here, tf.float32)), 0)

    def warn_of_unwrapped_scaler(self) -> None:
        if self._scaler and not self._scaler_is_wrapped and _collectives.replica_count() > 1:
            _warnings.warn(
                "Keras's LossScaleOptimizer looks for an overflow on the first replica only, so "
                "one on another replica makes the weights NaN. Call `wrap_model(model)` before "
                "`compile`, or pass the LossScaleOptimizer itself to `wrap_optimizer`."
            )
