"""Inside `WholeBatchLoss`, a loss that mixes rows gives the update of one device."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras
from tests.helpers.mixing_losses import MASKS, PIXELS, contrastive, dice, train
from tests.helpers.models import fit, small

layers = keras.layers
X = np.concatenate(h.pieces([(8, 3)] * 4)) / 2


@pytest.mark.slow
@pytest.mark.parametrize(("replicas", "rows"), [(2, 4), (4, 3)])
@pytest.mark.parametrize(
    "loss", [dice, contrastive, "binary_crossentropy"], ids=["dice", "contrastive", "logits"]
)
def test_fit_equals_one_device(loss, replicas, rows):
    h.assert_close(
        train(h.scope(replicas), ksb.WholeBatchLoss(loss), rows), train(None, loss, rows)
    )


@h.keras_3_only
def test_keras_dice_misses_without_it_and_warns_once():
    expected = train(None, keras.losses.Dice())
    h.assert_close(train(h.scope(2), ksb.WholeBatchLoss(keras.losses.Dice())), expected)
    h.assert_close(train(h.scope(2), ksb.WholeBatchLoss("dice"), wrap=False)[:2], expected[:2])
    with pytest.warns(ksb.SyncBNWarning, match="WholeBatchLoss") as caught:
        split = train(h.scope(2), keras.losses.Dice())
    assert sum(warning.category is ksb.SyncBNWarning for warning in caught) == 1
    assert np.abs(split[0] - expected[0]).max() > 0.01
    train(h.scope(2), keras.losses.Dice(axis=(1, 2)))


def test_masks_and_sample_weights_are_gathered():
    x, weights = (
        PIXELS * (MASKS + (np.arange(16) < 3)[:, None]),
        np.linspace(0, 2, 64).reshape(4, 16),
    )
    results = []
    for replicas, loss in ((0, "mae"), (2, ksb.WholeBatchLoss("mae"))):
        with h.scope(replicas):
            dense = layers.Dense(1, kernel_initializer="ones")
            model = ksb.wrap_model(
                keras.Sequential([keras.Input((16, 2)), layers.Masking(), dense])
            )
            model.compile("sgd", loss)
        logs = model.fit(x, MASKS, sample_weight=weights, shuffle=False, verbose=0).history
        results.append([*model.get_weights(), logs["loss"]])
    h.assert_close(*results)


def test_a_custom_loop_matches_float64():
    loss, outputs = ksb.WholeBatchLoss(dice), 1 / (1 + np.exp(-PIXELS[..., :1]))

    def step(given):
        with tf.GradientTape() as tape:
            tape.watch(given[1])
            value = loss(*given)
        return value, tape.gradient(value, given[1])

    def true(y):
        return 1 - 2 * (MASKS * y).sum() / (MASKS + y).sum()

    shards = list(zip(*(np.split(part, [3, 3, 4]) for part in (MASKS, outputs))))
    parts, gradients = zip(*h.runner(4, step)(shards))
    wide = outputs.astype(float)
    h.assert_close(
        [sum(parts), np.concatenate(gradients)], [true(wide), reference.slope(true, wide)]
    )


def test_under_accumulation_it_warns_once():
    model = ksb.prepare(small())
    model.compile(h.SGD(gradient_accumulation_steps=2), ksb.WholeBatchLoss("mse"))
    with pytest.warns(ksb.SyncBNWarning, match="recompute=True") as caught:
        fit(model, X, 12)
    assert sum(warning.category is ksb.SyncBNWarning for warning in caught) == 1


@pytest.mark.parametrize(
    "inner",
    ["mae", keras.losses.BinaryCrossentropy(from_logits=True), dice],
    ids=["name", "object", "function"],
)
def test_it_is_saved(inner, tmp_path):
    model = ksb.prepare(small())
    model.compile("sgd", ksb.WholeBatchLoss(inner))
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    h.assert_close(
        [loaded.evaluate(X, X[:, :1], verbose=0)],
        [np.mean(keras.losses.get(inner)(X[:, :1], model(X)))],
    )
    assert isinstance(loaded.loss, ksb.WholeBatchLoss)


def test_a_class_is_refused():
    with pytest.raises(TypeError, match="`loss` must be"):
        ksb.WholeBatchLoss(keras.losses.Huber)
