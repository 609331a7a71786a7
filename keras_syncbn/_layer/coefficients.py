"""The per-channel arithmetic between the sweeps. It is tiny, so it is done in float64."""

from typing import NamedTuple

import tensorflow as tf

from keras_syncbn import _carrier
from keras_syncbn._layer.sweeps import spread
from keras_syncbn._moments import Moments, representable


class Scaling(NamedTuple):
    """How one call normalizes: y = (x - center) * scale + offset."""

    center: tf.Tensor  # the mean, as nearly as the sweeps' type holds it
    scale: tf.Tensor
    offset: tf.Tensor
    residual: tf.Tensor  # the mean less the center
    inverse_std: tf.Tensor
    weight: tf.Tensor  # the share of each local value in the moments


class Pooling(NamedTuple):
    """Which replicas' moments normalize a replica."""

    group_size: int
    equal: bool


Forward = tuple[Scaling, _carrier.PseudoGradients]


def moments(*sums: tf.Tensor) -> Moments:
    return Moments.from_sums(*(tf.cast(part, tf.float64) for part in sums))


def local(
    epsilon: float, gamma: tf.Tensor, beta: tf.Tensor, moving_mean: tf.Tensor, *sums: tf.Tensor
) -> Forward:
    """Each virtual batch, or else the whole input, is normalized by its own moments."""
    own = moments(*sums)
    weight = tf.math.reciprocal_no_nan(own.count)
    return _scaling(own, weight, epsilon, gamma, beta, sums[0].dtype), _encode(own, moving_mean)


def packed_moments(*sums: tf.Tensor) -> tf.Tensor:
    return tf.stack(moments(*sums))


def synchronized(
    epsilon: float,
    gamma: tf.Tensor,
    beta: tf.Tensor,
    moving_mean: tf.Tensor,
    dtype: tf.DType,
    pooling: Pooling,
    replica: tf.Tensor,
    gathered: tf.Tensor,
) -> Forward:
    """A replica is normalized by its group's moments. `gathered` has every replica's."""
    parts = Moments(*tf.unstack(gathered, axis=1))
    own_count = tf.gather(parts.count, replica)
    if pooling.equal:
        parts = _equalized(parts)
    own = Moments(*(tf.gather(part, replica) for part in parts))
    members = replica // pooling.group_size * pooling.group_size + tf.range(pooling.group_size)
    group = Moments(*(tf.gather(part, members) for part in parts)).merged()
    weight = tf.math.divide_no_nan(own.count, own_count * group.count)
    return _scaling(group, weight, epsilon, gamma, beta, dtype), _encode(own, moving_mean)


def backward(
    parameter_dtype: tf.DType, own_sums: tf.Tensor, group_sums: tf.Tensor, *fields: tf.Tensor
) -> tuple[tf.Tensor, ...]:
    """The slope and intercept of `sweeps.input_gradient`, and the gradients of gamma and beta."""
    scaling = Scaling(*fields)

    def parameter_gradients(sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        plain, product = tf.unstack(tf.cast(sums, tf.float64))
        return (product - scaling.residual * plain) * scaling.inverse_std, plain

    of_gamma, of_beta = parameter_gradients(group_sums)
    factor = -tf.cast(scaling.scale, tf.float64) * scaling.weight
    slope = factor * of_gamma * scaling.inverse_std
    intercept = factor * of_beta - slope * scaling.residual
    own = (tf.reduce_sum(_by_channel(part), 0) for part in parameter_gradients(own_sums))
    return (
        *(tf.cast(part, scaling.scale.dtype) for part in (slope, intercept)),
        *(tf.cast(part, parameter_dtype) for part in own),
    )


def _scaling(
    pooled: Moments,
    weight: tf.Tensor,
    epsilon: float,
    gamma: tf.Tensor,
    beta: tf.Tensor,
    dtype: tf.DType,
) -> Scaling:
    center = representable(pooled.mean, dtype)
    residual = pooled.mean - center
    inverse_std = tf.math.rsqrt(pooled.variance() + epsilon)
    # With epsilon 0, no data would otherwise give gradients of 0 * inf.
    usable = (pooled.count > 0) | (epsilon > 0)
    inverse_std = tf.where(usable, inverse_std, tf.zeros_like(inverse_std))
    scale = inverse_std * spread(gamma, residual)
    offset = spread(beta, residual) - residual * scale
    narrow = (tf.cast(part, dtype) for part in (center, scale, offset))
    return Scaling._make([*narrow, residual, inverse_std, weight])


def _equalized(parts: Moments) -> Moments:
    """Shares the total count evenly among the parts that are not empty."""
    filled = tf.cast(parts.count > 0, tf.float64)
    share = tf.math.divide_no_nan(tf.reduce_sum(parts.count, 0), tf.reduce_sum(filled, 0))
    return Moments(filled * share, parts.mean, parts.variance() * share)


def _by_channel(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1, values.shape[2]])


def _encode(own: Moments, moving_mean: tf.Tensor) -> _carrier.PseudoGradients:
    return _carrier.encode(Moments(*map(_by_channel, own)).merged(), moving_mean)
