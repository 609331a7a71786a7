"""Loss scalers, stock and wrapped."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from benchmarks.collectives import Counter
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras

Scaler = keras.mixed_precision.LossScaleOptimizer


def scale_of(optimizer):
    if h.KERAS_3:
        return set(map(float, h.copies(optimizer.dynamic_scale)))
    return {float(optimizer.loss_scale)}


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(
    ("policy", "replicas"), [("mixed_float16", 0), ("mixed_float16", 2), ("mixed_bfloat16", 2)]
)
def test_statistics_inside_what_compile_adds(policy, replicas, steps):
    keras.mixed_precision.set_global_policy(policy)
    with h.scope(replicas):
        model = h.dense_model()
        model.compile(h.SGD(gradient_accumulation_steps=steps), "mse", loss_weights=[0.01])
    data = h.pieces([(3, 3)] * 2 * steps, policy.removeprefix("mixed_"))
    x = np.concatenate(data).astype("float32")
    model.fit(x, x[:, :2], batch_size=6, shuffle=False, verbose=0)
    h.assert_statistics(model.layers[0], reference.moving(data, 0.5))


BASES = [keras.optimizers.SGD] + ([] if h.KERAS_3 else [keras.optimizers.legacy.SGD])


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize(("steps", "mode"), [(1, "graph"), (2, "graph"), (2, "eager")])
@pytest.mark.parametrize("wrapped", ["scaler", "optimizer"])
def test_an_overflow_on_one_replica_drops_the_micro_batch_on_all(wrapped, base, steps, mode):
    with h.scope(2):
        layer = h.built_layer((None, 3), dtype="mixed_float16")
        options = {"gradient_accumulation_steps": steps}
        if wrapped == "scaler":
            optimizer = ksb.wrap_optimizer(Scaler)(base(1.0), initial_scale=64.0, **options)
        else:
            optimizer = Scaler(ksb.wrap_optimizer(base)(1.0, **options), initial_scale=64.0)

    def loss(data):
        x, factor = data
        return factor * tf.reduce_sum(tf.cast(layer(x, training=True), tf.float32))

    train = h.trainer(2, layer, optimizer, mode, loss)
    data = h.pieces([(4, 3)] * 2 * steps, "float16")
    with Counter().watch() as counter:
        for start in range(0, len(data), 2):
            train(list(zip(h.pieces([(4, 3)] * 2, "float16", mean=50), (1.0, 1e4))))
            train([(x, 1.0) for x in data[start : start + 2]])
    assert counter.take(2) == 2
    h.assert_statistics(layer, reference.moments(data))
    h.assert_close(h.copies(layer.beta), [np.full(3, -8.0)] * 2)
    assert scale_of(optimizer) == {64 / 2**steps}


def test_a_wrapped_scaler_follows_its_inner_optimizer():
    layer, data = h.built_layer((None, 3)), h.pieces([(4, 3)] * 2)
    optimizer = ksb.wrap_optimizer(Scaler(h.SGD(gradient_accumulation_steps=3)))
    train = h.trainer(0, layer, optimizer)
    for x in data:
        train([x])
    h.assert_statistics(layer, (0.0, 1.0), 0)
    optimizer.flush()
    h.assert_statistics(layer, reference.moments(data))


@pytest.mark.parametrize(
    "options",
    [{"initial_scale": 8.0, "dynamic_growth_steps": 1}]
    + ([] if h.KERAS_3 else [{"initial_scale": 1000.0, "dynamic": False}]),
)
def test_a_shared_layer_inside_a_stock_scaler(options):
    layer, optimizer = h.built_layer((None, 3)), Scaler(h.SGD(), **options)

    def loss(x):
        return tf.reduce_sum(layer(x[:2], training=True) + layer(x[2:], training=True))

    train = h.trainer(0, layer, optimizer, loss=loss)
    for x in h.pieces([(4, 3)] * 2):
        train([x])
        h.assert_statistics(layer, reference.moments([x]))
