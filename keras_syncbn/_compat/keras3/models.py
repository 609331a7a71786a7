"""Models in Keras 3."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_syncbn._compat import selection
from keras_syncbn._compat.hooks import Mixin
from keras_syncbn._compat.keras3 import layers

# The configs of these classes list their layers.
TRANSPARENT = (keras.Sequential, selection.internal("models.functional").Functional)
_CompileLoss: Any = selection.internal("trainers.compile_utils").CompileLoss


class TrainingHooks(Mixin):
    """Calls the model's `_syncbn_distribute` under a strategy, and its `_syncbn_end_epoch`."""

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Builds on one shard. Keras would average them, which needs equal and local shards."""
        if self._distribute_strategy is not None and iterator is not None:
            shards = next(iter(iterator._get_iterator()))
            data_batch = self.distribute_strategy.experimental_local_results(shards)[0]
        super()._maybe_symbolic_build(data_batch=data_batch)

    def _make_function(self, step_function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if self._distribute_strategy is None:
            return super()._make_function(step_function)
        return self._syncbn_distribute(step_function)

    def _get_metrics_result_or_logs(self, logs: Any) -> Any:
        self._syncbn_end_epoch()
        return super()._get_metrics_result_or_logs(logs)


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
            vars(tracker)["update_state"] = functools.partial(hooks.track, tracker)


def hook_losses(model: Any, hooks: Any) -> None:
    """Lets `hooks` wrap the losses of a compiled model, now or when they are built."""
    losses: Any = getattr(model, "_compile_loss", None)
    if type(losses) is _CompileLoss:
        losses.__class__ = _HookedLosses
        losses.syncbn_hooks = hooks
        if losses.built:
            losses.hook_outputs()


def mask_of(tensor: Any) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


@contextlib.contextmanager
def keeping_added_losses(model: Any) -> Iterator[None]:
    """Keeps what `add_loss` has collected while other replicas run, as all share those lists."""
    kept = [(layer, list(layer._losses)) for layer in (model, *layers.sublayers(model))]
    yield
    for layer, losses in kept:
        layer._losses[:] = losses


def log_first_replica(model: Any) -> None:
    """Does nothing, as `_syncbn_distribute` makes the logs in Keras 3."""


def compile_from_config(model: Any, config: dict[str, Any]) -> None:
    """Does what Keras's method does, which declines to run if a class overrides `compile`."""
    model.compile(**keras.saving.deserialize_keras_object(config))
    if model.optimizer is not None and model.built:
        model.optimizer.build(model.trainable_variables)


def resolve_optimizer(optimizer: Any) -> Any:
    return keras.optimizers.get(optimizer)


def forget_traces(model: Any) -> None:
    model.train_function = model.test_function = model.predict_function = None


def uncompile(model: Any) -> None:
    forget_traces(model)
    for metric in (model._loss_tracker, model._compile_metrics):
        model._tracker.untrack(metric)
    for name in ("optimizer", "_compile_config", "_compiled_trainable_state"):
        if name in vars(model):
            layers.detach(model, name)
    model.compiled = False
    model.loss = model._compile_loss = model._compile_metrics = model._loss_tracker = None


def steps_per_execution(model: Any) -> int:
    return model.steps_per_execution
