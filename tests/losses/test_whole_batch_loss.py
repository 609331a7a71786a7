"""Inside `WholeBatchLoss`, a loss that mixes rows gives the update of one device."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import in_pieces, reference
from tests.helpers.harness import keras
from tests.helpers.mixing_losses import MASKS, PIXELS, dice, train
from tests.helpers.models import fit, small

layers = keras.layers
X = np.concatenate(h.pieces([(8, 3)] * 4)) / 2


def test_the_logits_are_gathered_too():
    loss = "binary_crossentropy"
    h.assert_close(train(h.scope(4), ksb.WholeBatchLoss(loss), 3), train(None, loss, 3))


def larger(y_true, y_pred):
    by_row = tf.reduce_mean(tf.square(y_true - y_pred), (1, 2))
    return by_row + 0.5 * ksb.WholeBatchLoss(lambda y, p: dice(y, p))(y_true, y_pred)


@pytest.mark.parametrize("wrap", [True, False], ids=["loss_splits", "stock model"])
def test_in_a_larger_loss_and_as_a_metric(wrap):
    options = {"metrics": [ksb.WholeBatchLoss(dice)], "loss_splits": True}
    found = train(h.scope(2), larger, wrap=wrap, **options)
    h.assert_close(found, train(None, larger, metrics=[dice]))


def test_in_a_metric_of_the_users_own():
    class Averaging(keras.metrics.Metric):
        def __init__(self, loss):
            super().__init__(name="averaging")
            self.taken, self.sums = (
                loss,
                self.add_weight(name="sums", shape=(2,), initializer="zeros"),
            )

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.sums.assign_add(tf.stack([self.taken(y_true, y_pred), 1.0]))

        def result(self):
            sums = tf.convert_to_tensor(self.sums)
            return sums[0] / sums[1]

        def reset_state(self):
            self.sums.assign(tf.zeros(2))

    with h.scope(2):
        metric = Averaging(ksb.WholeBatchLoss(dice))
    h.assert_close(
        train(h.scope(2), "mse", metrics=[metric]), train(None, "mse", metrics=[Averaging(dice)])
    )


def test_a_stock_model_may_be_compiled_with_it():
    h.assert_close(train(h.scope(2), ksb.WholeBatchLoss(dice), wrap=False), train(None, dice))


def test_ragged_targets_and_a_loss_that_is_not_reduced():
    class Counting(keras.losses.Loss):
        def __call__(self, y_true, y_pred, sample_weight=None):
            return tf.reduce_sum(y_true, 1) * tf.reduce_sum(y_pred)

    loss = ksb.WholeBatchLoss(Counting(reduction="none"))
    shards = [([1.0, 2.0, 4.0], [1, 2], [1.0, 1.0]), ([8.0], [1], [3.0])]

    def step(given):
        return loss(tf.RaggedTensor.from_row_lengths(*given[:2]), given[2])

    found = h.runner(2, step)([tuple(map(np.array, shard)) for shard in shards])
    h.assert_close(found, [[5, 30], [40]])


@h.keras_2_only
def test_making_one_starts_no_device():
    code = """
import keras_syncbn, tensorflow as tf
keras_syncbn.WholeBatchLoss("mse")
cpu, = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
print("devices:", len(tf.config.list_logical_devices("CPU")))
"""
    assert "devices: 2" in h.run_python("-c", code)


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


def test_a_count_of_the_replicas_own_rows_is_refused():
    def barlow(model, x, *_):
        rows = tf.cast(tf.shape(x)[0], tf.float32)
        loss = ksb.WholeBatchLoss(lambda a, b: tf.reduce_sum((tf.transpose(a) @ b / rows) ** 2))
        return loss(model(x), model(-x))

    with h.scope(2):
        model = ksb.prepare(in_pieces.with_loss(barlow)())
        model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="the number of one replica's rows"):
        model.fit(in_pieces.X, in_pieces.Y, batch_size=4, verbose=0)
