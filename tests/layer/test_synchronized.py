"""Synchronized layers equal one device on the joined batch."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from benchmarks.collectives import Counter
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.one_layer import BETA, GAMMA, flatten, make

SHAPES = [(3, 3, 3), (0, 2, 3), (1, 3, 3), (2, 3, 3)]


def run(data, upstream, masks=None, mode="graph", **options):
    """Each replica's output and gradients, and the layer after one update."""
    replicas = len(data)
    with h.scope(replicas):
        layer, optimizer = make(data[0].shape, **{"synchronized": True, **options}), h.SGD(0.0)
    h.build(replicas, optimizer, layer.trainable_weights)

    def step(values):
        x, dy, *mask = values
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True, mask=mask[0] if mask else None)
        dx, *gradients = tape.gradient(y, [x, *layer.trainable_weights], dy)
        optimizer.apply_gradients(zip(gradients, layer.trainable_weights))
        return y, dx, *gradients[:2]

    results = h.runner(replicas, step, mode)(list(zip(data, upstream, *([masks] if masks else []))))
    return [flatten(result, options.get("axis", -1)) for result in results], layer


def assert_joined(results, data, upstream, weights=None, axis=-1, tolerance=1e-5):
    x, dy = (np.concatenate([reference.rows(v, axis) for v in vs]) for vs in (data, upstream))
    y, dx, dgamma, dbeta = zip(*results)
    actual = np.concatenate(y), np.concatenate(dx), sum(dgamma), sum(dbeta)
    h.assert_close(actual, reference.normalize(x, dy, GAMMA, BETA, weights), tolerance)


@pytest.mark.parametrize(
    ("policy", "axis", "mode", "mean", "tolerance"),
    [
        ("float32", -1, "graph", 0, 1e-5),
        ("float32", -1, "eager", 1e4, 1e-5),
        ("float32", 1, "graph", 1e4, 1e-5),
        ("float64", 1, "graph", 0, 1e-10),
        ("mixed_float16", -1, "graph", 0, 2e-3),
        ("mixed_bfloat16", 1, "graph", 0, 2**-8),  # one rounding of the output to 8 bits
    ],
)
def test_uneven_and_empty_replicas(policy, axis, mode, mean, tolerance):
    dtype = policy.removeprefix("mixed_")
    shapes = [(n, 3, i + 1) if axis == 1 else (n, i + 1, 3) for i, n in enumerate((3, 0, 1, 2))]
    data, upstream = h.pieces(shapes, dtype, mean), h.pieces(shapes, dtype, -3, seed=1)
    results, layer = run(data, upstream, mode=mode, axis=axis, dtype=policy)
    assert_joined(results, data, upstream, axis=axis, tolerance=tolerance)
    h.assert_statistics(layer, reference.moments(data, axis))


@pytest.mark.parametrize("axis", [-1, 1])
def test_replicas_that_differ_in_whether_they_compile(axis):
    shapes = [(n, 700, 3) if axis == -1 else (n, 3, 700) for n in (11, 1)]
    data, upstream = h.pieces(shapes, mean=1e4), h.pieces(shapes, mean=-2, seed=1)
    results, layer = run(data, upstream, axis=axis)
    assert_joined(results, data, upstream, axis=axis)
    h.assert_statistics(layer, reference.moments(data, axis))


def test_without_synchronization_the_bound_is_missed():
    data, upstream = h.pieces(SHAPES[2:]), h.pieces(SHAPES[2:], seed=1)
    with pytest.raises(AssertionError, match="Not equal"):
        assert_joined(run(data, upstream, synchronized=False)[0], data, upstream, tolerance=0.01)


def test_masks_over_nan_padding():
    data, upstream = h.pieces([(4, 3)] * 2), h.pieces([(4, 3)] * 2, seed=1)
    masks = [np.array([True, False, True, True]), np.array([False, True, False, False])]
    for x, dy, mask in zip(data, upstream, masks):
        x[~mask], dy[~mask] = np.nan, 0
    results, layer = run(data, upstream, masks)
    assert not any(dx[~mask].any() for (_, dx, _, _), mask in zip(results, masks))
    kept = [(y[m], dx[m], *rest) for (y, dx, *rest), m in zip(results, masks)]
    assert_joined(kept, *([v[m] for v, m in zip(vs, masks)] for vs in (data, upstream)))
    h.assert_statistics(layer, reference.moments(data, masks=masks))


def test_all_replicas_empty():
    data = h.pieces([(0, 3)] * 2)
    results, layer = run(data, data)
    assert not any(np.any(part) for result in results for part in result)
    h.assert_statistics(layer, ([1, 2, 3], [4, 0.5, 2]), 0)


@pytest.mark.parametrize("weighting", ["count", "equal"])
@pytest.mark.parametrize("group_size", [1, 2, 4])
def test_groups_and_weightings(group_size, weighting):
    data, upstream = h.pieces(SHAPES), h.pieces(SHAPES, seed=1)
    results, layer = run(data, upstream, group_size=group_size, weighting=weighting)
    rows = [reference.rows(x) for x in data]
    weights = [np.ones(len(x)) / (len(x) if weighting == "equal" else 1) for x in rows]
    for start in range(0, 4, group_size):
        group = slice(start, start + group_size)
        if len(joined := np.concatenate(weights[group])):
            assert_joined(results[group], data[group], upstream[group], joined)
    x, w = np.concatenate(rows), np.concatenate(weights)
    mean = np.average(x, 0, w)
    h.assert_statistics(layer, (mean, np.average((x - mean) ** 2, 0, w) * len(x) / (len(x) - 1)))


def test_a_gradient_penalty_across_replicas():
    data = h.pieces([(3, 3), (2, 3)], "float64")
    with h.scope(2):
        layer = make((None, 3), dtype="float64", synchronized=True)

    def penalty(x, gamma=GAMMA):
        y = reference.normalize(x, x, gamma, BETA)[0]
        return (reference.normalize(x, np.cos(y), gamma, BETA)[1] ** 2).sum()

    def step(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.sin(layer(x, training=True))
            loss = inner.gradient(y, x) ** 2
        return outer.gradient(loss, [x, layer.gamma])

    dx, dgamma = zip(*h.runner(2, step)(data))
    x = np.concatenate(data)
    expected = reference.slope(penalty, x), reference.slope(lambda g: penalty(x, g), GAMMA)
    h.assert_close([np.concatenate(dx), sum(dgamma)], expected, 1e-7)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_parallel_branches_with_a_loss_each(mode):
    with h.scope(2):
        layers = [make((None, 3), synchronized=True) for _ in range(3)]

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            losses = [tf.sin(layer(x * (i + 1), training=True)) for i, layer in enumerate(layers)]
        return tape.gradient(losses, x)

    data = h.pieces([(5, 3), (2, 3)])
    x, expected = np.concatenate(data).astype(float), 0
    for factor in (1, 2, 3):
        y = reference.normalize(x * factor, x, GAMMA, BETA)[0]
        expected += factor * reference.normalize(x * factor, np.cos(y), GAMMA, BETA)[1]
    h.assert_close([np.concatenate(h.runner(2, step, mode)(data))], [expected])


def test_one_collective_each_way_and_none_at_inference():
    with h.scope(4):
        layer = make((None, 3), synchronized=True, group_size=2)

    def both(x):
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        return tape.gradient(y, layer.gamma)

    counts = []
    with Counter().watch() as counter:
        for step in (layer.__call__, lambda x: layer(x, training=True), both):
            h.runner(4, step)(h.pieces([(2, 3)] * 4))
            counts.append(counter.take(4))
    # No optimizer takes these calls, so they pool their moments in one more.
    assert counts == [0, 1 + 1, 2 + 1]


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize(
    ("group_size", "dtype"), [(None, "bfloat16"), (1, "float32"), (2, "float64")]
)
def test_all_reduce_and_its_gradient(group_size, dtype, mode):
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = ksb.all_reduce(x, group_size=group_size)
        return total, tape.gradient(total, x, 2 * x)

    values = np.arange(8).reshape(4, 2).astype(tf.as_dtype(dtype).as_numpy_dtype)
    size = group_size or 4
    expected = np.repeat(values.astype(float).reshape(-1, size, 2).sum(1), size, 0)
    totals, gradients = zip(*h.runner(4, step, mode)(list(values)))
    h.assert_close([np.stack(totals), np.stack(gradients)], [expected, 2 * expected], 0)


def test_all_reduce_without_a_strategy_and_within_a_clean_group():
    assert ksb.all_reduce(tf.constant(3), group_size=2).numpy() == 3
    totals = h.runner(4, lambda x: ksb.all_reduce(x, group_size=2))([np.nan, 1.0, 2.0, 3.0])
    np.testing.assert_array_equal(totals, [np.nan, np.nan, 5, 5])


def test_a_group_size_that_does_not_divide_is_refused():
    data = h.pieces(SHAPES)
    with pytest.raises(ValueError, match=r"`group_size` must divide.*4"):
        run(data, data, group_size=3)
    with pytest.raises(ValueError, match=r"`group_size` must divide.*2"):
        h.runner(2, lambda x: ksb.all_reduce(x, group_size=4))(data[:2])
