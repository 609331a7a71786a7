"""A `fit` that tells whether its calls were compiled."""

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._compat import tf_internals
from tests.helpers import harness as h
from tests.helpers.harness import keras

layers = keras.layers
# With batches of 8, the last has one row and leaves a replica empty.
X = np.concatenate(h.pieces([(8, 4, 2), (9, 4, 2)]))
Y = np.arange(len(X)) % 2


class Witness(layers.Layer):
    """Notes whether its training calls are traced for XLA."""

    def __init__(self):
        super().__init__()
        self.supports_masking = True
        vars(self)["compiled"] = set()

    def call(self, x, training=None):
        if training:
            self.compiled.add(tf_internals.in_xla())
        return x


class Holder(keras.Model):
    """Its own step calls the model that it holds."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(self.inner(data[0], training=True)[:, 0]) / 8
        variables = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
        return {"own": tf.constant(1.0)}


def experiment(scope, jit, steps=None, holder=False, extra=list, policy="float32", **options):
    """Returns the weights and scores, and whether the model's calls were compiled."""
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    with scope or h.scope(0):
        witness = Witness()
        stack = [layers.Conv1D(3, 2, use_bias=False), witness, layers.BatchNormalization(-1, 0.5)]
        stack += [layers.ReLU(), *extra(), layers.Flatten(), layers.Dense(2, "softmax")]
        model = ksb.convert(keras.Sequential([keras.Input((4, 2)), *stack]), **options)
        if holder:
            model = Holder(model)
            model(X)
        optimizer = h.SGD(0.1, gradient_accumulation_steps=steps)
        if policy == "mixed_float16":
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=64.0)
        ksb.wrap_model(model).compile(optimizer, "sparse_categorical_crossentropy", jit_compile=jit)
    assert bool(model.jit_compile) == jit
    history = model.fit(X, Y, 8, verbose=0, shuffle=False).history
    return [*model.get_weights(), *history.values()], witness.compiled, model
