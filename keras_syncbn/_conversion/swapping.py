"""Turns one stock layer into a `BatchNormReplica`, or back, without changing its identity."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator

import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import Config, Layer, keras
from keras_syncbn._layer import weights
from keras_syncbn._layer.layer import BatchNormReplica, refuse_adjustment, single_axis
from keras_syncbn._layer.options import LayerOptions

Stock = keras.layers.BatchNormalization
# These options decide which variables a layer has.
_SHAPING = ("updates", "accumulated", "renorm", "trainable_statistics")
# No stock layer has these options.
_OURS_ALONE = (
    "group_size",
    "weighting",
    "unbiased",
    "updates",
    "accumulated",
    "fuse",
    "momentum_warmup",
    "trainable_statistics",
)
_PRIVATE = ("_delivery", "_asked_synchronized", "_wraps_model", "conversion")
_conversions = itertools.count(1)


def plan(layer: Layer, changes: Config) -> LayerOptions:
    """Returns the options that the layer will have. Raises if it cannot be converted."""
    if not isinstance(layer, BatchNormReplica) and type(layer) is not Stock:
        raise ValueError(
            f"Layer '{layer.name}' is a {type(layer).__name__}, a subclass of the stock layer, and "
            "would lose its own behaviour. Derive it from `BatchNormReplica`, or replace it."
        )
    try:
        refuse_adjustment(getattr(layer, "adjustment", None))
        axis = single_axis(layer.axis)
        if type(layer) is Stock and getattr(layer, "virtual_batch_size", None):
            raise ValueError("Keras 2's `virtual_batch_size` has weights of another shape.")
        options = LayerOptions.of(layer, **changes)
        if layer.built:
            options.check_axis(axis % layer.input_spec.ndim)
            with _home_of(layer):
                _collectives.check_strategy()
    except (TypeError, ValueError) as error:
        raise type(error)(f"Cannot convert layer '{layer.name}': {error}") from None
    return options


def to_replica(layer: Layer, options: LayerOptions) -> None:
    was_stock = not isinstance(layer, BatchNormReplica)
    vars(layer)["conversion"] = next(_conversions)
    if was_stock:
        layer.axis = single_axis(layer.axis)
        _compat.set_class(layer, BatchNormReplica)
        _compat.layers.rebind_build(layer)
    reshaped = was_stock or any(getattr(layer, name) != getattr(options, name) for name in _SHAPING)
    if not (layer.built and reshaped):
        options.apply_to(layer)
        return
    # The variables are made anew, since one that was made untrainable gets no gradient.
    with _home_of(layer):
        old = weights.remove_statistics(layer)
        options.apply_to(layer)
        weights.add_statistics(layer, old["moving_mean"].shape[0])
        weights.take_over(layer, old)


def check_revertible(layer: Layer) -> None:
    if layer.renorm and "renorm" not in inspect.signature(Stock.__init__).parameters:
        raise ValueError(
            f"Layer '{layer.name}' has `renorm=True`, which the stock layer of this Keras lacks. "
            "Call `convert(model, renorm=False)` first, which keeps the predictions."
        )


def to_stock(layer: Layer) -> None:
    # A stock twin makes the variables and attributes that only the stock `build` knows how to.
    layer.synchronized = LayerOptions.of(layer).synchronized
    kept = {"synchronized": layer.synchronized} | ({"renorm": True} if layer.renorm else {})
    twin = Stock(layer.axis, name=layer.name, dtype=layer.dtype_policy, **kept)
    if layer.built:
        with _home_of(layer):
            shape = [None] * layer.input_spec.ndim
            shape[layer.axis] = layer.moving_mean.shape[0]
            twin.build(tuple(shape))
            old = weights.remove_statistics(layer)
            for name in old:
                _compat.layers.attach_weight(layer, name, getattr(twin, name))
            weights.take_over(layer, old)
    for name in _compat.layers.BUILD_ATTRIBUTES:
        setattr(layer, name, getattr(twin, name, None))
    for name in (*_OURS_ALONE, *_PRIVATE):
        vars(layer).pop(name, None)
    layer.virtual_batch_size = None
    _compat.set_class(layer, Stock)
    _compat.layers.rebind_build(layer)


@contextlib.contextmanager
def _home_of(layer: Layer) -> Iterator[None]:
    """Enters the strategy and the name scope in which the built layer's variables were made."""
    strategy = _compat.strategy_of(_compat.layers.raw(layer.moving_mean))
    name = _compat.layers.name_scope(layer)
    with tf.init_scope(), _compat.scope_of(strategy), tf.name_scope(name):
        yield
