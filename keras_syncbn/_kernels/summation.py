"""Ways to take per-channel sums that are good to rounding. `passes` describes the shapes.

Where two sums are taken together, `terms` makes both summands from any rows of the inputs.
"""

from collections.abc import Callable

import tensorflow as tf

from keras_syncbn._compat import tf_internals

Pair = tuple[tf.Tensor, tf.Tensor]
Terms = Callable[..., Pair]

# Plain ops add this many rows in the values' own type.
_BLOCK = 64
# The compiler unrolls a sum of this many runs, and the processor can read ahead in each of them.
_RUNS = 8


def pooled_axes(values: tf.Tensor) -> tuple[int, ...]:
    return (1, 3) if values.shape.rank == 4 else (1,)


def length(values: tf.Tensor, axis: int) -> int | tf.Tensor:
    """An unknown length is int32, because TensorFlow keeps only that type on the host."""
    known = values.shape[axis]
    return tf.shape(values)[axis] if known is None else known


def total(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(values, pooled_axes(values), keepdims=True)


def one_by_one(terms: Terms, *inputs: tf.Tensor | None) -> Pair:
    """Takes two sums, each as a reduction of its own."""
    first, second = terms(*inputs)
    return total(first), total(second)


def in_one_read(terms: Terms, *inputs: tf.Tensor | None) -> Pair:
    """Takes two sums for XLA on a CPU, which would read the inputs twice and write out the terms.

    One reduction of both sums reads them once, but is vectorized only over a short axis. So it
    adds up a few equal runs of rows, and ordinary sums finish the rest.
    """
    rows = length(inputs[0], 1)
    each = rows // _RUNS

    def terms_of(part: slice) -> Pair:
        return terms(*(None if values is None else values[:, part] for values in inputs))

    def add_runs(*pair: tf.Tensor) -> list[tf.Tensor]:
        batches, _, *inner = (length(pair[0], axis) for axis in range(pair[0].shape.rank))
        first, second = (tf.reshape(term, [batches, _RUNS, each, *inner]) for term in pair)
        return [total(partial) for partial in tf_internals.sum_both(first, second, axis=1)]

    if not tf.is_tensor(rows) and rows % _RUNS == 0:
        first, second = add_runs(*terms(*inputs))
        return first, second
    first, second = add_runs(*terms_of(slice(each * _RUNS)))
    rest = terms_of(slice(each * _RUNS, None))
    return first + total(rest[0]), second + total(rest[1])


def precise_total(values: tf.Tensor, squared: bool = False) -> tf.Tensor:
    """Sums the values, or their squares, with TensorFlow's own kernels.

    Those add row by row and lose 1e-4 in a long batch, so float64 finishes short sums. A norm
    squares the values without writing them out.
    """
    add = tf.math.reduce_euclidean_norm if squared else tf.reduce_sum
    batches, rows, channels, *columns = values.shape
    if columns:
        partial = add(values, 3, keepdims=True)
    elif rows is not None and rows <= _BLOCK:
        return total(tf.square(values) if squared else values)
    elif batches != 1 or (rows is not None and rows * channels <= _BLOCK**2):
        partial = values
    else:
        # Slices of the first axis are not copied.
        flat = tf.reshape(values, [-1, channels])
        each = length(flat, 0) // _BLOCK
        most, rest = flat[: each * _BLOCK], flat[each * _BLOCK :]
        partial = tf.concat([add(tf.reshape(most, [_BLOCK, each, channels]), 0), rest], 0)[None]
    wide = tf.cast(partial, tf.float64)
    return tf.cast(total(tf.square(wide) if squared else wide), values.dtype)
