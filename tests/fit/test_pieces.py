"""With `micro_batch_size`, a batch is one update, and without normalization it is stock's."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras
from tests.helpers.in_pieces import (
    X,
    Y,
    assert_as_stock,
    dense,
    layers,
    linear,
    outcome,
    started,
    with_loss,
)
from tests.helpers.trainers import descend, dice

Norm = layers.BatchNormalization


def normalized(**options):
    return lambda: linear(Norm(momentum=0.5, **options), dense(3, "tanh", 2), dtype="float32")


def with_step(step):
    return type("Own", (keras.Sequential,), {"train_step": step})


def usual_step(model, data):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(data[0], training=True) - data[1]) ** 2)
    descend(model.optimizer, tape, loss, model.trainable_weights)
    return {"own": loss}


@pytest.mark.parametrize(
    ("size", "replicas", "compiled"),
    [
        (1, 0, {"run_eagerly": True}),
        (4, 0, {"steps_per_execution": 2}),
        (20, 0, {}),
        (2, 3, {}),
        pytest.param(4, 0, {"jit_compile": True}, marks=pytest.mark.slow),
        pytest.param(2, 2, {"jit_compile": True}, marks=pytest.mark.slow),
    ],
)
def test_weights_logs_validation_and_predictions_are_stock(size, replicas, compiled):
    def build():
        return linear(kernel_regularizer=keras.regularizers.L2(0.1))

    ours, stock = (
        started(each, build, replicas=replicas, metrics=["mae"], **compiled)
        for each in (size, None)
    )
    weights = np.linspace(0.5, 2, len(X))
    h.assert_close(outcome(ours, (X, Y, weights)), outcome(stock, (X, Y, weights)))
    assert int(ours.optimizer.iterations.numpy()) == 2
    if "steps_per_execution" in compiled and not h.KERAS_3:
        return  # Stock Keras 2 cannot take a single batch then.
    found, wanted = (
        [m.train_on_batch(X, Y), m.predict(X, 9, verbose=0), m.predict_on_batch(X[:12])]
        for m in (ours, stock)
    )
    h.assert_close(found, wanted)


def test_an_eager_first_pass_leaves_a_new_optimizer_as_it_was_set_up():
    model = started(
        2, optimizer=lambda: h.SGD(0.3, 0.5, gradient_accumulation_steps=2), run_eagerly=True
    )
    h.assert_close(outcome(model)[:2], outcome(started(None), rows=13)[:2])


def test_dict_inputs_class_weights_and_sparse_gradients():
    def build():
        inputs = {"x": keras.Input((3,), name="x"), "id": keras.Input((), dtype="int32", name="id")}
        table = layers.Embedding(5, 3, embeddings_initializer=keras.initializers.GlorotUniform(3))
        return keras.Model(inputs, dense(2, "softmax")(inputs["x"] + table(inputs["id"])))

    data = {"x": X, "id": np.arange(13) % 4}, np.arange(13) // 7
    fitting = {"class_weight": {0: 1.0, 1: 3.0}}
    assert_as_stock(2, build, "sparse_categorical_crossentropy", data=data, fitting=fitting)


def test_an_embedding_whose_gradient_is_zero_on_all_replicas():
    def build():
        table = layers.Embedding(5, 3, embeddings_initializer=keras.initializers.GlorotUniform(3))
        return keras.Sequential([keras.Input((), dtype="int32"), table, dense(2, "sigmoid")])

    weights = np.float32(np.arange(13) < 9)
    assert_as_stock(2, build, data=(np.arange(13) % 4, Y, weights), replicas=2)


@pytest.mark.parametrize("replicas", [0, 2])
def test_predictions_of_a_model_whose_layer_takes_a_whole_batch_loss(replicas):
    class Adding(layers.Layer):
        def call(self, x):
            self.add_loss(ksb.WholeBatchLoss(dice)(tf.ones_like(x), x))
            return x

    ours, stock = (
        started(size, lambda: linear(Adding()), replicas=count)
        for size, count in ((2, replicas), (None, 0))
    )
    h.assert_close(*([model.predict(X, 9, verbose=0)] for model in (ours, stock)))


def test_the_step_is_traced_as_often_for_many_pieces_as_for_two():
    def traces(rows):
        calls = []
        model = started(1, lambda: linear(layers.Lambda(lambda x: calls.append(1) or x)))
        model.fit(np.ones((rows, 3)), np.ones((rows, 2)), rows, verbose=0)
        return len(calls)

    assert traces(100) == traces(2)


@pytest.mark.parametrize(("replicas", "options"), [(0, {}), (2, {"synchronized": True})])
def test_normalization_is_that_of_the_unrolled_pieces_and_moves_once(replicas, options):
    options = options | {"momentum_warmup": False}
    ours, stock = (started(n, normalized(), "mse", replicas, options) for n in (2, None))
    ours.train_on_batch(X[:9], Y[:9])
    pieces = [[0, 1, 5, 6], [2, 3, 7, 8], [4]] if replicas else np.split(np.arange(9), [2, 4, 6, 8])
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum((stock(X[r], training=True) - Y[r]) ** 2) for r in pieces) / 18
    for weight, gradient in zip(
        stock.trainable_weights, tape.gradient(loss, stock.trainable_weights)
    ):
        weight.assign_sub(0.3 * gradient)
    trained = [weight for weight in ours.trainable_weights if not ksb.is_statistic(weight)]
    h.assert_close([w.numpy() for w in trained], [w.numpy() for w in stock.trainable_weights])
    h.assert_statistics(ours.layers[0], reference.moving([X[:9]], 0.5, 0, 1))


@pytest.mark.parametrize("steps", [1, 2])
def test_the_memory_is_that_of_accumulating_the_same_pieces(steps):
    def trained(size, accumulated, rows):
        options = {"accumulated": True, "micro_batch_size": size}
        model = ksb.prepare(normalized()(), **options)
        model.compile(h.SGD(0.3, gradient_accumulation_steps=accumulated), "mse")
        x = np.concatenate([X[:12], X[:12] ** 2])
        return outcome(model, (x, np.sin(x[:, :2])), rows, evaluates=False)

    h.assert_close(trained(2, steps, 6), trained(None, 3 * steps, 2))


def test_a_short_last_batch_keeps_the_memory_long_and_a_file_resumes_exactly(tmp_path):
    model = started(2, normalized(), options={"accumulated": True})
    model.train_on_batch(X[:8], Y[:8])
    model.save(tmp_path / "model.keras")
    resumed = keras.models.load_model(tmp_path / "model.keras")
    before = model.layers[0].held_memory.variable.numpy()[0]
    for each in (model, resumed):
        each.train_on_batch(X[8:10], Y[8:10])
    h.assert_close([model.layers[0].held_memory.variable.numpy()[0]], [(before + 2) * (1 - 1 / 7)])
    h.assert_close(resumed.get_weights(), model.get_weights(), 0)


@pytest.mark.parametrize("replicas", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_an_overflow_in_a_late_piece_drops_the_batch_and_halves_the_scale_once(replicas):
    def scaler():
        return keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.3), initial_scale=64)

    keras.mixed_precision.set_global_policy("mixed_float16")
    model = started(2, normalized(), "mse", replicas, {"accumulated": True}, scaler)
    model.train_on_batch(X[:8], Y[:8])

    def state():
        return [*model.get_weights(), *h.copies(model.layers[0].held_memory.variable)]

    before, y = state(), Y[:8].copy()
    y[-1] = 1e9
    model.train_on_batch(X[:8], y)
    h.assert_close(state(), before, 0)
    scale = model.optimizer.dynamic_scale if h.KERAS_3 else model.optimizer.loss_scale
    assert float(scale.numpy()) == 32
    model.train_on_batch(X[:8], Y[:8])
    assert np.isfinite(model.get_weights()[0]).all() and (model.get_weights()[0] != before[0]).all()


@pytest.mark.parametrize("replicas", [0, 2])
def test_pieces_overflow_no_sooner_than_the_whole_batch(replicas):
    """Each row's scaled gradient is 2**13 in the batch's mean, and would be 2**18 in its own."""
    keras.mixed_precision.set_global_policy("mixed_float16")
    with h.scope(replicas):
        model = keras.Sequential([keras.Input((1,)), layers.Dense(1, None, False, "zeros")])
        ksb.prepare(model, micro_batch_size=1).compile(keras.optimizers.SGD(0.5), "mse")
    x = np.linspace(0, 1 / 8, 32, dtype="float32")[:, None]
    model.train_on_batch(x, np.full((32, 1), 4, "float32"))
    h.assert_close(model.get_weights(), [[[0.5 * 8 / 16]]], 1e-3)


@pytest.mark.parametrize("options", [{}, {"accumulated": True}])
def test_a_loss_scale_changes_nothing_in_uneven_pieces(options):
    def scaler():
        return keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.3), initial_scale=64)

    scaled, plain = (
        started(3, normalized(), "mse", 0, options, optimizer)
        for optimizer in (scaler, lambda: keras.optimizers.SGD(0.3))
    )
    for model in (scaled, plain, scaled, plain):
        model.train_on_batch(X[:8], Y[:8])
    h.assert_close(scaled.get_weights(), plain.get_weights())


@pytest.mark.parametrize(("replicas", "options"), [(0, {}), (2, {}), (0, {"updates": "call"})])
def test_a_teacher_pools_the_pieces_and_moves_once_for_each_view(replicas, options):
    def step(model, data):
        for view in (data[0], data[0] ** 2):
            model.layers[0].teacher(view, training=True)
        return usual_step(model, data)

    def build():
        model = with_step(step)([dense()])
        model.layers[0].teacher = h.built_layer((None, 3), Norm, momentum=0.5)
        model.build((None, 3))
        return model

    model = started(2, build, replicas=replicas, options=options)
    outcome(model, (X[:9], Y[:9]), evaluates=False)
    first = reference.moving([X[:9]], 0.5, 0, 1)
    h.assert_statistics(model.layers[0].teacher, reference.moving([X[:9] ** 2], 0.5, *first))


@pytest.mark.parametrize("way", ["traced", "eager", "function"])
def test_an_own_step_has_the_update_and_the_logs_of_the_whole_batch(way):
    def step(model, data):
        logs = usual_step(model, data)
        model.tracker.update_state(logs["own"])
        return logs | {"running": model.tracker.result()}

    def build():
        model = with_step(tf.function(step) if way == "function" else step)([dense()])
        model.tracker = keras.metrics.Mean(name="mean")
        model.build((None, 3))
        return model

    assert_as_stock(3, build, evaluates=False, run_eagerly=way == "eager")


@pytest.mark.parametrize("eagerly", [False, True])
def test_an_own_step_is_warned_of_once(eagerly):
    def step(model, data):
        model.second.apply_gradients([(tf.ones(2), model.layers[0].bias)])
        model.seen.assign_add(1.0)
        return usual_step(model, data)

    model = linear(cls=with_step(step))
    model.second, model.seen = (
        keras.optimizers.Adam(),
        tf.Variable(0.0, trainable=False, name="seen"),
    )
    ksb.prepare(model, micro_batch_size=4).compile("sgd", run_eagerly=eagerly)
    with pytest.warns(
        ksb.SyncBNWarning, match=r"verify.*\(Adam, SGD\).*assigns \S*seen for"
    ) as warned:
        model.fit(X, Y, 9, verbose=0)
    assert sum(each.category is ksb.SyncBNWarning for each in warned) == 1
    assert float(model.seen) == 4


def test_an_optimizer_that_is_applied_twice_or_is_not_wrapped_is_refused():
    def twice(model, data):
        return usual_step(model, data) | usual_step(model, data)

    def unwrapped(model, data, optimizer=keras.optimizers.SGD()):  # noqa: B008
        optimizer.apply_gradients([(tf.ones(2), model.layers[0].bias)])

    for step, message in ((twice, "more than once"), (unwrapped, "not wrapped")):
        model = started(4, lambda step=step: linear(cls=with_step(step)))
        before = model.get_weights()
        with pytest.raises(ValueError, match=message):
            model.fit(X, Y, verbose=0)
        h.assert_close(model.get_weights(), before, 0)


def test_a_batch_that_fails_leaves_nothing_for_the_next():
    def build():
        return linear(layers.Lambda(lambda x: tf.debugging.check_numerics(x, "bad")))

    ours, x = started(2, build), X.copy()
    x[-1] = np.nan
    with pytest.raises(tf.errors.InvalidArgumentError):
        ours.train_on_batch(x, Y)
    h.assert_close(outcome(ours), outcome(started(None, build)))


def test_training_elsewhere_is_warned_of():
    model = started(2)
    with pytest.warns(ksb.SyncBNWarning, match="not split"), tf.GradientTape():
        model(X, training=True)
    outer = keras.Sequential([keras.Input((3,)), started(2)])
    outer.compile("sgd", "mse")
    with pytest.warns(ksb.SyncBNWarning, match="not split"):
        outer.fit(X, Y, verbose=0)


def test_scalars_reach_every_piece_and_unequal_rows_are_refused():
    def step(model, data):
        return usual_step(model, (data[0] * data[2], data[1]))

    batches = tf.data.Dataset.from_tensors((X, Y, 2.0))
    assert_as_stock(4, lambda: linear(cls=with_step(step)), data=batches, evaluates=False)
    with pytest.raises(ValueError, match=r"different lengths, \[12, 13\]"):
        started(4).fit(tf.data.Dataset.from_tensors((X, Y[1:])), verbose=0)


def test_the_option_is_checked_kept_and_switched_off():
    for size in (0, -1, 2.0, True, "2"):
        with pytest.raises(ValueError, match="positive integer"):
            ksb.prepare(linear(), micro_batch_size=size)
    fixed = keras.Input((2, 3), batch_size=4)
    for layer, message in ((layers.GRU(1, stateful=True), "stateful"), (dense(), "fixed batch")):
        with pytest.raises(ValueError, match=message):
            ksb.wrap_model(keras.Model(fixed, layer(fixed)), micro_batch_size=2)
    (called := keras.Sequential([dense()]))(X)
    model = ksb.prepare(ksb.wrap_model(called, micro_batch_size=2), loss_splits=True)
    assert model.get_config()["keras_syncbn"]["micro_batch_size"] == 2
    ksb.wrap_model(model, micro_batch_size=None)
    assert "micro_batch_size" not in model.get_config()["keras_syncbn"]


def reflected():
    pad = layers.Lambda(lambda x: tf.pad(x, [[0, 0], [1, 1]], "REFLECT"))
    return linear(dense(3, seed=2), pad)


def test_without_normalization_no_piece_is_empty_that_need_not_be():
    assert_as_stock(2, reflected, dice, replicas=2)


def test_code_that_needs_the_rows_while_tracing_is_explained():
    def reshaping(y_true, y_pred):
        return tf.reshape(y_true - y_pred, (y_pred.shape[0], -1)) ** 2

    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8, drop_remainder=True)
    with pytest.raises(ValueError, match="traced for replicas"):
        started(2, linear, reshaping, replicas=2).fit(data, verbose=0)


def test_an_op_that_fails_on_an_empty_piece_is_explained():
    with pytest.raises(tf.errors.InvalidArgumentError, match="a piece without rows"):
        started(2, reflected, replicas=2).predict(X[:1], verbose=0)


@pytest.mark.filterwarnings("ignore:.*has its own `train_step`")
def test_a_step_that_reads_an_unknown_number_of_rows_is_told_the_fix():
    model = started(3, with_loss(lambda model, x, *_: tf.reduce_sum(model(x)) / x.shape[0]))
    with pytest.raises(ValueError, match=r"write `tf.shape\(x\)\[0\]`"):
        model.train_on_batch(X[:8], Y[:8])
