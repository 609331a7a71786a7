"""Layers and their variables in Keras 2."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn._compat import call_stack, variables
from keras_syncbn._compat.keras2 import optimizers
from keras_syncbn._compat.selection import keras

# This is also the base of `SyncBatchNormalization`.
Normalization = keras.layers.BatchNormalization.__base__
# The stock layer's `build` derives these attributes from the input shape.
BUILD_ATTRIBUTES = ("axis", "fused", "_data_format", "_param_shape")


def raw(variable: Any) -> tf.Variable:
    """Returns the TensorFlow variable behind a weight."""
    return variable


def add_parameter(layer: Any, name: str, channels: int) -> Any:
    return layer.add_weight(
        name=name,
        shape=(channels,),
        dtype="float64" if layer.dtype == "float64" else "float32",
        initializer=getattr(layer, f"{name}_initializer"),
        regularizer=getattr(layer, f"{name}_regularizer"),
        constraint=getattr(layer, f"{name}_constraint"),
        experimental_autocast=False,
    )


def add_statistic(
    layer: Any,
    name: str,
    shape: tuple[int, ...],
    initializer: Any,
    dtype: str,
    refuse: Callable[[Any], None] | None,
) -> None:
    """Adds a trainable weight that calls `refuse` for a stock optimizer, or else a plain one."""
    # Only a stock optimizer applies a statistic's constraint.
    options = {"trainable": bool(refuse), "constraint": refuse, "experimental_autocast": False}
    variable = layer.add_weight(name, shape, dtype, initializer, **options)
    if refuse:
        variables.mark_statistic(variable, layer)
    setattr(layer, name, variable)


def loose_variable(name: str, shape: tuple[int, ...], dtype: str) -> Any:
    """Makes a variable of zeros that belongs to no layer."""
    with tf.init_scope():
        return tf.Variable(lambda: tf.zeros(shape, dtype), trainable=False, name=name)


def attach_weight(layer: Any, name: str, variable: Any) -> None:
    setattr(layer, name, variable)


def detach(layer: Any, name: str) -> None:
    delattr(layer, name)


def name_scope(layer: Any) -> str:
    """Returns the TensorFlow name scope for a built layer's new variables."""
    return "".join(layer.moving_mean.name.rpartition("/")[:2])


def set_class(layer: Any, cls: type) -> None:
    object.__setattr__(layer, "__class__", cls)


def rebind_build(layer: Any) -> None:
    """Does nothing, as Keras 2 looks `build` up on the class."""


def in_training(layer: Any, training: Any) -> Any:
    return layer._get_training_value(training)


def stock_optimizer_is_asking(layer: Any) -> bool:
    """Whether an eager `minimize` of a stock optimizer is asking for the layer's statistics.

    It would meet their constraint only after moving the weights, and calls no other method of a
    variable before that. So only the call stack shows it in time.
    """
    if not tf.executing_eagerly():
        return False
    for frame in call_stack.frames():
        if frame.f_code.co_name in ("compute_gradients", "_compute_gradients"):
            optimizer, wanted = map(frame.f_locals.get, ("self", "var_list"))
            asked = any(variables.owner_of(v) is layer for v in tf.nest.flatten(wanted))
            if asked and not optimizers.may_intercept(optimizer):
                return True
    return False


def sublayers(layer: Any, recursive: bool = True) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=recursive))


def stock_weights(model: Any) -> list[Any]:
    """Returns a model's weights as its stock twin would list them.

    A Keras 2 layer lists all trainable weights of its sublayers before the others. So Keras is
    asked for the list while the statistics are filed as the stock layer files them.
    """
    names = ("_trainable_weights", "_non_trainable_weights")
    owners = set(map(variables.owner_of, model.weights)) - {None}
    before = {layer: {name: vars(layer)[name] for name in names} for layer in owners}
    try:
        for layer, lists in before.items():
            trainable, others = lists.values()
            moving = [w for w in trainable if variables.owner_of(w) and w is not layer.carrier]
            vars(layer).update(zip(names, (variables.weights_among(trainable), moving + others)))
        return model.weights
    finally:
        for layer, lists in before.items():
            vars(layer).update(lists)
