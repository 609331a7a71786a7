"""A `fit` with `accumulated=True` and micro-batches of different sizes."""

import numpy as np

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras

STEPS = 3


def start(replicas, scope=None, **options):
    with scope or h.scope(replicas):
        stack = [
            keras.layers.Dense(3, kernel_initializer="identity"),
            keras.layers.BatchNormalization(),
        ]
        model = keras.Sequential([keras.Input((3,)), *stack, keras.layers.Activation("tanh")])
        ksb.wrap_model(ksb.convert(model, accumulated=True))
        model.compile(h.SGD(0.5, gradient_accumulation_steps=STEPS), "mse", **options)
    return model


# Batches of 3, 3 and 1 rows, whose weights the backward pass must know.
X = np.concatenate(h.pieces([(7, 3)] * 2))


def train(model, x):
    model.fit(x, np.sin(x), batch_size=3, shuffle=False, verbose=0)
    return model
