"""Sees the loss objects that a user's code calls itself, in a step, a layer or a metric.

In a wrapped model's step, such a loss returns this replica's part of the whole batch's loss.
Keras's `Loss`, a layer's `losses` and the metrics are wrapped for this on import.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step, _warnings
from keras_syncbn._compat import Layer, Nest, graphs, keras, tf_internals
from keras_syncbn._losses import calls, choosing, in_step, parts, reporting
from keras_syncbn._losses.calls import Arguments, Loss, LossCall
from keras_syncbn._losses.choosing import Way
from keras_syncbn._patching import wrap_for_good


def _around_loss(
    method: Callable[..., tf.Tensor],
    loss: Loss,
    y_true: Nest,
    y_pred: Nest,
    sample_weight: Nest = None,
) -> tf.Tensor:
    step = _step.current()
    size, call = step.size, LossCall(loss, Arguments(y_true, y_pred, sample_weight), method)
    if calls.is_twin(loss):
        return method(loss, y_true, y_pred, sample_weight)
    if (outer := calls.enclosing()) and outer.is_penalty:
        return call.run_as_on_one_device().value
    if outer and not outer.is_metric:
        result = call.run()
        outer.needs_all_rows |= result.needs_all_rows
        outer.inner += [result] if call.averages else []
        return result.value
    if (
        (size is None and _collectives.replica_count() == 1)
        or tf.distribute.in_cross_replica_context()
        or _compat.layers.is_stateless()
        or any(map(_compat.layers.is_keras_tensor, tf.nest.flatten(y_pred)))
    ):
        return method(loss, y_true, y_pred, sample_weight)
    if size is None and step.model is not None:  # The replicas' predictions are not added up.
        return call.run_as_on_one_device().value
    if size and loss.reduction == "sum" and not graphs.may_have_rows(call.arguments):
        # A penalty counts once, as one of plain ops does. The total is a sum over the replicas.
        value = call.run_as_on_one_device().value
        return value / _collectives.replica_count() if size.is_in_loss else value
    # A step that sums a loss, or reduces it by hand, says itself what the replicas add up to.
    if size is None or not (call.averages or (size.is_in_loss and loss.reduction == "sum")):
        return _as_it_is(call)
    way = choosing.way_of(call, is_compiled=False)
    if way is Way.ALL_ROWS and not _collectives.can_communicate() and not _step.current().piece:
        _warnings.warn(
            f"The loss '{calls.name_of(loss)}' may mix the rows of a batch, but it is called in a "
            "branch, a loop or a `tf.function` of the step's own, where the replicas cannot "
            "communicate. So it is the mean of what each takes on its own rows. Call it outside, "
            "or pass `loss_splits=True` to `prepare` if it treats each row alone."
        )
        way = Way.OWN_ROWS
    if way is Way.AS_IT_IS:
        return _as_it_is(call)
    return in_step.value_for_caller(call, choosing.take(call, way, size), size)


def _as_it_is(call: LossCall) -> tf.Tensor:
    """Leaves the loss to Keras, unless it turns out to hold a `WholeBatchLoss`."""
    y_true, y_pred, sample_weight = call.arguments
    with calls.inside(outer := calls.Enclosing()):
        value = call.method(call.loss, y_true, y_pred, sample_weight)
    if not outer.needs_all_rows or not parts.is_split():
        step = _step.current()
        if call.loss.reduction != "sum" or step.size is None:
            return value
        # A layer makes a mean of its sum, as for `add_loss` or an activity regularizer.
        if step.piece and not _compat.layers.is_in_call():
            value = parts.weighted(value, 1 / step.piece.share)
        return reporting.as_part(value, is_sum=True)
    part = parts.of_all_rows(call)
    if (
        not part.has_all_rows
        or calls.is_inside_metric()
        or _compat.losses.is_divided_later(call.loss)
    ):
        return part.value
    return part.value / _collectives.replica_count()


def _around_regularizers(collect: Callable[[Layer], Nest], layer: Layer) -> Nest:
    """Surrounds a layer's `losses`, which calls the regularizers of its weights."""
    outer = calls.Enclosing(is_penalty=True) if _step.current().size else None
    with calls.inside(outer) if outer else contextlib.nullcontext():
        return collect(layer)


def _around_metric(update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with calls.inside(calls.enclosing() or calls.Enclosing(is_metric=True)):
        return tf_internals.as_autograph_is_set(update)(*args, **kwargs)


def _meet_metric_class(cls: type, **options: Any) -> None:
    """Marks the updates of a metric that may call a loss, which most of Keras's own do not."""
    super(keras.metrics.Metric, cls).__init_subclass__(**options)
    is_users = cls.__module__.partition(".")[0] != keras.__name__
    if "update_state" in vars(cls) and (is_users or cls is keras.metrics.MeanMetricWrapper):
        wrap_for_good(cls, "update_state", tf_internals.unconverted(_around_metric))


def _meet_all_metric_classes() -> None:
    classes = keras.metrics.Metric.__subclasses__()
    for cls in classes:
        classes += [each for each in cls.__subclasses__() if each not in classes]
        _meet_metric_class(cls)
    keras.metrics.Metric.__init_subclass__ = classmethod(_meet_metric_class)


wrap_for_good(Loss, "__call__", tf_internals.unconverted(_around_loss))
wrap_for_good(keras.layers.Layer, "losses", tf_internals.unconverted(_around_regularizers))
_meet_all_metric_classes()
