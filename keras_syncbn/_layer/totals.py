"""Ways to take two per-channel sums that are good to rounding. `sweeps` describes the shapes.

`terms` makes both summands from any of the inputs' rows.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn import _compat

Pair = tuple[tf.Tensor, tf.Tensor]
Terms = Callable[..., Pair]

_BLOCK = 64
_ADDERS = tf.reduce_sum, tf.math.reduce_euclidean_norm
# Few enough for the compiler to unroll their sum, and for the processor to read ahead in each.
_STREAMS = 8


def pooled_axes(values: tf.Tensor) -> tuple[int, ...]:
    return (1, 3) if values.shape.rank == 4 else (1,)


def length(values: tf.Tensor, axis: int) -> Any:
    known = values.shape[axis]
    return tf.shape(values, tf.int64)[axis] if known is None else known


def total(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, pooled_axes(values), keepdims=True)


def direct(terms: Terms, *inputs: tf.Tensor | None) -> Pair:
    first, second = terms(*inputs)
    return total(first), total(second)


def in_streams(terms: Terms, *inputs: tf.Tensor | None) -> Pair:
    """For XLA on a CPU, which would read the inputs once for each sum, and write out the terms.

    One reduction of both sums reads them once, but is vectorized only over a short axis. So it
    adds up a few equal runs of rows, and ordinary sums finish the rest.
    """
    rows = length(inputs[0], 1)
    each = rows // _STREAMS

    def terms_of(part: slice) -> Pair:
        return terms(*(None if values is None else values[:, part] for values in inputs))

    def add_runs(*pair: tf.Tensor) -> list[tf.Tensor]:
        batches, _, *inner = (length(pair[0], axis) for axis in range(pair[0].shape.rank))
        first, second = (tf.reshape(term, [batches, _STREAMS, each, *inner]) for term in pair)
        return [total(partial) for partial in _compat.sum_both(first, second, axis=1)]

    if not tf.is_tensor(rows) and rows % _STREAMS == 0:
        first, second = add_runs(*terms(*inputs))
        return first, second
    first, second = add_runs(*terms_of(slice(each * _STREAMS)))
    rest = terms_of(slice(each * _STREAMS, None))
    return first + total(rest[0]), second + total(rest[1])


def with_squares(values: tf.Tensor) -> Pair:
    """The sums of the values and of their squares, for TensorFlow's own kernels.

    Those add row by row and lose 1e-4 in a long batch, so float64 finishes short sums. A norm
    squares the values without writing them out.
    """
    batches, rows, channels, *columns = values.shape
    if columns:
        sums, norms = (add(values, 3, keepdims=True) for add in _ADDERS)
    elif rows is not None and rows <= _BLOCK:
        return total(values), total(tf.square(values))
    elif batches != 1 or (rows is not None and rows * channels <= _BLOCK**2):
        sums = norms = values
    else:
        # Slices of the first axis are not copied.
        flat = tf.reshape(values, [-1, channels])
        each = length(flat, 0) // _BLOCK
        most, rest = flat[: each * _BLOCK], flat[each * _BLOCK :]
        blocks = tf.reshape(most, [_BLOCK, each, channels])
        sums, norms = (tf.concat([add(blocks, 0), rest], 0)[None] for add in _ADDERS)
    first, second = total(tf.cast(sums, tf.float64)), total(tf.square(tf.cast(norms, tf.float64)))
    return tf.cast(first, values.dtype), tf.cast(second, values.dtype)
