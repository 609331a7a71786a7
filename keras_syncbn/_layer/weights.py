"""Makes the variables that a layer's options call for, beyond gamma and beta."""

import functools
from typing import Any

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._statistics import ownership, payload
from keras_syncbn._statistics.memory import Memory
from keras_syncbn._statistics.moments import work_dtype
from keras_syncbn._statistics.rules import rule_of


class HeldMemory:
    """Holds a layer's memory where Keras does not track it, as the optimizer saves it.

    The layer makes the variable all the same, because it is traced before the optimizer is built.
    """

    def __init__(self, channels: int, dtype: str) -> None:
        shape = len(Memory._fields), channels
        self.variable = _compat.layers.loose_variable("accumulation_memory", shape, dtype)

    def clear(self) -> None:
        with tf.init_scope():
            for copy in _compat.components(_compat.layers.raw(self.variable)):
                copy.assign(tf.zeros(copy.shape, copy.dtype))


def add_statistics(layer: Any, channels: int) -> None:
    """Adds the variables of the layer's rule, its carrier and its memory, where it has them."""
    dtype = work_dtype(layer.dtype).name
    by_optimizer = layer.updates == "optimizer"
    refuse = functools.partial(ownership.refuse_stock_optimizer, layer.name)

    def add(name: str, shape: tuple[int, ...], initializer: Any) -> None:
        _compat.layers.add_statistic(
            layer, name, shape, initializer, dtype, refuse if by_optimizer else None
        )

    def stddev(shape: Any, dtype: Any = None) -> tf.Tensor:
        return tf.sqrt(layer.moving_variance_initializer(shape, dtype=dtype))

    initializers = {
        "mean": layer.moving_mean_initializer,
        "variance": layer.moving_variance_initializer,
        "stddev": stddev,
    }
    for name in rule_of(layer).names:
        add(name, (channels,), initializers[name.partition("_")[2]])
    if by_optimizer:
        rows = payload.CARRIER_ROWS + layer.accumulated * len(payload.GradientSums._fields)
        add("carrier", (rows, channels), "zeros")
    vars(layer)["held_memory"] = HeldMemory(channels, dtype) if layer.accumulated else None


def remove_statistics(layer: Any) -> dict[str, Any]:
    """Takes the statistics from a built layer, stock or not, and returns their values by name."""
    values = {name: getattr(layer, name).numpy() for name in rule_of(layer).names}
    for name in values:
        _compat.layers.detach(layer, name)
    if "carrier" in vars(layer):
        _compat.layers.detach(layer, "carrier")
    vars(layer).pop("held_memory", None)
    return values


def values_for(layer: Any, mean: Any, variance: Any) -> dict[str, Any]:
    """Returns the statistics by name with which a layer, stock or not, has these moments."""
    kinds = {"mean": mean, "variance": variance, "stddev": (variance + layer.epsilon) ** 0.5}
    return {name: kinds[name.partition("_")[2]] for name in rule_of(layer).names}


def saved_weights(layer: Any) -> list[Any]:
    """Returns the weights that a Keras file holds for the layer itself, the statistics last."""
    if not layer.built:
        return []
    statistics = [getattr(layer, name) for name in rule_of(layer).names]
    inner = [weight for child in _compat.layers.sublayers(layer) for weight in child.weights]
    elsewhere = set(map(id, (*statistics, *inner, getattr(layer, "carrier", None))))
    return [weight for weight in layer.weights if id(weight) not in elsewhere] + statistics
