"""An accumulated update equals that of one batch, whatever the micro-batches' sizes."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(16, 4, 3)).astype("float32") + np.arange(16)[:, None, None] / 4
LABELS = RANDOM.integers(3, size=(16, 4))
KEPT = np.arange(4) < np.array([4] * 7 + [2] + [1] * 8)[:, None]
Sparse = keras.losses.SparseCategoricalCrossentropy


def new_model(masking=False, heads=1, activity=None):
    inputs = keras.Input((4, 3))
    x = keras.layers.Masking()(inputs) if masking else inputs
    seeded = map(keras.initializers.GlorotUniform, range(1, 1 + heads))
    outputs = [
        keras.layers.Dense(
            3, None, True, s, kernel_regularizer="l2", activity_regularizer=activity
        )(x)
        for s in seeded
    ]
    return keras.Model(inputs, outputs if heads > 1 else outputs[0])


def ignoring(y_true, y_pred):
    return keras.losses.sparse_categorical_crossentropy(y_true, y_pred, True, ignore_class=-1)


PADDED, IGNORED = X * KEPT[..., None], np.where(KEPT, LABELS, -1)
# The model's options, its loss, its data, and the size of the first of two micro-batches.
CASES = {
    "rows": ({}, "mse", (X, np.sin(X)), 15),
    "mask": ({"masking": True}, "mse", (PADDED, np.sin(X)), 8),
    "two heads, one mask": ({"masking": True, "heads": 2}, ["mse", "mae"], (PADDED, [X, -X]), 8),
    "ignore_class": ({}, Sparse(True, ignore_class=-1), (X, IGNORED), 8),
    "two heads, one ignored class": ({"heads": 2}, [ignoring, ignoring], (X, [IGNORED] * 2), 8),
    "a function that ignores a class": ({}, ignoring, (X, IGNORED), 8),
    "a function that calls a loss": (
        {},
        lambda y, p: Sparse(True, ignore_class=-1)(y, p) / 2,
        (X, IGNORED),
        8,
    ),
    "nothing left": ({}, ignoring, (X, np.where(np.arange(16)[:, None] < 8, -1, LABELS)), 8),
}
if h.KERAS_3:
    BY_WEIGHT = keras.losses.Huber(reduction="mean_with_sample_weight")
    CASES["sample weights"] = ({}, BY_WEIGHT, (X, np.sin(X), KEPT + 0.1), 8)


@pytest.mark.parametrize(
    ("case", "replicas"), [*((case, 0) for case in CASES), ("rows", 2), ("ignore_class", 2)]
)
def test_fit_equals_one_batch(case, replicas):
    options, loss, (x, y, *weights), first = CASES[case]
    arguments = {"shuffle": False, "verbose": 0, "sample_weight": weights[0] if weights else None}
    stock = new_model(**options)
    stock.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=True)
    stock.fit(x, y, 16, **arguments)
    with h.scope(replicas):
        model = ksb.wrap_model(new_model(**options))
        model.compile(h.SGD(0.1, gradient_accumulation_steps=2), loss)
    model.fit(x, y, first, **arguments)
    h.assert_close(model.get_weights(), stock.get_weights(), 1e-6)


@pytest.mark.parametrize("eagerly", [False, True])
@pytest.mark.parametrize("other", ["activity", "head"])
def test_terms_with_other_counts_are_no_further_off_than_stock_accumulation(other, eagerly):
    options = {"activity": "l2"} if other == "activity" else {"heads": 2}
    loss, y = (ignoring, IGNORED) if other == "activity" else ([ignoring, "mse"], [IGNORED, X])
    rows, start, moves = (slice(8), slice(8, None)), new_model(**options).get_weights(), []
    for part in rows:
        stock = new_model(**options)
        stock.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=True)
        stock.train_on_batch(*tf.nest.map_structure(lambda t, part=part: t[part], (X, y)))
        moves.append([new - old for new, old in zip(stock.get_weights(), start)])
    model = ksb.wrap_model(new_model(**options))
    model.compile(h.SGD(0.1, gradient_accumulation_steps=2), loss, run_eagerly=eagerly)
    with pytest.warns(ksb.SyncBNWarning, match="several terms.*micro_batch_size"):
        model.fit(X, y, 8, shuffle=False, verbose=0)
    h.assert_close(model.get_weights(), [w + (a + b) / 2 for w, a, b in zip(start, *moves)], 1e-6)


@pytest.mark.parametrize("replicas", [0, 2])
@pytest.mark.parametrize("loss", ["ignored", "chosen rows", "and a term of its own"])
def test_a_loss_object_in_a_step(loss, replicas):
    class Stepping(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                y, logits = data[1], self(data[0])
                if loss == "chosen rows":
                    value = Sparse(True)(y[y >= 0], logits[y >= 0])
                else:
                    value = Sparse(True, ignore_class=-1)(y, logits)
                value += tf.reduce_mean(logits**2) if loss == "and a term of its own" else 0.0
            self.optimizer.apply_gradients(zip(tape.gradient(value, self.weights), self.weights))
            return {"value": value}

    def weights(replicas, steps):
        with h.scope(replicas):
            inner = new_model()
            model = Stepping(inner.inputs[0], inner.outputs[0])
            (ksb.wrap_model(model) if steps else model).compile(
                h.SGD(0.1, gradient_accumulation_steps=steps)
            )
        model.fit(X, IGNORED, 16 // (steps or 1), shuffle=False, verbose=0)
        return model.get_weights()

    if loss == "and a term of its own":
        with pytest.warns(ksb.SyncBNWarning, match="several terms"):
            weights(replicas, 2)
    else:
        h.assert_close(weights(replicas, 2), weights(0, None), 1e-6)


def test_a_short_micro_batch_counts_less_even_if_the_terms_differ():
    def weights(steps, rows):
        model = ksb.wrap_model(new_model(heads=2))
        model.compile(h.SGD(0.1, gradient_accumulation_steps=steps), [ignoring, "mse"])
        model.fit(X, [IGNORED, X], rows, shuffle=False, verbose=0)
        return model.get_weights()

    # The last two rows have 2 of the 38 labels, and the second head counts by the rows.
    with pytest.warns(ksb.SyncBNWarning, match="several terms"):
        h.assert_close(weights(2, 14)[2:], weights(None, 16)[2:], 1e-6)


def test_each_replica_keeps_its_own_added_losses_while_they_count_positions():
    class Penalized(keras.layers.Dense):
        def call(self, x):
            y = super().call(x)
            self.add_loss(tf.reduce_mean(tf.square(y)))
            return y

    results = []
    for replicas in (0, 2):
        with h.scope(replicas):
            start = keras.initializers.GlorotUniform(1)
            dense = Penalized(3, kernel_initializer=start)
            model = keras.Sequential([keras.Input((4, 3)), dense])
            ksb.wrap_model(model).compile("sgd", ignoring, run_eagerly=True)
        model.fit(X, IGNORED, 16, shuffle=False, verbose=0)
        results.append(model.get_weights())
    h.assert_close(*results, 1e-6)


def step_of(model, optimizer):
    def step(given):
        x, rows, *weight = given
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(x))) / rows
        variables = model.trainable_weights
        pairs = zip(h.scaled_gradients(optimizer, tape, loss, variables), variables)
        optimizer.apply_gradients(pairs, **({"weight": weight[0]} if weight else {}))

    return step


@pytest.mark.parametrize(
    ("replicas", "mode", "sync_after", "scaled"),
    [(0, "eager", True, False), (0, "xla", True, False), (2, "graph", False, True)],
)
def test_a_custom_loop_passes_the_weight(replicas, mode, sync_after, scaled):
    stock = new_model()
    step_of(stock, keras.optimizers.SGD(0.1))((X, 16.0))
    with h.scope(replicas):
        model = new_model()
        optimizer = h.SGD(0.1, gradient_accumulation_steps=2, sync_after_accumulate=sync_after)
        if scaled:
            optimizer = ksb.wrap_optimizer(keras.mixed_precision.LossScaleOptimizer(optimizer))
    train = h.runner(replicas, step_of(model, optimizer), mode)
    for batch in np.split(X, [13]):
        # Each replica passes its own rows, and their mean counts.
        train([(x, float(len(batch)), len(x)) for x in np.array_split(batch, replicas or 1)])
    h.assert_close(model.get_weights(), stock.get_weights(), 1e-6)


def test_a_micro_batch_without_a_weight_counts_once():
    weight, optimizer = keras.layers.Dense(1), h.SGD(1.0, gradient_accumulation_steps=2)
    weight.build((None, 1))
    optimizer.apply_gradients([(tf.constant([10.0]), weight.bias)])
    optimizer.apply_gradients([(tf.constant([20.0]), weight.bias)], weight=0.25)
    assert weight.bias.numpy() == -12


@pytest.mark.parametrize(
    ("weight", "reduction"),
    [(-1, "mean"), (np.nan, "mean"), ([1, 2], "mean"), ("8", "mean"), (True, "mean"), (8, "sum")],
)
def test_a_bad_weight_is_refused(weight, reduction):
    model = new_model()
    optimizer = h.SGD(gradient_accumulation_steps=2, accumulation_reduction=reduction)
    with pytest.raises((ValueError, TypeError), match="`weight`"):
        step_of(model, optimizer)((X, 16.0, weight))


@h.keras_3_only
@pytest.mark.parametrize("replicas", [0, 2])
def test_variables_that_are_overwritten_take_the_maximum_as_in_keras(replicas):
    def run(replicas, base):
        with h.scope(replicas):
            scale, weight = keras.Variable([1.0, 1.0]), keras.Variable([1.0, 1.0])
            scale.overwrite_with_gradient = True
            optimizer = base(1.0, gradient_accumulation_steps=2)
        pairs = lambda g: [(g, scale), (g / (replicas or 1), weight)]  # noqa: E731
        train = h.runner(replicas, lambda g: optimizer.apply_gradients(pairs(g)), "eager")
        for gradient in np.float32([[3, 1], [2, 4], [0.5, 0.25], [0.25, 2], [9, 9]]):
            train([gradient] * (replicas or 1))
        return scale.numpy(), weight.numpy()

    h.assert_close(run(replicas, h.SGD), run(0, keras.optimizers.SGD), 0)
