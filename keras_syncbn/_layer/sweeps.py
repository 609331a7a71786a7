"""The passes over a whole input: all the work that grows with the batch.

Inputs have the shape (virtual batches, rows, channels), and one more axis of columns if the
channels are not last. An axis of size 1 there would keep XLA from vectorizing. Masks have 1 in
place of the channels, and what is per channel has 1 in place of the rows and columns. An input
stays in its own type, and is widened as it is read.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_syncbn._moments import work_dtype

_BLOCK = 64


class Engine(NamedTuple):
    """How the reductions of a sweep run. `dispatch` chooses one."""

    reduce: Callable[..., Any]  # called with a reduction and its arguments
    total: Callable[[tf.Tensor], tf.Tensor]  # a per-channel sum that is good to rounding
    affine: Callable[..., tf.Tensor]
    samples: bool = True  # whether a sample's mean serves as the origin, which saves a pass


def total(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, _pooled_axes(values), keepdims=True)


def spread(vector: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """A vector over the channels, ready to broadcast against `like`."""
    wide = tf.cast(vector, like.dtype)
    return wide[:, None] if like.shape.rank == 4 else wide


def blocked_total(values: tf.Tensor) -> tf.Tensor:
    """`total` for TensorFlow's own kernel, which adds row by row and loses 1e-4 in a long batch."""
    batches, rows, channels, *columns = values.shape
    if columns:
        return total(tf.cast(tf.reduce_sum(values, 3, keepdims=True), tf.float64))
    if rows is not None and rows <= _BLOCK:
        return total(values)
    if batches != 1 or (rows is not None and rows * channels <= _BLOCK**2):
        return total(tf.cast(values, tf.float64))
    # Slices of the first axis are not copied.
    flat = tf.reshape(values, [-1, channels])
    length = tf.shape(flat)[0] // _BLOCK
    blocks = tf.reshape(flat[: length * _BLOCK], [_BLOCK, length, channels])
    partial = tf.concat([tf.reduce_sum(blocks, 0), flat[length * _BLOCK :]], 0)
    return total(tf.cast(partial, tf.float64)[None])


def moment_sums(engine: Engine, x: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, ...]:
    """The arguments of `Moments.from_sums`, about an origin so near the mean that none cancels."""
    if mask is None:
        origin = engine.reduce(_sample_mean if engine.samples else _mean, x)
        shape = tf.shape(x, tf.int64)
        count = math.prod(shape[axis] for axis in _pooled_axes(x))
    else:
        origin, count = engine.reduce(_masked_mean, x, mask)
    first = engine.reduce(_deviation_sum, engine.total, False, x, origin, mask)
    second = engine.reduce(_deviation_sum, engine.total, True, x, origin, mask)
    return origin, count, first, second


def affine(x: tf.Tensor, center: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    return deviations(x, center, None) * scale + offset


def one_pass_affine(
    x: tf.Tensor, center: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor
) -> tf.Tensor:
    """`affine` for TensorFlow's own CPU kernels, where it takes three passes.

    The fused op in inference mode takes one, and with a variance of 1 it only scales.
    """
    if x.shape.rank == 4 or x.shape[0] != 1 or center.dtype != tf.float32:
        return affine(x, center, scale, offset)
    mean, scale, offset = (tf.reshape(part, [-1]) for part in (center, scale, offset))
    half = tf.fill(mean.shape, 0.5)
    return tf.raw_ops.FusedBatchNormV3(
        x=tf.cast(x, tf.float32)[None],
        scale=scale,
        offset=offset,
        mean=mean,
        variance=half,
        epsilon=0.5,
        is_training=False,
    )[0][0]


def outputs(
    engine: Engine, x: tf.Tensor, center: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor
) -> tf.Tensor:
    return tf.cast(engine.affine(x, center, scale, offset), x.dtype)


def gradient_sums(
    engine: Engine, x: tf.Tensor, dy: tf.Tensor, center: tf.Tensor, mask: tf.Tensor | None
) -> tf.Tensor:
    """The sums of dy and of dy (x - center), stacked."""
    if mask is not None:
        return engine.reduce(_masked_gradient_sums, x, dy, center, mask)
    return tf.stack([engine.reduce(_wide_sum, dy), engine.reduce(_product_sum, x, dy, center)])


def input_gradient(
    engine: Engine,
    x: tf.Tensor,
    dy: tf.Tensor,
    center: tf.Tensor,
    scale: tf.Tensor,
    slope: tf.Tensor,
    intercept: tf.Tensor,
    mask: tf.Tensor | None,
) -> tf.Tensor:
    _, upstream = live_values(x, dy, center, mask)
    through_moments = only(mask, engine.affine(x, center, slope, intercept))
    return tf.cast(upstream * scale + through_moments, x.dtype)


def only(mask: tf.Tensor | None, values: tf.Tensor) -> tf.Tensor:
    return values if mask is None else tf.where(mask, values, tf.zeros((), values.dtype))


def deviations(x: tf.Tensor, center: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return only(mask, tf.cast(x, center.dtype) - center)


def live_values(
    x: tf.Tensor, dy: tf.Tensor, center: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """x - center and dy, both zero at masked places where either is not finite.

    A loss that ignores a NaN output sends back 0 or NaN for it, depending on how it is written.
    """
    centered, upstream = deviations(x, center, None), tf.cast(dy, center.dtype)
    live = None if mask is None else mask | tf.math.is_finite(centered * upstream)
    return only(live, centered), only(live, upstream)


def _pooled_axes(values: tf.Tensor) -> tuple[int, ...]:
    return (1, 3) if values.shape.rank == 4 else (1,)


def _sample_mean(x: tf.Tensor) -> tf.Tensor:
    def spaced(axis: int, size: int) -> slice:
        if x.shape[axis] is not None and x.shape[axis] < size:
            return slice(None)
        stride = tf.shape(x)[axis] // size + 1
        return slice(stride // 2, None, stride)

    # Prime sample sizes, so that the strides do not land on the same pixel of every image.
    sample = x[:, spaced(1, 13), :, spaced(3, 127)] if x.shape.rank == 4 else x[:, spaced(1, 509)]
    axes = _pooled_axes(x)
    sample.set_shape([None if axis in axes else size for axis, size in enumerate(x.shape)])
    return _mean(sample)


def _mean(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.cast(x, work_dtype(x.dtype)), _pooled_axes(x), keepdims=True)


def _masked_mean(x: tf.Tensor, mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    count = total(tf.cast(mask, tf.int64))
    sums = _wide_sum(only(mask, x))
    return tf.math.divide_no_nan(sums, tf.cast(count, sums.dtype)), count


def _deviation_sum(
    add_up: Callable[[tf.Tensor], tf.Tensor],
    squared: bool,
    x: tf.Tensor,
    origin: tf.Tensor,
    mask: tf.Tensor | None,
) -> tf.Tensor:
    values = deviations(x, origin, mask)
    return tf.cast(add_up(tf.square(values) if squared else values), origin.dtype)


def _wide_sum(values: tf.Tensor) -> tf.Tensor:
    return total(tf.cast(values, work_dtype(values.dtype)))


def _product_sum(x: tf.Tensor, dy: tf.Tensor, center: tf.Tensor) -> tf.Tensor:
    return total(tf.cast(dy, center.dtype) * deviations(x, center, None))


def _masked_gradient_sums(
    x: tf.Tensor, dy: tf.Tensor, center: tf.Tensor, mask: tf.Tensor
) -> tf.Tensor:
    centered, upstream = live_values(x, dy, center, mask)
    return tf.stack([total(upstream), total(upstream * centered)])
