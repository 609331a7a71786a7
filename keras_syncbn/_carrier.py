"""The pseudo-gradient format: the one thing that the layer and the optimizer share.

The tape adds the gradients of a layer's calls, so every entry is a sum. With n values per
channel, and d = their mean - origin, one call emits:

    moving_mean      n d, leading bits
    moving_variance  the squared deviations from the call's own mean
    carrier, by row  marker; n; origin; n d, remainder; n d^2, leading bits; n d^2, remainder

The origin is the moving mean at the time of the call. Leading parts have 16 significant bits, so
float32 adds hundreds of them without rounding, and the spread between calls survives.
"""

from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._moments import Moments, representable, truncate

ROWS = 6
# Beyond any clipping threshold, so that clipping of every kind changes it.
_MARKER = 2.0**40
_LEADING_BITS = 16


class Owner(Protocol):
    """What the optimizer knows of a layer."""

    name: str
    momentum: float
    unbiased: bool
    moving_mean: Any
    moving_variance: Any
    carrier: Any
    last_call_trained: bool


class PseudoGradients(NamedTuple):
    moving_mean: tf.Tensor
    moving_variance: tf.Tensor
    carrier: tf.Tensor


def statistics_of(layer: Owner) -> tuple[tf.Variable, ...]:
    """The layer's three variables, in the order of `PseudoGradients`."""
    return tuple(_compat.layers.raw(getattr(layer, name)) for name in PseudoGradients._fields)


def is_statistic(variable: object) -> bool:
    """Whether a variable belongs to the statistics of a `BatchNormReplica`.

    Such variables are trainable, but their gradients are moments. Leave them out of your own
    penalties, norms and clipping, and hand their gradients to the optimizer as they are.

    Example:
        >>> from keras_syncbn import BatchNormReplica
        >>> layer = BatchNormReplica()
        >>> layer.build((None, 3))
        >>> [is_statistic(variable) for variable in layer.trainable_weights]
        [False, False, True, True, True]
    """
    return _compat.owner_of(variable) is not None


def encode(moments: Moments, moving_mean: tf.Tensor) -> tf.Tensor:
    """One call's pseudo-gradients, as the rows of one tensor."""
    dtype = moving_mean.dtype
    origin = truncate(tf.cast(moving_mean, tf.float64), _LEADING_BITS)
    count = representable(moments.count, dtype)
    offset = moments.mean - origin
    first = count * offset
    second = first * offset
    first_lead, second_lead = truncate(first, _LEADING_BITS), truncate(second, _LEADING_BITS)
    marker = tf.constant(_MARKER, tf.float64, moving_mean.shape)
    carrier = marker, count, origin, first - first_lead, second_lead, second - second_lead
    return tf.cast(tf.stack([*carrier, first_lead, moments.squares]), dtype)


def decode(gradients: PseudoGradients) -> tuple[Moments, tf.Tensor]:
    """The pooled moments of the calls, and per channel whether they arrived unaltered.

    All is per channel, so the gradients of many layers may be joined on their last axis.
    """
    first_lead, squares, rows = (tf.cast(part, tf.float64) for part in gradients)
    marker, count, origins, first_rest, second_lead, second_rest = tf.unstack(rows)
    calls = tf.round(marker / _MARKER)
    intact = tf.abs(marker / _MARKER - calls) <= 1e-6 * calls
    second = second_lead + second_rest
    origin = tf.math.divide_no_nan(origins, calls)
    means = Moments.from_sums(origin, count, first_lead + first_rest, second)
    # One call has no spread between calls, only the rounding of one.
    noise = tf.equal(calls, 1) & (means.squares < 4e-7 * second)
    spread = tf.where(noise, tf.zeros_like(second), means.squares)
    return means._replace(squares=squares + spread), intact


def emit(inputs: tf.Tensor, layer: Owner, encoded: tf.Tensor) -> tf.Tensor:
    """The identity on `inputs`, whose backward pass gives `encoded` to the layer's statistics.

    It sits on the input because a loss that is only a gradient penalty never meets the output.
    """

    @tf.custom_gradient
    def identity(x: tf.Tensor, *_statistics: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            _compat.layers.check_consumer(layer)
            return upstream, encoded[ROWS], encoded[ROWS + 1], encoded[:ROWS]

        return x, backward

    return identity(inputs, *map(tf.convert_to_tensor, statistics_of(layer)))
