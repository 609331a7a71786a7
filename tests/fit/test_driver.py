"""What the driver does with a batch in `fit`, `evaluate` and `predict`."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import models, trainers
from tests.helpers.harness import keras

X = np.concatenate(h.pieces([(5, 3)] * 4)) / 4
Y = np.sin(X[:, :1])


class Linear(keras.Sequential):
    """Also logs a value of its own, which no metric keeps."""

    def test_step(self, data):
        return {**super().test_step(data), "own": tf.reduce_mean(data[1])}


def linear(cls=keras.Sequential):
    return cls(
        [keras.Input((3,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")]
    )


def descended(batches, rate=0.1):
    """Returns the kernel of `linear` after a step on each batch's squared error, in float64."""
    kernel = np.ones((3, 1))
    for x, y in batches:
        kernel -= rate * 2 * x.T @ (x @ kernel - y) / len(x)
    return kernel


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize(("replicas", "steps"), [(0, 1), (0, 3), (2, 1), (2, 3)])
def test_data_of_unknown_length_is_run_once_and_no_further(replicas, steps):
    with h.scope(replicas):
        model = ksb.wrap_model(linear())
        model.compile(h.SGD(0.1), "mse", steps_per_execution=steps)
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(6).filter(lambda *_: True)
    if steps > 1 and not h.KERAS_3:
        data = data.apply(tf.data.experimental.assert_cardinality(4))  # Keras 2 must know it.
    model.fit(data, epochs=2, verbose=0, shuffle=False)
    kernel = descended(list(data.as_numpy_iterator()) * 2)
    assert model.optimizer.iterations.numpy() == 8
    predicted = model.predict(data, verbose=0), model.predict_on_batch(X[:5])
    h.assert_close([*model.get_weights(), *predicted], [kernel, X @ kernel, X[:5] @ kernel])


@pytest.mark.parametrize("steps", [1, 2])
def test_the_arrays_that_a_generator_yields_from_stay_as_they_are(steps):
    def aligned(values):
        """TensorFlow borrows an array that is aligned, and copies any other."""
        room = np.zeros(values.size + 16, "float32")
        view = room[-room.ctypes.data % 64 // 4 :][: values.size].reshape(values.shape)
        view[:] = values
        return view

    originals = h.pieces([(128, 16)] * 2)
    x, y = map(aligned, originals)
    data = tf.data.Dataset.from_generator(
        lambda: zip(np.split(x, 8), np.split(y, 8)),
        output_signature=(tf.TensorSpec((16, 16)),) * 2,
    )
    with h.scope(2):
        stack = [keras.Input((16,)), keras.layers.Rescaling(2.0), keras.layers.Dense(16)]
        model = ksb.wrap_model(keras.Sequential(stack))
        model.compile("sgd", "mse", steps_per_execution=steps)
    model.fit(data, steps_per_epoch=8, verbose=0, shuffle=False)
    model.evaluate(data, steps=8, verbose=0)
    h.assert_close([x, y], originals, 0)


def test_an_outer_model_is_wrapped_before_it_reads_any_data():
    results = []
    for replicas in (0, 2):
        with h.scope(replicas):
            inner = ksb.prepare(models.small(), synchronized=True)
            model = keras.Sequential([keras.Input((3,)), inner])
            model.compile("sgd", "mse")
        batches = (batch for batch in zip(np.split(X, 4), np.split(Y, 4)))
        model.fit(batches, steps_per_epoch=4, verbose=0, shuffle=False)
        assert model.optimizer.iterations.numpy() == 4
        results.append(models.values(model))
    h.assert_close(*results)


def test_a_class_may_still_override_the_making_of_its_function():
    class Counting(keras.Sequential):
        def make_train_function(self, force=False):
            super().make_train_function(force=True)
            inner = self.train_function
            self.train_function = lambda batches: seen.append(1) or inner(batches)
            return self.train_function

    seen = []
    with h.scope(2):
        model = ksb.wrap_model(linear(Counting))
        model.compile(h.SGD(0.1), "mse")
    model.fit(X, Y, 15, verbose=0, shuffle=False)
    assert len(seen) == 2
    h.assert_close(model.get_weights(), [descended([(X[:15], Y[:15]), (X[15:], Y[15:])])])


def test_a_loop_of_the_users_own_may_call_the_step():
    with h.scope(2):
        model = ksb.wrap_model(linear())
        model.compile(h.SGD(0.1), "mse")
    model.test_on_batch(X, Y)
    h.runner(2, model.train_step, "eager")([(X[:3], Y[:3]), (X[3:], Y[3:])])
    h.assert_close(model.get_weights(), [descended([(X, Y)])])


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_callback_may_switch_accumulation_on(wrapped):
    model = ksb.wrap_model(linear()) if wrapped else linear()
    model.compile(h.SGD(0.1), "mse")

    def switch(batch, logs):
        model.optimizer.gradient_accumulation_steps = 3 if batch else None

    callback = keras.callbacks.LambdaCallback(on_batch_begin=switch)
    model.fit(X, Y, 5, verbose=0, shuffle=False, callbacks=[callback])
    h.assert_close(model.get_weights(), [descended([(X[:5], Y[:5]), (X[5:], Y[5:])])])


def test_a_model_without_our_parts_keeps_keras_own_function():
    model = linear()
    model.compile("sgd", "mse")
    model.make_train_function()
    assert "keras_syncbn" not in type(model.train_function).__module__


@h.keras_2_only
@pytest.mark.parametrize(("replicas", "jit"), [(0, False), (2, True)])
def test_keras_2_still_converts_the_branches_of_layers_and_losses(replicas, jit):
    class Doubling(keras.layers.Layer):
        def call(self, x):
            if tf.reduce_min(x) > -1e6:
                x = 2 * x
            return x

    class Squared(keras.losses.Loss):
        def call(self, y_true, y_pred):
            if tf.reduce_min(y_pred) > -1e6:
                y_pred = y_pred / 2
            return tf.reduce_mean((y_true - y_pred) ** 2, -1)

    with h.scope(replicas):
        model = ksb.prepare(keras.Sequential([keras.Input((3,)), linear(), Doubling()]))
        model.compile(h.SGD(0.1), Squared(), jit_compile=jit)
    models.fit(model, X, 20)
    kernel = descended([(X, Y)])
    h.assert_close([model.predict(X, verbose=0), tf.function(model)(X)], [2 * X @ kernel] * 2)
    assert model._train_counter.numpy() == 1


@pytest.mark.parametrize("mode", ["traced", "eager", "own function"])
def test_a_metric_that_a_step_logs_covers_all_replicas(mode):
    """The last batch has one row, so the second replica's rows would get no weight."""

    class Logging(keras.Sequential):
        def test_step(self, data):
            self.error.update_state(data[1], self(data[0]))
            result = self.error.result()
            if mode == "own function":
                return {"error": result}
            rows = tf.reduce_mean(data[1])
            return {"error": result, "renamed": result, "root": tf.sqrt(result), "loss": rows}

    if mode == "own function":
        if not h.KERAS_3:
            pytest.skip("Keras 2 cannot read a metric there")
        Logging.test_step = tf.function(Logging.test_step)
    with h.scope(2):
        model = ksb.wrap_model(linear(Logging))
        model.error = keras.metrics.MeanSquaredError("error")
        model.compile(h.SGD(0.1), run_eagerly=mode == "eager")
    logs = model.evaluate(X[:17], Y[:17], 8, verbose=0, return_dict=True)
    error = np.mean((X[:17].astype("float64").sum(1, keepdims=True) - Y[:17]) ** 2)
    expected = {"error": error, "renamed": error, "root": error**0.5, "loss": Y[16, 0]}
    h.assert_close(list(logs.values()), [expected[name] for name in logs])


def test_a_trainer_without_call_makes_its_last_weights_in_a_step_with_a_loss_scaler():
    keras.mixed_precision.set_global_policy("mixed_float16")
    build, data = trainers.simclr()
    with h.scope(2):
        model = ksb.prepare(build())
    logs = model.fit(*data, 12, verbose=0).history
    assert model.head.built and np.isfinite(logs["contrastive"]).all()


@h.keras_3_only
def test_replicas_draw_other_numbers_for_their_rows_and_the_same_for_the_rest():
    class Drawing(keras.Sequential):
        def train_step(self, x):
            noise = keras.random.normal(keras.ops.shape(x), seed=1)
            drawn = [self(x, training=True), noise, x * keras.random.normal((), seed=1)]
            spread = [ksb.all_reduce(d**2) - ksb.all_reduce(d) ** 2 / 2 for d in drawn]
            return dict(zip("abc", map(tf.reduce_mean, spread)))

    with h.scope(2):
        model = ksb.prepare(Drawing([keras.Input((64,)), keras.layers.Dropout(0.5)]))
        model.compile("sgd")
    logs = model.fit(np.ones((2, 64), "float32"), verbose=0).history
    assert logs["a"][0] > 0.5 and logs["b"][0] > 0.5 and abs(logs["c"][0]) < 1e-6


def test_replicas_draw_other_numbers_in_predict():
    class Always(keras.layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    with h.scope(2):
        model = ksb.prepare(keras.Sequential([keras.Input((64,)), Always(0.5)]))
    assert len(np.unique(model.predict(np.ones((4, 64)), verbose=0), axis=0)) == 4
