"""Turns one stock layer into a `BatchNormReplica`, or back, without changing its identity."""

from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import keras
from keras_syncbn._layer.layer import BatchNormReplica, check_stock_features, single_axis
from keras_syncbn._layer.options import Options

Stock = keras.layers.BatchNormalization
_MOVING = ("moving_mean", "moving_variance")


def plan(layer: Any, changes: dict[str, Any]) -> Options:
    """The options that the layer will have. Raises if it cannot be converted."""
    if not isinstance(layer, BatchNormReplica) and type(layer) is not Stock:
        raise ValueError(
            f"Layer '{layer.name}' is a {type(layer).__name__}, a subclass of the stock layer, and "
            "would lose its own behaviour. Derive it from `BatchNormReplica`, or replace it."
        )
    try:
        check_stock_features(getattr(layer, "renorm", False), getattr(layer, "adjustment", None))
        axis = single_axis(layer.axis)
        if type(layer) is Stock and getattr(layer, "virtual_batch_size", None):
            raise ValueError("Keras 2's `virtual_batch_size` has weights of another shape.")
        options = Options.of(layer, **changes)
        if layer.built:
            options.check_axis(axis % layer.input_spec.ndim)
            with _scope(layer):
                _collectives.check_strategy()
    except (TypeError, ValueError) as error:
        raise type(error)(f"Cannot convert layer '{layer.name}': {error}") from None
    return options


def to_replica(layer: Any, options: Options) -> None:
    if not isinstance(layer, BatchNormReplica):
        layer.axis = single_axis(layer.axis)
        _compat.layers.set_class(layer, BatchNormReplica)
        _compat.layers.rebind_build(layer)
        if layer.built:
            # New variables, since one that was made untrainable gets no gradient.
            with tf.init_scope(), _scope(layer), tf.name_scope(_compat.layers.name_scope(layer)):
                values = _detach(layer)
                layer._add_statistics(len(values[0]))
                _assign(layer, values)
    options.apply_to(layer)


def to_stock(layer: Any) -> None:
    if layer.built:
        with _scope(layer):
            twin = Stock(layer.axis, name=layer.name, dtype=layer.dtype_policy)
            shape = [None] * layer.input_spec.ndim
            shape[layer.axis] = layer.moving_mean.shape[0]
            with tf.name_scope(_compat.layers.name_scope(layer)):
                twin.build(tuple(shape))
            values = _detach(layer)
            _compat.layers.detach(layer, "carrier")
            for name in _MOVING:
                _compat.layers.attach_weight(layer, name, getattr(twin, name))
            _assign(layer, values)
        for name in _compat.layers.BUILD_ATTRIBUTES:
            setattr(layer, name, getattr(twin, name, None))
    for name in ("group_size", "weighting", "unbiased"):
        _compat.layers.detach(layer, name)
    layer.virtual_batch_size = None
    _compat.layers.set_class(layer, Stock)
    _compat.layers.rebind_build(layer)


def _scope(layer: Any) -> Any:
    return _compat.scope_of(_compat.strategy_of(_compat.layers.raw(layer.moving_mean)))


def _detach(layer: Any) -> list[Any]:
    values = [getattr(layer, name).numpy() for name in _MOVING]
    for name in _MOVING:
        _compat.layers.detach(layer, name)
    return values


def _assign(layer: Any, values: list[Any]) -> None:
    for name, value in zip(_MOVING, values):
        variable = getattr(layer, name)
        variable.assign(tf.cast(value, variable.dtype))
