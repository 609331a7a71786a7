"""Makes each replica's loss count by its size, where Keras would take a plain mean of the means.

The size is the number of rows, or of whatever else the loss averages over. The total loss is
weighted by the rows. An output's loss that averages over something else corrects for that first.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from keras_syncbn import _compat, _step, _warnings
from keras_syncbn._compat import Nest, keras
from keras_syncbn._fit.whole_batch_loss import WholeBatchLoss
from keras_syncbn._layer.gradients import with_gradient


class LossHooks:
    """What `_compat.models.hook_losses` passes a model's losses through."""

    def __init__(self, is_split: Callable[[], bool]) -> None:
        self._is_split = is_split

    @staticmethod
    def total_loss(compute: Callable[[], tf.Tensor], targets: Nest, outputs: Nest) -> tf.Tensor:
        """Computes the total loss, with a gradient that counts by the replica's rows.

        The value is left as it is, because Keras weights it by the rows when it logs it.
        """
        size = _step.current().size
        # One total may be part of another, as when `compute_loss` calls `compiled_loss`.
        if size is None or size.is_in_loss:
            return compute()
        with size.in_loss(targets, outputs):
            loss = compute()
        if size.share is not None:
            loss = _scale_gradient(_zero_without_rows(loss, size.share), size.share)
        weight = size.weight()
        if weight is not None and weight.keeps_empty:
            # The optimizer keeps the gradient of a piece that is masked throughout. Only what
            # comes through the memories belongs in it, and not the piece's own regularizers.
            loss = _scale_gradient(loss, tf.sign(weight.count))
        return loss

    def output_loss(self, loss: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
        return OutputLoss(loss, self._is_split)

    @staticmethod
    def tracker_weight() -> tf.Tensor | None:
        """Returns what an output's logged loss counts by, or None to leave that to Keras."""
        size = _step.current().size
        return size.rows if size and size.share is not None else None


class OutputLoss:
    """Calls one output's loss, and corrects it if it does not average over its rows."""

    def __init__(self, loss: keras.losses.Loss, is_split: Callable[[], bool]) -> None:
        self._loss, self._is_split = loss, is_split
        self._may_warn = _compat.models.mixes_rows(loss)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loss"), name)

    @_compat.tf_internals.unconverted
    def __call__(self, y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
        if (size := _step.current().size) is None:
            return self._loss(y_true, y_pred, sample_weight=sample_weight)
        self._warn_if_split()
        if isinstance(self._loss, WholeBatchLoss):
            # Every replica has the whole loss, so any shares that add up will do.
            size.note_mean([])
            return self._loss(y_true, y_pred, sample_weight=sample_weight)
        value, own_mask = _value_and_mask(self._loss, y_true, y_pred, sample_weight)
        reduction = getattr(self._loss, "reduction", None)
        if value.shape == (0,) and reduction not in ("none", None):
            value = tf.reduce_sum(value)  # Keras 3 leaves an empty loss unreduced.
        if reduction in ("sum", "none", None):
            own_share = size.note_sum()
        else:
            weights = sample_weight if reduction == "mean_with_sample_weight" else None
            parts = _compat.tensors.mask_of(y_pred), own_mask, weights
            own_share = size.note_mean([part for part in parts if part is not None])
        return value if size.share is None else _with_share(value, own_share, size.share)

    def _warn_if_split(self) -> None:
        if self._may_warn and self._is_split():
            self._may_warn = False
            _warnings.warn(
                f"The loss '{self._loss.name}' mixes the rows of a batch, but each replica or "
                "micro-batch has only some of them, so it is not the whole batch's loss. Across "
                "replicas, use `keras_syncbn.WholeBatchLoss(loss)`. In place of accumulation, use "
                "`prepare(model, recompute=True)` and a larger batch."
            )


def _value_and_mask(
    loss: keras.losses.Loss, y_true: Nest, y_pred: Nest, weights: Nest
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Calls a loss, and also returns any mask that it has made itself, as for `ignore_class`.

    That mask is on the result of `call`, which the loss shows to nobody. So the caller here is a
    twin that shares all the loss's attributes, and whose `call` notes the mask.
    """
    if not isinstance(loss, keras.losses.Loss):
        return loss(y_true, y_pred, sample_weight=weights), None
    twin = object.__new__(_noting_masks(loss.__class__))
    twin.__dict__, twin.syncbn_mask = vars(loss), None
    return twin(y_true, y_pred, sample_weight=weights), twin.syncbn_mask


@functools.cache
def _noting_masks(cls: type[keras.losses.Loss]) -> type[keras.losses.Loss]:
    @_compat.tf_internals.unconverted
    def call(self: keras.losses.Loss, y_true: Nest, y_pred: Nest) -> tf.Tensor:
        values = _compat.models.as_keras_calls(cls.call)(self, y_true, y_pred)
        self.syncbn_mask = _compat.tensors.mask_of(values)
        return values

    return type(cls.__name__, (cls,), {"call": call, "__slots__": ("syncbn_mask",)})


def _with_share(value: tf.Tensor, wanted: tf.Tensor, of_rows: tf.Tensor) -> tf.Tensor:
    """Rescales a loss so that it has the `wanted` share once the total is weighted by the rows."""
    value = _zero_without_rows(value, of_rows)
    if wanted is of_rows:
        return value
    factor = tf.cast(tf.math.divide_no_nan(wanted, of_rows), value.dtype)
    return tf.math.multiply_no_nan(value, factor)


def _scale_gradient(loss: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    return with_gradient(loss, [loss], lambda dy: dy * tf.cast(factor, dy.dtype))


def _zero_without_rows(loss: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    """Returns 0 for a replica that has no rows, whose mean is NaN."""
    return tf.where(share > 0, loss, tf.zeros_like(loss))
