"""Finds the ops of a traced step that stack several views of the batch along the rows."""

from collections.abc import Iterator

import tensorflow as tf

from keras_syncbn import _step
from keras_syncbn._compat import graphs


def behind(tensor: tf.Tensor) -> Iterator[tf.Tensor]:
    """Yields the stacks that a tensor comes from, the nearest first.

    Rows that are gathered count as a stack of their own, and so does the output of an inner
    function that makes one. No length decides what counts, so that all pieces agree.
    """
    waiting, seen = [(tensor, False)] if tf.is_symbolic_tensor(tensor) else [], set()
    while waiting:
        latest, is_turned = waiting.pop()
        operation, inputs = latest.op, list(latest.op.inputs)
        if latest.name in seen or (latest.dtype.is_integer and latest.shape.rank in (0, 1)):
            continue  # The latter is most likely a shape.
        seen.add(latest.name)
        if gathers_rows(operation):
            if graphs.may_read_data(inputs.pop(0), []):
                yield latest
        elif _is_stack(latest, is_turned) and graphs.may_read_data(latest, []):
            yield latest
        if _interleaves(operation):
            continue
        # Time steps come first for a while in some layers, which then turn the rows back.
        if _moves_first_axis(operation):
            is_turned = _may_have_views_first(inputs[0])
        elif _adds_first_axis(operation):
            is_turned = False
        waiting += [(each, is_turned) for each in reversed(inputs)]


def has_stack(tensor: tf.Tensor) -> bool:
    """Whether any op behind a tensor stacks rows, and does not merely gather them."""
    return any(
        not gathers_rows(stack.op) or has_stack(stack.op.inputs[0]) for stack in behind(tensor)
    )


def flattenings_behind(tensor: tf.Tensor) -> list[tf.Operation]:
    """Returns the reshapes that may have made several rows of each, as of its positions."""
    return [
        operation
        for operation in graphs.ancestors([tensor.op])
        if operation.type == "Reshape"
        and (source := operation.inputs[0]).shape.rank not in (0, 1)
        and operation.outputs[0].shape.rank != 0
        and (not source.shape[0] or source.shape[0] != operation.outputs[0].shape[0])
        and not has_views_first(source)
        and not _is_spread(source)
    ]


def _is_spread(tensor: tf.Tensor) -> bool:
    """Whether a first axis has grown from a length of 1 before the rows, as in a broadcast."""
    rows = _step.current().known_rows
    return tensor.shape[0] != 1 and any(
        each.shape.rank and each.shape[0] == 1 and rows in each.shape[1:3]
        for each in _maker_of_first_axis(tensor).inputs
    )


def _is_stack(tensor: tf.Tensor, is_turned: bool) -> bool:
    operation = tensor.op
    if operation.type == "ConcatV2":
        return _is_first_axis(operation.inputs[-1], tensor)
    if operation.type == "Tile":
        times = tf.get_static_value(operation.inputs[1])
        return times is not None and any(times[:1] > 1)
    if operation.type == "Reshape":
        return not is_turned and _may_have_views_first(operation.inputs[0])
    if _adds_first_axis(operation):
        return not is_turned and (tensor.shape.rank or 0) > 1
    return any(map(has_stack, graphs.outputs_inside(tensor)))


def _may_have_views_first(tensor: tf.Tensor) -> bool:
    """Whether `tf.stack`, a loop or a transpose has put another axis before the first."""
    operation = _maker_of_first_axis(tensor)
    if _moves_first_axis(operation):
        return not _interleaves(operation) and not _may_have_views_first(operation.inputs[0])
    return _adds_first_axis(operation)


def has_views_first(tensor: tf.Tensor) -> bool:
    """Whether the shape bears that out, as a loop over the rows stacks those and not views."""
    if (tensor.shape.rank or 0) < 2 or not _may_have_views_first(tensor):
        return False
    rows, (first, second) = _step.current().known_rows, tensor.shape.as_list()[:2]
    if _maker_of_first_axis(tensor).type == "TensorListStack":
        return second == rows != first
    if first in (None, rows):
        return second in (None, rows)
    return not (rows and second and second % rows)


def _maker_of_first_axis(tensor: tf.Tensor) -> tf.Operation:
    """Goes back through the ops that leave the first two axes as they are."""
    while (operation := tensor.op).inputs and not _moves_first_axis(operation):
        earlier = operation.inputs[0]
        # `tf.tensordot` merges the leading axes for its product, and then takes them apart.
        if operation.type == "Reshape" and earlier.op.type == "MatMul":
            merged = earlier.op.inputs[0]
            earlier = merged.op.inputs[0] if merged.op.type == "Reshape" else earlier
        if earlier.shape.rank != tensor.shape.rank or earlier.shape[:2] != tensor.shape[:2]:
            break
        tensor = earlier
    return operation


def gathers_rows(operation: tf.Operation) -> bool:
    if operation.type == "GatherV2" and not operation.get_attr("batch_dims"):
        return _is_first_axis(operation.inputs[2], operation.inputs[0])
    return operation.type == "GatherNd"


def _interleaves(operation: tf.Operation) -> bool:
    """Whether this puts a row's views side by side, after a reshape has cut a stack into views."""
    if not _moves_first_axis(operation):
        return False
    if (cut := _maker_of_first_axis(operation.inputs[0])).type != "Reshape":
        return False
    before, after = cut.inputs[0].shape, cut.outputs[0].shape
    has_new_axis = (after.rank or 0) > (before.rank or 0)
    is_cut = has_new_axis and (before[:1] != after[:1] or after[1:2] == [1])
    return is_cut and any(reader.type == "Reshape" for reader in operation.outputs[0].consumers())


def _adds_first_axis(operation: tf.Operation) -> bool:
    is_packed = operation.type == "Pack" and operation.get_attr("axis") == 0
    return is_packed or operation.type == "TensorListStack"


def _moves_first_axis(operation: tf.Operation) -> bool:
    if operation.type == "Einsum":
        given, result = operation.get_attr("equation").decode().split("->")
        return bool(result) and all(each[:1] != result[0] for each in given.split(","))
    if operation.type != "Transpose":
        return False
    axes = tf.get_static_value(operation.inputs[1])
    return axes is None or any(axes[:1] != 0)


def _is_first_axis(axis: tf.Tensor, of: tf.Tensor) -> bool:
    return tf.get_static_value(axis) in (0, -(of.shape.rank or 0))
