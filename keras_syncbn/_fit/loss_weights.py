"""Makes replicas and micro-batches count by their size. Keras takes plain means of their means.

The size is the number of rows, or of whatever else the loss averages over.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step, _warnings
from keras_syncbn._compat import Model, Nest, keras
from keras_syncbn._compat.tensors import count_rows
from keras_syncbn._fit.whole_batch_loss import WholeBatchLoss
from keras_syncbn._layer import layer_search
from keras_syncbn._layer.gradients import with_gradient
from keras_syncbn._patching import patched
from keras_syncbn._step import LossSizes, Weight

# What a loss divides by is a sum over some tensors, or else one of these two.
_ROWS, _NOTHING = "rows", "nothing"


@contextlib.contextmanager
def in_step(model: Model, data: Nest) -> Iterator[LossSizes]:
    """Within this, the hooks below weight the losses for this replica's `data`."""
    sizes = _step.current().loss_sizes or _sizes_of(model, data)
    with _step.setting(loss_sizes=sizes):
        yield sizes


def _sizes_of(model: Model, data: Nest) -> LossSizes:
    """The targets' rows are summed now, so that replicas need no turn before they take the loss."""
    remembers = (getattr(layer, "accumulated", False) for layer in layer_search.all_layers(model))
    sizes = LossSizes(_compat.tensors.rows_of_batch(data), silences_empty=any(remembers))
    targets = _compat.tensors.targets_of(data)
    if targets and _collectives.replica_count() > 1:
        sizes.targets = targets
        sizes.share, sizes.total_rows = _share_and_total(sizes.rows)
    return sizes


def weight_of(sizes: LossSizes) -> Weight | None:
    """Returns how much the step's micro-batch counts in an accumulated update."""
    if set(sizes.divisors) == {_NOTHING}:
        return None
    if len(sizes.divisors) != 1 or _ROWS in sizes.divisors:
        rows = sizes.rows if sizes.total_rows is None else sizes.total_rows
        return Weight(rows, rows)
    count: tf.Tensor = next(iter(sizes.divisors.values()))
    # Through a memory, a micro-batch without any weight still takes its part in the others' losses.
    return Weight(count, tf.where(count > 0, count, 1.0) if sizes.silences_empty else count)


class LossHooks:
    """What `_compat.models.hook_losses` passes a model's losses through."""

    def __init__(self, is_split: Callable[[], bool]) -> None:
        self._is_split = is_split

    @staticmethod
    def total_loss(compute: Callable[[], tf.Tensor], targets: Nest, outputs: Nest) -> tf.Tensor:
        """Weights the gradient by the replica's rows. Keras's trackers weight the value."""
        sizes = _step.current().loss_sizes
        if sizes is None or sizes.in_loss:
            return compute()
        _note_rows(sizes, targets, outputs)
        sizes.in_loss, sizes.divisors = True, {}
        try:
            loss = compute()
        finally:
            sizes.in_loss = False
        share, weight = sizes.share, weight_of(sizes)
        if share is not None:
            loss = _zero_without_rows(tf.convert_to_tensor(loss), share)
        if weight and weight.factor is not weight.count:
            # Its regularizers must not count with the factor that stands in for 0.
            share = tf.sign(weight.count) * (1.0 if share is None else share)
        if share is None:
            return loss
        return with_gradient(loss, [loss], lambda dy: dy * tf.cast(share, dy.dtype))

    def output_loss(self, loss: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
        return OutputLoss(loss, self._is_split)

    @staticmethod
    def tracker_weight() -> tf.Tensor | None:
        sizes = _step.current().loss_sizes
        return sizes.rows if sizes and sizes.share is not None else None


def _note_rows(sizes: LossSizes, targets: Nest, outputs: Nest) -> None:
    """The rows that a loss averages over are those of the model's outputs."""
    given = list(map(id, filter(tf.is_tensor, tf.nest.flatten(targets))))
    if given and given == list(map(id, sizes.targets)):
        return
    sizes.rows, sizes.targets = count_rows(outputs, default=sizes.rows), []
    if _collectives.replica_count() > 1:
        sizes.share, sizes.total_rows = _share_and_total(sizes.rows)


class OutputLoss:
    """One output's loss, corrected where Keras does not divide it by its rows."""

    def __init__(self, loss: keras.losses.Loss, is_split: Callable[[], bool]) -> None:
        self._loss, self._is_split = loss, is_split
        self._may_warn = _compat.models.mixes_rows(loss)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_loss"), name)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
        if (sizes := _step.current().loss_sizes) is None:
            return self._loss(y_true, y_pred, sample_weight=sample_weight)
        self._warn_if_split()
        if isinstance(self._loss, WholeBatchLoss):
            # Every replica has the whole loss, so any shares that add up will do.
            sizes.divisors[_ROWS] = None
            return self._loss(y_true, y_pred, sample_weight=sample_weight)
        value, own_mask = self._value_and_mask(y_true, y_pred, sample_weight)
        reduction = getattr(self._loss, "reduction", None)
        if value.shape == (0,) and reduction not in ("none", None):
            value = tf.reduce_sum(value)  # Keras 3 leaves an empty loss unreduced.
        weights = sample_weight if reduction == "mean_with_sample_weight" else None
        parts = _compat.tensors.mask_of(y_pred), own_mask, weights
        wanted = _note_divisor(sizes, reduction, [part for part in parts if part is not None])
        if sizes.share is None:
            return value
        value = _zero_without_rows(value, sizes.share)
        if wanted is sizes.share:
            return value
        factor = tf.cast(tf.math.divide_no_nan(wanted, sizes.share), value.dtype)
        return tf.math.multiply_no_nan(value, factor)

    def _value_and_mask(
        self, y_true: Nest, y_pred: Nest, weights: Nest
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """A loss keeps the mask of its own values to itself, as for `ignore_class`."""
        if not hasattr(self._loss, "call"):
            return self._loss(y_true, y_pred, sample_weight=weights), None
        with patched(self._loss, "call", _noting_mask), _step.setting(loss_mask=None):
            return self._loss(y_true, y_pred, sample_weight=weights), _step.current().loss_mask

    def _warn_if_split(self) -> None:
        if self._may_warn and self._is_split():
            self._may_warn = False
            _warnings.warn(
                f"The loss '{self._loss.name}' mixes the rows of a batch, but each replica or "
                "micro-batch has only some of them, so it is not the whole batch's loss. Across "
                "replicas, use `keras_syncbn.WholeBatchLoss(loss)`. In place of accumulation, use "
                "`prepare(model, recompute=True)` and a larger batch."
            )


def _noting_mask(call: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def noting(y_true: Nest, y_pred: Nest) -> tf.Tensor:
        values = call(y_true, y_pred)
        _step.current().loss_mask = _compat.tensors.mask_of(values)
        return values

    return noting


def _note_divisor(sizes: LossSizes, reduction: str | None, counted: list[tf.Tensor]) -> tf.Tensor:
    """Returns the share that the replica's loss should have, in place of that of its rows."""
    if reduction in ("sum", "none", None):
        sizes.divisors[_NOTHING] = None
        return 1.0
    if not counted:
        sizes.divisors[_ROWS] = None
        return sizes.share
    wanted, total = _share_and_total(_sum_of_product(counted))
    sizes.divisors[tuple(part.ref() for part in counted)] = total
    return wanted


def _sum_of_product(parts: list[tf.Tensor]) -> tf.Tensor:
    """Keras aligns masks and sample weights on their first axes."""
    return tf.reduce_sum(
        functools.reduce(tf.multiply, (tf.transpose(tf.cast(part, tf.float32)) for part in parts))
    )


def _share_and_total(amount: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns this replica's amount over the mean of all replicas' amounts, and their sum."""
    total = _collectives.sum_on_host(amount)
    return tf.math.divide_no_nan(amount * _collectives.replica_count(), total), total


def _zero_without_rows(loss: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    """The mean of no rows is NaN."""
    return tf.where(share > 0, loss, tf.zeros_like(loss))
