"""Notes the training calls of a stock layer, to judge statistics that differ from it by design.

A stock layer that a step calls several times moves after each call. Ours pools the calls whose
gradients an optimizer takes, and moves once. Which calls those are cannot be told from outside.
So ours must lie between what the calls with the least and the greatest moments would give.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat, _subclassing
from keras_syncbn._compat import Layer, tf_internals
from keras_syncbn._tracing import run_shared

# The bounds are widened by this part of a move, which is far more than 16 bits round.
_SLACK = 0.02


class StockCalls:
    """Counts one layer's training calls, and keeps the extremes of their means and variances."""

    def __init__(self, layer: Layer) -> None:
        self.layer, channels = layer, layer.moving_mean.shape.num_elements()
        # The rows are the number of calls, and the greatest mean, -mean, variance and -variance.
        self._empty = np.full((5, channels), -np.inf, np.float32)
        self._empty[0] = 0
        self._noted = tf.Variable(self._empty, trainable=False)

    @property
    def count(self) -> int:
        return int(self._noted[0, 0])

    def clear(self) -> None:
        self._noted.assign(self._empty)

    def add(self, inputs: tf.Tensor, mask: tf.Tensor | None, training: tf.Tensor | bool) -> None:
        (axis,) = tf.nest.flatten(self.layer.axis)
        old = self._noted.read_value()
        new = run_shared(_with_call, old, tf.stop_gradient(inputs), mask, axis % inputs.shape.rank)
        self._noted.assign(tf.where(tf.cast(training, tf.bool), new, old), read_value=False)

    def can_explain(self, before: np.ndarray, after: np.ndarray, momentum: float) -> bool:
        """Whether some moves towards these calls lead from one mean and variance to the other."""
        _, high_mean, low_mean, high_variance, low_variance = self._noted.numpy().astype(float)
        low_mean, low_variance = -low_mean, -low_variance
        high_variance += (high_mean - low_mean) ** 2 / 4  # Pooling adds the means' spread.
        slack = _SLACK * np.stack([np.sqrt(high_variance) + abs(high_mean), high_variance])
        low = np.stack([low_mean, low_variance]) - slack
        high = np.stack([high_mean, high_variance]) + slack
        rounding = 1e-6 * self.count * abs(before) + 1e-12
        for moves in range(1, self.count + 1):
            kept = momentum**moves
            added = after - kept * before
            if np.all(
                (added >= (1 - kept) * low - rounding) & (added <= (1 - kept) * high + rounding)
            ):
                return True
        return False


def _with_call(noted: tf.Tensor, inputs: tf.Tensor, mask: tf.Tensor | None, axis: int) -> tf.Tensor:
    values, others = tf.cast(inputs, tf.float32), [i for i in range(inputs.shape.rank) if i != axis]
    weights = tf.ones_like(values)
    if mask is not None and mask.shape.rank == len(others):
        weights *= tf.expand_dims(tf.cast(mask, tf.float32), axis)
    mean, variance = tf.nn.weighted_moments(values, others, weights)
    count = tf.reduce_sum(weights, others)
    unbiased = variance * count / tf.maximum(count - 1, 1)
    extremes = tf.maximum(noted[1:], tf.stack([mean, -mean, unbiased, -variance]))
    return tf.concat([noted[:1] + 1, extremes], 0)


@contextlib.contextmanager
def noted_in(every: Sequence[StockCalls]) -> Iterator[None]:
    """Within this, the layers' calls are noted from the start."""
    for calls in every:
        calls.clear()
        vars(calls.layer)["_syncbn_calls"] = calls
    with _subclassing.extended([calls.layer for calls in every], _Noting):
        yield


class _Noting(_compat.Mixin):
    _syncbn_calls: StockCalls

    @tf_internals.unconverted
    def call(self, inputs: tf.Tensor, *args: object, **kwargs: object) -> tf.Tensor:
        given = {**dict(zip(("training", "mask"), args)), **kwargs}
        training = _compat.layers.in_training(self, given.get("training"))
        if tf.is_tensor(training) or training:
            self._syncbn_calls.add(tf.convert_to_tensor(inputs), given.get("mask"), training)
        return super().call(inputs, *args, **kwargs)
