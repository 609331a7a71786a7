"""Brings an input of any rank and axis, and its mask, into the shape that `passes` describes."""

import math
from typing import TypeAlias

import numpy as np
import tensorflow as tf

Size: TypeAlias = int | tf.Tensor


def check_mask(mask: tf.Tensor, inputs: tf.Tensor, axis: int) -> None:
    """Raises unless the mask can be broadcast to the input without its channel axis."""
    expected = _without(inputs.shape.as_list(), axis)
    given = mask.shape.as_list()
    if len(given) > len(expected) or any(
        size not in (None, 1) and full not in (None, size) for size, full in zip(given, expected)
    ):
        raise ValueError(
            f"`mask` must have the input's shape without the channel axis, {tuple(expected)}. It "
            f"may leave out trailing axes or have size 1 on some. Received: a mask of shape "
            f"{tuple(given)} for an input of shape {tuple(inputs.shape)}."
        )


def check_not_keras_mask(
    mask: tf.Tensor, carried: tf.Tensor | None, inputs: tf.Tensor, axis: int
) -> None:
    """Raises if the mask is one that the input carries, and it runs along the channels.

    Keras's own masks always lack the last axis, whichever axis has the channels.
    """
    is_carried = carried is not None and carried.shape.is_compatible_with(mask.shape)
    if is_carried and axis < mask.shape.rank and axis != inputs.shape.rank - 1:
        raise ValueError(
            f"The input carries a Keras mask, as from `Masking`, which runs along the channel "
            f"`axis`={axis}. So each channel would have other values. Put the channels last and "
            "use axis=-1, or remove the mask from the input and pass one without that axis."
        )


class Layout:
    """Views an input as (virtual batches, rows, channels[, columns]), which copies nothing.

    Only a last virtual batch that is short is padded, and the padding is masked. With
    `channels_first`, an input whose channels are last is transposed before it is viewed so.
    """

    def __init__(
        self,
        inputs: tf.Tensor,
        axis: int,
        virtual_batch_size: int | None = None,
        channels_first: bool = False,
    ) -> None:
        self._static_shape = inputs.shape
        self._settings = axis, virtual_batch_size, channels_first
        self._order = [0, axis, *range(1, axis)] if channels_first else None
        self._shape = inputs.shape.as_list()
        if None in self._shape:
            dynamic = tf.shape(inputs)
            self._shape = [dynamic[i] if n is None else n for i, n in enumerate(self._shape)]
        if self._order:
            self._shape, axis = [self._shape[place] for place in self._order], 1
        self._axis = axis
        self._padding: Size | None = None
        if virtual_batch_size is None:
            self._leading = [1, _product(self._shape[:axis])]
        else:
            batch = self._shape[0]
            batches = (batch + virtual_batch_size - 1) // virtual_batch_size
            self._leading = [batches, virtual_batch_size * _product(self._shape[1:axis])]
            if tf.is_tensor(batch) or batch % virtual_batch_size:
                self._padding = batches * virtual_batch_size - batch
        trailing = self._shape[axis + 1 :]
        self._columns = [_product(trailing)] if trailing else []

    def for_gradient(self, gradient: tf.Tensor) -> "Layout":
        """Returns the same layout for the output's gradient.

        It reads the sizes from that gradient, as XLA cannot take them from a loop's forward pass.
        """
        gradient.set_shape(self._static_shape)
        return Layout(gradient, *self._settings)

    def fold(self, inputs: tf.Tensor) -> tf.Tensor:
        """Returns the input in the shape that the kernels take."""
        if self._order:
            inputs = tf.transpose(inputs, self._order)
        return self._fold(inputs, self._shape[self._axis])

    def fold_mask(self, mask: tf.Tensor | None) -> tf.Tensor | None:
        """Returns the mask in that shape, with one channel. It also hides any padding."""
        if mask is None and self._padding is None:
            return None
        shape = _without(self._shape, self._axis)
        given = tf.constant(True) if mask is None else tf.cast(mask, tf.bool)
        given = given[(..., *[None] * (len(shape) - given.shape.rank))]
        return self._fold(tf.broadcast_to(given, shape, name="mask_to_input_shape"), 1)

    def unfold(self, outputs: tf.Tensor) -> tf.Tensor:
        """Returns a kernel's output in the shape of the input."""
        if self._padding is None:
            outputs = tf.reshape(outputs, self._shape)
        else:
            batch, *rest = self._shape
            outputs = tf.reshape(outputs, [batch + self._padding, *rest])[:batch]
        if self._order:
            outputs = tf.transpose(outputs, np.argsort(self._order).tolist())
        outputs.set_shape(self._static_shape)
        return outputs

    def keep_channels_first(self, outputs: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        """Adds zeros to the outputs, so that Grappler keeps the following ops channels-first.

        Grappler passes that layout on only from an op that it has moved there itself, and a
        `BiasAdd` is the cheapest such op. Its bias is `beta - beta`, because Grappler would remove
        the addition of a constant zero.
        """
        if not self._order:
            return outputs
        return tf.nn.bias_add(outputs, tf.cast(beta - beta, outputs.dtype))

    def _fold(self, values: tf.Tensor, channels: int) -> tf.Tensor:
        if self._padding is not None:
            values = tf.pad(values, [[0, self._padding]] + [[0, 0]] * (values.shape.rank - 1))
        return tf.reshape(values, [*self._leading, channels, *self._columns])


def _product(sizes: list[Size]) -> Size:
    fixed = math.prod(size for size in sizes if not tf.is_tensor(size))
    return math.prod(filter(tf.is_tensor, sizes), start=fixed)


def _without(shape: list[Size], axis: int) -> list[Size]:
    return shape[:axis] + shape[axis + 1 :]
