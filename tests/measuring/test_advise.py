"""`advise`."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import models, trainers
from tests.helpers.harness import keras
from tests.helpers.mixing_losses import dice
from tests.helpers.models import Norm, first_input, small

layers = keras.layers
X = np.concatenate(h.pieces([(8, 3)] * 4)) / 2
ROWS = np.random.default_rng(0).normal(size=(1024, 3)).astype("float32")


def advise(model, data, **options):
    return ksb.advise(model, data, **{"batch_size": 32, "verbose": 0, **options})


def true_noise(x, batch, rows):
    def normalized(size):
        groups = x.reshape(-1, size, x.shape[-1])
        return (
            (groups - groups.mean(1, keepdims=True)) / np.sqrt(groups.var(1, keepdims=True) + 1e-3)
        ).ravel()

    return np.sqrt(np.mean((normalized(rows) - normalized(batch)) ** 2))


@pytest.mark.parametrize("options", [None, {"accumulated": True}, {"updates": "call"}])
def test_the_noise_is_that_of_the_outputs_and_nothing_changes(options):
    with h.scope(2):
        model = small() if options is None else ksb.prepare(small(), **options)
    before = model.get_weights()
    data = tf.data.Dataset.from_tensor_slices(X).batch(5)
    (row,) = advise(model, data, batch_size=16, micro_batch_size=4, replicas=2).layers
    assert row.name == model.layers[1].name
    h.assert_close([row.noise], [true_noise(first_input(model, X), 16, 4)])
    h.assert_close(model.get_weights(), before, 0)


@pytest.mark.parametrize(
    ("split", "data", "expected"),
    [
        ({}, ROWS, {}),
        ({"batch_size": 256, "micro_batch_size": 64, "replicas": 2}, ROWS, {}),
        ({"micro_batch_size": 2}, ROWS, {"accumulated": True}),
        ({"replicas": 16}, ROWS, {"synchronized": True}),
        ({"batch_size": 128, "micro_batch_size": 2, "replicas": 32}, ROWS, {"synchronized": True}),
        ({"batch_size": 1024, "replicas": 2}, np.sort(ROWS, 0), {"synchronized": True}),
    ],
)
def test_the_options(split, data, expected):
    advice = advise(small(), data, **split)
    expected = {name: size for name, size in split.items() if name == "micro_batch_size"} | expected
    assert advice.options == expected and advice.loss_splits is None and advice.peak_mb is None
    assert f"prepare(model{''.join(f', {n}={v}' for n, v in expected.items())})" in str(advice)


def test_the_worst_layer_is_first_and_frozen_ones_are_left_out():
    inputs = keras.Input((64, 3))
    x = Norm(name="wide")(Norm(name="frozen", trainable=False)(inputs))
    model = keras.Model(inputs, Norm(name="pooled")(layers.GlobalMaxPooling1D()(x)))
    advice = advise(model, ROWS.reshape(16, 64, 3), batch_size=8, micro_batch_size=2)
    assert [row.name for row in advice.layers] == ["pooled", "wide"]
    assert "pooled" in str(advice) and "wide" not in str(advice)
    assert "may change once they train" in " ".join(str(advice).split())
    assert "recompute=True" in str(advice)


def ignoring(y_true, y_pred):
    logits = tf.concat([y_pred, -y_pred], -1)
    return keras.losses.sparse_categorical_crossentropy(y_true - 1, logits, True, ignore_class=-1)


@pytest.mark.parametrize(
    ("loss", "splits"),
    [
        ("mse", True),
        (ignoring, True),
        (keras.losses.Huber(reduction="sum"), True),
        (dice, False),
        (ksb.WholeBatchLoss(dice), False),
    ],
    ids=["mean", "ignore_class", "sum", "dice", "whole batch"],
)
def test_whether_the_loss_splits(loss, splits):
    model = keras.Sequential([keras.Input((3,)), Norm(), layers.Dense(1, "sigmoid")])
    model.compile("sgd", loss)
    advice = advise(
        model, (ROWS, np.float32(ROWS[:, :1] > 0.5)), micro_batch_size=4, replicas=2, steps=1
    )
    assert advice.loss_splits is splits and ("mixes rows" in str(advice)) != splits


@pytest.mark.parametrize(
    ("build", "data", "options", "message"),
    [
        (small, ROWS, {"memory_mb": 9}, "needs a function"),
        (lambda: small, ROWS, {"memory_mb": 9, "micro_batch_size": 2}, "exclude each other"),
        (lambda: small, ROWS, {"memory_mb": 0}, "must be positive"),
        (small, ROWS, {"replicas": 0}, "`replicas`"),
        (small, ROWS[:31], {}, "at least 32 rows"),
        (small, ROWS[:64], {"steps": 3}, "at least 96 rows"),
        (small, ROWS * np.nan, {}, "not finite"),
        (models.Net, ROWS, {}, "not built"),
    ],
)
def test_errors_name_the_fix(build, data, options, message):
    with pytest.raises(ValueError, match=message):
        advise(build(), data, **options)


def test_it_shows_progress_and_names_stay_text(capsys, tmp_path):
    advice = advise(small(), ROWS, micro_batch_size=2, verbose="auto")
    assert "64/64" in capsys.readouterr().out
    name = r"<img src=x>$\nonsense$"
    object.__setattr__(advice.layers[0], "name", name)
    assert "<img" not in advice._repr_html_() and "&lt;img" in advice._repr_html_()
    figure = advice.plot()
    figure.savefig(tmp_path / "advice.png")
    assert figure.axes[0].get_yticklabels()[0].get_text() == name


def test_pieces_need_not_be_equal():
    (row,) = advise(model := small(), X, batch_size=32, micro_batch_size=5, replicas=3).layers
    values = first_input(model, X)
    parts = np.split(values, [5, 10, 11, 16, 21, 22, 27])
    own, whole = (
        [(p - p.mean(0)) / np.sqrt(p.var(0) + 1e-3) for p in ps] for ps in (parts, [values])
    )
    h.assert_close([row.noise], [np.sqrt(np.mean((np.concatenate(own) - whole[0]) ** 2))])


def test_a_loss_that_weights_the_pieces_wrongly_does_not_split_on_a_fresh_model():
    def of_tokens(y_true, y_pred):
        losses = keras.losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)
        counts = tf.cast(y_true > 0, "float32")
        return tf.reduce_sum(losses * counts) / tf.reduce_sum(counts)

    model = keras.Sequential([keras.Input((3, 1)), layers.Dense(4, kernel_initializer="zeros")])
    model.compile("sgd", of_tokens)
    labels = np.float32([[1, 2, 3]] * 4 + [[1, 0, 0]] * 4)
    data = ROWS[:8, :, None], labels
    assert advise(model, data, batch_size=8, micro_batch_size=4, steps=1).loss_splits is False


def test_a_loss_that_needs_more_rows_than_a_piece_has_does_not_split():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
    model.compile("sgd", lambda y_true, y_pred: tf.math.top_k(y_pred[:, 0], 8).values)
    assert advise(model, (X, X[:, :1]), micro_batch_size=4).loss_splits is False


def test_batches_that_are_each_padded_to_their_own_length():
    model = keras.Sequential([keras.Input((None, 3)), layers.Masking(), Norm(), layers.Dense(1)])
    model.compile("sgd", "mse")
    padded = (ROWS[: 4 * n].reshape(4, n, 3) for n in (2, 5, 3, 4))
    advice = advise(model, ((x, x[..., :1]) for x in padded), batch_size=8, micro_batch_size=3)
    assert advice.loss_splits and len(advice.layers) == 1


class AddingDice(layers.Layer):
    def call(self, x):
        self.add_loss(dice(x[:, :1] ** 2, x[:, 1:2] ** 2))
        return x


def with_layer(layer, loss="mse"):
    def build():
        model = keras.Sequential([keras.Input((3,)), layers.Dense(3), layer(), layers.Dense(1)])
        return trainers.compiled(model, loss, run_eagerly=True)

    return build, (X, X[:, :1] ** 2)


@pytest.mark.parametrize(
    ("program", "of_model", "of_function", "mixes_elsewhere"),
    [
        (with_layer(Norm), True, True, False),
        (with_layer(Norm, dice), False, False, False),
        (with_layer(AddingDice), None, False, True),
        (with_layer(lambda: layers.Lambda(lambda x: x - tf.reduce_mean(x, 0))), None, False, True),
        pytest.param(trainers.distillation(), None, True, False, marks=pytest.mark.slow),
        pytest.param(trainers.simclr(), "no `call`", False, False, marks=pytest.mark.slow),
    ],
)
def test_a_function_has_its_real_step_tried(program, of_model, of_function, mixes_elsewhere):
    (build, data), split = program, {"batch_size": 8, "micro_batch_size": 4, "steps": 1}
    advice = advise(build, data, **split)
    assert advice.loss_splits is of_function
    assert str(advice).startswith("First of all") == mixes_elsewhere
    if of_model == "no `call`":
        assert len(advice.layers) == 1
        return
    advice = advise(build(), data, **split)
    assert advice.loss_splits is of_model and ("a function" in str(advice)) == (of_model is None)


@pytest.mark.parametrize("split", [{"batch_size": 2}, {"batch_size": 16, "micro_batch_size": 2}])
def test_the_batches_that_an_optimizer_accumulates_count(split):
    x = np.random.default_rng(0).uniform(size=(32, 3)).astype("float32")
    model = keras.Sequential([keras.Input((3,)), Norm(), keras.layers.Activation("sigmoid")])
    wanted = ksb.advise(model, x, batch_size=16, micro_batch_size=2, verbose=0)
    model.compile(h.SGD(gradient_accumulation_steps=8), dice)
    advice = ksb.advise(model, (x, x), verbose=0, **split)
    assert advice.layers[0].noise == pytest.approx(wanted.layers[0].noise)
    assert advice.options["accumulated"] and advice.loss_splits is False
    assert "gradient_accumulation_steps" in str(advice)


class NeedsValues(layers.Layer):
    def call(self, x):
        return x + 0 * x.numpy().size


class OnlyEager(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.last = Norm(), NeedsValues()

    def call(self, x, training=None):
        return self.last(self.norm(x, training=training))


def only_eager(replicas=0):
    with h.scope(replicas):
        (model := OnlyEager())(X)
        model.compile("sgd", "mse", run_eagerly=True)
    return model


@pytest.mark.parametrize("given", [only_eager, lambda: only_eager], ids=["model", "function"])
def test_a_model_that_cannot_be_traced_is_advised(given):
    advice = advise(given(), (X, X), batch_size=16, micro_batch_size=4)
    assert advice.layers[0].noise == pytest.approx(true_noise(X, 16, 4), rel=1e-3)


@pytest.mark.parametrize("replicas", [0, 2])
def test_a_model_that_cannot_be_traced_is_recalibrated(replicas):
    ksb.recalibrate(model := only_eager(replicas), X, batch_size=8, verbose=0)
    h.assert_close(model.get_weights()[2:], [X.mean(0, np.float64), X.var(0, np.float64)])


def test_a_prepared_model_is_judged_in_its_own_pieces():
    x = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
    model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
    ksb.prepare(model, micro_batch_size=2)
    found = [ksb.advise(model, x, batch_size=32, micro_batch_size=n, verbose=0) for n in (None, 32)]
    assert found[0].options == {"micro_batch_size": 2, "accumulated": True}
    assert found[1].options == {"micro_batch_size": 32}
