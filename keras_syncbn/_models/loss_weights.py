"""Makes replicas and micro-batches count by their size. Keras takes plain means of their means.

The size is the number of rows, or of whatever else the loss averages over.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._layer.gradients import with_gradient

# What a loss divides by is a sum over some tensors, or else one of these two.
_ROWS, _NOTHING = "rows", "nothing"


@dataclasses.dataclass
class Step:
    """One replica's part of a training or test step."""

    model: Any
    data: Any
    share: tf.Tensor | None = None  # its rows over the mean of all replicas' rows
    total_rows: tf.Tensor | None = None
    # For each different divisor of the latest losses, this gives its total over the replicas.
    divisors: dict[Any, Any] = dataclasses.field(default_factory=dict)
    in_loss: bool = False
    loss_mask: tf.Tensor | None = None  # the mask that the latest loss made, as for `ignore_class`

    def weight(self) -> tf.Tensor | None:
        """Returns how much this micro-batch counts in an accumulated update."""
        if set(self.divisors) == {_NOTHING}:
            return None
        if len(self.divisors) == 1 and _ROWS not in self.divisors:
            return next(iter(self.divisors.values()))
        return count_rows(self.data) if self.total_rows is None else self.total_rows


class _Current(threading.local):
    step: Step | None = None


_current = _Current()


def count_rows(data: Any) -> tf.Tensor:
    first = next(part for part in tf.nest.flatten(data) if part is not None)
    return tf.cast(tf.shape(first)[0], tf.float32)


@contextlib.contextmanager
def in_step(model: Any, data: Any) -> Iterator[Step]:
    """Within this, the hooks below weight the losses for this replica's `data`."""
    if _current.step:
        yield _current.step
        return
    _current.step = step = Step(model, data)
    try:
        if _collectives.replica_count() > 1:
            step.share, step.total_rows = _share_and_total(count_rows(data))
        yield step
    finally:
        _current.step = None


class LossHooks:
    """What `_compat.models.hook_losses` passes a model's losses through."""

    @staticmethod
    def total_loss(compute: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Weights the gradient by the replica's rows. Keras's trackers weight the value."""
        step = _current.step
        if step is None or step.in_loss:
            return compute()
        step.in_loss, step.divisors = True, {}
        try:
            loss = compute()
        finally:
            step.in_loss = False
        if (share := step.share) is None:
            return loss
        loss = _zero_without_rows(tf.convert_to_tensor(loss), share)
        return with_gradient(loss, [loss], lambda dy: dy * tf.cast(share, dy.dtype))

    @staticmethod
    def output_loss(loss: Any) -> Any:
        return OutputLoss(loss)

    @staticmethod
    def track(tracker: Any, value: tf.Tensor, sample_weight: Any = None) -> None:
        """Keras 3 weights an output's logged loss by the static batch size, which is unknown."""
        if (step := _current.step) and step.share is not None:
            sample_weight = count_rows(step.data)
        type(tracker).update_state(tracker, value, sample_weight=sample_weight)


class OutputLoss:
    """One output's loss, corrected where Keras does not divide it by its rows."""

    def __init__(self, loss: Any) -> None:
        self._loss = loss
        # A loss keeps the mask of its own values to itself, so its `call` is made to note it.
        if hasattr(loss, "call") and "call" not in vars(loss):
            vars(loss)["call"] = functools.partial(_noting_mask, loss.call)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loss"), name)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        if (step := _current.step) is None:
            return self._loss(y_true, y_pred, sample_weight=sample_weight)
        step.loss_mask = None
        value = self._loss(y_true, y_pred, sample_weight=sample_weight)
        reduction = getattr(self._loss, "reduction", None)
        if value.shape == (0,) and reduction not in ("none", None):
            value = tf.reduce_sum(value)  # Keras 3 leaves an empty loss unreduced.
        weights = sample_weight if reduction == "mean_with_sample_weight" else None
        parts = _compat.tensors.mask_of(y_pred), step.loss_mask, weights
        counted = [part for part in parts if part is not None]
        # This is the share that the replica's loss should have, in place of that of its rows.
        wanted: Any = step.share
        if reduction in ("sum", "none", None):
            wanted, step.divisors[_NOTHING] = 1.0, None
        elif counted:
            with _compat.models.keeping_added_losses(step.model):
                wanted, total = _share_and_total(_sum_of_product(counted))
            step.divisors[tuple(part.ref() for part in counted)] = total
        else:
            step.divisors[_ROWS] = None
        if step.share is None:
            return value
        value = _zero_without_rows(value, step.share)
        if wanted is step.share:
            return value
        factor = tf.cast(tf.math.divide_no_nan(wanted, step.share), value.dtype)
        return tf.math.multiply_no_nan(value, factor)


def _noting_mask(call: Callable[..., tf.Tensor], *args: Any, **kwargs: Any) -> tf.Tensor:
    values = call(*args, **kwargs)
    if _current.step:
        _current.step.loss_mask = _compat.tensors.mask_of(values)
    return values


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
