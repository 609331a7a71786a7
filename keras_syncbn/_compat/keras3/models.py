"""Models in Keras 3."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework.none_tensor import NoneTensorSpec

from keras_syncbn._compat import selection
from keras_syncbn._compat.hooks import LossHooks, Mixin
from keras_syncbn._compat.keras3 import layers
from keras_syncbn._compat.keras3.distributed_fit import DistributedSteps
from keras_syncbn._compat.selection import Config, Layer, Model, Nest, Optimizer
from keras_syncbn._compat.tf_internals import ops_are_deterministic
from keras_syncbn._patching import patched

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
        with contextlib.ExitStack() as stack:
            if (strategy := self._distribute_strategy) is not None:
                stack.enter_context(
                    patched(strategy, "experimental_distribute_dataset", _with_nones)
                )
            return getattr(super(TrainingHooks, self), name)(*args, **kwargs)

    return method


def _with_nones(distribute: Callable[..., object]) -> Callable[..., object]:
    def restore(*batch: Nest) -> Nest:
        return tf.nest.map_structure(
            lambda part: None if isinstance(part, tf.experimental.Optional) else part, batch
        )

    def restoring(dataset: tf.data.Dataset, *args: object, **kwargs: object) -> object:
        if tf.OptionalSpec(None) in tf.nest.flatten(dataset.element_spec):
            dataset = dataset.map(restore)
        return distribute(dataset, *args, **kwargs)

    return restoring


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
    """Makes `fit`, `evaluate` and `predict` work under any strategy."""

    fit, evaluate, predict = map(_taking_nones, ("fit", "evaluate", "predict"))

    @keras.Model.jit_compile.setter
    def jit_compile(self, value: Any) -> None:
        if self.distribute_strategy.num_replicas_in_sync > 1 and not ops_are_deterministic():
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
        return DistributedSteps(self, step_function)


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


def hook_losses(model: Model, hooks: LossHooks) -> None:
    """Lets `hooks` wrap the losses of a compiled model, now or when they are built."""
    losses: Any = getattr(model, "_compile_loss", None)
    if losses is not None:
        _hook(losses, hooks)


def spare_losses(model: Model, hooks: LossHooks) -> Callable[..., tf.Tensor] | None:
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


def mixes_rows(loss: object) -> bool:
    """Whether this is one of Keras's losses, and its value for one row depends on the others."""
    function, options = getattr(loss, "fn", loss), getattr(loss, "_fn_kwargs", {})
    if function in (keras.losses.dice, keras.losses.tversky):
        return options.get("axis") is None or 0 in tf.nest.flatten(options["axis"])
    return function is keras.losses.circle


def loss_object(loss: object) -> keras.losses.Loss:
    """Turns a loss's name or function into a `Loss`."""
    loss = keras.losses.get(loss)
    if isinstance(loss, keras.losses.Loss):
        return loss
    wrapper = selection.internal("losses.losses").LossFunctionWrapper
    return wrapper(loss, name=getattr(loss, "__name__", None))


def as_dataset(
    model: Model, data: tuple[Nest, ...], batch_size: int | None
) -> tuple[tf.data.Dataset, int | None]:
    """Reads the inputs, targets and weights as `fit` does. Also returns the number of batches."""
    adapters = selection.internal("trainers.data_adapters")
    adapter = adapters.get_data_adapter(*data, batch_size=batch_size)
    return _with_nones(lambda dataset: dataset)(adapter.get_tf_dataset()), adapter.num_batches


def is_swapping(callback: keras.callbacks.Callback) -> bool | None:
    """Whether a callback has put the averaged weights into the model. None if it never does."""
    swaps = isinstance(callback, keras.callbacks.SwapEMAWeights)
    return callback._ema_weights_in_model if swaps else None


def wants_jit(model: Model) -> bool:
    return bool(model.jit_compile)


def added_losses(layer: Layer) -> list[tf.Tensor]:
    """Returns the list in which the layer collects what `add_loss` is given in a call."""
    return layer._losses


def log_first_replica(model: Model) -> None:
    """Does nothing, as `DistributedSteps` makes the logs in Keras 3."""


def compile_from_config(model: Model, config: Config) -> None:
    """Does what Keras's method does, which declines to run if a class overrides `compile`."""
    model.compile(**keras.saving.deserialize_keras_object(config))
    if model.optimizer is not None and model.built:
        model.optimizer.build(model.trainable_variables)


def resolve_optimizer(optimizer: Optimizer) -> Any:
    return keras.optimizers.get(optimizer)


def forget_traces(model: Model) -> None:
    model.train_function = model.test_function = model.predict_function = None


def uncompile(model: Model) -> None:
    forget_traces(model)
    for metric in (model._loss_tracker, model._compile_metrics):
        model._tracker.untrack(metric)
    for name in ("optimizer", "_compile_config"):
        if name in vars(model):
            layers.detach(model, name)
    model.compiled = False
    model.loss = model._compile_loss = model._compile_metrics = model._loss_tracker = None


def steps_per_execution(model: Model) -> int:
    return model.steps_per_execution
