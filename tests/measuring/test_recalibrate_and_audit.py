"""`recalibrate` and `audit`."""

import itertools
import re

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._measuring import batches
from tests.helpers import harness as h
from tests.helpers import models, reference
from tests.helpers.harness import keras
from tests.helpers.models import Norm

X = np.concatenate(h.pieces([(7, 3)] * 3, mean=100))


class Batches(keras.utils.Sequence):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[10 * index : 10 * index + 10], None


@pytest.mark.parametrize(
    ("replicas", "data", "options", "used"),
    [
        (0, lambda: X, {}, 21),
        (4, lambda: (X, X), {"batch_size": 10}, 21),
        (2, lambda: tf.data.Dataset.from_tensor_slices((X, X)).batch(4), {}, 21),
        (2, lambda: tf.data.Dataset.from_tensor_slices(X).repeat().batch(4), {"steps": 2}, 8),
        (0, Batches, {}, 21),
    ],
)
def test_recalibrate_sets_the_moments_of_all_the_data(replicas, data, options, used, capsys):
    with h.scope(replicas):
        model = h.dense_model()
    others = [w for w in model.weights if not ksb.is_statistic(w)]
    before = [w.numpy() for w in others]
    ksb.recalibrate(model, data(), **options)
    h.assert_statistics(model.layers[0], reference.moments([X[:used]]))
    h.assert_close([w.numpy() for w in others], before, 0)
    assert "step" in capsys.readouterr().out


def test_deep_stock_and_frozen_layers():
    model = models.subclassed()
    ksb.recalibrate(model, X, batch_size=7, verbose=0)
    normalized = [reference.normalize(x, x, 1, 0)[0] for x in np.split(X.astype(float), 3)]
    h.assert_statistics(model.first, reference.moments([X], unbiased=False))
    h.assert_close(model.stack[0].get_weights()[1:], reference.moments(normalized, unbiased=False))
    h.assert_statistics(model.named["frozen"], (0.0, 1.0), 0)


def test_masks_count_in_recalibration():
    embedding, layer = keras.layers.Embedding(5, 3, mask_zero=True), ksb.BatchNormReplica()
    model = keras.Sequential([keras.Input((2,), dtype="int32"), embedding, layer])
    ksb.recalibrate(model, np.array([[1, 0], [2, 3]]), verbose=0)
    h.assert_statistics(layer, reference.moments([embedding.get_weights()[0][1:4]]))


def broken():
    def generate():
        yield X
        raise RuntimeError("the disk is gone")

    return tf.data.Dataset.from_generator(generate, output_signature=tf.TensorSpec(X.shape))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (broken, {}, "the disk is gone"),
        (lambda: X[:0], {}, "empty"),
        (lambda: tf.data.Dataset.from_tensors(X).take(0), {}, "empty"),
        (lambda: X * np.nan, {}, "not finite"),
        (lambda: "train.csv", {}, "`data` must be"),
        (lambda: X.tolist(), {}, "`data` must be"),
        (lambda: X, {"steps": 0}, "`steps`"),
        (lambda: tf.data.Dataset.from_tensors(X).repeat(), {}, "`steps`"),
        (lambda: tf.data.Dataset.from_tensors(X), {"batch_size": 2}, "`batch_size`"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(data, options, message):
    model = h.dense_model(Norm)
    before = model.get_weights()
    with pytest.raises(Exception, match=message):
        ksb.recalibrate(model, data(), verbose=0, **options)
    h.assert_close(model.get_weights(), before, 0)
    assert "call" not in vars(model.layers[0])


def test_a_frozen_model_can_be_audited_but_not_recalibrated():
    model = h.dense_model(trainable=False)
    assert not ksb.audit(model, X, verbose=0)[0].trains
    with pytest.raises(ValueError, match="trainable = True"):
        ksb.recalibrate(model, X, verbose=0)


def test_audit_ranks_layers_and_changes_nothing():
    with h.scope(2):
        model = keras.Sequential(
            [
                keras.Input((3,)),
                ksb.BatchNormReplica(name="good"),
                keras.layers.Dropout(0.0),
                Norm(),
            ]
        )
    good, bad = model.layers[0], model.layers[2]
    ksb.recalibrate(model, X, verbose=0)
    mean, variance = bad.moving_mean.numpy(), bad.moving_variance.numpy()
    bad.set_weights([np.ones(3), np.zeros(3), mean + np.array([0, 2, -3]), variance * [1, 0.25, 2]])
    before = model.get_weights()
    report = ksb.audit(model, X, verbose=0)
    h.assert_close(model.get_weights(), before, 0)
    assert [row.name for row in report] == [bad.name, good.name]
    ratio = (variance[1] / 4 + 1e-3) / (variance[1] + 1e-3)
    expected = [(3 / np.sqrt(variance[2] + 1e-3), ratio, 21), (0, 1, 21)]
    h.assert_close([(r.mean_error, r.variance_ratio, r.values) for r in report], expected)
    assert str(report).splitlines()[2].split()[:3] == ["good", "0.000", "1.000"]


def test_names_stay_text(tmp_path):
    model = h.dense_model(Norm)
    name = r"<img src=x>$\nonsense$"
    report = ksb.audit(model, X, verbose=0)
    object.__setattr__(report[0], "name", name)
    assert "<img" not in report._repr_html_() and "&lt;img" in report._repr_html_()
    figure = report.plot()
    figure.savefig(tmp_path / "audit.png")
    assert figure.axes[0].get_yticklabels()[0].get_text() == name


def test_a_pass_over_an_endless_generator_shows_its_progress_and_says_so(capsys, monkeypatch):
    model = h.dense_model()
    before = model.get_weights()
    monkeypatch.setattr(batches, "_PATIENCE", 0)
    # The suite turns the warning into an error, which ends the pass as an interrupt would.
    with pytest.raises(ksb.SyncBNWarning, match=r"never ends.*`steps`.* read 1 batches"):
        ksb.recalibrate(model, itertools.repeat(X), verbose=0)
    h.assert_close(model.get_weights(), before, 0)
    ksb.recalibrate(model, itertools.repeat(X, 3))
    assert re.search(r"(?s)never ends.*`steps`.*1/Unknown", capsys.readouterr().out)
