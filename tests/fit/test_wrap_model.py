"""A wrapped model with synchronized layers trains as on one device."""

import functools

import numpy as np
import pytest

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras
from tests.helpers.split_fit import OwnStep, X, Y, experiment

CASES = {
    "uneven": (4, {}),
    "steps_per_execution": (2, {"steps_per_execution": 2}),
    "sum": (2, {"loss": keras.losses.MeanAbsoluteError(reduction="sum")}),
    "own step": (2, {"cls": OwnStep}),
}
if h.KERAS_3:
    CASES["eager"] = (2, {"run_eagerly": True})
    CASES["by weight"] = (2, {"loss": keras.losses.Huber(reduction="mean_with_sample_weight")})


@functools.cache
def on_one_device(*options):
    return experiment(None, **dict(options))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_equals_one_device(case):
    replicas, options = CASES[case]
    # Running eagerly must change nothing, so that case shares the plain control.
    expected = on_one_device(*(item for item in options.items() if item[0] != "run_eagerly"))
    h.assert_close(experiment(h.scope(replicas), **options), expected, 1e-4)


def test_masked_sequences_equal_one_device():
    tokens = np.array([[1, 2, 3], [2, 3, 1], [3, 0, 0], [1, 0, 0], [2, 2, 0]])
    results = []
    for replicas in (0, 2):
        with h.scope(replicas):
            start = keras.initializers.RandomNormal(seed=1)
            embedding = keras.layers.Embedding(4, 2, start, mask_zero=True)
            norm = ksb.BatchNormReplica(synchronized=True)
            model = keras.Sequential([keras.Input((3,), dtype="int32"), embedding, norm])
            ksb.wrap_model(model).compile("sgd", "mse")
        history = model.fit(tokens, np.cos(np.arange(30.0)).reshape(5, 3, 2), verbose=0).history
        results.append([*model.get_weights(), history["loss"]])
    h.assert_close(*results, 1e-4)


def test_compile_wraps_the_loss_scaler_and_its_inner_optimizer():
    keras.mixed_precision.set_global_policy("mixed_float16")
    with h.scope(2):
        model = ksb.wrap_model(h.dense_model())
    model.compile("adam", "mse", loss_weights=[1e-3])
    model.fit(X, Y, verbose=0)
    model.optimizer.flush()
    h.assert_statistics(model.layers[0], reference.moving([X.astype("float16")], 0.5))


@h.keras_3_only
def test_a_compiled_model_stays_compiled_and_splits_a_single_batch():
    with h.scope(2):
        model = h.dense_model()
        model.compile(keras.optimizers.SGD(gradient_accumulation_steps=2), "mse")
    assert ksb.wrap_model(ksb.wrap_model(model)) is model
    model.train_on_batch(X[:5], Y[:5])
    model.train_on_batch(X[5:], Y[5:])
    h.assert_statistics(model.layers[0], reference.moving([X], 0.5))


@pytest.mark.skipif(
    not h.KERAS_3 or tuple(map(int, keras.version().split(".")[:2])) < (3, 12),
    reason="needs Keras 3.12",
)
def test_a_generator_may_yield_none_for_an_optional_input():
    class WithOption(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = h.dense_model(synchronized=True)

        def call(self, inputs):
            return self.inner(inputs["x"] if inputs["extra"] is None else inputs["extra"])

    def batches():
        return (({"x": X[i : i + 7], "extra": None}, Y[i : i + 7]) for i in (0, 7, 14))

    results = []
    for replicas in (0, 2):
        with h.scope(replicas):
            model = ksb.wrap_model(WithOption())
            model.compile("sgd", "mse")
        model.fit(batches(), verbose=0, shuffle=False)
        scores = model.evaluate(batches(), verbose=0), model.predict(batches(), verbose=0)
        results.append([*model.get_weights(), *scores])
    h.assert_close(*results)
