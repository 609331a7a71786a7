"""What Keras attaches to tensors, and how it lays out a batch."""

from typing import Any

import tensorflow as tf

from keras_syncbn._compat.selection import Nest


def mask_of(tensor: object) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def marks_of(tensor: object) -> dict[str, tf.Tensor]:
    """Returns the mask and the logits that a loss may read from a model's output, by name."""
    marks = {
        "_keras_mask": mask_of(tensor),
        "_keras_logits": getattr(tensor, "_keras_logits", None),
    }
    return {name: mark for name, mark in marks.items() if mark is not None}


def set_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> None:
    tensor._keras_mask = mask


def set_marks(tensor: tf.Tensor, marks: dict[str, tf.Tensor]) -> None:
    for name, mark in marks.items():
        setattr(tensor, name, mark)


def count_rows(structure: Nest, default: tf.Tensor | float) -> tf.Tensor:
    """Returns the length of the first tensor in the structure that has one, in float32."""
    for tensor in filter(tf.is_tensor, tf.nest.flatten(structure)):
        if tensor.shape.rank != 0:
            return tf.cast(tf.shape(tensor)[0], tf.float32)
    return tf.convert_to_tensor(default)


def targets_of(data: Nest) -> list[Any]:
    """Returns the tensors among a batch's targets."""
    return list(filter(tf.is_tensor, tf.nest.flatten(data[1:2] if isinstance(data, tuple) else ())))


def rows_of_batch(data: Nest) -> tf.Tensor:
    """A loss averages over the rows of the targets. Those of an input may be edges or points."""
    return count_rows((targets_of(data), data), default=1.0)


def with_nones(batch: Nest) -> Nest:
    """Puts None back wherever Keras 3 has made an empty `Optional` of it."""
    if not any(isinstance(part, tf.experimental.Optional) for part in tf.nest.flatten(batch)):
        return batch
    return tf.nest.map_structure(
        lambda part: None if isinstance(part, tf.experimental.Optional) else part, batch
    )


def owning_their_memory(batch: Nest) -> Nest:
    """Returns copies of a replica's tensors if they are on a CPU, and are being traced.

    A generator's batch may lie in the user's own array, and a replica's rows are a slice of it.
    TensorFlow takes such a slice for its own, and would write the results of an op over it.
    """
    if tf.executing_eagerly() or "CPU" not in tf.no_op().device:
        return batch

    def copied(part: Any) -> Any:
        kind = part.dtype if isinstance(part, tf.Tensor) else tf.string
        is_numeric = kind.is_floating or kind.is_complex or kind.is_integer or kind.is_bool
        return tf.raw_ops.DeepCopy(x=part) if is_numeric else part

    return tf.nest.map_structure(copied, batch, expand_composites=True)
