"""`prepare`, the warm-up, `stock_weights` and `revert(copy=True)`."""

import numpy as np
import pytest

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import models, reference
from tests.helpers.harness import keras
from tests.helpers.models import Norm, fit, small, values
from tests.helpers.optimizers import step_on_pieces, weights

layers = keras.layers
X = np.concatenate(h.pieces([(8, 3)] * 4)) / 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (True, True)),
        ({"fuse": False}, (False, True)),
        ({"momentum_warmup": False}, (True, False)),
        ({"updates": "call"}, (True, False)),
    ],
)
def test_the_defaults(options, expected):
    model = small()
    assert ksb.prepare(model, **options) is model
    config = model.layers[1].get_config()
    assert (config["fuse"], config["momentum_warmup"]) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"updates": "call", "momentum_warmup": True}, "`momentum_warmup=True` and `updates"),
        ({"axis": 1}, "axis"),
        ({"recompute": 1}, "`recompute`"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = small()
    model.compile("adam", "mse")
    with pytest.raises((TypeError, ValueError), match=message):
        ksb.prepare(model, **options)
    assert (type(model), type(model.layers[1]), type(model.optimizer)) == (
        keras.Sequential,
        Norm,
        keras.optimizers.Adam,
    )


def test_it_takes_a_model_without_normalization_but_none_that_is_not_built():
    model = ksb.prepare(keras.Sequential([keras.Input((3,)), layers.Dense(1)]), accumulated=True)
    model.compile("sgd", "mse")
    assert hasattr(model.optimizer, "flush")
    with pytest.raises(ValueError, match="not built"):
        ksb.prepare(models.Net())


@pytest.mark.parametrize(("replicas", "steps", "override"), [(0, 1, None), (2, 2, 0.15)])
def test_the_warm_up_follows_its_formula(replicas, steps, override):
    with h.scope(replicas):
        warm, cold = (ksb.BatchNormReplica(momentum=0.22, momentum_warmup=w) for w in (True, False))
        inputs = keras.Input((3,))
        model = keras.Model(inputs, warm(inputs) + cold(inputs))
        optimizer = h.SGD(0.1, gradient_accumulation_steps=steps, bn_momentum=override)
    train, width = h.trainer(replicas, model, optimizer), replicas or 1
    expected = {warm: (0.0, 1.0), cold: (0.0, 1.0)}
    for update in range(5):
        data = h.pieces([(4, 3)] * width * steps, mean=update, seed=update)
        for start in range(0, len(data), width):
            train(data[start : start + width])
        usual = override or 0.22
        for layer, momentum in ((warm, min(usual, update / (update + 9))), (cold, usual)):
            expected[layer] = reference.moving(data, momentum, *expected[layer])
            h.assert_statistics(layer, expected[layer])


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_a_stock_run_switches_over(policy, tmp_path):
    keras.mixed_precision.set_global_policy(policy)

    def trained():
        keras.utils.set_random_seed(0)
        # Adam would magnify the rounding in the gradient of a bias before normalization.
        first = layers.Dense(6, use_bias=False)
        model = keras.Sequential([keras.Input((3,)), first, *small().layers[1:]])
        optimizer = keras.optimizers.Adam(0.01)
        if policy == "mixed_float16":
            # The default scale would overflow, and skip the first updates.
            optimizer = keras.mixed_precision.LossScaleOptimizer(optimizer, initial_scale=64.0)
        model.compile(optimizer, "mse", metrics=["mae"])
        fit(model, X, 8, epochs=2)
        return model

    stock = trained()
    stock.save(tmp_path / "stock.keras")
    # Keras 2's own file lacks the state of an optimizer with a loss scale.
    saves_all = policy == "float32" or h.KERAS_3
    model = keras.models.load_model(tmp_path / "stock.keras") if saves_all else trained()
    ksb.prepare(model, unbiased=False, momentum_warmup=False)
    restarted = trained()
    restarted.compile(type(stock.optimizer).from_config(stock.optimizer.get_config()), "mse")
    ours, expected, _ = (fit(each, X, 8).history for each in (model, stock, restarted))
    tolerance = 1e-5 if policy == "float32" else 2e-3
    assert getattr(model.optimizer, "inner_optimizer", model.optimizer).iterations.numpy() == 12
    # An optimizer that has lost its slots misses the bound.
    assert np.abs(values(restarted)[0] - values(stock)[0]).max() > 2 * tolerance
    h.assert_close([*values(model), ours["mae"]], [*values(stock), expected["mae"]], tolerance)
    if not saves_all:
        return
    model.save(tmp_path / "ours.keras")
    loaded = keras.models.load_model(tmp_path / "ours.keras")
    for each in (loaded, model):
        fit(each, X, 8)
    h.assert_close(values(loaded), values(model), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [0, 2])
def test_preparing_in_the_middle_of_an_update_keeps_what_is_held(replicas):
    stock, optimizer = h.dense_model(Norm), keras.optimizers.SGD(0.1, momentum=0.9)
    for update in np.split(X, 2):
        step_on_pieces(stock, optimizer, np.split(update, 2 * (replicas or 1)))
    with h.scope(replicas):
        model = ksb.wrap_model(h.dense_model(Norm))
        model.compile(
            h.SGD(0.1, momentum=0.9, gradient_accumulation_steps=2), "mse", loss_weights=[2.0]
        )
    model.fit(X[:24], X[:24, :2], 8, shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 1
    before = values(model)[2:4]
    ksb.prepare(model).fit(X[24:], X[24:, :2], 8, shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 2
    h.assert_close(weights(model), weights(stock))
    h.assert_statistics(model.layers[0], reference.moving([X[24:]], 0.5, *before))


@pytest.mark.parametrize("build", models.BUILDERS)
def test_stock_weights_pair_every_mode(build):
    stock = models.randomized(build())
    for options in ({"accumulated": True}, {"updates": "call"}):
        model = ksb.convert(build(), **options)
        for mine, theirs in zip(ksb.stock_weights(model), stock.weights, strict=True):
            mine.assign(theirs)
        h.assert_close([model(X)], [stock(X)], 1e-6)
    assert list(map(id, ksb.stock_weights(stock))) == list(map(id, stock.weights))


@pytest.mark.slow
@pytest.mark.parametrize("build", models.BUILDERS)
def test_a_copy_is_stock_and_the_model_trains_on(build):
    with h.scope(2):
        model = ksb.prepare(models.randomized(build()), accumulated=True)
        model.compile(h.SGD(0.1, gradient_accumulation_steps=2), "mse")
    optimizer, expected = model.optimizer, model(X)
    copy = ksb.revert(model, copy=True)
    assert "keras_syncbn" not in str(keras.utils.serialize_keras_object(copy))
    assert model.optimizer is optimizer and any(map(ksb.is_statistic, model.weights))
    model.set_weights([weight + 1 for weight in values(model)])
    h.assert_close([copy(X)], [expected], 1e-6)
