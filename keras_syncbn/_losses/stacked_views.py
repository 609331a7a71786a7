"""Puts views that a step has stacked along the rows in the order that one device would have.

One device has all rows of the first view, and then all of the second. Joining the rows of replicas
or pieces makes the views alternate, and a loss that splits them would pair the wrong rows. So each
row takes the number of its view along, and the joined rows are sorted by that.
"""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from keras_syncbn import _rows, _step, _warnings
from keras_syncbn._compat import Nest
from keras_syncbn._losses import finding_stacks
from keras_syncbn._losses.across_pieces import taken_apart
from keras_syncbn._losses.calls import Arguments, Loss, LossCall, name_of
from keras_syncbn._losses.gathering import checked
from keras_syncbn._losses.numbering_views import SHARED, UNKNOWN, Numbering

_FAULTS = {
    SHARED: (
        "its arguments hold rows that every replica and piece has, such as prototypes or a queue, "
        "which would be repeated. Pass only the batch's rows, and join the others inside the loss"
    ),
    UNKNOWN: (
        "its arguments hold views that a gather has reordered, or that an inner function has "
        "stacked along the rows, as the model's call does with `jit_compile=True` on replicas. "
        "Stack them in the step itself, or put the views of a row along another axis"
    ),
}
_VIEWS_FIRST = "one of its arguments does not have the rows first. Stack the views with `axis=1`"
# A view travels as a whole number of these steps, which no tape records and no loss casts.
_STEPS = 2**30


def in_order(call: LossCall, refuse: Callable[[str], str]) -> LossCall:
    """Returns a call whose arguments may be joined with those of other replicas and pieces.

    `refuse` makes an error's message of its cause.
    """
    traced = filter(tf.is_symbolic_tensor, tf.nest.flatten(call.arguments))
    if any(map(finding_stacks.has_views_first, traced)):
        raise ValueError(refuse(_VIEWS_FIRST))
    y_true, y_pred, weights = call.arguments
    dense = [t for t in tf.nest.flatten((y_pred, y_true)) if isinstance(t, tf.Tensor)]
    with_rows = list(filter(_rows.has_rows, dense))
    if tf.executing_eagerly():
        _warn_if_maybe_stacked(call, with_rows)
        return call
    if not (stacks := [stack for each in with_rows for stack in finding_stacks.behind(each)]):
        return call

    def method(loss: Loss, numbered: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
        y_true, views = numbered
        for fault, cause in _FAULTS.items():
            is_sound = tf.reduce_all(views != _as_whole_numbers(tf.constant(fault, tf.float64)))
            views = checked(views, is_sound, refuse(cause))
        rows = tf.size(views, tf.int64)
        order = tf.argsort(views * rows + tf.range(rows))
        tensors, pack = taken_apart(Arguments(y_true, y_pred, sample_weight))
        y_true, y_pred, sample_weight = pack([_reordered(each, order) for each in tensors])
        value = call.method(loss, y_true, y_pred, sample_weight=sample_weight)
        return _reordered(value, tf.argsort(order))

    views = _as_whole_numbers(Numbering().views(with_rows[0], stacks))
    arguments = Arguments((y_true, views), y_pred, weights)
    return dataclasses.replace(call, arguments=arguments, method=method)


def _as_whole_numbers(views: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.clip_by_value(views, -1, 1) * _STEPS, tf.int64)


def _reordered(part: Nest, order: tf.Tensor) -> Nest:
    # Along the first axis, the gradient would be sparse.
    return tf.gather(part[None], order, axis=1)[0] if _rows.has_rows(part) else part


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
