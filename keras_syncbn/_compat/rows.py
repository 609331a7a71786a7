"""Weights each replica's loss by its rows. Keras takes the plain mean of the replicas' means."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn._compat import common
from keras_syncbn._compat.common import Mixin


class _Step(threading.local):
    """The step that this replica is in."""

    rows: tf.Tensor | None = None
    share: tf.Tensor | None = None  # its rows over the mean of all replicas' rows
    in_loss = False


step = _Step()


class RowWeighted(Mixin):
    """For a model. A user's own `train_step` and `compute_loss` run inside these."""

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> Any:
        return _counting_rows(super().train_step, data)

    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Any) -> Any:
        return _counting_rows(super().test_step, data)

    def compute_loss(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        return weighted(functools.partial(super().compute_loss, *args, **kwargs))


def count(data: Any) -> tf.Tensor:
    first = next(part for part in tf.nest.flatten(data) if part is not None)
    return tf.cast(tf.shape(first)[0], tf.float32)


def weighted(compute: Callable[[], tf.Tensor]) -> tf.Tensor:
    """The loss, with its gradient weighted. Keras's trackers weight the value themselves."""
    share = step.share
    if share is None or step.in_loss:
        return compute()
    step.in_loss = True
    try:
        loss = tf.convert_to_tensor(compute())
    finally:
        step.in_loss = False
    loss = _zero_without_rows(loss)

    @tf.custom_gradient
    def identity(value: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return value, lambda upstream: upstream * tf.cast(share, upstream.dtype)

    return identity(loss)


class CompiledLoss:
    """One output's loss, corrected where Keras does not divide it by its rows."""

    def __init__(self, loss: Any) -> None:
        self._loss = loss

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loss"), name)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> tf.Tensor:
        value = self._loss(y_true, y_pred, sample_weight=sample_weight)
        if step.share is None:
            return value
        reduction = getattr(self._loss, "reduction", None)
        if value.shape == (0,) and reduction not in ("none", None):
            value = tf.reduce_sum(value)  # Keras 3 leaves an empty loss unreduced.
        mask = getattr(y_pred, "_keras_mask", None)
        if reduction in ("sum", "none", None):
            wanted = 1.0
        elif reduction == "mean_with_sample_weight" and sample_weight is not None:
            weights = tf.cast(sample_weight, tf.float32)
            if mask is not None:
                weights = tf.transpose(
                    tf.transpose(weights) * tf.transpose(tf.cast(mask, tf.float32))
                )
            wanted = _share(tf.reduce_sum(weights))
        elif mask is not None:
            wanted = _share(tf.reduce_sum(tf.cast(mask, tf.float32)))
        else:
            return _zero_without_rows(value)
        factor = tf.math.divide_no_nan(wanted, step.share)
        return _zero_without_rows(value) * tf.cast(factor, value.dtype)


def _counting_rows(run: Callable[[Any], Any], data: Any) -> Any:
    if step.share is not None or tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return run(data)
    step.rows = count(data)
    step.share = _share(step.rows)
    try:
        return run(data)
    finally:
        step.rows = step.share = None


def _share(amount: tf.Tensor) -> tf.Tensor:
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    return tf.math.divide_no_nan(amount * replicas, common.total_over_replicas(amount))


def _zero_without_rows(loss: tf.Tensor) -> tf.Tensor:
    """The mean of no rows is NaN."""
    return tf.where(step.rows > 0, loss, tf.zeros_like(loss))  # type: ignore[operator]
