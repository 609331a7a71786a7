"""What moves when, and what it costs."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from benchmarks.collectives import Counter
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras
from tests.helpers.optimizers import fit_loss, step_on_pieces, weights

Adam = ksb.wrap_optimizer(keras.optimizers.Adam)


def test_nothing_moves_between_updates():
    with h.scope(2):
        model, optimizer = h.dense_model(), Adam(0.1, use_ema=True, gradient_accumulation_steps=3)
    train = h.trainer(2, model, optimizer)

    def state():
        own = [v for v in optimizer.variables if "accumulation" not in v.name]
        return [v.numpy() for v in model.weights + own]

    moved = []
    for seed in range(7):
        before = state()
        train(h.pieces([(4, 3)] * 2, seed=seed))
        moved.append(any((a != b).any() for a, b in zip(before, state())))
    assert moved == [False, False, True] * 2 + [False]


@pytest.mark.parametrize(
    ("replicas", "wrap"), [(0, lambda f: f), (2, lambda f: f), (2, tf.function)]
)
def test_an_unfinished_update_carries_over_until_it_is_flushed(replicas, wrap):
    stock = h.dense_model(keras.layers.BatchNormalization)
    with h.scope(replicas):
        model = h.dense_model()
        model.compile(h.SGD(0.1, gradient_accumulation_steps=5), "mse")
    flush = wrap(model.optimizer.flush)
    data = h.pieces([(4, 3)] * 2 * (replicas or 1))
    for x in np.split(np.concatenate(data), 2):
        model.fit(x, x[:, :2], batch_size=len(x), shuffle=False, verbose=0)
    h.assert_close(weights(model), weights(stock), 0)
    # "mse" also averages over the two outputs.
    step_on_pieces(stock, keras.optimizers.SGD(0.05), data)
    for _ in range(2):
        flush()
        h.assert_close(weights(model), weights(stock))
        h.assert_statistics(model.layers[0], reference.moving(data, 0.5))
        assert int(model.optimizer.iterations.numpy()) == 1


@pytest.mark.parametrize(
    ("steps", "sync_after", "mode", "expected"),
    [(1, True, "graph", 2), (1, True, "eager", 2), (4, True, "graph", 2), (4, False, "graph", 8)],
)
def test_collectives_per_update(steps, sync_after, mode, expected):
    with h.scope(2):
        model = keras.Sequential(
            [keras.Input((3,)), *(h.dense_model().layers[0] for _ in range(4))]
        )
        optimizer = h.SGD(gradient_accumulation_steps=steps, sync_after_accumulate=sync_after)
    train = h.trainer(2, model, optimizer, mode)
    with Counter().watch() as counter:
        for _ in range(steps):
            train(h.pieces([(4, 3)] * 2))
    assert counter.take(2) == expected


def test_accumulators_are_one_wide_copy_of_the_weights():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, dtype="float16")])
    optimizer = h.SGD(1.0, gradient_accumulation_steps=4, accumulation_reduction="sum")
    kernel, bias = model.weights
    for value in (2048.0, 1.0, -2048.0, 0.0):
        gradient = tf.constant([value], tf.float16)
        optimizer.apply_gradients([(tf.zeros((3, 1), tf.float16), kernel), (gradient, bias)])
    assert bias.numpy() == -1
    held = [v for v in optimizer.variables if "accumulation_gradient" in v.name]
    assert [(tuple(v.shape), v.dtype) for v in held] == [((3, 1), "float32"), ((1,), "float32")]


@pytest.mark.parametrize(
    ("replicas", "steps", "sync_after", "mode"),
    [(2, 1, True, "graph"), (2, 2, True, "graph"), (2, 2, False, "graph"), (0, 2, True, "eager")],
)
def test_sparse_gradients(replicas, steps, sync_after, mode):
    # Keras 2's legacy momentum moves only the rows that it is given.
    base = keras.optimizers.SGD if h.KERAS_3 else keras.optimizers.legacy.SGD

    def embedding():
        start = keras.initializers.RandomNormal(seed=1)
        return keras.Sequential(
            [keras.Input((), dtype="int32"), keras.layers.Embedding(20, 2, start)]
        )

    stock, stock_optimizer = embedding(), base(0.1, momentum=0.9)
    with h.scope(replicas):
        model = embedding()
        optimizer = ksb.wrap_optimizer(base)(
            0.1,
            momentum=0.9,
            gradient_accumulation_steps=steps,
            accumulation_reduction="sum",
            sync_after_accumulate=sync_after,
        )
    train = h.trainer(replicas, model, optimizer, mode)
    for tokens in np.random.default_rng(0).integers(20, size=(2, steps, replicas or 1, 3)):
        for micro_batch in tokens:
            train(list(micro_batch))
        h.trainer(0, stock, stock_optimizer, "eager")([tokens.ravel()])
    h.assert_close(model.get_weights(), stock.get_weights(), 1e-6)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_variables_that_miss_some_micro_batches(mode):
    with h.scope(2):
        model = keras.Sequential(
            [keras.Input((3,)), *(ksb.BatchNormReplica(momentum=0.0) for _ in "abc")]
        )
        optimizer = h.SGD(1.0, weight_decay=0.5, gradient_accumulation_steps=2)
    first, second, unused = model.layers

    def head(layer):
        def loss(x):
            for other in model.layers:
                other(x, training=False)
            return tf.reduce_sum(layer(x, training=True))

        return h.trainer(2, model, optimizer, mode, loss)

    heads, data = [head(first), head(second)], h.pieces([(4, 3)] * 4)
    heads[0](data[:2])
    heads[1](data[2:])
    h.assert_statistics(first, reference.moments(data[:2]))
    h.assert_statistics(second, reference.moments(data[2:]))
    heads[0](data[:2])
    heads[0](data[2:])
    h.assert_statistics(first, reference.moments(data))
    h.assert_statistics(second, reference.moments(data[2:]))
    h.assert_statistics(unused, (0.0, 1.0), 0)
    # A head's micro-batch gives its beta a gradient of 8, and an update halves what it sees.
    actual = [(layer.gamma.numpy()[0], layer.beta.numpy()[0]) for layer in model.layers]
    h.assert_close(actual, [(0.25, -10), (0.5, -4), (1, 0)])


def test_changes_after_the_first_micro_batch_are_refused():
    model, other, optimizer = h.dense_model(), h.dense_model(), h.SGD(gradient_accumulation_steps=2)
    data = h.pieces([(4, 3)])
    h.trainer(0, model, optimizer, "eager", fit_loss(model, 4))(data)
    with pytest.raises(ValueError, match="new optimizer"):
        h.trainer(0, other, optimizer, "eager")(data)
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        optimizer.gradient_accumulation_steps = 3
