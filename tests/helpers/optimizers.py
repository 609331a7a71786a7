"""An optimizer of a user's own, and the stock step that ours is compared with."""

import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras

O = keras.optimizers  # noqa: E741


class Handmade(O.Optimizer):
    """A user's optimizer that also overrides `apply_gradients`."""

    def __init__(self, learning_rate=0.1, name="handmade", **kwargs):
        if h.KERAS_3:
            super().__init__(learning_rate, name=name, **kwargs)
        else:
            super().__init__(name, **kwargs)
            self._learning_rate = self._build_learning_rate(learning_rate)

    def apply_gradients(self, grads_and_vars):
        return super().apply_gradients([(tf.tanh(g), v) for g, v in grads_and_vars])

    def update_step(self, gradient, variable, learning_rate=None):
        variable.assign_sub(0.1 * gradient)


def fit_loss(model, rows):
    return lambda x: tf.reduce_sum((model(x, training=True) - x[:, :2]) ** 2) / rows


def step_on_pieces(model, optimizer, data):
    """The stock optimizer's step for the mean loss of pieces that are each normalized alone."""
    with tf.GradientTape() as tape:
        loss = sum(map(fit_loss(model, sum(map(len, data))), map(tf.constant, data)))
    variables = model.trainable_weights
    optimizer.apply_gradients(list(zip(tape.gradient(loss, variables), variables)))


def weights(model):
    return [w.numpy() for w in model.trainable_weights if not ksb.is_statistic(w)]
