"""Fusion on Keras's own architectures."""

import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras

# How many activations follow a normalization layer. Keras 2 spells hard swish as arithmetic.
FUSED = {
    "ResNet50": 49,
    "MobileNetV2": 35,
    "MobileNetV3Small": 23 if h.KERAS_3 else 5,
    "EfficientNetB0": 33,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
def test_a_traced_fused_step_equals_the_stock_model(name, fused):
    # These networks amplify float32's rounding so much that it would hide a fault.
    keras.mixed_precision.set_global_policy("float64")
    model = getattr(keras.applications, name)(
        weights=None, include_top=False, input_shape=(32, 32, 3)
    )
    for layer in model.layers:
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    (x,) = map(tf.constant, h.pieces([(3, 32, 32, 3)], "float64"))
    weights = model.trainable_weights

    def step():
        with tf.GradientTape() as tape:
            y = model(x, training=True)
            loss = tf.reduce_mean(tf.sin(y))
        return y, *tape.gradient(loss, weights)

    expected = step()
    ksb.convert(model, fuse=True)
    h.assert_close(tf.function(step, autograph=False)(), expected, 1e-6)
    assert len(fused) == FUSED[name]
