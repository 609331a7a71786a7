"""Fusing and recomputing on Keras's own architectures."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.recomputed import copied

# How many activations follow a normalization layer. Keras 2 spells hard swish as arithmetic.
FUSED = {
    "ResNet50": 49,
    "MobileNetV2": 35,
    "MobileNetV3Small": 23 if h.KERAS_3 else 5,
    "EfficientNetB0": 33,
}
RECOMPUTED = ["ResNet50", "MobileNetV2", "EfficientNetB0", "DenseNet121"] if h.KERAS_3 else []


@pytest.mark.slow
@pytest.mark.parametrize("name", dict.fromkeys([*FUSED, *RECOMPUTED]))
def test_a_traced_step_equals_the_stock_model(name, fused):
    # These networks amplify float32's rounding so much that it would hide a fault.
    keras.mixed_precision.set_global_policy("float64")
    model = getattr(keras.applications, name)(
        weights=None, include_top=False, input_shape=(32, 32, 3)
    )
    for layer in model.layers:
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    (x,) = map(tf.constant, h.pieces([(3, 32, 32, 3)], "float64"))

    def step(weights):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
            loss = tf.reduce_mean(tf.sin(y))
        return y, *tape.gradient(loss, weights)

    def traced():
        """The pseudo-gradients come last."""
        statistics = list(filter(ksb.is_statistic, model.trainable_weights))
        return tf.function(lambda: step(weights + statistics), autograph=False)()

    weights = model.trainable_weights
    expected = step(weights)
    ksb.convert(model, fuse=True)
    found = traced()
    h.assert_close(found[: len(expected)], expected, 1e-6)
    assert name not in FUSED or len(fused) == FUSED[name]
    if name in RECOMPUTED:
        ksb.convert(model, recompute=True)
        with copied() as kinds:
            again = traced()
        assert len(kinds()) > 100
        h.assert_close(again[: len(expected)], found[: len(expected)], 1e-9)
        # The pseudo-gradients are tiny, so they are compared in their own unit.
        for ours, plain in zip(again[len(expected) :], found[len(expected) :], strict=True):
            np.testing.assert_allclose(2.0**72 * ours, 2.0**72 * plain, rtol=1e-9, atol=1e-9)
