"""Puts views that a step has stacked along the rows in the order that one device would have.

One device has all rows of the first view, and then all of the second. Joining the rows of replicas
or pieces makes the views alternate, and a loss that splits them would pair the wrong rows. So each
row takes the number of its view along, and the joined rows are sorted by that. Where
the views are not known, the loss must show that it does not depend on the order of its rows.
"""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from keras_syncbn import _rows, _step, _warnings
from keras_syncbn._compat import Nest, tf_internals
from keras_syncbn._losses import finding_stacks, trial
from keras_syncbn._losses.across_pieces import is_data, taken_apart
from keras_syncbn._losses.calls import Arguments, Loss, LossCall, name_of
from keras_syncbn._losses.gathering import checked
from keras_syncbn._losses.numbering_views import Numbering

_SHARED_ROWS = (
    "its arguments hold rows that every replica and piece has, such as prototypes or a queue, "
    "which would be repeated. Pass only the batch's rows, and join the others inside the loss"
)
_UNKNOWN_ORDER = (
    "it may depend on the order of its rows, which are not the batch's, and their order on one "
    "device is not known. Join whole views with `tf.concat` in the step itself, outside any inner "
    "function or compiled call, or put the views or positions of a row along another axis"
)
_VIEWS_FIRST = "one of its arguments does not have the rows first. Stack the views with `axis=1`"
# A view travels as a whole number of these steps, which no tape records. The least
# number stands for shared rows, and the greatest for an unknown view.
_STEPS = 2**30
# In another order, a sum may round differently by this part of its value.
_ROUNDING = 3e-5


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
    if not with_rows or any(map(is_data, with_rows)):
        return call
    stacks = [stack for each in with_rows for stack in finding_stacks.behind(each)]
    if _step.current().size is None and not any(map(finding_stacks.has_stack, with_rows)):
        return call
    is_repeatable = trial.of(call).is_repeatable

    def method(loss: Loss, numbered: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
        y_true, views = numbered
        views = checked(views, tf.reduce_all(views != -_STEPS), refuse(_SHARED_ROWS))
        given, rows = Arguments(y_true, y_pred, sample_weight), tf.size(views, tf.int64)
        order = tf.argsort(views * rows + tf.range(rows))
        y_true, y_pred, sample_weight = _all_reordered(given, order) if stacks else given
        value = call.method(loss, y_true, y_pred, sample_weight=sample_weight)
        value = _reordered(value, tf.argsort(order)) if stacks else value
        is_sound = tf.reduce_all(views != _STEPS)
        if is_repeatable and not tf_internals.in_xla():
            is_sound = tf.cond(
                is_sound,
                lambda: tf.constant(True),
                lambda: _is_same_shuffled(call.on(given), value, rows),
            )
        # The gradient needs this factor too, so no weight moves before the check.
        return value * checked(tf.ones((), value.dtype), is_sound, refuse(_UNKNOWN_ORDER))

    views = Numbering().views(with_rows[0], stacks)
    views = tf.cast(tf.clip_by_value(views, -1, 1) * _STEPS, tf.int64)
    arguments = Arguments((y_true, views), y_pred, weights)
    return dataclasses.replace(call, arguments=arguments, method=method)


def _is_same_shuffled(call: LossCall, value: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Whether a loss has the same total in another order of its rows. A NaN says nothing."""
    order = tf.argsort(tf.random.stateless_uniform([rows], (0, 0)))
    other = call.on(_all_reordered(call.arguments, order)).run_as_on_one_device().value
    first, second = (tf.reduce_sum(tf.cast(each, tf.float64)) for each in (value, other))
    return ~(tf.abs(first - second) > _ROUNDING * (tf.abs(first) + 0.01))


def _all_reordered(arguments: Arguments, order: tf.Tensor) -> Arguments:
    tensors, pack = taken_apart(arguments)
    return pack([_reordered(each, order) for each in tensors])


def _reordered(part: Nest, order: tf.Tensor) -> Nest:
    if not _rows.has_rows(part):
        return part
    # Along the first axis, the gradient would be sparse.
    moved = tf.gather(part[None], order, axis=1)[0]
    return tf.ensure_shape(moved, part.shape) if isinstance(part, tf.Tensor) else moved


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
