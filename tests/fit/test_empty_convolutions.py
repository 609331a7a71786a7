"""Replicas and pieces without rows under oneDNN, which a process switches on before it starts."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras

layers = keras.layers
IMAGES = np.random.default_rng(0).normal(size=(11, 9, 9, 2)).astype("float32")


def network(side):
    image = keras.Input((side, side, 2))
    skipped = layers.Conv2D(3, 2, activation="tanh")(image)
    x = layers.Conv2D(4, 3, 2, "same")(layers.MaxPooling2D()(skipped))
    x = layers.UpSampling2D(4)(layers.DepthwiseConv2D(1, depth_multiplier=2)(x))
    x = layers.GlobalAveragePooling2D()(layers.Concatenate()([x, skipped]))
    return keras.Model(image, layers.Dense(2)(x))


def trained(model, batch_size):
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(IMAGES, IMAGES[:, 0, 0], batch_size, shuffle=False, verbose=0)
    return [*model.get_weights(), model.predict(IMAGES, batch_size, verbose=0)]


def checks():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    # The last batch of 10 has one row. Batches of 5 leave the second replica an empty piece.
    for side, batch_size, options in (
        (None, 10, {}),
        (9, 5, {"micro_batch_size": 2, "recompute": True}),
    ):
        stock = network(side)
        with h.scope(2):
            model = ksb.prepare(network(side), **options)
            model.set_weights(stock.get_weights())
        expected = trained(stock, batch_size)
        with h.scope(2):
            h.assert_close(trained(model, batch_size), expected)


@pytest.mark.slow
def test_a_convolutional_network_trains_and_predicts_as_on_one_device():
    program = f"from {__name__} import checks; checks()"
    h.run_python("-c", program, TF_ENABLE_ONEDNN_OPTS="1", CUDA_VISIBLE_DEVICES="")
