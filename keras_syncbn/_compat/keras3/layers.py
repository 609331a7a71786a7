"""Layers and their variables in Keras 3."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from keras_syncbn._compat import common

Normalization = keras.layers.BatchNormalization
# What the stock layer's `build` derives from the input shape.
BUILD_ATTRIBUTES = ("_reduction_axes",)


class _Statistic(keras.Variable):
    """A variable that refuses a stock optimizer.

    It is marked `overwrite_with_gradient`, so it gets no slots and no loss scale, and a stock
    optimizer assigns it before it changes any weight. An assignment by anyone else, such as an
    EMA teacher's, is fine.
    """

    def __init__(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        common.mark_statistic(self, layer)
        super().__init__(*args, **kwargs)
        self.overwrite_with_gradient = True

    def _initialize(self, value: Any) -> None:
        super()._initialize(value)
        common.mark_statistic(self._value, common.owner_of(self))

    def assign(self, value: Any) -> Any:
        frame = inspect.currentframe()
        caller = frame.f_back.f_locals.get("self") if frame and frame.f_back else None
        if isinstance(caller, keras.optimizers.Optimizer):
            raise common.unwrapped_optimizer_error(common.owner_of(self))
        return super().assign(value)


def raw(variable: Any) -> tf.Variable:
    """The TensorFlow variable behind a weight."""
    if not isinstance(variable, keras.Variable):
        return variable
    # While Keras infers shapes, a new weight has only a stand-in value.
    return variable.value if variable._value is None else variable._value


def add_parameter(layer: Any, name: str, channels: int) -> Any:
    return layer.add_weight(
        name=name,
        shape=(channels,),
        initializer=getattr(layer, f"{name}_initializer"),
        regularizer=getattr(layer, f"{name}_regularizer"),
        constraint=getattr(layer, f"{name}_constraint"),
        autocast=False,
    )


def add_statistic(
    layer: Any, name: str, shape: tuple[int, ...], initializer: Any, dtype: str
) -> None:
    # Trainable at birth in a frozen layer too: the TensorFlow variable cannot be thawed.
    variable = _Statistic(layer, initializer, shape, dtype, autocast=False, name=name)
    attach_weight(layer, name, variable)


def attach_weight(layer: Any, name: str, variable: Any) -> None:
    locked, layer._tracker.locked = layer._tracker.locked, False
    layer._track_variable(variable)
    setattr(layer, name, variable)
    layer._tracker.locked = locked
    variable._path = f"{layer.path or layer.name}/{name}"


def detach(layer: Any, name: str) -> None:
    """As `delattr`, which in Keras 3 also runs the garbage collector: a minute per large model."""
    if isinstance(value := vars(layer).pop(name), keras.Variable):
        layer._untrack_variable(value)
    layer._delete_tracking(name)


def name_scope(layer: Any) -> str:
    """The TensorFlow name scope for a built layer's new variables."""
    return ""


def set_class(layer: Any, cls: type) -> None:
    object.__setattr__(layer, "__class__", cls)


def rebind_build(layer: Any) -> None:
    """Keras wraps `build` per instance, so after `set_class` the old class's would still run."""
    method = type(layer).build.__get__(layer)
    wrapper = vars(layer)["build"]
    for cell in wrapper.__closure__:
        if cell.cell_contents is wrapper.__wrapped__:
            cell.cell_contents = method
    wrapper.__wrapped__ = method


def in_training(layer: Any, training: Any) -> Any:
    return training if layer.trainable else False


def check_consumer(layer: Any) -> None:
    """Nothing to check in the backward pass: `_Statistic` refuses in time."""


def sublayers(layer: Any, recursive: bool = True) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=recursive))
