"""Makes the variables that a layer's options call for, beyond gamma and beta."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import Initializer, Layer, Variable
from keras_syncbn._statistics import ownership, payload
from keras_syncbn._statistics.moments import work_dtype
from keras_syncbn._statistics.own_moves import OwnMoves
from keras_syncbn._statistics.rules import rule_of


def add_statistics(layer: Layer, channels: int) -> None:
    """Adds the variables of the layer's rule, its carrier and its memory, where it has them."""
    dtype = work_dtype(layer.dtype).name
    by_optimizer = layer.updates == "optimizer"
    refuse = functools.partial(ownership.refuse_stock_optimizer, layer.name)

    def add(name: str, shape: tuple[int, ...], initializer: Initializer) -> None:
        _compat.layers.add_statistic(
            layer,
            name,
            shape,
            initializer,
            dtype,
            refuse if by_optimizer else None,
            takes_gradient=name in ownership.names_of(layer),
        )

    def stddev(shape: tuple[int, ...], dtype: str | None = None) -> tf.Tensor:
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
    vars(layer)["held_memory"] = (
        ownership.HeldMemory(channels, dtype) if layer.accumulated else None
    )
    if layer.held_memory:
        # Whoever sets the statistics sets other weights too, which the memory does not fit.
        _compat.before_assign(layer.moving_variance, layer.held_memory.clear)
    vars(layer)["own_moves"] = OwnMoves(layer) if by_optimizer else None


def remove_statistics(layer: Layer) -> dict[str, Variable]:
    """Takes the statistics from a built layer, stock or not, and returns them by name."""
    values = {name: _compat.layers.raw(getattr(layer, name)) for name in rule_of(layer).names}
    for name in values:
        _compat.layers.detach(layer, name)
    if "carrier" in vars(layer):
        _compat.layers.detach(layer, "carrier")
    for name in ("held_memory", "own_moves"):
        vars(layer).pop(name, None)
    return values


def take_over(layer: Layer, old: dict[str, Variable]) -> None:
    """Gives the layer's new statistics the values and the storage of its old ones.

    A function that was traced earlier then still reads and writes the layer's statistics. Those
    that renormalization adds start from the moving ones.
    """
    values = {name: variable.numpy() for name, variable in old.items()}
    values = values_for(layer, values["moving_mean"], values["moving_variance"]) | values
    for name in rule_of(layer).names:
        new = _compat.layers.raw(getattr(layer, name))
        if name in old and (new.dtype, new.shape) == (old[name].dtype, old[name].shape):
            _compat.share_storage(new, old[name])
        for copy in _compat.components(new):
            copy.assign(tf.cast(values[name], new.dtype))


def values_for(layer: Layer, mean: np.ndarray, variance: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the statistics by name with which a layer, stock or not, has these moments."""
    kinds = {"mean": mean, "variance": variance, "stddev": (variance + layer.epsilon) ** 0.5}
    return {name: kinds[name.partition("_")[2]] for name in rule_of(layer).names}


def saved_weights(layer: Layer) -> list[Any]:
    """Returns the weights that a Keras file holds for the layer itself, the statistics last."""
    if not layer.built:
        return []
    statistics = [getattr(layer, name) for name in rule_of(layer).names]
    inner = [weight for child in _compat.sublayers(layer) for weight in child.weights]
    elsewhere = set(map(id, (*statistics, *inner, getattr(layer, "carrier", None))))
    return [weight for weight in layer.weights if id(weight) not in elsewhere] + statistics
