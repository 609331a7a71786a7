"""Small networks for `recompute=True`, and a `fit` that must not depend on it."""

import contextlib
from unittest import mock

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._compat import graphs
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.models import Norm, register

layers = keras.layers
X = np.concatenate(h.pieces([(4, 8, 8, 3)] * 3)) / 2


@contextlib.contextmanager
def copied():
    """Gives a function that lists the types of the ops which are computed again."""
    with mock.patch.object(graphs, "copy_operation", wraps=graphs.copy_operation) as spy:
        yield lambda: [call.args[0].type for call in spy.call_args_list]


def unit(x, *extra):
    x = layers.Activation("swish")(Norm(momentum=0.5)(layers.Conv2D(8, 1, use_bias=False)(x)))
    for layer in extra:
        x = layer(x)
    return x


def unet(extra=list, size=8, cls=keras.Model, biases=True):
    inputs = keras.Input((size, size, 3))
    skip = unit(unit(inputs, *extra()))
    x = layers.Conv2DTranspose(8, 2, 2, use_bias=biases)(unit(layers.AveragePooling2D(2)(skip)))
    x = unit(layers.Concatenate()([x, skip]))
    return cls(inputs, layers.Conv2D(3, 1, activation="sigmoid", use_bias=biases)(x))


@register
class Blocks(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [
            keras.Sequential([layers.Dense(3, use_bias=False), Norm(), layers.ReLU()])
            for _ in range(4)
        ]

    def call(self, x, training=None):
        for block in self.blocks:
            x = x + block(x, training=training)
        return tf.sigmoid(x)


def train(make, recompute, scope=None, jit=False, steps=None, **options):
    """Returns all the model's variables and the logs, after three updates."""
    keras.utils.set_random_seed(0)
    with scope or h.scope(0):
        model = make()
        model(X[:1])
        ksb.prepare(model, recompute=recompute, **options)
        optimizer = h.SGD(0.1, gradient_accumulation_steps=steps)
        model.compile(optimizer, "binary_crossentropy", metrics=["mae"], jit_compile=jit)
    logs = model.fit(X, np.float32(X > 1), 4, steps or 1, 0, shuffle=False).history
    return [*(variable.numpy() for variable in model.variables), *logs.values()]
