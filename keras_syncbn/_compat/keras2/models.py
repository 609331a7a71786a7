"""Models in Keras 2."""

import contextlib
import functools
from typing import Any

import tensorflow as tf

from keras_syncbn._compat import selection
from keras_syncbn._compat.hooks import Mixin
from keras_syncbn._compat.selection import keras

# The configs of these classes list their layers.
TRANSPARENT = (keras.Sequential, selection.internal("engine.functional").Functional)
_LossesContainer: Any = selection.internal("engine.compile_utils").LossesContainer


class TrainingHooks(Mixin):
    """Calls the model's `_syncbn_end_epoch`. Keras 2's own steps work under any strategy."""

    @keras.Model.jit_compile.getter
    def jit_compile(self) -> Any:
        """Keras asks while it traces a step, which it must not compile for several replicas."""
        hidden = tf.inside_function() and self.distribute_strategy.num_replicas_in_sync > 1
        return self._jit_compile and not hidden

    def _validate_and_get_metrics_result(self, logs: Any) -> Any:
        self._syncbn_end_epoch()
        return super()._validate_and_get_metrics_result(logs)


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

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        return self.syncbn_hooks.total_loss(functools.partial(super().__call__, *args, **kwargs))


def hook_losses(model: Any, hooks: Any) -> None:
    """Lets `hooks` wrap the losses of a compiled model, now or when they are built."""
    if type(losses := model.compiled_loss) is _LossesContainer:
        losses.__class__ = _HookedLosses
        losses.syncbn_hooks = hooks
        if losses.built:
            losses.hook_outputs()


def wants_jit(model: Any) -> bool:
    return bool(model._jit_compile)


def added_losses(layer: Any) -> list[tf.Tensor]:
    """Returns the list in which the layer collects what `add_loss` is given in a call."""
    return layer._eager_losses


def keeping_added_losses(model: Any) -> contextlib.AbstractContextManager[None]:
    """Does nothing, as Keras 2 collects each replica's `add_loss` apart."""
    return contextlib.nullcontext()


def log_first_replica(model: Any) -> None:
    """Keeps Keras from adding up the workers' logs, each of which covers all replicas already."""
    if model.distribute_reduction_method == "auto":
        model.distribute_reduction_method = "first"


def compile_from_config(model: Any, config: dict[str, Any]) -> None:
    """Does what Keras's method does, which declines to run if a class overrides `compile`."""
    model.compile(**keras.utils.deserialize_keras_object(config))
    if isinstance(model.optimizer, keras.optimizers.Optimizer) and model.built:
        model.optimizer.build(model.trainable_variables)


def resolve_optimizer(optimizer: Any) -> Any:
    return tf.nest.map_structure(keras.optimizers.get, optimizer)


def forget_traces(model: Any) -> None:
    model._reset_compile_cache()


def uncompile(model: Any) -> None:
    forget_traces(model)
    for name in ("_compile_config", "loss"):
        if name in vars(model):
            delattr(model, name)
    model._is_compiled = False
    model.optimizer = model.compiled_loss = model.compiled_metrics = None


def steps_per_execution(model: Any) -> int:
    return int(model._steps_per_execution.numpy())
