"""Puts views that a step has stacked along the rows in the order that one device would have.

One device has all rows of the first view, and then all of the second. Joining the rows of replicas
or pieces makes the views alternate, and a loss that splits them would pair the wrong rows. So each
row takes the number of its view along, and the joined rows are sorted by that.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from keras_syncbn import _rows, _step, _warnings
from keras_syncbn._compat import Nest, graphs, tf_internals
from keras_syncbn._losses.across_pieces import taken_apart
from keras_syncbn._losses.calls import Arguments, Loss, LossCall, name_of
from keras_syncbn._optimizer.alarm import assert_on_host

# This stands for the view of each row of a stack that holds rows which do not come from the data.
_SHARED = -1
_SHARED_ROWS = (
    "its arguments hold rows that every replica and piece has, such as prototypes or a queue, "
    "which would be repeated. Pass only the batch's rows, and join the others inside the loss"
)
_VIEWS_FIRST = "one of its arguments does not have the rows first. Stack the views with `axis=1`"


class Stack(NamedTuple):
    parts: list[tf.Tensor]
    has_shared_rows: bool


def in_order(call: LossCall, refuse: Callable[[str], str]) -> LossCall:
    """Returns a call whose arguments may be joined with those of other replicas and pieces.

    `refuse` makes an error's message of its cause.
    """
    if any(map(_has_views_first, tf.nest.flatten(call.arguments))):
        raise ValueError(refuse(_VIEWS_FIRST))
    y_true, y_pred, weights = call.arguments
    dense = [t for t in tf.nest.flatten((y_pred, y_true)) if isinstance(t, tf.Tensor)]
    with_rows = list(filter(_rows.has_rows, dense))
    if tf.executing_eagerly():
        _warn_if_maybe_stacked(call, with_rows)
        return call
    if not (stacks := [stack for each in with_rows for stack in _stacks_behind(each)]):
        return call

    def method(loss: Loss, numbered: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
        y_true, views = numbered
        if any(stack.has_shared_rows for stack in stacks) and not tf_internals.in_xla():
            is_own = tf.reduce_all(views != _SHARED)
            with tf.control_dependencies([assert_on_host(is_own, refuse(_SHARED_ROWS))]):
                views = tf.identity(views)
        order = tf.argsort(views * tf.size(views) + tf.range(tf.size(views)))
        tensors, pack = taken_apart(Arguments(y_true, y_pred, sample_weight))
        y_true, y_pred, sample_weight = pack([_reordered(each, order) for each in tensors])
        value = call.method(loss, y_true, y_pred, sample_weight=sample_weight)
        return _reordered(value, tf.argsort(order))

    arguments = Arguments((y_true, _view_of_each_row(with_rows[0], stacks)), y_pred, weights)
    return dataclasses.replace(call, arguments=arguments, method=method)


def _reordered(part: Nest, order: tf.Tensor) -> Nest:
    # Along the first axis, the gradient would be sparse.
    return tf.gather(part[None], order, axis=1)[0] if _rows.has_rows(part) else part


def _view_of_each_row(tensor: tf.Tensor, stacks: list[Stack]) -> tf.Tensor:
    """Which stack has made the rows shows only in their number. Of several, the nearest counts."""
    rows = tf.shape(tensor)[0]
    places, size = tf.range(rows), _step.current().size
    ends = [tf.cumsum(tf.concat(list(map(_sizes_of_views, s.parts)), 0)) for s in stacks]
    # A slice of a stack has some of its views, each of which has the rows of the batch.
    one_view = ends[-1][0] if size is None else tf.cast(size.rows_of_batch, tf.int32)
    one_view = tf.maximum(one_view, 1)
    views = tf.where((rows < ends[-1][-1]) & (rows % one_view == 0), places // one_view, 0)
    for must_be_all in (False, True):
        for stack, each in zip(reversed(stacks), reversed(ends)):
            # Each row may have become several, as when positions are flattened.
            times = 1 if must_be_all else rows // tf.maximum(each[-1], 1)
            found = tf.searchsorted(each * times, places, side="right")
            if stack.has_shared_rows:
                found = _SHARED if must_be_all else views
            views = tf.where(each[-1] * times == rows, found, views)
    # A step that cuts its rows and joins them again has only one view.
    return views if size is None else tf.where(rows == one_view, 0, views)


def _sizes_of_views(part: tf.Tensor) -> tf.Tensor:
    """A part of a stack may be a stack itself, as with crops of two sizes."""
    rows = tf.shape(part)[:1]
    if (inner := next(_stacks_behind(part), None)) is None:
        return rows
    sizes = tf.stack([tf.shape(each)[0] for each in inner.parts])
    as_one = tf.concat([rows, tf.zeros_like(sizes[1:])], 0)
    return tf.where(tf.reduce_sum(sizes) == rows[0], sizes, as_one)


def _stacks_behind(tensor: tf.Tensor) -> Iterator[Stack]:
    """Yields what the ops behind this tensor have stacked along the rows, the nearest first."""
    waiting, seen = [(tensor, False)] if tf.is_symbolic_tensor(tensor) else [], set()
    while waiting:
        latest, is_turned = waiting.pop()
        operation = latest.op
        if operation in seen or (latest.dtype.is_integer and latest.shape.rank in (0, 1)):
            continue  # The latter is most likely a shape.
        seen.add(operation)
        if (parts := _stacked_by(operation, is_turned)) and graphs.may_read_data(latest, []):
            is_joined = operation.type == "ConcatV2"
            yield Stack(parts, is_joined and not all(map(graphs.may_have_rows, parts)))
        is_turned |= _moves_first_axis(operation)
        waiting += [(each, is_turned) for each in reversed(_inputs_in_same_order(operation))]


def _stacked_by(operation: tf.Operation, is_turned: bool) -> list[tf.Tensor]:
    """A new first axis counts unless a transpose moves it later, as one for time steps is."""
    if operation.type == "ConcatV2" and _is_first_axis(operation.inputs[-1], operation.outputs[0]):
        return list(operation.inputs)[:-1]
    if operation.type == "Tile":
        times = tf.get_static_value(operation.inputs[1])
        return [operation.inputs[0]] * int(times[0]) if times is not None and times[0] > 1 else []
    if _has_views_first(operation.outputs[0]) and not is_turned:
        return [tf.zeros(1)] * len(operation.inputs)
    return []


def _has_views_first(tensor: object) -> bool:
    """Whether `tf.stack` has made this tensor, and has put the rows on its second axis."""
    operation: Any = tensor.op if tf.is_symbolic_tensor(tensor) else None  # type: ignore[attr-defined]
    if not operation or operation.type != "Pack" or operation.get_attr("axis") != 0:
        return False
    # A loop over the rows stacks those, and not views.
    part, rows = operation.inputs[0].shape, _step.current().known_rows
    return bool(part.rank) and (len(operation.inputs) != rows or part[0] == rows)


def _inputs_in_same_order(operation: tf.Operation) -> list[tf.Tensor]:
    """Leaves out the input whose rows this op may put in another order."""
    inputs = list(operation.inputs)
    if operation.type == "GatherV2" and _is_first_axis(inputs[2], inputs[0]):
        return inputs[1:]
    # This interleaves the views, which have just been given an axis of their own.
    if _moves_first_axis(operation) and inputs[0].op.type == "Reshape":
        readers = operation.outputs[0].consumers()
        return [] if any(reader.type == "Reshape" for reader in readers) else inputs
    return inputs


def _moves_first_axis(operation: tf.Operation) -> bool:
    if operation.type != "Transpose":
        return False
    axes = tf.get_static_value(operation.inputs[1])
    return axes is None or axes[0] != 0


def _is_first_axis(axis: tf.Tensor, of: tf.Tensor) -> bool:
    return tf.get_static_value(axis) in (0, -(of.shape.rank or 0))


def _warn_if_maybe_stacked(call: LossCall, tensors: list[tf.Tensor]) -> None:
    """An eager tensor does not tell how it was made."""
    size = _step.current().size
    rows = int(size.rows_of_batch) if size else 0
    if rows and any(len(each) > rows for each in tensors):
        _warnings.warn(
            f"The loss '{name_of(call.loss)}' gets more rows than the batch has, and an eager step "
            "cannot see why. It pairs views that you have stacked wrongly, and repeats rows that "
            "do not come from the data. Drop `run_eagerly`, or put the views of a row along "
            "another axis and join other rows inside the loss."
        )
