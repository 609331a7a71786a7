"""Losses in Keras 3, whose loss objects divide a mean by the number of replicas themselves."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_syncbn._compat import one_device, selection
from keras_syncbn._compat.hooks import LossHooks
from keras_syncbn._compat.selection import Config, Model
from keras_syncbn._patching import wrap_for_good

_CompileLoss: Any = selection.internal("trainers.compile_utils").CompileLoss
_Wrapper: Any = selection.internal("losses.losses").LossFunctionWrapper
# This is true while Keras's own step asks for the total loss.
keras_is_asking = contextvars.ContextVar("keras_is_asking", default=False)


class _HookedLosses(_CompileLoss):
    """Passes each output's loss, its tracker and their total through the model's loss hooks."""

    def build(self, *args: Any, **kwargs: Any) -> None:
        super().build(*args, **kwargs)
        self.hook_outputs()

    def hook_outputs(self) -> None:
        hooks = self.syncbn_hooks
        self._flat_losses: list[Any] = [
            entry._replace(loss=hooks.output_loss(entry.loss)) for entry in self._flat_losses
        ]
        for tracker in self.metrics:
            vars(tracker)["update_state"] = functools.partial(_track, hooks, tracker)


def hook(model: Model, hooks: LossHooks) -> None:
    """Lets `hooks` wrap the losses of a compiled model, now or when they are built."""
    losses: Any = getattr(model, "_compile_loss", None)
    if losses is not None:
        _hook(losses, hooks)


def spare(model: Model, hooks: LossHooks) -> Callable[..., tf.Tensor] | None:
    """Returns the compiled losses with trackers of their own, or None if the model has none."""
    if (own := getattr(model, "_compile_loss", None)) is None:
        return None
    return _hook(
        _CompileLoss(own._user_loss, own._user_loss_weights, output_names=own.output_names), hooks
    )


def _hook(losses: Any, hooks: LossHooks) -> Callable[..., tf.Tensor]:
    if type(losses) is _CompileLoss:
        losses.__class__, losses.syncbn_hooks = _HookedLosses, hooks
        if losses.built:
            losses.hook_outputs()
    elif not isinstance(losses, _HookedLosses):
        raise selection.unsupported(f"it keeps a model's losses in a {type(losses).__name__}")
    return losses


def _track(
    hooks: LossHooks,
    tracker: keras.metrics.Mean,
    value: tf.Tensor,
    sample_weight: int | None = None,
) -> None:
    """Keras weights an output's logged loss by the static batch size, which is unknown."""
    rows = hooks.tracker_weight()
    type(tracker).update_state(tracker, value, sample_weight if rows is None else rows)


def as_object(loss: object) -> keras.losses.Loss:
    """Turns a loss's name or function into a `Loss`."""
    loss = keras.losses.get(loss)
    if isinstance(loss, keras.losses.Loss):
        return loss
    return _Wrapper(loss, name=getattr(loss, "__name__", "").strip("<>_") or None)


def function_of(loss: keras.losses.Loss) -> tuple[object, Config]:
    """Returns the function that a loss merely calls, or None, and the options that it passes."""
    is_plain = type(loss).call is _Wrapper.call and type(loss).__call__ is _Wrapper.__call__
    return (loss.fn, loss._fn_kwargs) if is_plain else (None, {})


def is_divided_later(loss: keras.losses.Loss) -> bool:
    """Returns False, as nothing divides a compiled loss's value by the number of replicas."""
    return False


def factor_of_unreduced_log() -> int:
    """Returns what Keras multiplies such a loss by when it logs it, as it does every other."""
    return tf.distribute.get_strategy().num_replicas_in_sync


def keras_asks_for_total(model_class: type[Model]) -> bool:
    """Whether it is Keras's own step that is computing the total loss, which it logs itself."""
    return keras_is_asking.get()


def _without_question(scale: Callable[[tf.Tensor], tf.Tensor], value: tf.Tensor) -> tf.Tensor:
    """That Keras divides a loss object's mean does not show that the user knows of replicas."""
    with one_device.noting_questions(None):
        return scale(value)


wrap_for_good(selection.internal("losses.loss"), "scale_loss_for_distribution", _without_question)


def spare_empty_masks(is_split: Callable[[], bool]) -> None:
    """Does nothing, as Keras 3 gives weights of 0 to data that is masked throughout."""
