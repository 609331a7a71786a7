"""Makes a model's activation layers take up the note on a normalization layer's output."""

import functools

import tensorflow as tf

from keras_syncbn import _compat, _subclassing
from keras_syncbn._compat import Config, Layer, Model
from keras_syncbn._layer import activations, fusion, layer_search


def follow_options(model: Model) -> None:
    """Readies the activation layers if any layer has `fuse=True`, and else restores them."""
    fuses = any(getattr(layer, "fuse", False) for layer in layer_search.normalizations(model))
    for layer in layer_search.all_layers(model):
        if isinstance(layer, _Fusing) and not fuses:
            _compat.set_class(layer, layer._syncbn_stock)
        elif fuses and type(layer) in activations.LAYERS and activations.activation_of(layer):
            _compat.set_class(layer, _derive(layer.__class__))


class _Fusing(_compat.Mixin):
    """Is the stock layer for any input that does not come from a fusing normalization layer."""

    _syncbn_stock: type[Layer]

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        activation = activations.activation_of(self)
        fused = activation and fusion.activate(inputs, activation)
        return super().call(inputs) if fused is None else fused

    def get_config(self) -> Config:
        return {**super().get_config(), **_subclassing.describe(self._syncbn_stock)}

    @classmethod
    def from_config(cls, config: Config) -> Layer:
        # Keras 2 reads the signature of `call` when a layer is made, and must see the stock one.
        layer = cls._syncbn_stock.from_config(
            {k: v for k, v in config.items() if k != _subclassing.BASE_KEY}
        )
        _compat.set_class(layer, cls)
        return layer


class FusedActivation(_subclassing.Loader):
    """Loads a saved activation layer of a model that was converted with `fuse=True`."""

    @classmethod
    def from_config(cls, config: Config) -> Layer:
        layer = _subclassing.load_base(dict(config))
        _compat.set_class(layer, _derive(layer.__class__))
        return layer


@functools.cache
def _derive(stock: type) -> type:
    return FusedActivation.derive(stock, (_Fusing,), (_derive, (stock,)), _syncbn_stock=stock)
