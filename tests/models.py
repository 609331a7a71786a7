"""Models with stock layers, in all the ways that users hold them."""

import tensorflow as tf

from tests.harness import keras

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
