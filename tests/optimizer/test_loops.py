"""Loops that were written for the stock layer give the stock weights and fresh statistics."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import loops, reference
from tests.helpers.harness import keras

DATA = h.pieces([(8, 3)] * 3)
# For each loop: the inputs of the first model's layer in a step, of which each list moves it once.
LOOPS = {
    loops.sharpness_aware: lambda x: [[x]],
    loops.adaptive_clipping: lambda x: [[x]],
    loops.two_views_and_a_teacher: lambda x: [[x, 2 * x]],
    loops.gan: lambda x: [[np.cos(x)], [np.cos(x)]],
    loops.gradient_penalty: lambda x: [[x]],
    loops.accumulation_by_hand: lambda x: [[x]],
    loops.inner_loop_by_hand: lambda x: [[x]],
    loops.adaptation_at_test_time: lambda x: [[x]],
    loops.weight_clipping: lambda x: [[x]],
}


def new_model(updates):
    seeded = keras.initializers.GlorotUniform(1)
    norm = keras.layers.BatchNormalization(momentum=0.9, name="norm")
    model = keras.Sequential([keras.Input((3,)), norm, keras.layers.Dense(3, "tanh", True, seeded)])
    return (
        ksb.prepare(model, updates=updates, unbiased=False, momentum_warmup=False)
        if updates
        else model
    )


@functools.cache
def run(loop, updates):
    optimizer = h.SGD if updates == "optimizer" else keras.optimizers.SGD
    step, models = loop(lambda: new_model(updates), lambda: optimizer(0.1))
    for x in DATA:
        step(tf.constant(x))
    return step, models


def learnt(model):
    return [*model.layers[0].get_weights()[:2], *model.layers[1].get_weights()]


@pytest.mark.parametrize("loop", LOOPS)
def test_with_updates_by_the_call_all_weights_are_the_stock_ones(loop):
    for ours, stock in zip(run(loop, "call")[1], run(loop, None)[1]):
        h.assert_close(ours.get_weights(), stock.get_weights())


@pytest.mark.parametrize("loop", LOOPS)
def test_with_updates_by_the_optimizer(loop):
    models, stock = run(loop, "optimizer")[1], run(loop, None)[1]
    for ours, theirs in zip(models, stock):
        h.assert_close(learnt(ours), learnt(theirs))
    expected = (0.0, 1.0)
    for rows in (rows for x in DATA for rows in LOOPS[loop](x)):
        expected = reference.moving(rows, 0.9, *expected, unbiased=False)
    h.assert_close(models[0].layers[0].get_weights()[2:4], expected)
    if loop is loops.two_views_and_a_teacher:
        h.assert_close(models[1].get_weights()[2:4], stock[1].get_weights()[2:4])


@pytest.mark.parametrize("base", ["SGD", "Adam", "AdamW", "Lion"])
def test_a_stock_optimizer_on_the_watched_variables_is_refused(base):
    model, optimizer = new_model("optimizer"), getattr(keras.optimizers, base)(0.1)
    with tf.GradientTape() as tape:
        loss = loops.error(model, tf.constant(DATA[0]))
    watched, before = tape.watched_variables(), model.get_weights()
    with pytest.raises(ValueError, match="wrap_opt"):
        optimizer.apply_gradients(zip(tape.gradient(loss, watched), watched))
    # Keras 2 refuses through the variables' constraint, and so only after one step.
    if h.KERAS_3:
        h.assert_close(model.get_weights(), before, 0)


def test_an_overflow_in_the_first_step_moves_no_statistics():
    model = ksb.wrap_model(new_model("optimizer"))
    scaler = keras.mixed_precision.LossScaleOptimizer(
        keras.optimizers.SGD(), initial_scale=2.0**127
    )
    model.compile(scaler, "mse", run_eagerly=True)
    model.fit(DATA[0], 1e3 * DATA[0], verbose=0)
    h.assert_statistics(model.layers[0], (0.0, 1.0), 0)


class Container(keras.Model):
    """Runs a loop as its `train_step`. It has no `call`, and is never built."""

    def __init__(self, loop):
        super().__init__()
        self.loop, self.parts = loop, [new_model(None), new_model(None)]

    def compile(self, first, second):
        super().compile()
        self.first, self.second = first, second

    def train_step(self, x):
        parts, optimizers = iter(self.parts), iter((self.first, self.second))
        self.loop(lambda: next(parts), lambda: next(optimizers))[0](x)
        return {"rows": tf.shape(x)[0]}


@pytest.mark.parametrize("loop", [loops.gan, loops.two_views_and_a_teacher])
def test_a_loop_as_the_step_of_fit(loop):
    model = ksb.prepare(Container(loop), unbiased=False, momentum_warmup=False)
    model.compile(keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.1))
    model.fit(np.concatenate(DATA), batch_size=8, shuffle=False, verbose=0)
    for ours, stock in zip(model.parts, run(loop, None)[1]):
        h.assert_close(learnt(ours), learnt(stock))
    if loop is not loops.gan:
        h.assert_close(model.parts[1].get_weights()[2:4], stock.get_weights()[2:4])
