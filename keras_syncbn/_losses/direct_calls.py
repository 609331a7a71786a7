"""Sees the loss objects that a user's code calls itself, in a step, a layer or a metric.

In a wrapped model's step, such a loss returns this replica's part of the whole batch's loss.
Keras's `Loss` and `MeanMetricWrapper` are wrapped for this when the package is imported.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step, _warnings
from keras_syncbn._compat import Nest, keras, tf_internals
from keras_syncbn._layer.gradients import with_gradient
from keras_syncbn._losses import calls, choosing, parts, reporting, shares
from keras_syncbn._losses.calls import Arguments, Loss, LossCall
from keras_syncbn._losses.choosing import Way
from keras_syncbn._losses.parts import Part
from keras_syncbn._patching import wrap_for_good
from keras_syncbn._sizes import Size


def _around_loss(
    method: Callable[..., tf.Tensor],
    loss: Loss,
    y_true: Nest,
    y_pred: Nest,
    sample_weight: Nest = None,
) -> tf.Tensor:
    size, call = (
        _step.current().size,
        LossCall(loss, Arguments(y_true, y_pred, sample_weight), method),
    )
    if calls.is_twin(loss):
        return method(loss, y_true, y_pred, sample_weight)
    if (outer := calls.enclosing()) and not outer.is_metric:
        result = call.run()
        outer.needs_all_rows |= result.needs_all_rows
        outer.inner += [result] if call.averages else []
        return result.value
    if (
        (size is None and _collectives.replica_count() == 1)
        or tf.distribute.in_cross_replica_context()
        or _compat.layers.is_stateless()
        or any(map(_compat.is_keras_tensor, tf.nest.flatten(y_pred)))
    ):
        return method(loss, y_true, y_pred, sample_weight)
    # A step that sums a loss, or reduces it by hand, says itself what the replicas add up to.
    if size is None or not (call.averages or (size.is_in_loss and loss.reduction == "sum")):
        return _as_it_is(call)
    way = choosing.way_of(call, is_compiled=False)
    if way is Way.ALL_ROWS and not _collectives.can_communicate():
        _warnings.warn(
            f"The loss '{loss.name}' may mix the rows of a batch, but it is called in a branch, a "
            "loop or a `tf.function` of the step's own, where the replicas cannot communicate. So "
            "each takes it on its own rows. Call it outside, or pass `loss_splits=True` to "
            "`prepare` if it treats each row alone."
        )
        way = Way.AS_IT_IS
    if way is Way.AS_IT_IS:
        return _as_it_is(call)
    return value_in_step(call, choosing.take(call, way, size), size)


def _as_it_is(call: LossCall) -> tf.Tensor:
    """Leaves the loss to Keras, unless it turns out to hold a `WholeBatchLoss`."""
    y_true, y_pred, sample_weight = call.arguments
    with calls.inside(outer := calls.Enclosing()):
        value = call.method(call.loss, y_true, y_pred, sample_weight)
    if not outer.needs_all_rows or _collectives.replica_count() == 1:
        return value
    part = parts.of_all_rows(call)
    if (
        not part.has_all_rows
        or calls.is_inside_metric()
        or _compat.losses.is_divided_later(call.loss)
    ):
        return part.value
    return part.value / _collectives.replica_count()


def value_in_step(call: LossCall, part: Part, size: Size) -> tf.Tensor:
    """Returns what the code that has called a loss in a wrapped model's step is to get."""
    replicas, communicates = _collectives.replica_count(), _collectives.can_communicate()
    if size.is_in_loss and communicates and not calls.is_inside_metric():
        # Keras takes the result of `compute_loss` for one replica's part.
        return reporting.as_part(parts.as_term_of_total(call, part, size) / replicas, size.share)
    share, is_counted = None, communicates and tf_internals.tape_is_recording()
    if communicates:
        rows = [_compat.tensors.count_rows(call.arguments.y_pred, size.rows)]
        terms = [term or rows for term in part.result.terms]
        # Without a mask, a gathered loss has the rows of all replicas, and `rows` only this one's.
        found = [
            size.count(term, part.has_all_rows and term is not rows, is_counted) for term in terms
        ]
        share = found[0] if len(found) == 1 else size.count(rows, False, False)
    if replicas == 1:
        size.values += [part.value] * is_counted
        return part.value
    is_in_layer, model = _compat.layers.is_in_call(), _step.current().model
    # A metric takes a mean of what it gets. So does Keras's own step, with a layer's losses.
    is_averaged = calls.is_inside_metric() or (
        is_in_layer and model is not None and _compat.models.has_keras_steps(model._syncbn_base)
    )
    if not communicates:
        return (
            part.value
            if is_averaged
            else parts.weighted(part.value, shares.in_inner_graph(size) / replicas)
        )
    own = parts.weighted(
        part.value, (1.0 if part.has_all_rows or share is None else share) / replicas
    )
    own = parts.summed_over_replicas(own) if is_averaged else own
    own = _for_add_loss(own, part, size) if is_in_layer else own
    size.values += [own] * is_counted
    return own if is_averaged else reporting.as_part(own)


def _for_add_loss(loss: tf.Tensor, part: Part, size: Size) -> tf.Tensor:
    """Keeps a layer's loss from being divided a second time, if it goes into `compute_loss`."""
    totals, replicas = size.totals, float(_collectives.replica_count())

    def backward(dy: tf.Tensor) -> tf.Tensor:
        if size.totals == totals:
            return dy
        factor = tf.math.divide_no_nan(replicas, 1.0 if part.has_all_rows else size.share)
        return dy * tf.cast(factor, dy.dtype)

    return with_gradient(loss, [loss], backward)


def _before_gradient(target: Nest, sources: list[Any]) -> contextlib.AbstractContextManager[None]:
    """Notes that a step's loss has a mean over the rows too, if it reads the batch otherwise."""
    step = _step.current()
    if (size := step.size) and step.graph_of_keras_step is None and size.counts_no_rows():
        targets = tf_internals.tensors_among(target)
        # A total has been looked at already, as far as that is possible in an eager step.
        is_known = tf.executing_eagerly() and size.totals
        if not is_known and any(_compat.graphs.may_read_data(t, size.values) for t in targets):
            size.note_mean([])
    return contextlib.nullcontext()


def _around_metric(update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with calls.inside(calls.enclosing() or calls.Enclosing(is_metric=True)):
        return update(*args, **kwargs)


wrap_for_good(Loss, "__call__", tf_internals.unconverted(_around_loss))
wrap_for_good(
    keras.metrics.MeanMetricWrapper, "update_state", tf_internals.unconverted(_around_metric)
)
_compat.tapes.around_gradient(_before_gradient)
