"""Layers and their variables in Keras 2."""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn._compat import call_stack, hooks, selection, tapes, variables
from keras_syncbn._compat.keras2 import optimizers
from keras_syncbn._compat.selection import Initializer, Layer, Model, Variable, keras
from keras_syncbn._patching import holding

# This is also the base of `SyncBatchNormalization`.
Normalization = keras.layers.BatchNormalization.__base__
# The stock layer's `build` derives these attributes from the input shape.
BUILD_ATTRIBUTES = ("axis", "fused", "_data_format", "_param_shape")
_listing_as_stock = contextvars.ContextVar("listing_as_stock", default=False)


class KeepsOrder(hooks.Mixin):
    """Gives `weights` one order, whether the statistics inside are trainable or not."""

    @property
    def weights(self) -> list[Any]:
        with variables.listing_all_as_trainable():
            return super().weights


class LayerBase(KeepsOrder):
    """Is a base of our layer. Within `stock_weights`, it files its statistics as the stock one."""

    @property
    def trainable_weights(self) -> list[Any]:
        weights = list(filter(variables.may_be_trainable, super().trainable_weights))
        return variables.weights_among(weights) if _listing_as_stock.get() else weights

    @property
    def non_trainable_weights(self) -> list[Any]:
        weights = super().non_trainable_weights
        if not _listing_as_stock.get():
            # A frozen layer has listed all its weights already.
            own = self._trainable_weights if self.trainable else []
            return [weight for weight in own if not variables.may_be_trainable(weight)] + weights
        moving = [
            w for w in self._trainable_weights if variables.owner_of(w) and w is not self.carrier
        ]
        others = variables.weights_among(weights)
        # A frozen layer lists the weights that could train first.
        frozen = 0 if self.trainable else len(variables.weights_among(self._trainable_weights))
        return others[:frozen] + moving + others[frozen:]


def value_of(variable: Variable) -> tf.Tensor:
    return tf.convert_to_tensor(variable)


def raw(variable: Variable) -> tf.Variable:
    """Returns the TensorFlow variable behind a weight."""
    return variable


def add_parameter(layer: Layer, name: str, channels: int) -> Any:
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
    layer: Layer,
    name: str,
    shape: tuple[int, ...],
    initializer: Initializer,
    dtype: str,
    refuse: Callable[[], None] | None,
    takes_gradient: bool,
) -> None:
    """Adds a weight that calls `refuse` for a stock optimizer, or else a plain untrainable one."""
    # Only a stock optimizer applies a statistic's constraint.
    trainable = bool(refuse) and takes_gradient
    constraint = (lambda _: refuse()) if refuse and trainable else None
    options = {"trainable": trainable, "constraint": constraint, "experimental_autocast": False}
    variable = layer.add_weight(name, shape, dtype, initializer, **options)
    setattr(layer, name, variable)
    if refuse:
        variables.mark_statistic(variable, layer)
        variable.syncbn_takes_gradient = takes_gradient
        if not takes_gradient:
            layer._trainable_weights.append(layer._non_trainable_weights.pop())


def loose_variable(name: str, shape: tuple[int, ...], dtype: str) -> Any:
    """Makes a variable of zeros that belongs to no layer."""
    with tf.init_scope():
        return tf.Variable(lambda: tf.zeros(shape, dtype), trainable=False, name=name)


def attach_weight(layer: Layer, name: str, variable: Variable) -> None:
    setattr(layer, name, variable)


def detach(layer: Layer, name: str) -> None:
    delattr(layer, name)


def name_scope(layer: Layer) -> str:
    """Returns the TensorFlow name scope for a built layer's new variables."""
    return "".join(layer.moving_mean.name.rpartition("/")[:2])


def rebind_build(layer: Layer) -> None:
    """Does nothing, as Keras 2 looks `build` up on the class."""


def in_training(layer: Layer, training: Any) -> Any:
    return layer._get_training_value(training)


def with_trainable_flipped(layers: list[Layer]) -> contextlib.AbstractContextManager[None]:
    """Changes nothing, as Keras 2 itself trains with the flags that the layers had at `compile`."""
    return contextlib.nullcontext()


def is_in_call() -> bool:
    """Whether the calling code runs inside the call of any layer or model."""
    return selection.internal("engine.base_layer_utils").call_context().in_call


def is_keras_tensor(value: object) -> bool:
    """Whether this stands for a tensor while a Functional model is being put together."""
    return isinstance(value, selection.internal("engine.keras_tensor").KerasTensor)


def is_stateless() -> bool:
    """Returns False, as Keras 2 has no stateless calls."""
    return False


def stock_optimizer_is_asking(layer: Layer) -> bool:
    """Whether an eager `minimize` of a stock optimizer is asking for the layer's statistics.

    It would meet their constraint only after moving the weights, and calls no other method of a
    variable before that. So only the call stack shows it in time.
    """
    caller = next(call_stack.calling_optimizers(), None) if tf.executing_eagerly() else None
    if caller is None or optimizers.may_intercept(caller):
        return False
    return layer in map(variables.owner_of, tapes.sources() or ())


def before_each_call(hook: Callable[[Layer], None]) -> contextlib.AbstractContextManager[None]:
    """Within this, `hook` is given each layer that is called, before its `call` runs."""
    return hooks.before_method("_get_input_masks", lambda layer, *_: hook(layer))


def shared_losses(layer: Layer) -> list[tf.Tensor]:
    """Returns an empty list, as Keras 2 collects each replica's added losses apart."""
    return []


def stock_weights(model: Model) -> list[Any]:
    """Returns a model's weights as its stock twin would list them.

    A Keras 2 layer lists all trainable weights of its sublayers before the others. So Keras is
    asked for the list while the statistics are filed as the stock layer files them.
    """
    with holding(_listing_as_stock, True):
        return model.weights


def draw_apart(replica_for: Callable[[object], int]) -> None:
    """Does nothing, as each replica has random ops of its own in Keras 2."""
