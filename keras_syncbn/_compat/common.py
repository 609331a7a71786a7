"""What both Keras generations share, and TensorFlow's internals."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from keras_syncbn._compat.selection import keras

_OWNER = "_keras_syncbn_layer"
# The attributes of a function that TensorFlow is not to copy into its callers.
NO_INLINE = {"_noinline": True}

# The base of a class that is only ever combined with one of Keras's, and uses its attributes.
if TYPE_CHECKING:
    Mixin = Any
else:
    Mixin = object


def mark_statistic(variable: Any, layer: Any) -> None:
    for part in (variable, *components(variable)):
        setattr(part, _OWNER, layer)


def owner_of(variable: object) -> Any:
    """The layer whose statistic this is, or None."""
    return getattr(variable, _OWNER, None)


def unwrapped_optimizer_error(layer: Any) -> ValueError:
    return ValueError(
        f"Layer '{layer.name}' hands its batch moments to the optimizer, but this optimizer would "
        "take them for gradients. Train with `keras_syncbn.wrap_optimizer(optimizer)`, or call "
        "`keras_syncbn.wrap_model(model)` before `compile`."
    )


def components(variable: Any) -> tuple[Any, ...]:
    """A variable's copies on this worker's devices."""
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else (variable,)


def strategy_of(variable: tf.Variable) -> tf.distribute.Strategy:
    """The strategy that a variable was made under, or else the current one."""
    return getattr(variable, "_distribute_strategy", None) or tf.distribute.get_strategy()


def scope_of(strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[Any]:
    """The strategy's scope, unless the caller is in it, or in one of its replicas."""
    if strategy is tf.distribute.get_strategy():
        return contextlib.nullcontext()
    return strategy.scope()


def total_over_replicas(value: tf.Tensor) -> tf.Tensor:
    """Sums a few numbers. Within one worker that takes a copy to the host, not a collective."""
    if tf.distribute.get_strategy().num_replicas_in_sync == 1:
        return value
    return tf.distribute.get_replica_context().merge_call(
        lambda strategy, values: strategy.reduce("SUM", values, axis=None), (value,)
    )


def on_all_replicas(condition: tf.Tensor) -> tf.Tensor:
    return tf.equal(total_over_replicas(tf.cast(~condition, tf.float32)), 0)


def in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def sum_both(first: tf.Tensor, second: tf.Tensor, axis: int) -> list[tf.Tensor]:
    """Two sums as one reduction. It runs only within XLA."""
    zeros = [tf.zeros((), first.dtype)] * 2
    return xla.variadic_reduce([first, second], zeros, [axis], _pair_adder(first.dtype))


@functools.cache
def _pair_adder(dtype: tf.DType) -> Any:
    with tf.init_scope():
        add = tf.function(lambda a, b, c, d: (a + c, b + d), autograph=False)
        return add.get_concrete_function(*[tf.TensorSpec((), dtype)] * 4)


def stack() -> Iterator[FrameType]:
    """The calling frames, innermost first: for what Keras and TensorFlow tell in no other way."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def calling_instance(kind: type) -> Any:
    """The innermost object of this kind with a method on the stack, or None."""
    methods = (frame for frame in stack() if "self" in frame.f_code.co_varnames)
    selves = (frame.f_locals.get("self") for frame in methods)
    return next((instance for instance in selves if isinstance(instance, kind)), None)


def in_vectorized_map() -> bool:
    return not tf.executing_eagerly() and any(f.f_code.co_name == "_pfor_impl" for f in stack())


def internal(module: str) -> Any:
    """A private module of the running Keras."""
    return importlib.import_module(f"{keras.__name__}.src.{module}")


def class_reference(cls: type) -> dict[str, Any]:
    """How Keras names a class in a saved config."""
    reference = internal("saving.serialization_lib").serialize_with_public_class(cls)
    return {key: reference[key] for key in ("module", "class_name", "registered_name")}
