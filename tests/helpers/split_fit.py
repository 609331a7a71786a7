"""A `fit` whose results must not depend on the strategy."""

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras

# With batches of 10 on 4 replicas, the last leaves some of them empty.
X = np.concatenate(h.pieces([(7, 3)] * 3))
Y, WEIGHTS = np.sin(X[:, :2]), np.linspace(0.2, 2, len(X), dtype="float32")


class OwnStep(keras.Sequential):
    def train_step(self, data):
        x, y, weights = data
        with tf.GradientTape() as tape:
            predicted = self(x, training=True)
            loss = 3 * self.compute_loss(x, y, predicted, weights)
        variables = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
        self.compute_metrics(x, y, predicted, weights)
        return {"own": tf.constant(7.0)}


def experiment(scope, loss="mse", cls=keras.Sequential, **options):
    with scope or h.scope(0):
        first, *rest = h.dense_model(synchronized=True, gamma_regularizer="l2").layers
        model = cls([keras.Input((3,)), first, *rest])
        optimizer = h.SGD(0.01, momentum=0.5, gradient_accumulation_steps=2)
        ksb.wrap_model(model).compile(optimizer, loss, weighted_metrics=["mae"], **options)
    steps = []
    record = keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: steps.append(logs))
    history = model.fit(X, Y, 10, 2, 0, [record], shuffle=False, sample_weight=WEIGHTS).history
    return [
        *model.get_weights(),
        *(history[key] for key in sorted(history)),
        [float(value) for step in steps for _, value in sorted(step.items())],
        model.evaluate(X, Y, 10, 0, WEIGHTS),
        model.predict(X, 10, verbose=0),
    ]
