"""`jit_compile=True` under a strategy gives the weights of the uncompiled run."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._warnings import SyncBNWarning
from tests.helpers import harness as h
from tests.helpers.compiled_fit import experiment, layers
from tests.helpers.harness import keras

CASES = {
    "accumulation, fused": ({"steps": 3, "fuse": True}, 1e-5),
    "loss scaling": ({"policy": "mixed_float16"}, 2e-3),
    "own step": ({"holder": True}, 1e-5),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_equals_the_uncompiled_run(case):
    options, tolerance = CASES[case]
    actual, compiled, _ = experiment(h.scope(2), True, **options)
    expected, uncompiled, _ = experiment(h.scope(2), False, **options)
    assert (compiled, uncompiled) == ({True}, {False})
    h.assert_close(actual, expected, tolerance)


def test_masks_and_added_losses_leave_the_compiled_call():
    tokens = np.array([[1, 2, 3], [2, 3, 1], [3, 0, 0], [1, 2, 0]])
    targets, results = np.cos(np.arange(24.0)).reshape(4, 3, 2), []
    for jit in (False, True):
        keras.utils.set_random_seed(0)
        with h.scope(2):
            embedding = layers.Embedding(4, 2, mask_zero=True, activity_regularizer="l1")
            stack = [keras.Input((3,), dtype="int32"), embedding, ksb.BatchNormReplica()]
            model = ksb.wrap_model(keras.Sequential(stack))
            model.compile("sgd", "mse", jit_compile=jit)
        history = model.fit(tokens, targets, verbose=0, shuffle=False).history
        scores = model.evaluate(tokens, targets, verbose=0), model.predict(tokens, verbose=0)
        results.append([*model.get_weights(), history["loss"], *scores])
    h.assert_close(*results)


def test_dropout_draws_anew_in_each_step_and_masks_the_gradient_alike():
    """XLA draws other numbers than plain ops do, so the mask is read from the weights."""
    with h.scope(2):
        dense = layers.Dense(64, use_bias=False, kernel_initializer="ones")
        stack = [keras.Input((1,)), dense, layers.Dropout(0.5)]
        model = ksb.wrap_model(keras.Sequential(stack))
        model.compile(h.SGD(1e-3), lambda _, y: tf.reduce_sum(y, -1), jit_compile=True)
    x, moves = np.array([[2.0], [0.0]], "float32"), []
    for _ in range(2):
        before = dense.get_weights()[0]
        (loss,) = model.fit(x, x, verbose=0, shuffle=False).history["loss"]
        moves.append((before - dense.get_weights()[0]) / 1e-3)
        assert set(np.round(moves[-1]).ravel()) == {0, 2}
        h.assert_close([loss], [np.sum(before * np.round(moves[-1]))])
    assert np.abs(moves[0] - moves[1]).max() > 1


def in_numpy():
    def same(x):
        return x + 0 * tf.numpy_function(np.float32, [0], tf.float32)

    return [layers.Lambda(lambda x: tf.ensure_shape(same(x), x.shape), lambda shape: shape)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"synchronized": True}, "replicas communicate"), ({"extra": in_numpy}, "lacks.*PyFunc")],
)
def test_what_cannot_be_compiled_warns_once_and_runs_uncompiled(options, cause):
    with pytest.warns(SyncBNWarning, match=cause) as caught:
        actual, *_ = experiment(h.scope(2), True, **options)
    assert sum(warning.category is SyncBNWarning for warning in caught) == 1
    h.assert_close(actual, experiment(h.scope(2), False, **options)[0])


@pytest.mark.slow
def test_a_gradient_that_xla_lacks_runs_uncompiled():
    def resizing():
        return [layers.Reshape((3, 1, 3)), layers.Resizing(6, 2, interpolation="nearest")]

    with pytest.warns(SyncBNWarning, match="lacks.*ResizeNearestNeighborGrad"):
        actual, *_ = experiment(h.scope(2), True, extra=resizing)
    h.assert_close(actual, experiment(h.scope(2), False, extra=resizing)[0])
