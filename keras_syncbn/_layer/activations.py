"""The activations that can run inside the layer's kernels."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from keras_syncbn._compat import Layer, keras

LAYERS = (keras.layers.Activation, keras.layers.ReLU, keras.layers.LeakyReLU)
# Each of these maps one value to one value, and has no state.
_FUNCTIONS = [
    getattr(module, name)
    for module in (keras.activations, tf.nn)
    for name in ("relu", "relu6", "leaky_relu", "swish", "hard_swish", "gelu")
    if hasattr(module, name)
]


@dataclasses.dataclass(frozen=True)
class Activation:
    """The very function that the stock layer calls, so that fusing it changes no result."""

    function: Callable[..., tf.Tensor]
    arguments: tuple[float | None, ...] = ()

    def __call__(self, values: tf.Tensor) -> tf.Tensor:
        return self.function(values, *self.arguments)

    def is_plain_relu(self) -> bool:
        relus = keras.activations.relu, tf.nn.relu
        return self.function in relus and self.arguments in ((), (0, None, 0))

    def is_piecewise_linear(self) -> bool:
        return "relu" in self.function.__name__

    def gradient(self, values: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
        return tf.gradients(self(values), values, upstream)[0]


def activation_of(layer: Layer) -> Activation | None:
    """Returns what one of the `LAYERS` computes, or None if that cannot be fused."""
    if isinstance(layer, keras.layers.Activation):
        return Activation(layer.activation) if layer.activation in _FUNCTIONS else None
    if isinstance(layer, keras.layers.ReLU):
        arguments = layer.negative_slope, layer.max_value, layer.threshold
    else:
        # Keras 2 calls the slope `alpha`.
        arguments = layer.alpha if hasattr(layer, "alpha") else layer.negative_slope, None, 0
    return Activation(
        keras.activations.relu, tuple(a if a is None else float(a) for a in arguments)
    )
