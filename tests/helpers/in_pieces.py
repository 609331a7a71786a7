"""Trains a model in pieces, or a stock one on the whole batch, and returns all that came of it."""

import warnings

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.trainers import descend

layers = keras.layers
X = np.concatenate(h.pieces([(5, 3)] * 3))[:13] / 4
Y = np.abs(np.sin(X[:, :2]))


def dense(units=2, activation="sigmoid", seed=1, **options):
    start = keras.initializers.GlorotUniform(seed)
    return layers.Dense(units, activation, kernel_initializer=start, **options)


def linear(*before, cls=keras.Sequential, shape=(3,), **options):
    return cls([keras.Input(shape), *before, dense(**options)])


def started(size, build=linear, loss="mse", replicas=0, options=None, optimizer=None, **compiled):
    """Without a size, the model is a stock one. `replicas` may also be a strategy."""
    scope = h.scope(replicas) if isinstance(replicas, int) else replicas.scope()
    with scope if size else h.scope(0):
        model = ksb.prepare(build(), micro_batch_size=size, **options or {}) if size else build()
        model.compile(
            optimizer() if optimizer else keras.optimizers.SGD(0.3, 0.5), loss, **compiled
        )
    return model


def outcome(model, data=(X, Y), rows=9, evaluates=True, **fitting):
    """Fits on a batch of 9 rows and one of 4. Returns the weights, the logs and the validation."""
    given = (*data[:2], rows) if isinstance(data, tuple) else (data,)
    fitting |= {"sample_weight": data[2]} if isinstance(data, tuple) and len(data) > 2 else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has its own `train_step`")
        logs = model.fit(*given, shuffle=False, verbose=0, **fitting).history
    found = [*(w.numpy() for w in ksb.stock_weights(model)), *(logs[n] for n in sorted(logs))]
    return found + tf.nest.flatten(model.evaluate(*given, verbose=0) if evaluates else [])


def assert_as_stock(size, *arguments, data=(X, Y), evaluates=True, fitting=None, **named):
    ours, stock = (
        outcome(started(each, *arguments, **named), data, evaluates=evaluates, **fitting or {})
        for each in (size, None)
    )
    h.assert_close(ours, stock)


def with_loss(loss_of):
    """Returns a function that builds a linear model whose own step descends this loss."""

    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = loss_of(self, *data)
            descend(self.optimizer, tape, loss, self.trainable_weights)
            return {"own": loss}

    return lambda: linear(cls=Own)
