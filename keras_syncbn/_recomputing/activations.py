"""Finds in a traced step which activations the backward pass reads, and what they cost."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_syncbn._compat import graphs
from keras_syncbn._recomputing import selections

# The output of these ops shares the memory of their input. `IdentityN` does so for each of them.
_VIEWS = {
    "EnsureShape",
    "ExpandDims",
    "Identity",
    "IdentityN",
    "Reshape",
    "Squeeze",
    "StopGradient",
}
# These need no values, and run as soon as their input is there.
_SHAPE_READERS = {"Rank", "Shape", "ShapeN", "Size"}
# These may give more unknown axes than they take, as the scores of attention have.
_MULTIPLYING = re.compile("MatMul|Einsum")
# A size that is unknown while tracing is taken to be this.
USUAL_SIZE = 32
# A result that is this many times smaller than its input is kept, as a layer's moments are.
_REDUCTION = 16


def viewed(tensor: tf.Tensor) -> tf.Tensor | None:
    """Returns the tensor whose memory this one shares, or None if it has its own."""
    if tensor.op.type not in _VIEWS:
        return None
    return tensor.op.inputs[tensor.value_index]


def storage(tensor: tf.Tensor) -> tf.Tensor:
    while (source := viewed(tensor)) is not None:
        tensor = source
    return tensor


def value_inputs(operation: tf.Operation) -> Iterator[tuple[int, tf.Tensor]]:
    """Yields the inputs whose values an op needs, with their places.

    `tf.custom_gradient` passes all its arguments through an `IdentityN`, where nothing reads them.
    """
    for index, tensor in enumerate(operation.inputs):
        unread = operation.type == "IdentityN" and not operation.outputs[index].consumers()
        if not unread and operation.type not in _SHAPE_READERS:
            yield index, getattr(tensor, "syncbn_captured", tensor)


@dataclasses.dataclass
class Activation:
    """A result of the forward pass that has memory of its own, and that can be computed again."""

    made_at: int  # the place of its op in the forward pass
    size: float  # in bytes
    last_read: int  # the last place in the forward pass that reads it
    needed: bool = False  # whether the backward pass reads it
    # A concatenation is never kept, as its parts take no more room and may be shared with others.
    parts: list[tf.Tensor] | None = None


class ForwardPass:
    """The ops of a forward pass, and their activations."""

    def __init__(self, operations: list[tf.Operation], later: list[tf.Operation]) -> None:
        self.operations = operations
        self.places = {operation: place for place, operation in enumerate(operations)}
        self.activations: dict[Any, Activation] = {}
        self._values: dict[str, float] = {}
        for place, operation in enumerate(operations):
            self._add(place, operation)
        for operation in later:
            # A view that nothing reads needs nothing.
            if operation.type in _VIEWS and not any(t.consumers() for t in operation.outputs):
                continue
            for _, tensor in value_inputs(operation):
                if activation := self.activation_of(tensor):
                    activation.needed = True

    def activation_of(self, tensor: tf.Tensor) -> Activation | None:
        return self.activations.get(storage(tensor).ref())

    def _add(self, place: int, operation: tf.Operation) -> None:
        inputs = [tensor for _, tensor in value_inputs(operation) if _is_numeric(tensor)]
        largest = max(map(self._count, inputs), default=0)
        for output in filter(_is_numeric, operation.outputs):
            self._values[output.name] = self._estimate(output)
        if operation.type in _VIEWS:
            return
        if selections.selects_inside(operation):
            # Its gradient compares out of our reach, so all that it reads stays as it was.
            for tensor in inputs:
                self.activations.pop(storage(tensor).ref(), None)
            return
        self._note_reads(place, inputs)
        # Whatever reads or changes state, draws from a generator or communicates is never repeated.
        repeatable = (
            bool(inputs)
            and not graphs.is_stateful(operation)
            and all(map(_is_numeric, operation.outputs))
        )
        for output in operation.outputs if repeatable else ():
            if not output.dtype.is_integer and self._count(output) * _REDUCTION > largest:
                self.activations[output.ref()] = Activation(
                    place, self.size_of(output), place, parts=self._parts_of(operation)
                )

    def _note_reads(self, place: int, tensors: list[tf.Tensor]) -> None:
        for activation in filter(None, map(self.activation_of, tensors)):
            activation.last_read = place
            if activation.parts:  # It counts as made where it is last read.
                activation.made_at = place
                self._note_reads(place, activation.parts)

    def _parts_of(self, operation: tf.Operation) -> list[tf.Tensor] | None:
        """Returns what a concatenation joins, with the parts of earlier ones in their place."""
        if (axis := _axis_of(operation)) is None:
            return None
        parts: list[tf.Tensor] = []
        for given in operation.inputs[:-1]:
            earlier = self.activations.get(given.ref())
            parts += (earlier and _axis_of(given.op) == axis and earlier.parts) or [given]
        return parts

    def sources_of(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        """Returns the inputs from which a tensor is computed again."""
        if tensor.op.type == "IdentityN":
            return [tensor.op.inputs[tensor.value_index]]
        activation = self.activations.get(tensor.ref())
        if activation and activation.parts:
            return [*activation.parts, tensor.op.inputs[-1]]
        return list(tensor.op.inputs)

    def size_of(self, tensor: tf.Tensor) -> float:
        return self._count(tensor) * tensor.dtype.size

    def _count(self, tensor: tf.Tensor) -> float:
        if estimate := self._values.get(tensor.name):
            return estimate
        return usual_count(tensor)

    def _estimate(self, tensor: tf.Tensor) -> float:
        """Estimates the number of values. Sizes that are unknown are those of the largest input."""
        sources = [t for _, t in value_inputs(tensor.op) if _is_numeric(t) and _unknown_axes(t)]
        if not _unknown_axes(tensor) or not sources:
            return self._count(tensor)
        if (source := viewed(tensor)) is not None:
            return self._count(source)
        source = max(sources, key=lambda t: self._count(t) / _known(t))
        further_axes = _unknown_axes(tensor) - _unknown_axes(source)
        if further_axes > 0 and not _MULTIPLYING.search(tensor.op.type):
            return self._count(source)  # The op has only lost track of sizes, as a gradient does.
        unknown = self._count(source) / _known(source) * USUAL_SIZE**further_axes
        if _unknown_axes(tensor) > 1 and "strides" in tensor.op.node_def.attr:
            stride = math.prod(tensor.op.get_attr("strides"))
            unknown *= stride if "Backprop" in tensor.op.type else 1 / stride
        return unknown * _known(tensor)


def _axis_of(operation: tf.Operation) -> int | None:
    """Returns the axis of a concatenation, and None for any other op."""
    if operation.type != "ConcatV2" or (rank := operation.outputs[0].shape.rank) is None:
        return None
    axis = tf.get_static_value(operation.inputs[-1])
    return None if axis is None else int(axis) % rank


def usual_count(tensor: tf.Tensor | tf.TensorSpec) -> float:
    return _known(tensor) * USUAL_SIZE ** _unknown_axes(tensor)


def _is_numeric(tensor: tf.Tensor) -> bool:
    return tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool


def _sizes(tensor: tf.Tensor | tf.TensorSpec) -> list[int | None]:
    """A view that has lost the size of its last axis, as in `tensordot`, has that of its source."""
    sizes = [None] if tensor.shape.rank is None else tensor.shape.as_list()
    if (
        isinstance(tensor, tf.Tensor)
        and sizes[1:]
        and sizes[-1] is None
        and viewed(tensor) is not None
    ):
        sizes[-1] = (_sizes(storage(tensor)) or [None])[-1]
    return sizes


def _known(tensor: tf.Tensor | tf.TensorSpec) -> int:
    return math.prod(size or 1 for size in _sizes(tensor))


def _unknown_axes(tensor: tf.Tensor | tf.TensorSpec) -> int:
    return _sizes(tensor).count(None)
