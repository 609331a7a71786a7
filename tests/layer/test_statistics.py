"""The promise: however a batch is split, the moving statistics are those of the whole."""

import functools

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import keras_syncbn as ksb
from keras_syncbn._kernels import passes
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras


@pytest.mark.parametrize(
    ("replicas", "mode"),
    [
        (0, "eager"),
        (0, "graph"),
        (0, "xla"),
        (1, "graph"),
        (2, "eager"),
        (2, "graph"),
        (4, "graph"),
    ],
)
def test_two_updates_follow_the_formula(replicas, mode):
    layer, optimizer = h.setup(replicas, (None, None, 3), momentum=0.7)
    train = h.trainer(replicas, layer, optimizer, mode)
    expected = (0.0, 1.0)
    for seed in range(2):
        data = h.pieces([(2 + i, 5 - i, 3) for i in range(replicas or 1)], seed=seed)
        train(data)
        expected = reference.moving(data, 0.7, *expected)
        h.assert_statistics(layer, expected)


@pytest.mark.parametrize("replicas", [2, 4])
def test_fit_is_exact_where_the_stock_layer_is_not(replicas):
    data = h.pieces([(8, 3)] * replicas)
    errors = {}
    for cls, optimizer in ((ksb.BatchNormReplica, h.SGD), (keras.layers.BatchNormalization, None)):
        with h.scope(replicas):
            model = h.dense_model(cls, momentum=0.0)
            model.compile((optimizer or keras.optimizers.SGD)(), "mse")
        x = np.concatenate(data)
        model.fit(x, x[:, :2], batch_size=len(x), shuffle=False, verbose=0)
        variance = reference.moments(data, unbiased=bool(optimizer))[1]
        errors[cls] = np.abs(model.layers[0].moving_variance.numpy() / variance - 1).max()
    assert errors[ksb.BatchNormReplica] < 1e-5
    assert errors[keras.layers.BatchNormalization] > 0.1


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((4, 3), 1), ((3, 4), 0), ((2, 3, 5), 1), ((2, 3, 4, 5), -3), ((2, 2, 3, 2, 2), 2)],
)
def test_any_rank_and_axis(shape, axis):
    layer, optimizer = h.setup(2, shape, axis=axis, unbiased=False)
    data = h.pieces([shape] * 2)
    h.trainer(2, layer, optimizer)(data)
    h.assert_statistics(layer, reference.moments(data, axis, unbiased=False))


@pytest.mark.parametrize("policy", [*h.POLICIES, "float16", "bfloat16"])
def test_policies_count_past_the_range_of_float16(policy):
    dtype = policy.removeprefix("mixed_")
    with h.scope(2):
        layer, optimizer = h.built_layer((None, 3), dtype=policy), h.SGD(0.0)
    data = h.pieces([(70_001, 3), (5, 3)], dtype)
    h.trainer(2, layer, optimizer)(data)
    h.assert_statistics(layer, reference.moments(data), min(h.TOLERANCE[dtype], 1e-5))


@pytest.mark.parametrize("dynamic", [False, True], ids=["compiled", "ops"])
@pytest.mark.parametrize(("shape", "axis"), [((128, 56, 56, 3), -1), ((16, 3, 160, 160), 1)])
def test_long_batches_keep_their_precision(shape, axis, dynamic):
    layer, optimizer = h.setup(0, shape, axis=axis)
    spec = tf.TensorSpec([3 if n == 3 else None for n in shape] if dynamic else shape)
    train = tf.function(h.trainer(0, layer, optimizer, "eager").function, input_signature=[spec])
    for mean in (0.0, 1e4):
        (x,) = h.pieces([shape], mean=mean)
        x[0, 0, 0, 0] += 300
        train(x)
        h.assert_statistics(layer, reference.moments([x], axis))


def test_a_bright_line_does_not_mislead_the_sample():
    layer, optimizer = h.setup(0, (1, 999, 999, 3))
    (x,) = h.pieces([(1, 999, 999, 3)], mean=10.0)
    x[:, :, 499] += 1e4
    h.trainer(0, layer, optimizer)([x])
    h.assert_statistics(layer, reference.moments([x]))


def one_step(layer, x, mask, known):
    """Updates the layer with the compiled kernels, or with plain ops if the sizes are unknown."""
    axis = layer.axis % x.ndim
    shape = [n if known or i == axis else None for i, n in enumerate(x.shape)]
    spec = tf.TensorSpec(shape)
    if mask is not None:
        spec, x = (spec, tf.TensorSpec(shape[:axis] + shape[axis + 1 :], tf.bool)), (x, mask)
    tf.function(h.trainer(0, layer, h.SGD(0.0), "eager").function, input_signature=[spec])(x)


@pytest.mark.slow
@pytest.mark.parametrize("known", [True, False], ids=["compiled", "ops"])
@pytest.mark.parametrize("virtual_batch_size", [None, 3], ids=["mask", "short virtual batch"])
def test_long_masked_batches_keep_their_precision(virtual_batch_size, known):
    (x,) = h.pieces([(8, 8, 512, 512)], mean=1e3)
    mask = None if virtual_batch_size else np.random.default_rng(0).random((8, 512, 512)) < 0.9
    layer = h.built_layer(x.shape, axis=1, virtual_batch_size=virtual_batch_size)
    one_step(layer, x, mask, known)
    h.assert_statistics(layer, reference.moments([x], 1, [mask]))


@pytest.mark.parametrize("known", [True, False], ids=["compiled", "ops"])
@pytest.mark.parametrize("masked", [False, True])
def test_data_that_misleads_the_sample(masked, known):
    # Only the sampled rows are raised, by a different amount in each channel.
    (x,) = h.pieces([(512, 197, 4)])
    sampled = passes._sample(tf.range(512 * 197)[None, :, None]).numpy().ravel()
    x.reshape(-1, 4)[sampled] += [30, 100, 1e3, 1e5]
    mask = None
    if masked:
        # The mask hides them, so that the sample is empty, and the rest is far from 0.
        x, mask = x + 1e4, ~np.isin(np.arange(512 * 197), sampled).reshape(512, 197)
    layer = h.built_layer(x.shape)
    one_step(layer, x, mask, known)
    h.assert_statistics(layer, reference.moments([x], masks=[mask]))


@pytest.mark.parametrize("steps", [1, 2])
def test_a_large_mean_costs_no_precision(steps):
    layer, optimizer = h.setup(2, (None, 3), {"gradient_accumulation_steps": steps})
    data = h.pieces([(33, 3)] * 2 * steps, mean=1e4)
    train = h.trainer(2, layer, optimizer)
    for step in range(steps):
        train(data[2 * step : 2 * step + 2])
    h.assert_statistics(layer, reference.moments(data))


@pytest.mark.parametrize(
    ("axis", "mask_shape"), [(-1, (4, 5, 2)), (-1, (4,)), (-1, (1, 5)), (1, (4, 1, 2))]
)
def test_masked_values_are_not_counted(axis, mask_shape):
    shape = (4, 5, 2, 3) if axis == -1 else (4, 3, 5, 2)
    layer, optimizer = h.setup(2, shape, axis=axis)
    data = h.pieces([shape] * 2)
    masks = [np.arange(np.prod(mask_shape)).reshape(mask_shape) % n > 0 for n in (2, 3)]
    h.trainer(2, layer, optimizer)(list(zip(data, masks)))
    h.assert_statistics(layer, reference.moments(data, axis, masks))


def test_the_mask_of_an_embedding_arrives():
    layer = ksb.BatchNormReplica(momentum=0.0)
    embedding = keras.layers.Embedding(5, 3, mask_zero=True)
    model = keras.Sequential([keras.Input((4,), dtype="int32"), embedding, layer])
    model.compile(h.SGD(0.0), "mse")
    tokens = np.array([[1, 2, 0, 0], [3, 4, 1, 0]])
    model.fit(tokens, np.zeros((2, 4, 3)), verbose=0)
    h.assert_statistics(layer, reference.moments([embedding.get_weights()[0][tokens[tokens > 0]]]))


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_empty_replicas_and_single_values(mode):
    layer, optimizer = h.setup(2, (None, 3))
    train = h.trainer(2, layer, optimizer, mode)
    train(h.pieces([(0, 3), (0, 3)]))
    h.assert_statistics(layer, (0.0, 1.0), 0)
    for sizes in ((0, 5), (1, 0), (1, 1)):
        data = h.pieces([(n, 3) for n in sizes])
        train(data)
        h.assert_statistics(layer, reference.moments(data))
    h.assert_close([layer.gamma.numpy(), layer.beta.numpy()], [np.ones(3), np.zeros(3)], 0)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_bad_value_leaves_only_its_layer_as_it_was(bad):
    with h.scope(2):
        layers, optimizer = [h.built_layer((None, 3)) for _ in range(2)], h.SGD(0.0)

    def step(data):
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(f(x, training=True)) for f, x in zip(layers, data))
        variables = layers[0].trainable_weights + layers[1].trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    spoiled, clean = h.pieces([(4, 3)] * 2), h.pieces([(4, 3)] * 2)
    spoiled[1][2, 1] = bad
    h.runner(2, step)(list(zip(spoiled, clean)))
    h.assert_statistics(layers[0], (0.0, 1.0), 0)
    h.assert_statistics(layers[1], reference.moments(clean))


def _shared(layer, x):
    return sum(tf.reduce_sum(tf.sin(layer(part, training=True))) for part in (x[:1], x[1:3], x[3:]))


def _looped(layer, x):
    def body(i, total):
        # A slice has a size that XLA learns only at run time, which TensorFlow 2.15 refuses.
        row = x[i : i + 1] if h.KERAS_3 else x[i][None]
        return i + 1, total + tf.reduce_sum(tf.sin(layer(row, training=True)))

    return tf.while_loop(lambda *_: True, body, (0, 0.0), maximum_iterations=4)[1]


def _time_distributed(layer, x):
    wrapper = vars(layer).get("wrapper") or keras.layers.TimeDistributed(layer)
    vars(layer)["wrapper"] = wrapper
    return tf.reduce_sum(tf.sin(wrapper(x[None], training=True)))


def _recomputed(layer, x):
    return tf.recompute_grad(lambda x: _shared(layer, x))(x)


def _nested_function(layer, x):
    return tf.function(functools.partial(_shared, layer), autograph=False)(x)


def _penalty_only(layer, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = tf.reduce_sum(tf.sin(layer(x, training=True)))
    return tf.reduce_sum(tape.gradient(total, x) ** 2)


@pytest.mark.parametrize(("replicas", "mode"), [(0, "eager"), (0, "xla"), (2, "graph")])
@pytest.mark.parametrize(
    "loss", [_shared, _looped, _time_distributed, _recomputed, _nested_function, _penalty_only]
)
def test_each_value_of_repeated_calls_counts_once(loss, replicas, mode):
    layer, optimizer = h.setup(
        replicas, (None, 2, 3) if loss is not _time_distributed else (1, 2, 3)
    )
    data = h.pieces([(4, 2, 3)] * (replicas or 1), mean=300.0)
    data[0][1:3] += 2
    h.trainer(replicas, layer, optimizer, mode, functools.partial(loss, layer))(data)
    h.assert_statistics(layer, reference.moments(data))


@h.keras_3_only
def test_rows_that_xla_selects_at_run_time():
    layer, optimizer = h.setup(0, (None, 3))
    (x,) = h.pieces([(8, 3)])

    def loss(x):
        return tf.reduce_sum(tf.sin(layer(tf.boolean_mask(x, x[:, 0] > 1), training=True)))

    h.trainer(0, layer, optimizer, "xla", loss)([x])
    h.assert_statistics(layer, reference.moments([x[x[:, 0] > 1]]))


def test_gradients_that_are_applied_late_are_still_right():
    layer, optimizer = h.setup(0, (None, 3))
    data, pending = h.pieces([(4, 3)] * 2), []
    for x in data:
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        pending.append(tape.gradient(y, layer.trainable_weights))
    for x, gradients in zip(data, pending):
        optimizer.apply_gradients(zip(gradients, layer.trainable_weights))
        h.assert_statistics(layer, reference.moments([x]))


@pytest.mark.parametrize(("own", "override"), [(1.0, None), (0.9, 0.25), (0.9, 0.0)])
def test_momentum_and_its_override(own, override):
    layer = h.built_layer((None, 3), momentum=own)
    data = h.pieces([(6, 3)])
    h.trainer(0, layer, ksb.wrap_optimizer(keras.optimizers.SGD, bn_momentum=override)())(data)
    h.assert_statistics(layer, reference.moving(data, own if override is None else override))


@functools.cache
def _splitting_trainer(replicas):
    layer, optimizer = h.setup(replicas, (None, 3), {"gradient_accumulation_steps": 3})
    return layer, optimizer, h.trainer(replicas, layer, optimizer)


@pytest.mark.slow
@hypothesis.settings(max_examples=40)
@hypothesis.given(st.data(), st.sampled_from([1, 2, 4]), st.integers(1, 3), st.integers(0, 99))
def test_any_split_gives_the_same_statistics(draws, replicas, micro_batches, seed):
    layer, optimizer, train = _splitting_trainer(replicas)
    x = np.concatenate(h.pieces([(10, 3)] * 4, seed=seed))
    keep = np.random.default_rng(seed).random(40) < 0.8
    size = replicas * micro_batches - 1
    cuts = sorted(draws.draw(st.lists(st.integers(0, 40), min_size=size, max_size=size)))
    parts = list(zip(np.split(x, cuts), np.split(keep, cuts)))
    for start in range(0, len(parts), replicas):
        train(parts[start : start + replicas])
    optimizer.flush()
    h.assert_statistics(layer, reference.moments([x], masks=[keep]))
