"""A gradient that compares an op's input with its output gets both from the same pass."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._compat import graphs
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.recomputed import X

pytestmark = h.keras_3_only
layers = keras.layers


def by_segments(reduce):
    def select(x):
        rows = tf.reshape(x, (4 * 64, 8))
        return tf.reshape(reduce(rows, np.repeat(np.int32(range(4)), 64)), (4, 1, 1, 8))

    return select


def maximum(x):
    return tf.reduce_max(x, (1, 2), keepdims=True)


SELECTIONS = {
    "maximum": maximum,
    "minimum of maxima": lambda x: tf.reduce_min(maximum(x), -1, keepdims=True),
    "pooling": lambda x: tf.nn.max_pool2d(x, 8, 8, "VALID"),
    "segments": by_segments(tf.math.segment_max),
    "unsorted segments": by_segments(lambda *given: tf.math.unsorted_segment_min(*given, 4)),
    "mask of the maximum": lambda x: 1 + tf.cast(tf.equal(x, maximum(x)), x.dtype),
    "in a function": tf.function(maximum),
    "in a branch": lambda x: tf.cond(x[0, 0, 0, 0] < 99, lambda: maximum(x), lambda: maximum(-x)),
}


class Gate(layers.Layer):
    def __init__(self, select):
        super().__init__()
        self.select = select

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, x):
        return x * tf.tanh(self.select(x))


def gradients(select, recompute, between=list, jit=False):
    keras.utils.set_random_seed(0)
    blocks = [[layers.Conv2D(8, 3, padding="same"), *between()] for _ in range(6)]
    stack = [x for block in blocks for x in (*block, layers.Activation("swish"), Gate(select))]
    model = ksb.prepare(keras.Sequential([keras.Input((8, 8, 3)), *stack]), recompute=recompute)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(x, training=True)))
        return tape.gradient(loss, model.trainable_weights)

    return tf.function(step, jit_compile=jit, autograph=False)(3 * X[:4])


@pytest.mark.parametrize("name", SELECTIONS)
def test_copies_that_round_differently_give_the_same_gradients(name):
    copy_operation, kinds = graphs.copy_operation, []

    def rounding_differently(operation, inputs):
        kinds.append(operation.type)
        if operation.type == "BiasAdd":
            inputs = [inputs[0] * (1 + 2**-22), inputs[1]]
        return copy_operation(operation, inputs)

    with mock.patch.object(graphs, "copy_operation", rounding_differently):
        found = gradients(SELECTIONS[name], True)
    assert "BiasAdd" in kinds
    h.assert_close(found, gradients(SELECTIONS[name], False), 1e-4)


def test_layer_normalization_before_a_maximum_under_xla():
    between = lambda: [layers.LayerNormalization()]  # noqa: E731
    h.assert_close(*(gradients(maximum, asked, between, True) for asked in (True, False)), 1e-4)


@pytest.mark.filterwarnings("ignore:.*saves no memory")
@pytest.mark.parametrize("recompute", [False, True])
def test_a_maximum_behind_a_fused_activation_under_xla(recompute):
    def update(jit, prepare):
        keras.utils.set_random_seed(0)
        stack = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Activation("swish")]
        stack += [layers.Lambda(lambda x: x - tf.reduce_max(x, -1, keepdims=True))]
        stack += [layers.Lambda(lambda x: x + tf.reduce_min(x, (1, 2), keepdims=True))]
        stack += [layers.GlobalMaxPooling2D(), layers.Dense(3)]
        model = prepare(keras.Sequential([keras.Input((8, 8, 3), len(X)), *stack]))
        model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=jit)
        model.train_on_batch(X, X[:, 0, 0])
        return model.layers[0].get_weights()

    ours = update(True, lambda model: ksb.prepare(model, recompute=recompute))
    h.assert_close(ours, update(False, lambda model: model), 1e-4)
