"""The passes over a whole input: all the work that grows with the batch.

Inputs have the shape (virtual batches, rows, channels), and one more axis of columns if the
channels are not last. An axis of size 1 there would keep XLA from vectorizing. Masks have 1 in
place of the channels, and what is per channel has 1 in place of the rows and columns. An input
stays in its own type, and is widened as it is read.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_syncbn._layer import totals
from keras_syncbn._layer.totals import Pair, length, pooled_axes, total
from keras_syncbn._moments import work_dtype

_SAMPLED_BEYOND = 1 << 14
# Of the root of a length. The golden ratio keeps a stride from matching a square image's width.
_HALF_STRIDE = 0.618 / 2


class Engine(NamedTuple):
    """What the passes must know of how they run. `dispatch` chooses one."""

    xla: bool
    both_totals: Callable[..., Pair] = totals.direct
    samples: bool = True  # whether a sample's mean serves as the origin, which saves a pass


class Sums(NamedTuple):
    """Of x - origin and of its square, about an origin so near the mean that nothing cancels."""

    origin: tf.Tensor
    count: tf.Tensor
    first: tf.Tensor
    second: tf.Tensor


def spread(vector: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """A vector over the channels, ready to broadcast against `like`."""
    wide = tf.cast(vector, like.dtype)
    return wide[:, None] if like.shape.rank == 4 else wide


def moment_sums(engine: Engine, x: tf.Tensor, mask: tf.Tensor | None) -> Sums:
    if mask is None:
        origin = _mean(_sample(x) if engine.samples else x)
        count = _size(x)
    else:
        count = total(tf.cast(mask, tf.int64))
        origin = total(_widen(only(mask, x)))
        origin = tf.math.divide_no_nan(origin, tf.cast(count, origin.dtype))

    def deviations(x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        return only(mask, _widen(x) - origin)

    def terms(*inputs: tf.Tensor) -> Pair:
        values = deviations(*inputs)
        return values, tf.square(values)

    if engine.xla:
        return Sums(origin, count, *engine.both_totals(terms, x, mask))
    return Sums(origin, count, *totals.with_squares(deviations(x, mask)))


def outputs(x: tf.Tensor, center: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    return tf.cast((_widen(x) - center) * scale + offset, x.dtype)


def gradient_sums(
    engine: Engine, x: tf.Tensor, dy: tf.Tensor, center: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """The sums of dy and of dy (x - center)."""

    def terms(x: tf.Tensor, dy: tf.Tensor, mask: tf.Tensor | None) -> Pair:
        centered, upstream = live_values(_widen(x) - center, dy, mask)
        return upstream, upstream * centered

    return engine.both_totals(terms, x, dy, mask)


def input_gradient(
    x: tf.Tensor,
    dy: tf.Tensor,
    center: tf.Tensor,
    scale: tf.Tensor,
    slope: tf.Tensor,
    intercept: tf.Tensor,
    mask: tf.Tensor | None,
) -> tf.Tensor:
    centered = _widen(x) - center
    _, upstream = live_values(centered, dy, mask)
    return tf.cast((only(mask, centered * slope + intercept) + upstream) * scale, x.dtype)


def only(mask: tf.Tensor | None, values: tf.Tensor) -> tf.Tensor:
    return values if mask is None else tf.where(mask, values, tf.zeros((), values.dtype))


def live_values(
    centered: tf.Tensor, dy: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """x - center and dy, both zero at masked places where either is not finite.

    A loss that ignores a NaN output sends back 0 or NaN for it, depending on how it is written.
    """
    upstream = _widen(dy)
    live = None if mask is None else mask | tf.math.is_finite(centered * upstream)
    return only(live, centered), only(live, upstream)


def _widen(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(values, work_dtype(values.dtype))


def _size(values: tf.Tensor) -> tf.Tensor:
    first, *rest = (length(values, axis) for axis in pooled_axes(values))
    return tf.convert_to_tensor(math.prod(rest, start=first), tf.int64)


def _mean(values: tf.Tensor) -> tf.Tensor:
    wide = _widen(values)
    return total(wide * tf.math.reciprocal_no_nan(tf.cast(_size(values), wide.dtype)))


def _sample(x: tf.Tensor) -> tf.Tensor:
    """So many values that no outlier among them moves their mean by a standard deviation."""
    if x.shape.is_fully_defined() and x.shape.num_elements() <= _SAMPLED_BEYOND:
        return x
    slices = [slice(None)] * x.shape.rank
    for axis in pooled_axes(x):
        size = length(x, axis)
        if tf.is_tensor(size):
            half = tf.cast(_HALF_STRIDE * tf.sqrt(tf.cast(size, tf.float64)), tf.int64)
        else:
            half = int(_HALF_STRIDE * math.sqrt(size))
        slices[axis] = slice(half, None, 2 * half + 1)
    sample = x[slices]
    sample.set_shape([None if axis in pooled_axes(x) else n for axis, n in enumerate(x.shape)])
    return sample
