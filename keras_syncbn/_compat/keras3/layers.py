"""Layers and their variables in Keras 3."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_syncbn._compat import call_stack, hooks, selection, variables
from keras_syncbn._compat.keras3 import optimizers, random
from keras_syncbn._compat.selection import Initializer, Layer, Model, Variable

draw_apart = random.draw_apart
Normalization = keras.layers.BatchNormalization
# The stock layer's `build` derives these attributes from the input shape.
BUILD_ATTRIBUTES = ("_reduction_axes",)


class KeepsOrder(hooks.Mixin):
    """Adds nothing, as Keras 3 does not order a layer's weights by their `trainable`."""


class LayerBase(KeepsOrder):
    """Is a base of our layer, to which Keras 3 needs to add nothing."""


class _Statistic(keras.Variable):
    """A variable that refuses a stock optimizer, as does the TensorFlow one behind it.

    It is marked `overwrite_with_gradient`, so it gets no slots and no loss scale, and a stock
    optimizer assigns it before it changes any weight.
    """

    def __init__(
        self,
        layer: Layer,
        refuse: Callable[[], None],
        takes_gradient: bool,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.syncbn_takes_gradient = takes_gradient
        self._syncbn_guard = functools.partial(_refuse_optimizer, refuse)
        self._protect(self, layer)
        super().__init__(*args, **kwargs)
        self.overwrite_with_gradient = True

    @keras.Variable.trainable.getter
    def trainable(self) -> bool:
        return self._trainable and variables.may_be_trainable(self)

    def _initialize(self, value: tf.Tensor) -> None:
        super()._initialize(value)
        for part in dict.fromkeys(part.ref() for part in variables.with_components(self._value)):
            self._protect(part.deref(), variables.owner_of(self))
            part.deref().overwrite_with_gradient = True

    def _protect(self, variable: Variable, layer: Layer) -> None:
        variables.mark_statistic(variable, layer)
        variables.before_assign(variable, self._syncbn_guard)


def _refuse_optimizer(refuse: Callable[[], None]) -> None:
    # An assignment by anyone else, such as an EMA teacher, is fine and looks just the same.
    # Only the caller tells them apart. A constraint would run after the weights have moved.
    caller = next(call_stack.calling_optimizers(), None)
    if caller is not None and not optimizers.may_intercept(caller):
        refuse()


def value_of(variable: Variable) -> tf.Tensor:
    """Reads a weight, or what a `StatelessScope` holds in its place."""
    return tf.convert_to_tensor(
        variable.value if isinstance(variable, keras.Variable) else variable
    )


def raw(variable: Variable) -> tf.Variable:
    """Returns the TensorFlow variable behind a weight."""
    if not isinstance(variable, keras.Variable):
        return variable
    # While Keras infers shapes, a new weight has only a stand-in value.
    return variable.value if variable._value is None else variable._value


def add_parameter(layer: Layer, name: str, channels: int) -> Any:
    return layer.add_weight(
        name=name,
        shape=(channels,),
        initializer=getattr(layer, f"{name}_initializer"),
        regularizer=getattr(layer, f"{name}_regularizer"),
        constraint=getattr(layer, f"{name}_constraint"),
        autocast=False,
    )


def add_statistic(
    layer: Layer,
    name: str,
    shape: tuple[int, ...],
    initializer: Initializer,
    dtype: str,
    refuse: Callable[[], None] | None,
    takes_gradient: bool,
) -> None:
    """Adds a weight that calls `refuse` for a stock optimizer, or else a plain untrainable one."""
    options = {"autocast": False, "name": name}
    if refuse:
        # It is trainable at birth in a frozen layer too, as a TensorFlow variable cannot thaw.
        variable = _Statistic(layer, refuse, takes_gradient, initializer, shape, dtype, **options)
    else:
        variable = keras.Variable(initializer, shape, dtype, trainable=False, **options)
    with variables.listing_all_as_trainable():
        attach_weight(layer, name, variable)


def loose_variable(name: str, shape: tuple[int, ...], dtype: str) -> Any:
    """Makes a variable of zeros that belongs to no layer."""
    return keras.Variable("zeros", shape, dtype, trainable=False, autocast=False, name=name)


def attach_weight(layer: Layer, name: str, variable: Variable) -> None:
    locked, layer._tracker.locked = layer._tracker.locked, False
    layer._track_variable(variable)
    setattr(layer, name, variable)
    layer._tracker.locked = locked
    variable._path = f"{layer.path or layer.name}/{name}"


def detach(layer: Layer, name: str) -> None:
    """Works like `delattr`, which in Keras 3 also runs the garbage collector and is very slow."""
    if isinstance(value := vars(layer).pop(name), keras.Variable):
        layer._untrack_variable(value)
    layer._delete_tracking(name)


def name_scope(layer: Layer) -> str:
    """Returns the TensorFlow name scope for a built layer's new variables."""
    return ""


def rebind_build(layer: Layer) -> None:
    """Replaces the `build` that Keras binds to each instance, which is still the old class's."""
    method = type(layer).build.__get__(layer)

    @functools.wraps(method)
    def build(*args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        layer._build_shapes_dict = inspect.signature(method).bind(*args, **kwargs).arguments
        layer.built = True

    vars(layer)["build"] = build


def in_training(layer: Layer, training: Any) -> Any:
    return training if layer.trainable else False


@contextlib.contextmanager
def with_trainable_flipped(layers: list[Layer]) -> Iterator[None]:
    """Within this, these layers and their own weights have the opposite `trainable`."""
    # The public attribute would also set the flags of all the layers inside.
    wanted = [
        (each, not layer.trainable)
        for layer in layers
        for each in (layer, *layer._trainable_variables)
    ]
    before = [(each, each._trainable) for each, _ in wanted]
    try:
        for each, flag in wanted:
            each._trainable = flag
        yield
    finally:
        for each, flag in before:
            each._trainable = flag


def is_in_call() -> bool:
    """Whether the calling code runs inside the call of any layer or model."""
    return (
        selection.internal("backend.common.global_state").get_global_attribute("current_call_ctx")
        is not None
    )


def is_keras_tensor(value: object) -> bool:
    """Whether this stands for a tensor while a Functional model is being put together."""
    return isinstance(value, keras.KerasTensor)


def is_stateless() -> bool:
    """Whether assignments are only collected, as in `stateless_call` or to infer shapes."""
    return selection.internal("backend.common.stateless_scope").in_stateless_scope()


def stock_optimizer_is_asking(layer: Layer) -> bool:
    """Whether to refuse in the backward pass. Keras 3 need not, as `_Statistic` does in time."""
    return False


def before_each_call(hook: Callable[[Layer], None]) -> contextlib.AbstractContextManager[None]:
    """Within this, `hook` is given each layer that is called, before it clears its losses."""
    return hooks.before_method("_get_call_context", lambda layer, *_: hook(layer))


def shared_losses(layer: Layer) -> list[tf.Tensor]:
    """Returns the list in which all replicas collect what the layer's `add_loss` is given."""
    return layer._losses


def stock_weights(model: Model) -> list[Any]:
    """Returns a model's weights as its stock twin would list them."""
    owned = ((weight, variables.owner_of(weight)) for weight in model.weights)
    return [weight for weight, owner in owned if owner is None or weight is not owner.carrier]
