"""The channels of several layers side by side, so that the op count does not grow with depth."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat


@dataclasses.dataclass(frozen=True)
class Channels:
    """Joins and splits tensors whose last axis is the channels, one tensor for each layer."""

    sizes: tuple[int, ...]

    def repeat(self, values: Iterable[Any]) -> np.ndarray:
        """Turns a value for each layer into a value for each channel."""
        return np.repeat(list(values), self.sizes)

    def layer_of_each(self) -> tf.Tensor:
        """Returns for each channel the place of its layer."""
        return tf.constant(self.repeat(range(len(self.sizes))), tf.int32)

    def join(self, tensors: Sequence[Any]) -> tf.Tensor:
        """Joins tensors or variables, in float64."""
        dtype = _widest(tensors)
        parts = [tf.cast(tf.convert_to_tensor(tensor), dtype) for tensor in tensors]
        return tf.cast(tf.concat(parts, -1), tf.float64)

    def assign(self, variables: Sequence[tf.Variable], joined: tf.Tensor) -> None:
        """Gives each layer's variable its part of `joined`, on the calling replica."""
        parts = tf.split(tf.cast(joined, _widest(variables)), list(self.sizes), -1)
        for variable, part in zip(variables, parts):
            _compat.assign_quietly(variable, tf.cast(part, variable.dtype), read_value=False)

    def all_in_layer(self, holds: tf.Tensor) -> tf.Tensor:
        """Tells each channel whether the condition holds in all channels of its layer."""
        if len(self.sizes) == 1:
            return tf.reduce_all(holds, keepdims=True)
        layer = self.layer_of_each()
        least = tf.math.unsorted_segment_min(tf.cast(holds, tf.float32), layer, len(self.sizes))
        return tf.gather(least, layer) > 0

    def sum_by_layer(self, rows: tf.Tensor) -> tf.Tensor:
        """Returns for each layer the sum of all rows over its channels."""
        layer = self.layer_of_each()
        return tf.math.unsorted_segment_sum(tf.reduce_sum(rows, 0), layer, len(self.sizes))

    def first_in_layer(self, values: tf.Tensor) -> tf.Tensor:
        """Gives each channel the value of its layer's first channel."""
        return tf.gather(values, self.repeat(np.cumsum([0, *self.sizes[:-1]])).astype(np.int32))


def _widest(tensors: Sequence[Any]) -> tf.DType:
    return max((tensor.dtype for tensor in tensors), key=lambda dtype: dtype.size)
