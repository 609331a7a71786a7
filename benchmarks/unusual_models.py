"""What `recompute=True` saves in models that are not one plain chain of layers."""

import functools
import os
import warnings

# This allocator counts small tensors too.
os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"

import keras
import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from benchmarks import timing

layers, SHAPE = keras.layers, (16, 32, 32, 16)


def unit(filters=SHAPE[-1]):
    convolution = layers.Conv2D(filters, 3, padding="same", use_bias=False)
    return [convolution, layers.BatchNormalization(), layers.ReLU()]


def chain(depth=16):
    return [layer for _ in range(depth) for layer in unit()]


class Skippable(layers.Layer):
    """A residual block behind `tf.cond`, as in stochastic depth. It always runs here."""

    def __init__(self):
        super().__init__()
        self.block = keras.Sequential([keras.Input(SHAPE[1:]), *chain(2)])

    def call(self, x, training=None):
        runs = tf.random.uniform(()) < 1
        return tf.cond(runs, lambda: x + self.block(x, training=training), lambda: x)


def branches():
    return keras.Sequential([keras.Input(SHAPE[1:]), *(Skippable() for _ in range(8))])


def plain():
    return keras.Sequential([keras.Input(SHAPE[1:]), *chain()])


def densenet():
    x = inputs = keras.Input(SHAPE[1:])
    for _ in range(12):
        y = layers.ReLU()(layers.BatchNormalization()(x))
        x = layers.Concatenate()([x, layers.Conv2D(12, 3, padding="same", use_bias=False)(y)])
    return keras.Model(inputs, layers.Conv2D(SHAPE[-1], 1)(x))


class OnlyParts(keras.Model):
    """Its step calls its layers one by one."""

    def __init__(self, depth=16):
        super().__init__()
        self.stack = chain(depth)
        self.through(tf.ones(SHAPE))
        self.built = True

    def through(self, x):
        return functools.reduce(lambda x, layer: layer(x, training=True), self.stack, x)

    def loss_of(self, x):
        return tf.reduce_mean(self.through(x) ** 2)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.loss_of(data[0])
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return {"loss": loss}


class Penalized(OnlyParts):
    def loss_of(self, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = super().loss_of(x)
        return loss + tf.reduce_sum(tape.gradient(loss, x) ** 2)


def recurrent():
    stack = [layers.Reshape((32, -1)), layers.LSTM(256, return_sequences=True), layers.Dense(512)]
    return keras.Sequential([keras.Input(SHAPE[1:]), *stack, layers.Reshape(SHAPE[1:])])


MODELS = {
    "16 plain blocks": plain,
    "8 residual blocks, each behind `tf.cond`": branches,
    "a DenseNet of 12 blocks": densenet,
    "a step that calls 48 layers itself": OnlyParts,
    "a gradient penalty on 6 blocks": functools.partial(Penalized, 6),
    "an LSTM": recurrent,
}


def peak(model):
    model.compile("sgd", "mse")
    step = functools.partial(model.train_on_batch, *tf.random.normal((2, *SHAPE)))
    step(), step()
    return np.median([timing.peak_of(step) for _ in range(5)])


def compare(names=tuple(MODELS)):
    """Run it with TF_XLA_FLAGS="--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit" too."""
    timing.header("model", "stock MB", "prepared MB", "recomputed MB", "warns")
    for name in names:
        make = MODELS[name]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            models = make(), ksb.prepare(make()), ksb.prepare(make(), recompute=True)
            peaks = [f"{peak(model):.0f}" for model in models]
        causes = (str(each.message).partition("because ")[2] for each in caught)
        timing.row(name, *peaks, "".join(causes).partition(".")[0])
