"""Layers and their variables in Keras 3."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_syncbn._compat import call_stack, variables

Normalization = keras.layers.BatchNormalization
# The stock layer's `build` derives these attributes from the input shape.
BUILD_ATTRIBUTES = ("_reduction_axes",)


class _Statistic(keras.Variable):
    """A trainable variable that refuses a stock optimizer.

    It is marked `overwrite_with_gradient`, so it gets no slots and no loss scale, and a stock
    optimizer assigns it before it changes any weight.
    """

    def __init__(
        self, layer: Any, refuse: Callable[[Any], None], *args: Any, **kwargs: Any
    ) -> None:
        variables.mark_statistic(self, layer)
        self.refuse = refuse
        super().__init__(*args, **kwargs)
        self.overwrite_with_gradient = True

    def _initialize(self, value: Any) -> None:
        super()._initialize(value)
        variables.mark_statistic(self._value, variables.owner_of(self))

    def assign(self, value: Any) -> Any:
        # An assignment by anyone else, such as an EMA teacher, is fine and looks just the same.
        # Only the caller tells them apart. A constraint would run after the weights have moved.
        caller = next(itertools.islice(call_stack.frames(), 1, None))
        if isinstance(caller.f_locals.get("self"), keras.optimizers.Optimizer):
            self.refuse(value)
        return super().assign(value)


def raw(variable: Any) -> tf.Variable:
    """Returns the TensorFlow variable behind a weight."""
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
    layer: Any,
    name: str,
    shape: tuple[int, ...],
    initializer: Any,
    dtype: str,
    refuse: Callable[[Any], None] | None,
) -> None:
    """Adds a trainable weight that calls `refuse` for a stock optimizer, or else a plain one."""
    options = {"autocast": False, "name": name}
    if refuse:
        # It is trainable at birth in a frozen layer too, as a TensorFlow variable cannot thaw.
        variable = _Statistic(layer, refuse, initializer, shape, dtype, **options)
    else:
        variable = keras.Variable(initializer, shape, dtype, trainable=False, **options)
    attach_weight(layer, name, variable)


def loose_variable(name: str, shape: tuple[int, ...], dtype: str) -> Any:
    """Makes a variable of zeros that belongs to no layer."""
    return keras.Variable("zeros", shape, dtype, trainable=False, autocast=False, name=name)


def attach_weight(layer: Any, name: str, variable: Any) -> None:
    locked, layer._tracker.locked = layer._tracker.locked, False
    layer._track_variable(variable)
    setattr(layer, name, variable)
    layer._tracker.locked = locked
    variable._path = f"{layer.path or layer.name}/{name}"


def detach(layer: Any, name: str) -> None:
    """Works like `delattr`, which in Keras 3 also runs the garbage collector and is very slow."""
    if isinstance(value := vars(layer).pop(name), keras.Variable):
        layer._untrack_variable(value)
    layer._delete_tracking(name)


def name_scope(layer: Any) -> str:
    """Returns the TensorFlow name scope for a built layer's new variables."""
    return ""


def set_class(layer: Any, cls: type) -> None:
    object.__setattr__(layer, "__class__", cls)


def rebind_build(layer: Any) -> None:
    """Replaces the `build` that Keras binds to each instance, which is still the old class's."""
    method = type(layer).build.__get__(layer)

    @functools.wraps(method)
    def build(*args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        layer._build_shapes_dict = inspect.signature(method).bind(*args, **kwargs).arguments
        layer.built = True

    vars(layer)["build"] = build


def in_training(layer: Any, training: Any) -> Any:
    return training if layer.trainable else False


def stock_optimizer_is_asking(layer: Any) -> bool:
    """Whether to refuse in the backward pass. Keras 3 need not, as `_Statistic` does in time."""
    return False


def sublayers(layer: Any, recursive: bool = True) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=recursive))


def stock_weights(model: Any) -> list[Any]:
    """Returns a model's weights as its stock twin would list them."""
    owned = ((weight, variables.owner_of(weight)) for weight in model.weights)
    return [weight for weight, owner in owned if owner is None or weight is not owner.carrier]
