"""The package works together with the rest of Keras and TensorFlow."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._kernels import dispatch
from tests.helpers import harness as h
from tests.helpers import models, programs, reference
from tests.helpers.harness import keras
from tests.helpers.models import Norm, first_input, fit, small, values

layers = keras.layers
X = np.concatenate(h.pieces([(8, 3)] * 4)) / 2


@h.keras_3_only
@pytest.mark.parametrize("training", [False, True])
def test_a_stateless_call_uses_the_weights_that_it_is_given(training):
    layer = h.built_layer((None, 3))
    given = [tf.constant(weight.numpy()) for weight in layer.trainable_variables]
    given[1], given[2] = given[1] + 100, given[2] + X.mean(0)
    with tf.GradientTape() as tape:
        tape.watch(given)
        y, _ = layer.stateless_call(given, [], X, training=training)
    h.assert_close([np.mean(y, 0), tape.gradient(y, given[1])], [np.full(3, 100), np.full(3, 32)])


def test_micro_batches_count_by_the_rows_of_the_loss():
    def new_model():
        inputs = {"edges": keras.Input((2,), name="edges"), "x": keras.Input((3,), name="x")}
        dense = layers.Dense(1, kernel_initializer="ones")
        return keras.Model(inputs, dense(programs.AddEdges()([inputs["x"], inputs["edges"]])))

    def batches():
        for edges, x in zip((1, 50), np.split(X[4:12], 2)):
            yield {"edges": np.ones((edges, 2), "float32"), "x": x}, x[:, :1]

    model, whole = ksb.wrap_model(new_model()), new_model()
    model.compile(h.SGD(0.1, gradient_accumulation_steps=2), "mse")
    spec = {"edges": tf.TensorSpec((None, 2)), "x": tf.TensorSpec((4, 3))}, tf.TensorSpec((4, 1))
    model.fit(tf.data.Dataset.from_generator(batches, output_signature=spec), verbose=0)
    whole.compile(keras.optimizers.SGD(0.1), "mse")
    whole.train_on_batch({"edges": np.ones((8, 2)), "x": X[4:12]}, X[4:12, :1])
    h.assert_close(model.get_weights(), whole.get_weights())


def penalty_gradients(model, wrap):
    call, x = wrap(lambda x: model(x, training=True)), tf.constant(X)
    weights = [weight for weight in model.trainable_weights if not ksb.is_statistic(weight)]
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = tf.sin(call(x))
        penalty = tf.reduce_sum(inner.gradient(y, x) ** 2)
    return outer.gradient(penalty, weights)


def in_a_branch(call):
    return tf.function(lambda x: tf.cond(x[0, 0] < 1e9, lambda: call(x), lambda: x[:, :1]))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [tf.function, in_a_branch])
@pytest.mark.parametrize("fuse", [False, True])
def test_a_gradient_penalty_crosses_functions_and_branches(wrap, fuse):
    expected = penalty_gradients(small(), lambda call: call)
    h.assert_close(penalty_gradients(ksb.convert(small(), fuse=fuse), wrap), expected)


@pytest.mark.slow
def test_a_fused_gradient_penalty_under_xla_on_two_replicas():
    class Penalized(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    inner.watch(data[0])
                    y = tf.sin(self(data[0], training=True))
                loss = tf.reduce_sum(inner.gradient(y, data[0]) ** 2)
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(outer.gradient(loss, weights), weights))
            return {"own": tf.constant(1.0)}

    results = []
    for changed in (False, True):
        with h.scope(2):
            model = ksb.prepare(Penalized([keras.Input((3,)), *small().layers]), fuse=changed)
            model.compile(h.SGD(0.01), jit_compile=changed)
        fit(model, X, 32)
        results.append(values(model))
    h.assert_close(*results)


@pytest.mark.parametrize("activation", ["relu", "swish"])
def test_a_fused_residual_may_broadcast_one_row(activation, fused):
    def step_of(fuse):
        x, residual = keras.Input((2, 3)), keras.Input((2, 3))
        model = keras.Model(
            [x, residual], layers.Activation(activation)(layers.Add()([Norm()(x), residual]))
        )
        model = ksb.convert(model, fuse=True) if fuse else model

        @tf.function(input_signature=[[tf.TensorSpec((None, 2, 3))] * 2])
        def step(inputs):
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                y = tf.sin(model(inputs, training=True))
            return y, *tape.gradient(y, [*inputs, *model.trainable_weights[:2]])

        return step

    ours, stock = step_of(True), step_of(False)
    for rows in ((4, 1), (1, 4), (4, 4)):
        inputs = h.pieces([(count, 2, 3) for count in rows], mean=-2)
        h.assert_close(ours(inputs), stock(inputs))
    assert fused


def test_a_keras_mask_along_the_channels_is_refused_only_in_training():
    model = keras.Sequential([keras.Input((4, 4)), layers.Masking(), ksb.BatchNormReplica(axis=1)])
    (x,) = h.pieces([(5, 4, 4)])
    with pytest.raises(ValueError, match=r"Keras mask.*axis=-1"):
        model(x, training=True)
    x[0, 0] = 0
    h.assert_close([model(x), model.predict(x, verbose=0)], [x / np.sqrt(1.001)] * 2)


@pytest.mark.parametrize("updates", ["optimizer", "call"])
def test_a_trained_outer_model_follows_a_conversion_whatever_the_collector_sees(updates):
    backbone = small()
    outer = keras.Sequential([keras.Input((3,)), backbone])
    outer.compile("sgd", "mse")
    fit(outer, X, 32)
    outer.predict(X, verbose=0)
    gc.freeze()
    ksb.convert(backbone, momentum=0.0, updates=updates)
    if updates == "optimizer":
        with pytest.raises(ValueError, match="wrap_optimizer"):
            fit(outer, X, 32)
        h.trainer(0, backbone, h.SGD(0.0), "eager")([X + 5])
        expected = reference.moments([first_input(backbone, X + 5)])
    else:
        expected = reference.moments([first_input(backbone, X + 5)])
        fit(outer, X + 5, 32)
    h.assert_close(values(backbone)[4:6], expected)
    h.assert_close([outer.predict(X, verbose=0)], [outer(X)])


def test_an_exported_training_endpoint_moves_its_statistics(tmp_path):
    model = ksb.prepare(small(momentum=0.0), accumulated=True)
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("train", lambda x: model(x, training=True), [tf.TensorSpec((None, 3))])
    archive.add_endpoint("serve", lambda x: model(x, training=False), [tf.TensorSpec((None, 3))])
    archive.write_out(str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.train(X)
    h.assert_close([loaded.serve(X)], [ksb.recalibrate(model, X, verbose=0)(X)])


def test_noise_under_xla_is_reported_with_only_the_optimizer_wrapped():
    class Noisy(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(self(data[0], training=True))
            gradients = tape.gradient(loss, self.trainable_weights)
            noisy = [g + tf.random.normal(g.shape, stddev=0.01) for g in gradients]
            self.optimizer.apply_gradients(zip(noisy, self.trainable_weights))
            return {"own": loss}

    model = ksb.convert(Noisy([keras.Input((3,)), *small().layers]))
    model.compile(h.SGD(), jit_compile=True)
    with pytest.raises(ValueError, match="is_statistic"):
        fit(model, X, 16)


@pytest.mark.skipif("max_shard_size" not in keras.Model.save_weights.__doc__, reason="needs shards")
def test_sharded_weights_save_and_load(tmp_path):
    model, other = ksb.prepare(models.randomized(small())), ksb.prepare(small(seed=1))
    model.save_weights(tmp_path / "x.weights.h5", max_shard_size=1)
    other.load_weights(tmp_path / "x.weights.json")
    h.assert_close(values(other), values(model), 0)


def test_saving_writes_through_a_link_and_loading_takes_a_read_only_file(tmp_path, monkeypatch):
    real, link = tmp_path / "real.weights.h5", tmp_path / "link.weights.h5"
    small(seed=1).save_weights(real)
    link.symlink_to(real)
    model, stock = ksb.prepare(models.randomized(small())), small(seed=2)
    model.save_weights(link)
    stock.load_weights(real)
    assert link.is_symlink()
    h.assert_close(values(stock), values(model), 0)

    real.chmod(0o444)
    model.load_weights(real)


@pytest.mark.parametrize("updates", ["optimizer", "call"])
def test_the_momentum_may_be_a_variable(updates):
    layer, momentum = h.built_layer((None, 3), updates=updates), tf.Variable(0.5, trainable=False)
    layer.momentum = momentum
    train, expected = h.trainer(0, layer, h.SGD(0.0)), (0.0, 1.0)
    for value in (0.5, 0.25):
        momentum.assign(value)
        train([X + value])
        expected = reference.moving([X + value], value, *expected)
    h.assert_statistics(layer, expected)
    assert layer.get_config()["momentum"] == 0.25


def test_a_new_momentum_compiles_no_kernel():
    layer, (x,) = h.built_layer((None, 3), updates="call"), h.pieces([(8192, 3)])
    counts = []
    for layer.momentum in (0.1, 0.2, 0.0):
        layer(x, training=True)
        counts.append(len(dispatch._compiled))
    assert counts[0] == counts[-1] > 0
    h.assert_statistics(layer, reference.moments([x]))


@pytest.mark.parametrize("replicas", [0, 2])
def test_the_number_of_micro_batches_changes_between_updates(replicas, tmp_path):
    """Without normalization, accumulating equals a larger batch."""

    def new_model():
        return keras.Sequential([keras.Input((3,)), layers.Dense(1, kernel_initializer="ones")])

    stock = new_model()
    stock.compile(keras.optimizers.Adam(0.1), "mse")
    with h.scope(replicas):
        model = ksb.wrap_model(new_model())
        model.compile(keras.optimizers.Adam(0.1), "mse")
    for steps in (None, 2, 4, None):
        model.optimizer.gradient_accumulation_steps = steps
        fit(model, X, 4)
        fit(stock, X, 4 * (steps or 1))
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    for each in (loaded, stock):
        fit(each, X, 4)
    h.assert_close(loaded.get_weights(), stock.get_weights())


def test_an_own_function_follows_a_new_number_or_is_told_to_trace_anew():
    layer, optimizer = h.setup(0, (None, 3), {"gradient_accumulation_steps": 2})
    train, data = h.trainer(0, layer, optimizer), h.pieces([(4, 3)] * 5)
    for place, x in enumerate(data):
        if place == 2:
            optimizer.gradient_accumulation_steps = 3
        train([x])
    h.assert_statistics(layer, reference.moments(data[2:]))
    optimizer.gradient_accumulation_steps = None
    with pytest.warns(ksb.SyncBNWarning, match="Make that function anew"):
        optimizer.gradient_accumulation_steps = 2


@pytest.mark.parametrize("functional", [False, True])
def test_a_clone_of_a_wrapped_model_trains(functional):
    model = small()
    model = ksb.prepare(keras.Model(model.inputs[0], model.outputs[0]) if functional else model)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    for each in (model, clone):
        each.compile("adam", "mse")
        fit(each, X, 12)
    h.assert_close(values(clone), values(model))


def test_nothing_of_the_users_stays_patched():
    loss = keras.losses.MeanSquaredError()
    with h.scope(2):
        model = ksb.prepare(small())
        model.compile("sgd", loss, jit_compile=True)
    objects = loss, model.optimizer, model, model.layers[1], h.strategy(2)
    fit(model, X, 16)
    ksb.audit(model, X, verbose=0)
    names = {
        "call",
        "_destination",
        "_all_reduce_sum_gradients",
        "aggregate_gradients",
        "experimental_distribute_dataset",
    }
    assert not any(names & set(vars(each)) for each in objects)
