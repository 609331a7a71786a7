"""`accumulated=True` follows its formulas, in float64."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from benchmarks.collectives import Counter
from tests.helpers import harness as h
from tests.helpers import reference, saved
from tests.helpers.accumulated_fit import STEPS, X, start, train
from tests.helpers.harness import keras
from tests.helpers.one_layer import BETA, GAMMA, make

Scaler = keras.mixed_precision.LossScaleOptimizer


class Run:
    """A layer whose weights stay, beside the reference. A micro-batch has a piece per replica."""

    def __init__(self, replicas=0, mode="eager", scaler=None, calls=1, edit=None, **options):
        self.replicas, self.calls, self.axis = replicas, calls, options.get("axis", -1)
        with h.scope(replicas):
            self.layer = make((None, 3, 3), accumulated=True, **options)
            self.optimizer = h.SGD(0.0, gradient_accumulation_steps=STEPS)
            self.optimizer = scaler(self.optimizer) if scaler else self.optimizer
        self.edit, self.run = edit or list, h.runner(replicas, self._step, mode)
        self.reference = reference.Memory(STEPS, GAMMA, BETA)

    def _step(self, given):
        x, dy, variables = given["x"], given["dy"], self.layer.trainable_weights
        with tf.GradientTape() as tape:
            tape.watch(x)
            ys = [self.layer(part, training=True, mask=given.get("mask")) for part in x]
            loss = tf.reduce_sum(tf.cast(tf.stack(ys), tf.float32) * tf.stack(dy))
        gradients = h.scaled_gradients(self.optimizer, tape, loss, [*x, *variables])
        scale = self.optimizer.scale_loss(1.0) if h.KERAS_3 else 1.0
        true = [tf.cast(g, tf.float32) / scale for g in gradients[: len(x) + 2]]
        weight = {"weight": given["weight"]} if "weight" in given else {}
        self.optimizer.apply_gradients(zip(self.edit(gradients[len(x) :]), variables), **weight)
        return ys, true

    def pieces(self, sizes, seed, mean=0.0):
        dtype, shapes = self.layer.compute_dtype, [(n, 3, 3) for n in sizes] * self.calls
        xs, dys = (
            h.pieces(shapes, dtype, mean + seed % 3, seed),
            h.pieces(shapes, dtype, -2, 9 + seed),
        )
        return [
            {"x": xs[r :: len(sizes)], "dy": [dy.astype("float32") for dy in dys[r :: len(sizes)]]}
            for r in range(len(sizes))
        ]

    def check(self, pieces, tolerance=1e-4):
        """Runs a micro-batch, and compares the outputs and the gradients."""

        def joined(arrays):
            parts = zip(arrays, pieces)
            return np.concatenate([reference.rows(a, self.axis, p.get("mask")) for a, p in parts])

        ys, gradients = zip(*self.run(pieces))
        calls = [[joined(p[k][i] for p in pieces) for k in ("x", "dy")] for i in range(self.calls)]
        expected = self.reference.micro_batch(calls, pieces[0].get("weight", 1.0))
        for call, (y, dx, _, _) in enumerate(expected):
            actual = [joined(each[call] for each in results) for results in (ys, gradients)]
            h.assert_close(actual, [y, dx], tolerance)
        parameters = [sum(np.asarray(g[i]) for g in gradients) for i in (-2, -1)]
        h.assert_close(parameters, [sum(e[i] for e in expected) for i in (2, 3)], tolerance)
        return [x for x, _ in calls]


@pytest.mark.parametrize(
    ("replicas", "mode", "rows", "options", "tolerance"),
    [
        (0, "eager", [1], {"mean": 1e4}, 1e-4),
        (0, "xla", [2], {"axis": 1}, 1e-4),
        (0, "eager", [2048], {}, 1e-4),  # This is large enough for the compiled kernels.
        (0, "eager", [2], {"calls": 2}, 1e-4),
        (0, "eager", [2], {"edit": lambda g: tf.clip_by_global_norm(g, 0.1)[0]}, 1e-4),
        (0, "eager", [2], {"dtype": "float64"}, 1e-4),
        (0, "eager", [2], {"dtype": "mixed_bfloat16"}, 2**-8),  # The output has 8 bits.
        (4, "graph", [2, 0, 1, 3], {}, 1e-4),
    ],
)
def test_outputs_gradients_and_statistics(replicas, mode, rows, options, tolerance):
    options = dict(options)
    mean, seen = options.pop("mean", 0.0), []
    run = Run(replicas, mode, **options)
    for seed in range(2 * STEPS):
        seen.append(run.check(run.pieces(rows, seed, mean), tolerance))
    h.assert_statistics(run.layer, reference.moments(np.concatenate(seen[STEPS:])))


def test_masks_weights_and_a_flush():
    run = Run(2, "graph")
    for seed in range(5):
        pieces = run.pieces([2, 1], seed)
        for piece in pieces:
            piece["mask"] = np.arange(3 * len(piece["x"][0])).reshape(-1, 3) % (seed + 2) > 0
            piece["dy"][0] *= piece["mask"][..., None]
        positions = float(sum(piece["mask"].sum() for piece in pieces))
        run.check([{**piece, "weight": positions} for piece in pieces])
        if seed == 1:
            run.optimizer.flush()


@pytest.mark.parametrize(("replicas", "wrap"), [(0, lambda o: o), (2, ksb.wrap_optimizer)])
def test_a_loss_scale_that_changes(replicas, wrap):
    def scaler(inner):
        return wrap(Scaler(inner, initial_scale=4.0, dynamic_growth_steps=2))

    run, rows = Run(replicas, "graph", scaler, dtype="mixed_float16"), [2, 1][: replicas or 1]
    for seed in range(6):
        run.check(run.pieces(rows, seed), 2e-3)
        if seed == 2:
            overflowing = run.pieces(rows, 7)
            overflowing[-1]["dy"][0] *= 1e6
            run.run(overflowing)


@pytest.mark.parametrize("spoiled", ["x", "dy"])
def test_a_micro_batch_that_is_not_finite_leaves_no_trace(spoiled):
    # The weights' own gradients are cleaned, or they would become NaN as with any layer.
    run = Run(edit=lambda g: [tf.zeros(3), tf.zeros(3), *g[2:]])
    run.check(run.pieces([2], 0))
    bad = run.pieces([2], 1)
    bad[0][spoiled][0][1, 1, 1] = np.nan
    run.run(bad)
    for seed in (2, 3):
        run.check(run.pieces([2], seed))


def test_it_costs_no_collective_beyond_the_synchronized_layer():
    run = Run(2, "graph")
    with Counter().watch() as counter:
        for seed in range(STEPS):
            run.run(run.pieces([1, 1], seed))
    assert counter.take(2) == 2 * STEPS + 2


def test_without_accumulation_it_is_synchronized_and_warns_once():
    layer, optimizer = make((None, 3), accumulated=True), h.SGD(0.0)
    train = h.trainer(0, layer, optimizer, "eager")
    with pytest.warns(UserWarning, match="gradient_accumulation_steps") as caught:
        for x in h.pieces([(4, 3)] * 2):
            train([x])
    assert len(caught) == 1 and layer.synchronized
    h.assert_close([layer(x, training=True)], [reference.normalize(x, x, GAMMA, BETA)[0]])


def test_second_order_gradients_hold_the_memories_constant():
    run = Run(dtype="float64")
    run.check(run.pieces([2], 0))
    x, dy = h.pieces([(2, 3, 3)] * 2, "float64", seed=5)

    def penalty(x):
        memory = reference.Memory(STEPS, GAMMA, BETA)
        vars(memory).update(vars(run.reference))
        return (memory.micro_batch([(reference.rows(x), reference.rows(dy))])[0][1] ** 2).sum()

    watched = tf.constant(x)
    with tf.GradientTape() as outer:
        outer.watch(watched)
        with tf.GradientTape() as inner:
            inner.watch(watched)
            y = run.layer(watched, training=True)
        loss = inner.gradient(y, [watched, run.layer.carrier], tf.constant(dy))[0] ** 2
    h.assert_close([outer.gradient(loss, watched)], [reference.slope(penalty, x)], 1e-6)


def test_fit_follows_the_formulas():
    memory, total = reference.Memory(STEPS, np.ones(3), np.zeros(3)), 0
    for x in np.split(X[:7].astype(float), [3, 6]):
        ahead = reference.Memory(STEPS, np.ones(3), np.zeros(3))
        vars(ahead).update(vars(memory))
        out = np.tanh(ahead.micro_batch([(x, x)])[0][0])
        dy = 2 * (out - np.sin(x)) * (1 - out**2) / x.size
        total += len(x) * x.T @ memory.micro_batch([(x, dy)], len(x))[0][1]
    model = train(start(2, steps_per_execution=2), X[:7])
    h.assert_close(model.get_weights()[:1], [np.eye(3) - 0.5 * total / 7])


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """Files from the middle of an update, and the weights with which that run ends."""
    directory, model = tmp_path_factory.mktemp("stopped"), train(start(0), X[:10])
    saved.write_files(model, directory)
    return directory, train(model, X[7:]).get_weights()


@pytest.mark.parametrize(("kind", "replicas"), [("keras", 2), ("weights", 0), ("checkpoint", 0)])
def test_a_run_resumes_in_the_middle_of_an_update(stopped, kind, replicas):
    directory, expected = stopped
    model = saved.read_files(directory, kind, replicas, start)
    h.assert_close(train(model, X[7:]).get_weights(), expected, 1e-5 if replicas else 0)
    assert len(model.weights) == len(ksb.convert(model, accumulated=False).weights)


def test_recalibrate_normalizes_with_the_moments_so_far():
    layers = [ksb.BatchNormReplica(accumulated=True) for _ in range(2)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    ksb.recalibrate(model, X, batch_size=2, verbose=0)
    so_far = [X[:end].astype(float) for end in range(2, 15, 2)]
    outputs = [reference.normalize(x, x, 1, 0)[0][-2:] for x in so_far]
    h.assert_statistics(layers[0], reference.moments([X]))
    h.assert_statistics(layers[1], reference.moments(outputs))
    assert ksb.audit(model, X, batch_size=2, verbose=0)[0].severity < 1e-5
