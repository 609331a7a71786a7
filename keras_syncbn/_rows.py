"""Counts, cuts and joins the rows of a batch, whose tensors may be dense, ragged or sparse.

A scalar and None have no rows. They stay as they are.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_syncbn._compat import Nest, tf_internals


def has_rows(part: object) -> bool:
    return tf.is_tensor(part) and part.shape.rank != 0  # type: ignore[attr-defined]


def known_counts(batch: Nest) -> set[int]:
    """Returns the numbers of rows that the eager tensors of a batch have."""
    return {int(part.shape[0]) for part in filter(has_rows, tf.nest.flatten(batch))}


def known_count(batch: Nest) -> int | None:
    """Returns the rows of a batch's first tensor, if they are known while tracing."""
    shapes = (part.shape for part in tf.nest.flatten(batch) if tf.is_tensor(part))
    return next((shape[0] for shape in shapes if shape.rank), None)


def between(batch: Nest, start: tf.Tensor | int, end: tf.Tensor | int) -> Nest:
    """Returns the rows from `start` up to `end`, or as many of them as there are."""

    def cut(part: Any) -> Any:
        if isinstance(part, tf.Tensor) and has_rows(part):
            # Python's slicing takes ten times as long, which shows with small pieces.
            return tf.raw_ops.StridedSlice(input=part, begin=[start], end=[end], strides=[1])
        if not isinstance(part, tf.SparseTensor):
            return part[start:end] if has_rows(part) else part
        first = tf.one_hot(0, part.shape.rank, dtype=tf.int64)
        size = part.dense_shape * (1 - first) + first * tf.cast(end - start, tf.int64)
        taken = tf.sparse.slice(part, first * tf.cast(start, tf.int64), size)
        taken.set_shape([None, *part.shape[1:]])
        return taken

    return tf.nest.map_structure(cut, batch)


def joined(batches: Sequence[Nest], pads: bool = False) -> Nest:
    """Returns one batch with the rows of these eager ones, perhaps padded with zeros to fit."""

    def join(*parts: Any) -> Any:
        if len(parts) == 1 or not has_rows(parts[0]):
            return parts[0]
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
        if isinstance(parts[0], tf.RaggedTensor) or not pads:
            return tf.concat(parts, 0)
        longest = list(map(max, zip(*(part.shape for part in parts))))
        return tf.concat([_padded(part, longest[1:]) for part in parts], 0)

    return tf.nest.map_structure(join, *batches)


def _padded(part: tf.Tensor, sizes: list[int]) -> tf.Tensor:
    paddings = [(0, size - own) for size, own in zip(sizes, part.shape[1:])]
    return tf.pad(part, [(0, 0), *paddings], constant_values=tf.zeros((), part.dtype))


def with_any_rows(spec: Nest) -> Nest:
    """Returns the specs of a batch, distributed or not, with their numbers of rows left open."""
    return tf_internals.map_shard_specs(tf_internals.with_open_rows, spec)
