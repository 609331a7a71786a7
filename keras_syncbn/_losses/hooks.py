"""Makes a wrapped model's compiled losses and their total those of the whole batch.

Keras would take a plain mean of the replicas' losses. Here each loss sees all replicas' rows,
unless it treats each row alone. Then each replica counts by its size, which is the number of rows
or of whatever else the loss averages over. The total is weighted by the rows, so an output's loss
that averages over something else corrects for that first.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step
from keras_syncbn._compat import Model, Nest
from keras_syncbn._layer import layer_search
from keras_syncbn._layer.gradients import with_gradient
from keras_syncbn._losses import choosing, in_step, parts, reporting
from keras_syncbn._losses.calls import Arguments, Loss, LossCall
from keras_syncbn._losses.whole_batch_loss import WholeBatchLoss
from keras_syncbn._patching import wrap_for_good
from keras_syncbn._sizes import Size


class LossHooks:
    """What `_compat.losses.hook` passes a model's losses through."""

    @staticmethod
    def total_loss(compute: Callable[[], tf.Tensor], targets: Nest, outputs: Nest) -> tf.Tensor:
        """Computes the total loss, with a gradient that counts by the replica's rows.

        Keras's own step gets the value as it is, and weights it by the rows when it logs it. A
        user's step gets this replica's part of the whole batch's value.
        """
        step = _step.current()
        # One total may be part of another, as when `compute_loss` calls `compiled_loss`.
        if (size := step.size) is None or size.is_in_loss:
            return _inside_own_total(compute)
        with size.in_loss(targets, outputs):
            loss = compute()
        if step.model is None or loss is None:
            return loss
        if size.counts_no_rows() and _has_term_of_rows(step.model, loss, size):
            size.note_mean([])
        is_part = size.share is not None and not _compat.losses.keras_asks_for_total(
            step.model._syncbn_base
        )
        if is_part:
            loss = parts.weighted(loss, size.share)
        elif size.share is not None:
            loss = parts.scale_gradient(parts.zero_without_rows(loss, size.share), size.share)
        weight = size.weight()
        if weight is not None and weight.keeps_empty and step.piece is None:
            # The optimizer keeps the gradient of a piece that is masked throughout. Only what
            # comes through the memories belongs in it, and not the piece's own regularizers.
            loss = parts.scale_gradient(loss, tf.sign(weight.count))
        if step.piece and step.piece.on_loss_scale is not None:
            loss = parts.scale_gradient(loss, step.piece.on_loss_scale)
        size.values.append(loss)
        return reporting.as_part(loss) if is_part else loss

    @staticmethod
    def output_loss(loss: Loss) -> Callable[..., tf.Tensor]:
        return OutputLoss(loss)

    @staticmethod
    def tracker_weight() -> tf.Tensor | None:
        """Returns what an output's logged loss counts by, or None to leave that to Keras."""
        size = _step.current().size
        return size.rows if size and parts.is_split() else None


class OutputLoss:
    """Stands for one output's loss in a compiled model."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loss"), name)

    @_compat.tf_internals.unconverted
    def __call__(self, y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
        if (size := _step.current().size) is None:
            return self._loss(y_true, y_pred, sample_weight=sample_weight)
        call = LossCall(self._loss, Arguments(y_true, y_pred, sample_weight))
        replicas, is_divided_later = (
            _collectives.replica_count(),
            _compat.losses.is_divided_later(self._loss),
        )
        if type(self._loss) is WholeBatchLoss:
            call = LossCall(self._loss.loss, call.arguments)
            parts.warn_if_accumulated(call.loss)
            part = parts.of_all_rows(call)
        elif (way := choosing.way_of(call, is_compiled=True)) is not choosing.Way.AS_IT_IS:
            part = choosing.take(call, way, size)
        else:
            part = parts.as_written(call)
        if part.value.shape.rank and parts.is_split() and in_step.has_keras_steps():
            part = part._replace(result=part.result._replace(value=_reduced(part.value, size)))
        value = parts.as_term_of_total(call, part, size)
        return value if replicas == 1 or is_divided_later else value / replicas


@_compat.tf_internals.unconverted
def _inside_own_total(compute: Callable[..., tf.Tensor], *args: Any, **kwargs: Any) -> tf.Tensor:
    """Marks Keras's total where a user's `compute_loss` has asked for it, and may track it."""
    loss, step = _compat.tf_internals.as_autograph_is_set(compute)(*args, **kwargs), _step.current()
    if step.size and step.size.is_in_loss and step.model and _has_own_total(step.model):
        return reporting.as_part(loss, step.size.share) if tf.is_tensor(loss) else loss
    return loss


def _has_own_total(model: Model) -> bool:
    return model._syncbn_base.compute_loss is not _compat.keras.Model.compute_loss


def _reduced(values: tf.Tensor, size: Size) -> tf.Tensor:
    """Keras logs the mean of a loss that is not reduced, and takes the gradient of its sum."""
    mean = tf.math.divide_no_nan(tf.reduce_sum(values), tf.cast(tf.size(values), values.dtype))
    if (share := size.share_of_batch()) is not None:
        mean = parts.weighted(mean, share / _compat.losses.factor_of_unreduced_log())
    factor = 1 / piece.share if (piece := _step.current().piece) else 1.0
    return with_gradient(mean, [tf.reduce_sum(values)], lambda dy: parts.weighted(dy, factor))


def _has_term_of_rows(model: Model, total: tf.Tensor, size: Size) -> bool:
    """Whether the total reads the batch by any other way than the losses that were noted."""
    if not tf.executing_eagerly():
        return _compat.graphs.may_read_data(total, except_through=size.values)
    layers = layer_search.all_layers(model)
    return _has_own_total(model) or any(map(_compat.models.added_losses, layers))


wrap_for_good(_compat.keras.Model, "compute_loss", _inside_own_total)
