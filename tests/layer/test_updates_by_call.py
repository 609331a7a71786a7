"""`updates="call"`: the layer updates its statistics itself, pooled over the replicas."""

import numpy as np
import pytest

import keras_syncbn as ksb
from benchmarks.collectives import Counter
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras


@pytest.mark.parametrize(
    ("replicas", "mode", "options", "collectives"),
    [
        (0, "xla", {}, 0),
        (2, "graph", {}, 1),
        (2, "eager", {"virtual_batch_size": 2}, 1),
        (2, "graph", {"synchronized": True}, 1),
        (4, "graph", {"synchronized": True, "group_size": 2}, 1),
    ],
)
def test_a_call_pools_all_replicas(replicas, mode, options, collectives):
    with h.scope(replicas):
        layer = h.built_layer((None, 2, 3), momentum=0.5, updates="call", **options)
    data = h.pieces([(n, 2, 3) for n in (5, 2, 0, 1)[: replicas or 1]], mean=100)
    masks = [np.arange(2 * len(x)).reshape(-1, 2) % 3 > 0 for x in data]
    call = h.runner(replicas, lambda given: layer(given[0], training=True, mask=given[1]), mode)
    with Counter().watch() as counter:
        call(list(zip(data, masks)))
    assert counter.take(replicas or 1) == collectives
    expected = reference.moving(data, 0.5, masks=masks)
    h.assert_statistics(layer, expected)
    data[0][0, 1] = np.nan
    call(list(zip(data, masks)))
    h.assert_statistics(layer, expected)


def test_equal_weighting_holds_for_the_statistics_too():
    with h.scope(2):
        layer = h.built_layer((None, 3), updates="call", synchronized=True, weighting="equal")
    data = h.pieces([(6, 3), (2, 3)])
    h.runner(2, lambda x: layer(x, training=True), "eager")(data)
    mean, variance = reference.moments([data[0], *[data[1]] * 3], unbiased=False)
    h.assert_statistics(layer, (mean, variance * 8 / 7))


def test_the_weights_are_the_stock_ones_and_any_optimizer_will_do(tmp_path):
    def listed(model):
        return [(w.name.split("/")[-1], tuple(w.shape), w.trainable) for w in model.weights]

    with h.scope(2):
        model = h.dense_model(keras.layers.BatchNormalization)
        stock = listed(model)
        ksb.convert(ksb.convert(model), updates="call").compile("adam", "mse")
    assert listed(model) == stock and not any(map(ksb.is_statistic, model.weights))
    x = np.concatenate(h.pieces([(4, 3)] * 2))
    model.fit(x, x[:, :2], verbose=0)
    h.assert_statistics(model.layers[0], reference.moving([x], 0.5))

    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded.layers[0].updates == "call"
    for change in (lambda m: ksb.convert(m, updates="optimizer"), ksb.revert):
        h.assert_close([change(loaded)(x)], [model(x)], 1e-6)
