"""Puts views that a step has stacked along the rows in the order that one device would have.

One device has all rows of the first view, and then all of the second. Joining the rows of replicas
or pieces makes the views alternate, and a loss that splits them would pair the wrong rows. So each
row takes the number of its view along, and the joined rows are sorted by that.
"""

import dataclasses

import tensorflow as tf

from keras_syncbn import _rows, _step, _warnings
from keras_syncbn._compat import Nest, graphs
from keras_syncbn._losses.across_pieces import taken_apart
from keras_syncbn._losses.calls import Arguments, Loss, LossCall, name_of

# A stack may consist of stacks, as with crops of two sizes.
_DEEPEST = 2


def in_order(call: LossCall) -> LossCall:
    """Returns a call whose arguments may be joined with those of other replicas and pieces."""
    y_true, y_pred, weights = call.arguments
    dense = [t for t in tf.nest.flatten((y_pred, y_true)) if isinstance(t, tf.Tensor)]
    with_rows = list(filter(_rows.has_rows, dense))
    if tf.executing_eagerly():
        _warn_if_maybe_stacked(call, with_rows)
        return call
    if (stacked := next((t for t in with_rows if _stacked_parts(t)), None)) is None:
        return call

    def method(loss: Loss, numbered: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
        y_true, views = numbered
        order = tf.argsort(views * tf.size(views) + tf.range(tf.size(views)))
        tensors, pack = taken_apart(Arguments(y_true, y_pred, sample_weight))
        y_true, y_pred, sample_weight = pack([_reordered(each, order) for each in tensors])
        value = call.method(loss, y_true, y_pred, sample_weight=sample_weight)
        return _reordered(value, tf.argsort(order))

    arguments = Arguments((y_true, _view_of_each_row(stacked)), y_pred, weights)
    return dataclasses.replace(call, arguments=arguments, method=method)


def _reordered(part: Nest, order: tf.Tensor) -> Nest:
    # Along the first axis, the gradient would be sparse.
    return tf.gather(part[None], order, axis=1)[0] if _rows.has_rows(part) else part


def _view_of_each_row(tensor: tf.Tensor) -> tf.Tensor:
    rows = tf.shape(tensor)[0]
    views = tf.searchsorted(tf.cumsum(_sizes_of_views(tensor)), tf.range(rows), side="right")
    if (size := _step.current().size) is None:
        return views
    # A step that cuts its rows and joins them again has only one view.
    return views * tf.cast(tf.cast(rows, size.rows_of_batch.dtype) != size.rows_of_batch, tf.int32)


def _sizes_of_views(tensor: tf.Tensor, depth: int = _DEEPEST) -> tf.Tensor:
    """If the tensor has other rows than the stack behind it, its first view has all of them."""
    rows = tf.shape(tensor)[:1]
    if not depth or not (parts := _stacked_parts(tensor)):
        return rows
    sizes = tf.concat([_sizes_of_views(part, depth - 1) for part in parts], 0)
    as_one = tf.concat([rows, tf.zeros_like(sizes[1:])], 0)
    return tf.where(tf.reduce_sum(sizes) == rows[0], sizes, as_one)


def _stacked_parts(tensor: tf.Tensor) -> list[tf.Tensor]:
    """Returns what the nearest op behind this tensor has stacked along the rows, if any has."""
    waiting, seen = [tensor] if tf.is_symbolic_tensor(tensor) else [], set()
    while waiting:
        operation = (latest := waiting.pop()).op
        is_shape = latest.dtype.is_integer and latest.shape.rank in (0, 1)
        if operation in seen or is_shape:
            continue
        seen.add(operation)
        if (parts := _stacked_by(operation)) and graphs.may_read_data(latest, []):
            return parts
        waiting += reversed(_inputs_in_same_order(operation))
    return []


def _stacked_by(operation: tf.Operation) -> list[tf.Tensor]:
    if operation.type == "ConcatV2" and _is_first_axis(operation.inputs[-1], operation.outputs[0]):
        return list(operation.inputs)[:-1]
    if operation.type == "Tile":
        times = tf.get_static_value(operation.inputs[1])
        return [operation.inputs[0]] * int(times[0]) if times is not None and times[0] > 1 else []
    if operation.type == "Reshape" and (source := operation.inputs[0].op).type == "Pack":
        return list(source.inputs) if source.get_attr("axis") == 0 else []
    return []


def _inputs_in_same_order(operation: tf.Operation) -> list[tf.Tensor]:
    """Leaves out the input whose rows this op may put in another order."""
    inputs = list(operation.inputs)
    if operation.type == "GatherV2" and _is_first_axis(inputs[2], inputs[0]):
        return inputs[1:]
    if operation.type == "Reshape" and inputs[0].op.type == "Transpose":
        axes = tf.get_static_value(inputs[0].op.inputs[1])
        return inputs if axes is not None and axes[0] == 0 else []
    return inputs


def _is_first_axis(axis: tf.Tensor, of: tf.Tensor) -> bool:
    return tf.get_static_value(axis) in (0, -(of.shape.rank or 0))


def _warn_if_maybe_stacked(call: LossCall, tensors: list[tf.Tensor]) -> None:
    """An eager tensor does not tell how it was made."""
    size = _step.current().size
    rows = int(size.rows_of_batch) if size else 0
    if rows and any(len(each) > rows and not len(each) % rows for each in tensors):
        _warnings.warn(
            f"The loss '{name_of(call.loss)}' gets several rows for each of the batch's. If they "
            "are views that you have stacked, it pairs them wrongly, as an eager step cannot see "
            "their order. Drop `run_eagerly`, or put the views of a row along another axis."
        )
