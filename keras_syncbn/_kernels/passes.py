"""The passes over a whole input, which are all the work that grows with the batch.

Inputs have the shape (virtual batches, rows, channels), and one more axis of columns if the
channels are not last. An axis of size 1 there would keep XLA from vectorizing. Masks have 1 in
place of the channels, and what is per channel has 1 in place of the rows and columns. An input
stays in its own type, and is widened as it is read.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_syncbn._compat import tf_internals
from keras_syncbn._kernels import summation
from keras_syncbn._kernels.summation import Pair, length, pooled_axes, total
from keras_syncbn._statistics.moments import Moments, work_dtype

# An input with no more values than this is too small for a sample to save anything.
_SAMPLED_BEYOND = 1 << 14
# The stride of a sample is about 0.618 times the square root of the length. The golden ratio
# keeps it from matching the width of a square image.
_STRIDE = 0.618
_MOST_ATTEMPTS = 3


@dataclasses.dataclass(frozen=True)
class SumMethod:
    """How the passes take their sums. `dispatch` chooses what suits the device and the shape."""

    xla: bool
    two_sums: Callable[..., Pair] = summation.one_by_one
    samples: bool = False  # whether to try a sample's mean as the origin, which saves a pass
    stacks: bool = False  # whether plain ops return their scaling as one tensor, as XLA does


class Sums(NamedTuple):
    """The sums of x - origin and of its square. The origin is near the mean, so nothing cancels."""

    origin: tf.Tensor
    count: tf.Tensor
    first: tf.Tensor
    second: tf.Tensor

    def moments(self) -> Moments:
        """Returns each virtual batch's moments, in the shape (virtual batches, channels)."""
        parts = Moments.from_sums(*(tf.cast(part, tf.float64) for part in self))
        return Moments(*map(by_channel, parts))


def by_channel(values: tf.Tensor) -> tf.Tensor:
    """Drops the axes of size 1 from something that is per virtual batch and channel."""
    return tf.reshape(values, [-1, values.shape[2]])


def broadcastable(vector: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Readies something whose last axis is the channels for broadcasting against `like`."""
    wide = tf.cast(vector, like.dtype)
    return tf.expand_dims(wide, -1) if like.shape.rank == 4 else wide


def moment_sums(method: SumMethod, x: tf.Tensor, mask: tf.Tensor | None) -> Sums:
    """Takes the sums from which the mean and variance of the unmasked values follow."""
    count = _count(x, mask)

    def about(x: tf.Tensor, origin: tf.Tensor) -> Sums:
        def terms(x: tf.Tensor, mask: tf.Tensor | None) -> Pair:
            deviations = zero_masked(mask, widen(x) - origin)
            return deviations, tf.square(deviations)

        if method.xla:
            return Sums(origin, count, *method.two_sums(terms, x, mask))
        deviations = zero_masked(mask, widen(x) - origin)
        first, second = (summation.precise_total(deviations, squared) for squared in (False, True))
        return Sums(origin, count, first, second)

    size = x.shape.num_elements()
    if not method.samples or (size is not None and size <= _SAMPLED_BEYOND):
        return about(x, _mean(method, x, mask, count))
    sample, sample_mask = _sample(x), None if mask is None else _sample(mask)
    guess = _mean(method, sample, sample_mask, _count(sample, sample_mask))
    return _until_centered(about, x, guess, count)


def _until_centered(
    about: Callable[..., Sums], x: tf.Tensor, guess: tf.Tensor, count: tf.Tensor
) -> Sums:
    """Takes the sums about a guess of the mean, and again about their mean if the guess was poor.

    Any sample misleads on some data. The loop makes that cost time and never precision.
    """
    weight = tf.math.reciprocal_no_nan(tf.cast(count, guess.dtype))

    def poor(
        attempts: tf.Tensor, origin: tf.Tensor, first: tf.Tensor, second: tf.Tensor
    ) -> tf.Tensor:
        # The mean is two standard deviations from the origin, and more than rounding.
        distance = tf.square(first * weight)
        far = (distance > 0.8 * second * weight) & (distance > 1e-13 * tf.square(origin))
        return tf.equal(attempts, 0) | ((attempts < _MOST_ATTEMPTS) & tf.reduce_any(far))

    def attempt(attempts: tf.Tensor, origin: tf.Tensor, first: tf.Tensor, _: tf.Tensor) -> tuple:
        # XLA would otherwise widen a 16-bit input before the loop, and write out that copy.
        sums = about(*tf_internals.optimization_barrier(x, origin + first * weight))
        results = sums.origin, sums.first, sums.second
        return attempts + 1, *(tf.ensure_shape(result, guess.shape) for result in results)

    zeros = tf.zeros_like(guess)
    _, origin, first, second = tf.while_loop(poor, attempt, (0, guess, zeros, zeros))
    return Sums(origin, count, first, second)


def outputs(x: tf.Tensor, center: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    return tf.cast((widen(x) - center) * scale + offset, x.dtype)


def gradient_sums(
    method: SumMethod, x: tf.Tensor, dy: tf.Tensor, center: tf.Tensor, mask: tf.Tensor | None
) -> Pair:
    """Takes the sums of dy and of dy (x - center)."""

    def terms(x: tf.Tensor, dy: tf.Tensor, mask: tf.Tensor | None) -> Pair:
        centered, upstream = live_values(widen(x) - center, dy, mask)
        return upstream, upstream * centered

    return method.two_sums(terms, x, dy, mask)


def input_gradient(
    x: tf.Tensor,
    dy: tf.Tensor,
    center: tf.Tensor,
    scale: tf.Tensor,
    slope: tf.Tensor,
    intercept: tf.Tensor,
    mask: tf.Tensor | None,
) -> tf.Tensor:
    centered, upstream = live_values(widen(x) - center, dy, mask)
    return tf.cast((zero_masked(mask, centered * slope + intercept) + upstream) * scale, x.dtype)


def zero_masked(mask: tf.Tensor | None, values: tf.Tensor) -> tf.Tensor:
    return values if mask is None else tf.where(mask, values, tf.zeros((), values.dtype))


def live_values(centered: tf.Tensor, dy: tf.Tensor, mask: tf.Tensor | None) -> Pair:
    """Returns x - center and dy, both zero at masked places where either is not finite.

    A loss that ignores a NaN output sends back 0 or NaN for it, depending on how it is written.
    """
    upstream = widen(dy)
    live = None if mask is None else mask | tf.math.is_finite(centered * upstream)
    return zero_masked(live, centered), zero_masked(live, upstream)


def widen(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(values, work_dtype(values.dtype))


def _count(x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    if mask is not None:
        return total(tf.cast(mask, tf.int64))
    first, *rest = (length(x, axis) for axis in pooled_axes(x))
    return tf.convert_to_tensor(math.prod(rest, start=first), dtype_hint=tf.int64)


def _mean(method: SumMethod, x: tf.Tensor, mask: tf.Tensor | None, count: tf.Tensor) -> tf.Tensor:
    values = widen(zero_masked(mask, x))
    summed = total(values) if method.xla else summation.precise_total(values)
    return tf.math.divide_no_nan(summed, tf.cast(count, summed.dtype))


def _sample(x: tf.Tensor) -> tf.Tensor:
    """Picks so many values that one outlier cannot move their mean by a standard deviation."""
    slices = [slice(None)] * x.shape.rank
    for axis in pooled_axes(x):
        size = length(x, axis)
        if tf.is_tensor(size):
            half = tf.cast(_STRIDE / 2 * tf.sqrt(tf.cast(size, tf.float64)), tf.int32)
        else:
            half = int(_STRIDE / 2 * math.sqrt(size))
        slices[axis] = slice(half, None, 2 * half + 1)
    sample = x[slices]
    sample.set_shape([None if axis in pooled_axes(x) else n for axis, n in enumerate(x.shape)])
    return sample
