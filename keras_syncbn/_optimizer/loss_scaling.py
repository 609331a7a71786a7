"""What a wrapped optimizer does about a loss scaler around it.

A micro-batch that overflows on any replica is dropped on all of them.
"""

import weakref
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step
from keras_syncbn._compat import Optimizer, Pairs
from keras_syncbn._optimizer import pseudo_gradients
from keras_syncbn._replicas import ReplicaLocal


class LossScaling:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._scaler: weakref.ref[Any] | None = None
        self._has_claimed: ReplicaLocal[bool] = ReplicaLocal()

    def meet_scaler(self, scaler: Optimizer) -> None:
        self._scaler = weakref.ref(scaler)

    @property
    def scaler(self) -> Optimizer | None:
        return self._scaler() if self._scaler else None

    def scale(self) -> tf.Tensor | None:
        """Returns the factor on the current step's loss, or None if there is none that is known."""
        scale = _compat.optimizers.loss_scale(self._optimizer, self.scaler)
        if scale is None:
            return None
        scale, piece = tf.cast(tf.convert_to_tensor(scale), tf.float32), _step.current().piece
        return scale * piece.on_loss_scale if piece and piece.on_loss_scale is not None else scale

    def claim_early(self, pairs: Pairs) -> Pairs:
        """Claims the layers' calls before the scaler may drop them, so that those move nothing."""
        self._has_claimed.set(True)
        return pseudo_gradients.claim(pairs)

    def claim_unless_done(self, pairs: Pairs) -> Pairs:
        has_claimed = self._has_claimed.get()
        self._has_claimed.set(False)
        return pairs if has_claimed else pseudo_gradients.claim(pairs)

    def all_finite(self, finite_here: tf.Tensor) -> tf.Tensor:
        return tf.equal(_collectives.sum_on_host(tf.cast(~finite_here, tf.float32)), 0)
