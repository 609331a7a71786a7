"""The per-channel arithmetic between the sweeps.

XLA repeats it for every value of the next sweep, so what normalizes stays in the sweeps' type. A
mean is kept as two numbers, a center and a residual, and loses nothing by that.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from keras_syncbn import _carrier
from keras_syncbn._layer.sweeps import Sums, spread
from keras_syncbn._moments import Moments


class Scaling(NamedTuple):
    """How one call normalizes: by (x - center - residual) * inverse_std."""

    center: tf.Tensor
    residual: tf.Tensor
    inverse_std: tf.Tensor
    weight: tf.Tensor  # the share of each local value in the moments

    def stack(self) -> tf.Tensor:
        return tf.stack(self._replace(weight=tf.broadcast_to(self.weight, tf.shape(self.center))))

    @classmethod
    def unstack(cls, stacked: tf.Tensor) -> Scaling:
        return cls(*tf.unstack(stacked))


class Pooling(NamedTuple):
    """Which replicas' moments normalize a replica."""

    group_size: int
    equal: bool


def moments(sums: Sums) -> Moments:
    """Of each virtual batch, with the shape (virtual batches, channels)."""
    parts = Moments.from_sums(*(tf.cast(part, tf.float64) for part in sums))
    return Moments(*map(_by_channel, parts))


def pseudo_gradients(parts: Moments, moving_mean: tf.Tensor) -> tf.Tensor:
    alone = parts.mean.shape[0] == 1
    whole = Moments(*(tf.squeeze(part, 0) for part in parts)) if alone else parts.merged()
    return _carrier.encode(whole, moving_mean)


def local(sums: Sums, epsilon: float) -> Scaling:
    """Each virtual batch, or else the whole input, is normalized by its own moments."""
    weight = tf.math.reciprocal_no_nan(tf.cast(sums.count, sums.first.dtype))
    residual = sums.first * weight
    variance = sums.second * weight - tf.square(residual)
    return Scaling(sums.origin, residual, _inverse_std(variance, epsilon, weight), weight)


def pack(sums: Sums) -> tf.Tensor:
    """What a replica tells the others."""
    count = tf.broadcast_to(tf.cast(sums.count, sums.first.dtype), tf.shape(sums.first))
    return tf.stack(sums._replace(count=count))


def synchronized(
    gathered: tf.Tensor, replica: tf.Tensor, pooling: Pooling, epsilon: float
) -> tuple[Scaling, Moments]:
    """A replica's scaling by its group's moments, and its part in the statistics."""
    own = Sums(*tf.unstack(gathered[replica]))
    counts = gathered[:, 1]
    if pooling.group_size < gathered.shape[0]:
        start = replica // pooling.group_size * pooling.group_size
        gathered = tf.gather(gathered, start + tf.range(pooling.group_size))
    origin, count, first, second = tf.unstack(gathered, axis=1)
    residual = tf.math.divide_no_nan(first, count)
    variance = tf.math.divide_no_nan(second, count) - tf.square(residual)

    def votes(count: tf.Tensor) -> tf.Tensor:
        return tf.sign(count) if pooling.equal else count

    all_votes = tf.reduce_sum(votes(count), 0)
    shares = tf.math.divide_no_nan(votes(count), all_votes)
    center = tf.reduce_sum(shares * origin, 0)
    offsets = (origin - center) + residual
    residual = tf.reduce_sum(shares * offsets, 0)
    variance = tf.reduce_sum(shares * (variance + tf.square(offsets - residual)), 0)
    weight = tf.math.divide_no_nan(votes(own.count), own.count * all_votes)
    scaling = Scaling(center, residual, _inverse_std(variance, epsilon, all_votes), weight)
    return scaling, _equalized(moments(own), counts) if pooling.equal else moments(own)


def forward(scaling: Scaling, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The scale and offset of `sweeps.outputs`."""
    scale = _scale(scaling, gamma)
    return scale, spread(beta, scale) - scaling.residual * scale


def backward(
    scaling: Scaling, gamma: tf.Tensor, plain: tf.Tensor, product: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The scale, slope and intercept of `sweeps.input_gradient`, from the group's gradient sums."""
    slope = -scaling.weight * scaling.inverse_std * _of_gamma(scaling, plain, product)
    return _scale(scaling, gamma), slope, -scaling.weight * plain - slope * scaling.residual


def parameter_gradients(
    scaling: Scaling, dtype: tf.DType, plain: tf.Tensor, product: tf.Tensor
) -> list[tf.Tensor]:
    """Of gamma and beta, from the replica's own gradient sums."""
    parts = _of_gamma(scaling, plain, product), plain
    return [tf.cast(tf.reduce_sum(_by_channel(part), 0), dtype) for part in parts]


def _of_gamma(scaling: Scaling, plain: tf.Tensor, product: tf.Tensor) -> tf.Tensor:
    return (product - scaling.residual * plain) * scaling.inverse_std


def _scale(scaling: Scaling, gamma: tf.Tensor) -> tf.Tensor:
    return scaling.inverse_std * spread(gamma, scaling.inverse_std)


def _inverse_std(variance: tf.Tensor, epsilon: float, filled: tf.Tensor) -> tf.Tensor:
    # Rounding can leave a variance just below 0. `abs` keeps a NaN on every device.
    inverse = tf.math.rsqrt(tf.abs(variance) + epsilon)
    # With epsilon 0, no data would otherwise give gradients of 0 * inf.
    return inverse if epsilon > 0 else tf.where(filled > 0, inverse, tf.zeros_like(inverse))


def _equalized(own: Moments, counts: tf.Tensor) -> Moments:
    """Shares the total count evenly among the replicas that are not empty."""
    counts = tf.cast(counts, tf.float64)
    share = tf.math.divide_no_nan(tf.reduce_sum(counts, 0), tf.reduce_sum(tf.sign(counts), 0))
    count = tf.sign(own.count) * _by_channel(share)
    return Moments(count, own.mean, own.variance() * count)


def _by_channel(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1, values.shape[2]])
