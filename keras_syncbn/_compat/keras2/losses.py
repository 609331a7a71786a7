"""Losses in Keras 2, where the compiled model divides a mean by the number of replicas."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn._compat import one_device, selection, tf_internals
from keras_syncbn._compat.hooks import LossHooks
from keras_syncbn._compat.selection import Config, Model, Nest, keras
from keras_syncbn._patching import wrap_for_good

_LossesContainer: Any = selection.internal("engine.compile_utils").LossesContainer
_Wrapper: Any = selection.internal("losses").LossFunctionWrapper


class _HookedLosses(_LossesContainer):
    """Passes each output's loss and their total through the model's loss hooks.

    A custom `train_step` often calls this object directly, as `compiled_loss`.
    """

    def build(self, y_pred: Any) -> None:
        super().build(y_pred)
        self.hook_outputs()

    def hook_outputs(self) -> None:
        hook = self.syncbn_hooks.output_loss
        self._losses: list[Any] = [loss and hook(loss) for loss in self._losses]

    @tf_internals.unconverted
    def __call__(self, y_true: Nest, y_pred: Nest, *args: object, **kwargs: object) -> tf.Tensor:
        compute = functools.partial(super().__call__, y_true, y_pred, *args, **kwargs)
        return self.syncbn_hooks.total_loss(compute, y_true, y_pred)


def hook(model: Model, hooks: LossHooks) -> None:
    """Lets `hooks` wrap the losses of a compiled model, now or when they are built."""
    if type(losses := model.compiled_loss) is _LossesContainer:
        losses.__class__ = _HookedLosses
        losses.syncbn_hooks = hooks
        if losses.built:
            losses.hook_outputs()


def spare(model: Model, hooks: LossHooks) -> Callable[..., tf.Tensor] | None:
    """Returns the compiled losses with trackers of their own, or None if the model has none."""
    if (own := model.compiled_loss) is None or own._user_losses is None:
        return None
    losses = _HookedLosses(own._user_losses, own._user_loss_weights, own._output_names)
    losses.syncbn_hooks = hooks
    return losses


def as_object(loss: object) -> keras.losses.Loss:
    """Turns a loss's name or function into a `Loss`."""
    loss = keras.losses.get(loss)
    if isinstance(loss, keras.losses.Loss):
        return loss
    return _Wrapper(loss, name=getattr(loss, "__name__", type(loss).__name__).strip("<>_"))


def function_of(loss: keras.losses.Loss) -> tuple[object, Config]:
    """Returns the function that a loss merely calls, or None, and the options that it passes."""
    is_plain = type(loss).call is _Wrapper.call and type(loss).__call__ is _Wrapper.__call__
    return (loss.fn, loss._fn_kwargs) if is_plain else (None, {})


def is_divided_later(loss: keras.losses.Loss) -> bool:
    """Whether a compiled model divides this loss's value by the number of replicas."""
    return loss.reduction in ("auto", "sum_over_batch_size")


def factor_of_unreduced_log() -> int:
    """Returns 1, as Keras 2 logs such a loss as it is."""
    return 1


def keras_asks_for_total(model_class: type[Model]) -> bool:
    """Whether it is Keras's own step that is computing the total loss, which it logs itself."""
    return selection.has_keras_steps(model_class)


def _reduction(find: Callable[[keras.losses.Loss], str], loss: keras.losses.Loss) -> str:
    """Keras refuses a mean under a strategy, where it would be taken for the whole batch's."""
    is_mean = one_device.is_pretended_or_watched() and is_divided_later(loss)
    return "sum_over_batch_size" if is_mean else find(loss)


wrap_for_good(keras.losses.Loss, "_get_reduction", _reduction)


def spare_empty_masks(is_split: Callable[[], bool]) -> None:
    """From now on, a part of a batch that is masked throughout has weights of 0, and not NaN."""

    def weigh(
        apply: Callable[..., Nest], values: tf.Tensor, weights: Nest, mask: Nest, reduction: str
    ) -> Nest:
        weights = apply(values, weights, mask, reduction)
        if mask is None or not is_split():
            return weights
        return tf.where(tf.reduce_any(tf.cast(mask, tf.bool)), weights, tf.zeros_like(weights))

    wrap_for_good(
        selection.internal("utils.losses_utils"),
        "apply_valid_mask",
        tf_internals.unconverted(weigh),
    )
