"""Fusing and recomputing on Keras's own architectures."""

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
    model = getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3), classes=5)
    for layer in model.layers:
        if isinstance(layer, keras.layers.Dropout) and not h.KERAS_3:
            layer.rate = 0.0  # Keras 2 cannot draw the same numbers twice.
    data = h.pieces([(3, 32, 32, 3)] * (2 if name == "EfficientNetB0" else 1), "float64")
    start = [(variable, variable.numpy()) for variable in model.variables]

    def gradients(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
            loss = -tf.reduce_mean(tf.math.log(y[:, 0]))
        return y, tape.gradient(loss, model.trainable_weights)

    def train(step, optimizer):
        """Returns each update's outputs and true gradients, and then the weights and statistics."""
        found = []
        for x in data:
            y, each = step(tf.constant(x))
            pairs = list(zip(each, model.trainable_weights))
            optimizer.apply_gradients(pairs)
            found += [y, *(gradient for gradient, weight in pairs if not ksb.is_statistic(weight))]
        return found + [weight.numpy() for weight in ksb.stock_weights(model)]

    expected = train(gradients, keras.optimizers.SGD(2.0**-20))
    for variable, value in start:
        variable.assign(value)
    ksb.convert(model, fuse=True, unbiased=False, recompute=name in RECOMPUTED)
    with copied() as kinds:
        found = train(tf.function(gradients, autograph=False), h.SGD(2.0**-20))
    h.assert_close(found, expected, 1e-6)
    assert name not in FUSED or len(fused) == FUSED[name]
    assert name not in RECOMPUTED or len(kinds()) > 100
