"""Scales and counts a loss that a wrapped model's step, layer or metric has called itself."""

import contextlib
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step
from keras_syncbn._compat import Nest, tf_internals
from keras_syncbn._layer.gradients import with_gradient
from keras_syncbn._losses import calls, parts, reporting, shares
from keras_syncbn._losses.calls import LossCall
from keras_syncbn._losses.parts import Part
from keras_syncbn._sizes import Size


def value_for_caller(call: LossCall, part: Part, size: Size) -> tf.Tensor:
    """Returns this replica's part of the loss, or the whole if the caller's result is averaged."""
    replicas = _collectives.replica_count()
    if not _collectives.can_communicate():
        if _is_averaged():
            return part.value
        return parts.weighted(part.value, shares.in_inner_graph(size) / replicas)
    if size.is_in_loss and not calls.is_inside_metric():
        # The result of `compute_loss` is weighted by the rows afterwards.
        return reporting.as_part(parts.as_term_of_total(call, part, size) / replicas, size.share)

    is_trained = tf_internals.tape_is_recording()
    value, share = part.value, _counted_share(call, part, size, is_trained)
    if replicas > 1:
        value = parts.weighted(value, share / replicas)
        if _is_averaged():
            value = parts.summed_over_replicas(value)
        if _compat.layers.is_in_call():
            value = _for_add_loss(value, part, size)
    if is_trained:
        size.values.append(value)
    return value if _is_averaged() else reporting.as_part(value)


def has_keras_steps() -> bool:
    """Whether the running step is a wrapped model's, and that model has Keras's own."""
    model = _step.current().model
    return model is not None and _compat.has_keras_steps(model._syncbn_base)


def _is_averaged() -> bool:
    """A metric takes a mean of what it gets. So does Keras's own step, with a layer's losses."""
    return calls.is_inside_metric() or (_compat.layers.is_in_call() and has_keras_steps())


def _counted_share(call: LossCall, part: Part, size: Size, is_trained: bool) -> tf.Tensor | float:
    """Returns the replica's share of what the loss divides by. An accumulation counts that too."""
    # A loss may have rows of its own, such as fixed points. An empty replica's must not count.
    rows = [_compat.tensors.count_rows(call.arguments.y_pred, size.rows), tf.sign(size.rows)]
    found = [
        size.count(term or rows, part.has_all_rows and bool(term), is_trained)
        for term in part.result.terms
    ]
    if part.has_all_rows:
        return 1.0
    return found[0] if len(found) == 1 else size.count(rows, False, is_divisor=False)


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


_compat.tapes.around_gradient(_before_gradient)
