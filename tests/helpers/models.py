"""Models with stock layers, in all the ways that users hold them."""

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._layer.layer_search import normalizations
from tests.helpers import harness as h
from tests.helpers.harness import keras

Norm = keras.layers.BatchNormalization
register = keras.utils.register_keras_serializable("tests")


@register
class Block(keras.layers.Layer):
    """Makes its layers only in `build`."""

    def build(self, input_shape):
        self.norm = Norm(momentum=0.5)
        self.norm.build(input_shape)

    def call(self, x, training=None):
        return x + self.norm(x, training=training)


@register
class Net(keras.Model):
    """Relies on the config that Keras writes by itself."""

    def __init__(self, width=2, **kwargs):
        super().__init__(**kwargs)
        self.first = Norm(momentum=0.5)
        self.stack = [Norm(center=False), Block()]
        self.named = {"frozen": Norm(trainable=False)}
        self.head = keras.layers.Dense(width)

    def call(self, x, training=None):
        for layer in (self.first, *self.stack, self.named["frozen"]):
            x = layer(x, training=training)
        return self.head(x)


def subclassed():
    model = Net()
    model(tf.ones((1, 3)))
    return model


def sequential():
    inner = keras.Sequential([keras.Input((3,)), Norm(scale=False), keras.layers.Dense(2)])
    return keras.Sequential([keras.Input((3,)), Norm(momentum=0.5), inner])


def functional():
    inputs, shared = keras.Input((3,)), Norm()
    x = Block()(shared(shared(Norm(momentum=0.5)(inputs)) ** 2))
    return keras.Model(inputs, subclassed()(x))


BUILDERS = [sequential, functional, subclassed]


X = np.concatenate(h.pieces([(4, 3)] * 2))


def randomized(model):
    random = np.random.default_rng(0)
    for layer in normalizations(model):
        layer.set_weights([random.uniform(0.5, 1.5, w.shape) for w in layer.get_weights()])
    return model


def small(activation="swish", seed=0, **options):
    """Has a dense layer, normalization, an activation and a dense layer."""
    first, last = (keras.initializers.GlorotUniform(2 * seed + i) for i in (1, 2))
    stack = [keras.layers.Dense(6, kernel_initializer=first), Norm(**{"momentum": 0.5, **options})]
    stack += [keras.layers.Activation(activation), keras.layers.Dense(1, kernel_initializer=last)]
    return keras.Sequential([keras.Input((3,)), *stack])


def fit(model, x, rows, **options):
    return model.fit(x, np.sin(x[:, :1]), rows, shuffle=False, verbose=0, **options)


def values(model):
    return [weight.numpy() for weight in ksb.stock_weights(model)]


def first_input(model, x):
    """Returns what the normalization layer of `small` receives, in float64."""
    kernel, bias = model.layers[0].get_weights()
    return x.astype(float) @ kernel + bias
