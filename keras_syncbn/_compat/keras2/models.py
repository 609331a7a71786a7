"""Models in Keras 2."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn._compat import selection, tf_internals
from keras_syncbn._compat.selection import Config, Layer, Model, Nest, Optimizer, keras

concat = selection.internal("engine.training").concat
reduce_per_replica = selection.internal("engine.training").reduce_per_replica
as_keras_calls = tf_internals.as_autograph_is_set
# The configs of these classes list their layers.
TRANSPARENT = (keras.Sequential, selection.internal("engine.functional").Functional)


class Connector(keras.Model):
    """Stands between a user's class and Keras's, whose own methods take a strategy as they are."""


def as_dataset(
    model: Model, data: tuple[Nest, ...], batch_size: int | None
) -> tuple[tf.data.Dataset, int | None]:
    """Reads the inputs, targets and weights as `fit` does. Also returns the number of batches."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    kind = selection.internal("engine.data_adapter").select_data_adapter(x, y)
    adapter = kind(x, y, sample_weights=weights, batch_size=batch_size, model=model, steps=None)
    return adapter.get_dataset(), adapter.get_size()


def after_each_swap(hook: Callable[[keras.callbacks.Callback, bool], None]) -> None:
    """Does nothing, as Keras 2 has no callback that puts the averaged weights into the model."""


def before_distributed_build(hook: Callable[[Model], bool]) -> None:
    """Does nothing, as Keras 2 reads no data ahead to build a model."""


def wants_jit(model: Model) -> bool:
    return bool(model._jit_compile) and not tf_internals.ops_are_deterministic()


def added_losses(layer: Layer) -> list[tf.Tensor]:
    """Returns the list in which the layer collects what `add_loss` is given in a call."""
    return layer._eager_losses


def batches_or_iterator(model: Model, source: Any) -> Any:
    """Returns the source, which Keras 2 always hands over as an iterator."""
    return source


def batches_per_execution(model: Model) -> tf.Variable | None:
    """Returns the variable that Keras lowers at the end of an epoch, or None if it is always 1."""
    steps = model._steps_per_execution
    is_one = steps is None or (steps.numpy() == 1 and not model.autotune_steps_per_execution)
    return None if is_one else steps


def count_batch(model: Model, kind: str) -> None:
    """Advances the counter that `TensorBoard` and `BackupAndRestore` read."""
    counters = {
        "train": model._train_counter,
        "test": model._test_counter,
        "predict": model._predict_counter,
    }
    counters[kind].assign_add(1)


def show_graph(model: Model, traced: Callable[..., Any]) -> None:
    """Leaves the traced training function where `TensorBoard` looks for it."""
    model.train_tf_function = traced


def reduction_of_logs(model: Model) -> str | None:
    """Returns how the replicas' logs are joined. Each replica's metrics cover all the others'."""
    chosen = model.distribute_reduction_method
    return "first" if chosen == "auto" else chosen


def around_each_result(hook: Callable[..., Any]) -> None:
    """Does nothing, as a metric's `result` covers all replicas in Keras 2."""


def autograph_as_in_fit() -> contextlib.AbstractContextManager[object]:
    """Within this, Keras converts the `call` of each layer and loss, as in its own steps."""
    return tf_internals.enabling_autograph()


def compile_from_config(model: Model, config: Config) -> None:
    """Does what Keras's method does, which declines to run if a class overrides `compile`."""
    model.compile(**keras.utils.deserialize_keras_object(config))
    if isinstance(model.optimizer, keras.optimizers.Optimizer) and model.built:
        model.optimizer.build(model.trainable_variables)


def resolve_optimizer(optimizer: Optimizer) -> Any:
    return tf.nest.map_structure(keras.optimizers.get, optimizer)


def forget_traces(model: Model) -> None:
    # `_reset_compile_cache` would also forget which layers were trainable at `compile`.
    model.train_function = model.test_function = model.predict_function = None
    model.train_tf_function = None


def uncompile(model: Model) -> None:
    forget_traces(model)
    for name in ("_compile_config", "loss"):
        if name in vars(model):
            delattr(model, name)
    model._is_compiled = False
    model.optimizer = model.compiled_loss = model.compiled_metrics = None


def steps_per_execution(model: Model) -> int:
    return int(model._steps_per_execution.numpy())


def given_inputs(model: Model) -> list[Any]:
    """Returns the user's `Input`s. A Sequential model without one makes its own from a batch."""
    return (model.inputs or []) if getattr(model, "_has_explicit_input_shape", True) else []
