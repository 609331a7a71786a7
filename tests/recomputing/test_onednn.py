"""Recomputing under oneDNN, which must be switched on before a process imports TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.recomputing.test_selections import gradients, maximum

layers = keras.layers


def peak(recompute):
    x = np.ones((16, 32, 32, 16), "float32")
    units = [(layers.Conv2D(16, 1), layers.BatchNormalization(), layers.ReLU()) for _ in range(25)]
    model = keras.Sequential([keras.Input(x.shape[1:]), *sum(units, ())])
    ksb.prepare(model, recompute=recompute).compile("sgd", "mse")
    for _ in range(2):
        tf.config.experimental.reset_memory_stats("CPU:0")
        model.train_on_batch(x, x)
    return tf.config.experimental.get_memory_info("CPU:0")["peak"]


def checks():
    kept, recomputed = peak(False), peak(True)
    assert kept > 2 * recomputed > 0, (kept, recomputed)
    h.assert_close(gradients(maximum, True), gradients(maximum, False), 1e-4)


@h.keras_3_only
@pytest.mark.slow
def test_the_peak_falls_with_biases_and_a_maximum_keeps_its_gradient():
    program = f"from {__name__} import checks; checks()"
    h.run_python("-c", program, TF_ENABLE_ONEDNN_OPTS="1", CUDA_VISIBLE_DEVICES="")
