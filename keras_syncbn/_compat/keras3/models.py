"""Models in Keras 3."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework.none_tensor import NoneTensorSpec

from keras_syncbn._compat import selection
from keras_syncbn._compat.hooks import Mixin
from keras_syncbn._compat.keras3 import layers

# The configs of these classes list their layers.
TRANSPARENT = (keras.Sequential, selection.internal("models.functional").Functional)
_CompileLoss: Any = selection.internal("trainers.compile_utils").CompileLoss


def _taking_nones(name: str) -> Callable[..., Any]:
    """Overrides a method that reads data, so that a generator may yield None under a strategy.

    Keras turns None into an empty `Optional`, which a strategy cannot split. It hands that dataset
    straight to the strategy, so the strategy's method is the one place to turn it back.
    """

    @functools.wraps(getattr(keras.Model, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        strategy, hook = self._distribute_strategy, "experimental_distribute_dataset"
        with contextlib.ExitStack() as stack:
            if strategy is not None and hook not in vars(strategy):
                vars(strategy)[hook] = functools.partial(_with_nones, getattr(strategy, hook))
                stack.callback(vars(strategy).pop, hook)
            return getattr(super(TrainingHooks, self), name)(*args, **kwargs)

    return method


def _with_nones(distribute: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
    def restore(*batch: Any) -> Any:
        return tf.nest.map_structure(
            lambda part: None if isinstance(part, tf.experimental.Optional) else part, batch
        )

    if tf.OptionalSpec(None) in tf.nest.flatten(dataset.element_spec):
        dataset = dataset.map(restore)
    return distribute(dataset, *args, **kwargs)


def _first_shard(strategy: tf.distribute.Strategy, dataset: Any) -> Any:
    """Returns just the shard's specs where they have ranks, as reading ahead drains a generator."""

    def of_shard(spec: Any) -> Any:
        spec = getattr(spec, "_value_specs", [spec])[0]
        return None if isinstance(spec, NoneTensorSpec) else spec

    specs = tf.nest.map_structure(of_shard, dataset.element_spec)
    if all(spec is None or spec.shape.rank is not None for spec in tf.nest.flatten(specs)):
        return specs
    return strategy.experimental_local_results(next(iter(dataset)))[0]


class TrainingHooks(Mixin):
    """Calls the model's `_syncbn_distribute` under a strategy, and its `_syncbn_end_epoch`."""

    fit, evaluate, predict = map(_taking_nones, ("fit", "evaluate", "predict"))

    @keras.Model.jit_compile.setter
    def jit_compile(self, value: Any) -> None:
        if self.distribute_strategy.num_replicas_in_sync > 1:
            self._jit_compile = value  # Keras would switch it off. The model compiles its calls.
        else:
            keras.Model.jit_compile.fset(self, value)

    def make_predict_function(self, force: bool = False) -> Any:
        asked = self.jit_compile
        self._jit_compile = asked and self.distribute_strategy.num_replicas_in_sync == 1
        try:
            return super().make_predict_function(force)
        finally:
            self._jit_compile = asked

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Builds on one shard. Keras would average them, which needs equal and local shards."""
        if self._distribute_strategy is not None and iterator is not None:
            data_batch = _first_shard(self.distribute_strategy, iterator._get_iterator())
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


def wants_jit(model: Any) -> bool:
    return bool(model.jit_compile)


def added_losses(layer: Any) -> list[tf.Tensor]:
    """Returns the list in which the layer collects what `add_loss` is given in a call."""
    return layer._losses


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
