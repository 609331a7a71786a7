"""Models in Keras 3."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_syncbn._compat import selection
from keras_syncbn._compat.keras3 import data, layers, losses
from keras_syncbn._compat.selection import Config, Layer, Model, Nest, Optimizer
from keras_syncbn._compat.tf_internals import ops_are_deterministic, with_open_rows
from keras_syncbn._patching import holding, wrap_for_good

as_dataset, batches_or_iterator = data.as_dataset, data.batches_or_iterator
concat = selection.internal("backend.tensorflow.trainer").concat
reduce_per_replica = selection.internal("backend.tensorflow.trainer").reduce_per_replica
# The configs of these classes list their layers.
TRANSPARENT = (keras.Sequential, selection.internal("models.functional").Functional)


def _first_shard(strategy: tf.distribute.Strategy, dataset: Any) -> Any:
    """Returns just the shard's specs where they have ranks, as reading ahead drains a generator."""
    specs = data.shard_specs(dataset.element_spec)
    if all(spec is None or spec.shape.rank is not None for spec in tf.nest.flatten(specs)):
        return specs
    return strategy.experimental_local_results(next(iter(dataset)))[0]


class Connector(keras.Model):
    """Stands between a user's class and Keras's, and lets Keras's own methods take a strategy."""

    fit, evaluate, predict = map(
        data.taking_nones, (keras.Model.fit, keras.Model.evaluate, keras.Model.predict)
    )

    def predict_on_batch(self, x: Nest) -> Nest:
        """Splits the batch. Keras would give all of it to each replica, and return it twice."""
        if self.distribute_strategy.num_replicas_in_sync == 1:
            return super().predict_on_batch(x)
        return super().predict(data.one_batch((x,)), verbose=0)

    @keras.Model.jit_compile.setter
    def jit_compile(self, value: Any) -> None:
        if self.distribute_strategy.num_replicas_in_sync > 1 and not ops_are_deterministic():
            self._jit_compile = value  # Keras would switch it off. The model compiles its calls.
        else:
            keras.Model.jit_compile.fset(self, value)

    def _compute_loss(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        """Keras's own steps call `compute_loss` through this."""
        with holding(losses.keras_is_asking, True):
            return super()._compute_loss(*args, **kwargs)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Builds on one shard. Keras would average them, which needs equal and local shards."""
        if type(self).call is keras.Model.call:
            return  # Keras would fail on a trainer such as a GAN, which it takes on one device.
        if self._distribute_strategy is not None and iterator is not None:
            data_batch = _first_shard(self.distribute_strategy, iterator._get_iterator())
            # A loss may need more rows than a shard has. In a step it gets those of all replicas.
            with contextlib.suppress(ValueError):
                return super()._maybe_symbolic_build(data_batch=data_batch)
            data_batch = tf.nest.map_structure(with_open_rows, data_batch)
        super()._maybe_symbolic_build(data_batch=data_batch)


def after_each_swap(hook: Callable[[keras.callbacks.Callback, bool], None]) -> None:
    """From now on, `hook` is given each `SwapEMAWeights` that has swapped the model's weights.

    It is also told whether the model now has the averaged ones.
    """

    def swapping(swap: Callable[..., None], callback: keras.callbacks.SwapEMAWeights) -> None:
        swap(callback)
        hook(callback, not callback._ema_weights_in_model)

    wrap_for_good(keras.callbacks.SwapEMAWeights, "_swap_variables", swapping)


def before_distributed_build(hook: Callable[[Model], bool]) -> None:
    """From now on, `hook` is given each model that Keras is about to build under a strategy.

    Keras reads ahead in the data for that. If `hook` returns True, it has given the model another
    class, whose method then runs instead.
    """

    def building(build: Callable[..., None], model: Model, *args: Any, **kwargs: Any) -> None:
        if model._distribute_strategy is not None and hook(model):
            return model._maybe_symbolic_build(*args, **kwargs)
        return build(model, *args, **kwargs)

    wrap_for_good(keras.Model, "_maybe_symbolic_build", building)


def wants_jit(model: Model) -> bool:
    return bool(model.jit_compile)


def added_losses(layer: Layer) -> list[tf.Tensor]:
    """Returns the list in which the layer collects what `add_loss` is given in a call."""
    return layer._losses


def batches_per_execution(model: Model) -> int | None:
    """Returns `steps_per_execution`, or None if an execution is always one batch."""
    return None if model.steps_per_execution == 1 else model.steps_per_execution


def count_batch(model: Model, kind: str) -> None:
    """Does nothing, as Keras 3's callbacks count the batches themselves."""


def show_graph(model: Model, traced: Callable[..., Any]) -> None:
    """Does nothing, as Keras 3 keeps no traced function for TensorBoard."""


def reduction_of_logs(model: Model) -> str | None:
    """Returns None, as Keras 3 has no setting for how the replicas' logs are joined."""
    return None


def around_each_result(hook: Callable[..., Any]) -> None:
    """From now on, the `result` of each metric class that exists calls `hook(original, metric)`."""
    classes = [keras.metrics.Metric]
    for cls in classes:
        classes += cls.__subclasses__()
        if "result" in vars(cls) and "_syncbn_has_hook" not in vars(cls):
            cls._syncbn_has_hook = True
            wrap_for_good(cls, "result", hook)


def autograph_as_in_fit() -> contextlib.AbstractContextManager[object]:
    """Changes nothing, as Keras 3 traces its steps without AutoGraph."""
    return contextlib.nullcontext()


def as_keras_calls(call: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the `call` of a layer or a loss as it is, as Keras 3 converts none."""
    return call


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


def given_inputs(model: Model) -> list[Any]:
    """Returns the user's `Input`s. A Sequential model without one makes its own from a batch."""
    if isinstance(model, keras.Sequential):
        tracked = model._tracker.config["layers"][1]
        if not (tracked and isinstance(tracked[0], keras.layers.InputLayer)):
            return []
    return tf.nest.flatten(getattr(model, "inputs", None) or [])
