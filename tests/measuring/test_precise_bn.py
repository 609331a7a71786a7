"""The `PreciseBN` callback."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras

X, OTHER = h.pieces([(16, 3), (10, 3)], mean=5)


class Counted(keras.layers.Layer):
    """Counts how often a training-mode pass is traced."""

    traces = 0

    def call(self, x, training=None):
        self.traces += bool(training)
        return x


def precise(layer, unbiased):
    expected = reference.moments([OTHER], unbiased=unbiased)
    return np.allclose(layer.get_weights()[2:4], expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("replicas", "cls", "known_length", "validated"),
    [(2, ksb.BatchNormReplica, True, False), (0, keras.layers.BatchNormalization, False, True)],
)
def test_it_runs_before_validation_and_earlier_callbacks(replicas, cls, known_length, validated):
    ours = cls is ksb.BatchNormReplica
    with h.scope(replicas):
        layer, counted = cls(), Counted()
        model = keras.Sequential([keras.Input((3,)), layer, counted])
        (ksb.wrap_model(model) if ours else model).compile("sgd", "mse")
    data = tf.data.Dataset.from_tensor_slices((X, X)).batch(8)
    seen, traces = [], []

    def look(epoch, logs):
        seen.append(precise(layer, ours))
        traces.append(counted.traces)
        if validated:
            assert logs["val_loss"] == pytest.approx(np.mean((model(X) - X) ** 2), 1e-5)

    model.fit(
        data if known_length else data.filter(lambda *_: True),
        epochs=5,
        verbose=0,
        validation_data=(X, X) if validated else None,
        callbacks=[
            keras.callbacks.LambdaCallback(on_epoch_end=look),
            ksb.PreciseBN(OTHER, batch_size=4, every=2),
        ],
    )
    assert seen == [False, True, False, True, True]
    assert traces[0] < traces[1] == traces[-1]


def test_it_runs_when_training_stops_early():
    model = h.dense_model()
    model.compile(h.SGD(), "mse")
    stop = keras.callbacks.EarlyStopping("loss", min_delta=1e9, patience=1)
    callbacks = [ksb.PreciseBN(OTHER, every=7), stop]
    assert len(model.fit(X, X[:, :2], 8, 9, 0, callbacks).epoch) == 2
    assert precise(model.layers[0], True)


def test_bad_arguments_are_refused_before_training():
    with pytest.raises(ValueError, match="`every`"):
        ksb.PreciseBN(X, every=0)
    model = h.dense_model()
    model.compile(h.SGD(), "mse")
    before = model.get_weights()
    with pytest.raises(TypeError, match="`data` must be"):
        model.fit(X, X[:, :2], verbose=0, callbacks=[ksb.PreciseBN("train.csv")])
    h.assert_close(model.get_weights(), before, 0)
