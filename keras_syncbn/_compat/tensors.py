"""What Keras attaches to tensors."""

from typing import Any

import tensorflow as tf


def mask_of(tensor: Any) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def marks_of(tensor: Any) -> dict[str, tf.Tensor]:
    """Returns the mask and the logits that a loss may read from a model's output, by name."""
    marks = {
        "_keras_mask": mask_of(tensor),
        "_keras_logits": getattr(tensor, "_keras_logits", None),
    }
    return {name: mark for name, mark in marks.items() if mark is not None}
