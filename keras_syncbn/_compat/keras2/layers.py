"""Layers and their variables in Keras 2."""

from typing import Any

import tensorflow as tf

from keras_syncbn._compat import common
from keras_syncbn._compat.keras2 import optimizers
from keras_syncbn._compat.selection import keras

# Also the base of `SyncBatchNormalization`.
Normalization = keras.layers.BatchNormalization.__base__
# What the stock layer's `build` derives from the input shape.
BUILD_ATTRIBUTES = ("axis", "fused", "_data_format", "_param_shape")


def raw(variable: Any) -> tf.Variable:
    """The TensorFlow variable behind a weight."""
    return variable


def add_parameter(layer: Any, name: str, channels: int) -> Any:
    return layer.add_weight(
        name=name,
        shape=(channels,),
        dtype=layer._param_dtype,
        initializer=getattr(layer, f"{name}_initializer"),
        regularizer=getattr(layer, f"{name}_regularizer"),
        constraint=getattr(layer, f"{name}_constraint"),
        experimental_autocast=False,
    )


def add_statistic(
    layer: Any, name: str, shape: tuple[int, ...], initializer: Any, dtype: str
) -> None:
    def refuse(_: tf.Tensor) -> None:
        """Only a stock optimizer applies a statistic's constraint."""
        raise common.unwrapped_optimizer_error(layer)

    variable = layer.add_weight(
        name, shape, dtype, initializer, constraint=refuse, experimental_autocast=False
    )
    common.mark_statistic(variable, layer)
    setattr(layer, name, variable)


def attach_weight(layer: Any, name: str, variable: Any) -> None:
    setattr(layer, name, variable)


def detach(layer: Any, name: str) -> None:
    delattr(layer, name)


def name_scope(layer: Any) -> str:
    """The TensorFlow name scope for a built layer's new variables."""
    return "".join(layer.moving_mean.name.rpartition("/")[:2])


def set_class(layer: Any, cls: type) -> None:
    object.__setattr__(layer, "__class__", cls)


def rebind_build(layer: Any) -> None:
    """Keras 2 looks `build` up on the class."""


def in_training(layer: Any, training: Any) -> Any:
    return layer._get_training_value(training)


def check_consumer(layer: Any) -> None:
    """Stops an eager `minimize` by a stock optimizer, which meets the constraint too late."""
    if not tf.executing_eagerly():
        return
    for frame in common.stack():
        if frame.f_code.co_name in ("compute_gradients", "_compute_gradients"):
            optimizer, variables = map(frame.f_locals.get, ("self", "var_list"))
            asked = any(common.owner_of(v) is layer for v in tf.nest.flatten(variables))
            if asked and not optimizers.may_intercept(optimizer):
                raise common.unwrapped_optimizer_error(layer)


def sublayers(layer: Any, recursive: bool = True) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=recursive))
