"""The memory of `accumulated=True` fits the optimizer, the weights and the loss in use."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import programs, reference
from tests.helpers.harness import keras
from tests.helpers.models import Norm, fit, small, values

layers = keras.layers
X = np.concatenate(h.pieces([(8, 3)] * 4)) / 2


def remembering(steps=4, seed=0):
    model = ksb.convert(small(seed=seed), accumulated=True)
    model.compile(h.SGD(0.1, gradient_accumulation_steps=steps), "mse")
    return model


@pytest.mark.filterwarnings("ignore:.*merely synchronized")
def test_an_optimizer_that_does_not_accumulate_reads_no_other_ones_memory():
    model = remembering(1)
    first = model.optimizer
    for optimizer in (first, h.SGD(0.1, gradient_accumulation_steps=8)):
        model.compile(optimizer, "mse")
        fit(model, X + 9, 4)
    stock = small()
    stock.set_weights(values(model))
    for each, optimizer in ((model, first), (stock, keras.optimizers.SGD(0.1))):
        each.compile(optimizer, "mse")
        fit(each, X, 8)
    h.assert_close(values(model)[:4], values(stock)[:4])


@pytest.mark.parametrize("way", ["set_weights", "load_weights"])
def test_other_weights_start_with_an_empty_memory(way, tmp_path):
    model, fresh, path = remembering(), remembering(seed=1), str(tmp_path / "other.weights.h5")
    fit(model, X + 9, 4)
    small(seed=1).save_weights(path)
    if way == "set_weights":
        model.set_weights(fresh.get_weights())
    else:
        model.load_weights(path, skip_mismatch=True)
    for each in (model, fresh):
        fit(each, X, 4)
    h.assert_close(values(model), values(fresh))


@pytest.mark.slow
def test_a_micro_batch_without_weight_keeps_its_part_in_the_gradient():
    """The weights stay, and the batch repeats until the memory has settled."""
    x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
    labels = np.where(np.isin(np.arange(32), (1, 14, 22)), 0, -1)

    def loss(y_true, y_pred):
        logits = tf.concat([y_pred, 0 * y_pred], -1)
        return keras.losses.sparse_categorical_crossentropy(y_true, logits, True, ignore_class=-1)

    def gradient(model, steps):
        model.compile(h.SGD(0.0, gradient_accumulation_steps=steps), loss)
        model.fit(x, labels, 32 // steps, 6, 0, shuffle=False)
        before = model.get_weights()
        model.optimizer.learning_rate = 1.0
        model.fit(x, labels, 32 // steps, 1, 0, shuffle=False)
        return [old - new for old, new in zip(before[:2], model.get_weights())]

    kernel, _ = gradient(ksb.prepare(small(), accumulated=True), 8)
    expected, _ = gradient(ksb.prepare(small()), 1)
    assert np.linalg.norm(kernel - expected) < 0.15 * np.linalg.norm(expected)


def test_a_micro_batch_without_weight_adds_no_regularizer():
    def run(labels, steps):
        dense = layers.Dense(2, kernel_initializer="ones", kernel_regularizer="l2")
        inputs = keras.Input((3,))
        model = keras.Model(inputs, dense(Norm()(inputs)))
        loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-1)
        ksb.prepare(model, accumulated=True).compile(
            h.SGD(1.0, gradient_accumulation_steps=steps), loss
        )
        model.fit(X[: 4 * steps], np.repeat(labels, 4), 4, shuffle=False, verbose=0)
        # Both classes' gradients cancel in this sum, which leaves the regularizer's.
        return dense.get_weights()[0].sum(1)

    h.assert_close([run([0, -1, -1], 3)], [np.full(3, 2 * (1 - 0.02))])
    h.assert_close([run([-1, -1], 2)], [np.full(3, 2)])


@pytest.mark.parametrize("trace", [tf.function, lambda step: step], ids=["graph", "eager"])
@pytest.mark.parametrize("shared", [False, True], ids=["plain", "shared function"])
def test_a_second_loss_neither_reads_nor_writes_the_backward_memory(shared, trace):
    """Its gradient is the true derivative of what the critic computes from its forward memory."""
    keras.mixed_precision.set_global_policy("float64")
    results, x = [], tf.constant(X[:4], tf.float64)
    for asks in (True, False):
        critic = h.built_layer((None, 3), accumulated=True)
        optimizer = h.SGD(0.1, gradient_accumulation_steps=4)
        optimizer.build(critic.trainable_weights)

        def score(x, critic=critic):
            return tf.reduce_sum(tf.sin(critic(x, training=True)))

        score = tf.function(score) if shared else score

        @trace
        def train(x, critic=critic, optimizer=optimizer, score=score):
            with tf.GradientTape() as tape:
                loss = score(x)
            weights = critic.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

        @trace
        def slope(x, score=score):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = score(x)
            return tape.gradient(loss, x)

        for part in np.split(X.astype(float), 8):
            train(tf.constant(part))
            found = slope(x) if asks else None
        results.append([*critic.get_weights()[:2], critic.held_memory.variable.numpy()])
        if asks:
            true = reference.slope(lambda v, score=score: float(score(tf.constant(v))), x.numpy())
            h.assert_close([found], [true], 1e-6)
    h.assert_close(*results, 1e-12)


@pytest.mark.parametrize("before", [False, True])
def test_synchronized_goes_back_to_what_it_was(before, tmp_path):
    model = ksb.convert(small(synchronized=before), accumulated=True)
    assert model.layers[1].synchronized
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert ksb.revert(model).layers[1].synchronized == before
    assert ksb.convert(loaded, accumulated=False).layers[1].synchronized == before


def test_a_layer_in_an_inner_function_follows_each_micro_batchs_weight():
    results = []
    for block in (programs.Traced, programs.Untraced):
        stack = [keras.Input((3,)), layers.Dense(3, kernel_initializer="identity"), block()]
        model = ksb.prepare(keras.Sequential(stack), accumulated=True)
        model.compile(h.SGD(0.1, gradient_accumulation_steps=2), "mse", run_eagerly=True)
        model.fit(X[:14], np.sin(X[:14]), 12, epochs=2, shuffle=False, verbose=0)
        results.append(values(model))
    h.assert_close(*results)
