"""The payload: a call's moments, written as the pseudo-gradients of the layer's statistics.

A tape adds up the gradients of a layer's calls, so every entry is a sum over calls. All entries
are so small that they vanish from any norm and pass any clipping. If a user scales all gradients
by one factor, the marker shows that factor and it is divided out again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_syncbn._statistics.channels import Channels
from keras_syncbn._statistics.moments import Moments, round_to_bits


class Payload(NamedTuple):
    """The rows of one call, for n values per channel whose mean is `origin` + d.

    The first six are the gradient of the carrier, and say all that is needed. The carrier's value
    is zero, so a penalty on the weights adds nothing to them. The two remainders are the gradients
    of the moving mean and variance. They only add precision, since a penalty drowns them, and
    statistics that are not trainable do without.
    """

    marker: tf.Tensor  # a constant
    count: tf.Tensor  # n
    origin: tf.Tensor  # the moving mean at the time of the call, rounded
    first: tf.Tensor  # the leading bits of n d
    second: tf.Tensor  # the leading bits of n d²
    squares: tf.Tensor  # the squared deviations from the call's own mean
    first_remainder: tf.Tensor
    second_remainder: tf.Tensor


class GradientSums(NamedTuple):
    """Two more rows of the carrier, which the backward pass adds if the layer has a memory."""

    sum_dy: tf.Tensor
    sum_dy_xhat: tf.Tensor


class Decoded(NamedTuple):
    """What some layers' payloads say, per channel."""

    moments: Moments  # of all calls together
    calls: tf.Tensor
    factor: tf.Tensor  # what the gradients were multiplied by after the backward pass
    intact: tf.Tensor  # False if they were changed in any other way, which makes the moments NaN


CARRIER_ROWS = Payload._fields.index("first_remainder")
# Powers of two, so that multiplying by them is exact.
_UNIT = 2.0**-72
GRADIENT_SUMS_UNIT = 2.0**-32
# The marker is far larger than any count. Noise, signs and offsets make the two alike.
_MARKER = 2.0**40
_MOST_VALUES = 2.0**34
_MOST_CALLS = 2.0**16
# Leading parts leave four bits of a float32 free, so the sum over a few calls is not rounded.
_LEADING_BITS = 20
_REMAINDER = 2.0 ** (1 - _LEADING_BITS)
_EXACT_CALLS = 16
# The origin is shorter, as its sum must be exact for hundreds of calls.
_ORIGIN_BITS = 16
# Smaller entries than this may have been flushed to zero.
_UNDERFLOW = 4 * float(np.finfo(np.float32).tiny) / _UNIT


def encode(moments: Moments, moving_mean: tf.Tensor, with_remainders: bool) -> tf.Tensor:
    """Returns the stacked payload of one call, in the type of the statistics.

    Without remainders, the leading parts keep all the bits that the type has.
    """
    dtype = moving_mean.dtype
    origin = round_to_bits(tf.cast(moving_mean, tf.float64), _ORIGIN_BITS)
    count = _leading(moments.count, dtype)
    offset = moments.mean - origin
    first = count * offset
    second = first * offset
    leading = (
        (_leading(first, dtype), _leading(second, dtype)) if with_remainders else (first, second)
    )
    marker = tf.constant(_MARKER, tf.float64, moving_mean.shape)
    remainders = first - leading[0], second - leading[1]
    rows = Payload(marker, count, origin, *leading, moments.squares, *remainders)
    return tf.cast(tf.stack(rows) * _UNIT, dtype)


def moments_of(rows: tf.Tensor) -> Moments:
    """Reads what `encode` has returned, where nothing has been done to it since."""
    call = Payload(*tf.unstack(tf.cast(rows, tf.float64) / _UNIT))
    offset = tf.math.divide_no_nan(call.first + call.first_remainder, call.count)
    return Moments(call.count, call.origin + offset, call.squares)


def _leading(value: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return value if dtype == tf.float64 else round_to_bits(value, _LEADING_BITS)


def mark_untouched(carried: tf.Tensor) -> None:
    """Marks the carrier's gradient as it leaves the layer. The result of an op has no mark."""
    carried.syncbn_untouched = True


def is_untouched(carried: tf.Tensor) -> bool:
    return hasattr(carried, "syncbn_untouched")


def decode(
    rows: tf.Tensor,
    channels: Channels,
    passes: Sequence[int],
    narrow: Sequence[bool],
    with_remainders: Sequence[bool],
) -> Decoded:
    """Reads the joined payloads of some layers.

    Args:
        rows: The stacked rows of `Payload`, in float64.
        channels: The layers' channels.
        passes: For each layer, how many backward passes it has seen. See `_count_calls`.
        narrow: For each layer, whether its payload was float32.
        with_remainders: For each layer, whether its last two rows were sent.
    """
    # Every row is a sum over the calls, times any factor that the user has applied. Each call has
    # added the same marker, so dividing by that row gives the average call, whatever the factor.
    calls_times_factor = rows[0] * (1 / (_MARKER * _UNIT))
    average = Payload(*tf.unstack(tf.math.divide_no_nan(rows, calls_times_factor * _UNIT)))
    average, has_remainders = _without_drowned_remainders(average)
    has_remainders &= channels.repeat(with_remainders)

    # The number of calls is told from the factor by whether the calls had different means.
    looks_unscaled = _could_count_several_calls(calls_times_factor)
    spread, rounding = _spread_between_calls(
        average, calls_times_factor, has_remainders & looks_unscaled
    )
    same_mean = channels.all_in_layer(spread <= rounding)
    calls = _count_calls(calls_times_factor, looks_unscaled, same_mean, channels.repeat(passes))
    is_single = tf.equal(calls, 1)

    # The calls' deviations from their common mean are their own, plus the spread between them.
    count, mean = _count_and_mean(average, is_single & channels.repeat(narrow))
    true_spread = tf.where(is_single | (spread < 0), tf.zeros_like(spread), spread)
    squares = (average.squares + true_spread) * calls

    # No sum of true calls has a spread far below zero.
    altered = _is_altered(rows, average, channels) | (spread < -1e3 * rounding)
    squares = tf.where(altered, tf.constant(np.nan, tf.float64), squares)
    moments = Moments(count * calls, mean, squares)
    return Decoded(moments, calls, factor=calls_times_factor / calls, intact=~altered)


def _could_count_several_calls(marker: tf.Tensor) -> tf.Tensor:
    """Whether the marker is a whole number above 1, as it is for several calls without a factor."""
    return tf.equal(marker, tf.round(marker)) & (marker > 1) & (marker <= _MOST_CALLS)


def _without_drowned_remainders(call: Payload) -> tuple[Payload, tf.Tensor]:
    """Drops remainders that are larger than rounding allows, as they hold a penalty's gradient.

    Also returns where they were kept.
    """
    kept = (tf.abs(call.second_remainder) <= _REMAINDER * call.second) & (
        tf.square(call.first_remainder) <= _REMAINDER**2 * call.count * call.second
    )
    first, second = (tf.where(kept, row, tf.zeros_like(row)) for row in call[CARRIER_ROWS:])
    return call._replace(first_remainder=first, second_remainder=second), kept


def _spread_between_calls(
    average: Payload, marker: tf.Tensor, unscaled: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the squared deviations of the calls' means, and how far rounding may move them."""
    first = average.first + average.first_remainder
    second = average.second + average.second_remainder
    exact = unscaled & (marker <= _EXACT_CALLS)
    rounding = second * tf.where(exact, tf.constant(2.0**-40, tf.float64), 4 * _REMAINDER)
    between = second - tf.math.divide_no_nan(tf.square(first), average.count)
    return between, rounding + _UNDERFLOW / tf.abs(marker)


def _count_and_mean(average: Payload, single_narrow: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the count and the mean of the average call.

    A user's factor has changed the last bits of a float32 payload. For a single call they were
    zero, so rounding them off restores the exact values.
    """
    leading = tf.stack([average.count, average.origin, average.first])
    leading = tf.where(single_narrow, round_to_bits(leading, _LEADING_BITS), leading)
    count, origin, first = tf.unstack(leading)
    return count, origin + tf.math.divide_no_nan(first + average.first_remainder, count)


def _is_altered(rows: tf.Tensor, average: Payload, channels: Channels) -> tf.Tensor:
    """Whether the rows cannot be those of any calls, however they were scaled.

    That is so if the count is out of range or differs between channels, if the squares are
    negative, or if there are values without a marker. A NaN passes, as it comes from the data.
    """
    return (
        (tf.abs(average.count - _MOST_VALUES / 2) > _MOST_VALUES / 2)
        | (tf.abs(average.count - channels.first_in_layer(average.count)) > 1e-3 * average.count)
        | (average.squares < 0)
        | (tf.equal(rows[0], 0) & tf.reduce_any(tf.abs(rows[:CARRIER_ROWS]) > 0, 0))
    )


def _count_calls(
    marker: tf.Tensor, several: tf.Tensor, same_mean: tf.Tensor, passes: np.ndarray
) -> tf.Tensor:
    """Returns the number of calls, from a marker that is that number times the user's factor.

    Calls with different means cannot be one. If the marker could count `several`, it is taken to.
    That leaves one case open: a call that was doubled looks just like two calls with the same mean.
    The number of backward passes settles it, and is also the guess for several scaled calls.
    """
    single = same_mean & (~several | (passes == 1))
    guess = tf.constant(np.maximum(passes, 2), tf.float64)
    return tf.where(single, tf.ones_like(marker), tf.where(several, marker, guess))
