"""With no option set, a compiled loss on several replicas is that of one device."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._losses import gathering
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.mixing_losses import MASKS, PIXELS, contrastive, dice, train
from tests.helpers.models import register

layers = keras.layers
X = np.concatenate(h.pieces([(3, 3)] * 3)) / 4
Y = np.sin(X[:, :2])


@pytest.fixture
def gathered(monkeypatch):
    """Lists the calls that have gathered their arguments."""
    found, gather = [], gathering.Gathering.__init__
    monkeypatch.setattr(
        gathering.Gathering, "__init__", lambda *given: found.append(1) or gather(*given)
    )
    return found


def linear(*before, shape=(3,), **options):
    start = keras.initializers.GlorotUniform(1)
    dense = layers.Dense(2, kernel_initializer=start, **options)
    return keras.Sequential([keras.Input(shape), *before, dense])


def fitted(replicas, loss, data=(X, Y), build=linear, options=None, **compiled):
    """Returns the weights and the logs. The model on one device is a stock one."""
    with h.scope(replicas):
        model = ksb.prepare(build(), **options or {}) if replicas else build()
        model.compile(keras.optimizers.SGD(0.1), loss, **compiled)
    given = (*data, 8) if isinstance(data, tuple) else (data,)
    logs = model.fit(*given, shuffle=False, verbose=0).history
    return [*model.get_weights(), *(logs[name] for name in sorted(logs))]


def by_constant(y_true, y_pred):
    return tf.reduce_sum(tf.square(y_pred - y_true)) / 8


def softmax_over_rows(y_true, y_pred):
    return -tf.reduce_sum(y_true * tf.nn.log_softmax(y_pred, 0), 1)


@register
def by_row(y_true, y_pred):
    return tf.reduce_sum(tf.square(y_pred - y_true), 1)


@pytest.mark.parametrize(
    ("loss", "replicas", "rows"),
    [(dice, 2, 4), (contrastive, 4, 3), *([("dice", 2, 3)] if h.KERAS_3 else [])],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_loss_that_mixes_rows(loss, replicas, rows):
    h.assert_close(train(h.scope(replicas), loss, rows), train(None, loss, rows))


@pytest.mark.parametrize(
    ("loss", "compiled"),
    [
        (by_constant, {"steps_per_execution": 2}),
        (softmax_over_rows, {"run_eagerly": True}),
        (keras.losses.CosineSimilarity(axis=0), {}),
    ],
    ids=["constant", "softmax", "along the rows"],
)
def test_a_last_batch_that_leaves_a_replica_empty(loss, compiled):
    h.assert_close(fitted(2, loss, **compiled), fitted(0, loss))


@pytest.mark.parametrize("rows", [1, 7])
def test_a_loss_that_is_not_reduced(rows):
    loss, data = keras.losses.MeanSquaredError(reduction="none"), (X[:rows], Y[:rows])
    h.assert_close(fitted(2, loss, data), fitted(0, loss, data))


def test_an_empty_replicas_added_loss_leaves_the_logs_finite():
    class Adding(layers.Layer):
        def call(self, x):
            self.add_loss(tf.reduce_mean(x**2))
            return x

    h.assert_close(*(fitted(count, "mse", build=lambda: linear(Adding())) for count in (2, 0)))


def test_the_gradient_is_that_of_float64():
    (kernel, bias), (*trained, _) = (
        linear().get_weights(),
        fitted(2, softmax_over_rows, (X[:7], Y[:7])),
    )
    exponentials = np.exp(X[:7].astype(float) @ kernel + bias)
    slope = (Y[:7].sum(0) * exponentials / exponentials.sum(0) - Y[:7]) / 7
    h.assert_close(trained, [kernel - 0.1 * X[:7].T @ slope, bias - 0.1 * slope.sum(0)])


def test_keras_row_wise_losses_are_not_gathered(gathered):
    h.assert_close(fitted(2, "huber"), fitted(0, "huber"))
    assert not gathered


@pytest.mark.parametrize(
    "loss",
    [by_row, lambda y_true, y_pred: tf.reduce_mean(by_row(y_true, y_pred))],
    ids=["rows", "mean"],
)
def test_loss_splits_saves_the_gathering(loss, gathered):
    h.assert_close(fitted(2, loss, options={"loss_splits": True}), fitted(0, loss))
    assert not gathered


def test_loss_splits_is_kept_and_saved(tmp_path, gathered):
    model = ksb.prepare(ksb.wrap_model(linear(), loss_splits=True), synchronized=True)
    model.compile("sgd", by_row)
    model.save(tmp_path / "model.keras")
    with h.scope(2):
        loaded = keras.models.load_model(tmp_path / "model.keras")
    loaded.evaluate(X, Y, verbose=0)
    assert not gathered
    ksb.prepare(loaded, loss_splits=False).evaluate(X, Y, verbose=0)
    assert gathered
    with pytest.raises(TypeError, match="loss_splits"):
        ksb.prepare(loaded, loss_splits="no")


@pytest.mark.parametrize("trace", [lambda f: f, tf.function], ids=["plain", "traced"])
def test_a_loss_that_asks_for_the_replicas_is_left_as_it_is(trace, gathered):
    class ForReplicas(keras.losses.Loss):
        def call(self, y_true, y_pred):
            return averaged(y_true, y_pred)

    @trace
    def averaged(y_true, y_pred):
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        return tf.reduce_mean(by_row(y_true, y_pred)) / replicas

    for _ in range(2):
        loss = ForReplicas(reduction="sum")
        h.assert_close(fitted(2, loss, (X[:8], Y[:8])), fitted(0, by_row, (X[:8], Y[:8])))
    assert not gathered


def test_a_loss_that_communicates_is_left_as_it_is(gathered):
    def centered(y_true, y_pred):
        total = tf.reduce_sum(y_pred, 0)
        if context := tf.distribute.get_replica_context():  # Keras builds it outside any replica.
            total = context.all_reduce("SUM", total)
        return by_row(y_true, y_pred - total / 8)

    h.assert_close(*(fitted(replicas, centered, (X[:8], Y[:8])) for replicas in (2, 0)))
    assert not gathered


def test_a_loss_may_read_a_weight_and_the_static_number_of_rows():
    def build():
        models.append(linear())
        return models[-1]

    def tempered(y_true, y_pred):
        temperature = tf.exp(tf.reduce_sum(models[-1].layers[-1].bias))
        logits = tf.matmul(y_pred, y_true, transpose_b=True) * temperature
        return -tf.reduce_sum(tf.eye(y_pred.shape[0]) * tf.nn.log_softmax(logits), 1)

    models, data = [], tf.data.Dataset.from_tensor_slices((X, Y)).batch(4, drop_remainder=True)
    h.assert_close(fitted(2, tempered, data, build), fitted(0, tempered, data, build))


def test_an_empty_replicas_convolution_and_unknown_axes():
    def build():
        start = keras.initializers.GlorotUniform(1)
        stack = [
            layers.Conv2D(2, 2, kernel_initializer=start),
            layers.Conv2D(1, 1, kernel_initializer="ones"),
        ]
        return keras.Sequential(
            [keras.Input((None, None, 2)), *stack, layers.Activation("sigmoid")]
        )

    x, y = PIXELS[:3].reshape(3, 4, 4, 2), MASKS[1:].reshape(3, 4, 4, 1)[:, 1:, 1:].astype("uint8")
    specs = tf.TensorSpec((None, None, None, 2)), tf.TensorSpec((None, None, None, 1), tf.uint8)
    data = tf.data.Dataset.from_generator(
        lambda: [(x[:2], y[:2]), (x[2:], y[2:])], output_signature=specs
    )
    data = data.apply(tf.data.experimental.assert_cardinality(2))

    def loss(y_true, y_pred):
        return dice(tf.cast(y_true, tf.float32), y_pred)

    h.assert_close(fitted(2, loss, data, build), fitted(0, loss, data, build))


@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize(
    ("masks", "loss"), [(True, "by position"), (False, "by position"), (True, "reduced")]
)
def test_replicas_that_pad_to_different_lengths(masks, loss, mode):
    def by_position(y_true, y_pred):
        return tf.reduce_sum(y_true * tf.math.log(y_pred), -1)

    function = by_position if loss == "by position" else dice
    x, y = (
        PIXELS[:, :5] * (np.arange(5) < np.array([[2], [3], [5], [4]]))[..., None],
        PIXELS[:, 5:10],
    )
    x = x.astype("float32")

    def build(replicas):
        with h.scope(replicas):
            model = linear(*[layers.Masking()] * masks, shape=(None, 2), activation="softmax")
            (ksb.prepare(model) if replicas else model).compile(keras.optimizers.SGD(0.1), function)
            model.optimizer.build(model.trainable_weights)
        return model

    model, shards = build(2), [(x[:2, :3], y[:2, :3]), (x[2:], y[2:])]
    step = h.runner(2, model.train_step, mode)
    if not masks or function is dice:
        with pytest.raises(
            (ValueError, tf.errors.InvalidArgumentError), match=r"one length.*loss_splits"
        ):
            step(shards)
        return
    step(shards)
    (stock := build(0)).train_on_batch(x, y)
    h.assert_close(model.get_weights(), stock.get_weights())


class Stacking(layers.Layer):
    def call(self, x):
        return tf.concat([x, -x], 0)


class Keeping(layers.Layer):
    def call(self, x):
        self.kept = tf.reduce_sum(x, 1)
        return x


@pytest.mark.parametrize("cause", ["one row for each", "not among its arguments"])
def test_a_loss_that_cannot_be_gathered_names_the_option(cause):
    def build():
        made.append(Stacking() if cause == "one row for each" else Keeping())
        return linear(made[-1])

    def loss(y_true, y_pred):
        own = by_row(y_true, y_pred[: tf.shape(y_true)[0]])
        return own * made[-1].kept if isinstance(made[-1], Keeping) else own

    made, data = [], (X[:8], Y[:8])
    with pytest.raises(
        (ValueError, tf.errors.InvalidArgumentError), match=f"{cause}.*loss_splits=True"
    ):
        fitted(2, loss, data, build)
    h.assert_close(
        fitted(2, loss, data, build, {"loss_splits": True}), fitted(0, loss, data, build)
    )


@h.keras_3_only
def test_under_accumulation_keras_dice_warns_once():
    model = ksb.prepare(linear())
    model.compile(h.SGD(gradient_accumulation_steps=2), "dice")
    with pytest.warns(ksb.SyncBNWarning, match="micro_batch_size") as caught:
        model.fit(X, Y, 2, verbose=0)
    assert sum(warning.category is ksb.SyncBNWarning for warning in caught) == 1


def test_a_metric_that_a_gathered_loss_updates_counts_each_row_once():
    with h.scope(2):
        rows = keras.metrics.Sum()

    def counting(y_true, y_pred):
        rows.update_state(tf.ones_like(y_true[:, 0]))
        return by_constant(y_true, y_pred)

    fitted(2, counting)
    assert float(rows.result()) == len(X)


def test_a_loss_for_a_fixed_number_of_rows_is_refused():
    def first_four(y_true, y_pred):
        return tf.stack([tf.reduce_sum(y_pred[i] - y_true[i]) for i in range(4)])

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"as one replica has.*loss_splits"):
        fitted(2, first_four, (X[:8], Y[:8]))


def test_a_metric_of_one_number_counts_by_each_replicas_rows():
    def mean_error(y_true, y_pred):
        return tf.reduce_mean(tf.abs(y_true - y_pred))

    h.assert_close(*(fitted(n, "mse", (X[:7], Y[:7]), metrics=[mean_error]) for n in (2, 0)))


class Endpoint(keras.layers.Layer):
    def call(self, x):
        self.add_loss(loss := tf.reduce_mean(x**2))
        return loss[None]


def test_a_model_whose_output_is_its_loss_counts_by_its_rows():
    (x,), results = h.pieces([(5, 3)]), []
    for replicas in (0, 2):
        keras.utils.set_random_seed(0)
        with h.scope(replicas):
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), Endpoint()])
            (ksb.prepare(model) if replicas else model).compile("sgd")
        model.fit(x, verbose=0)
        results.append(model.get_weights())
    h.assert_close(*results)


class LearntPenalty(layers.Layer):
    def build(self, _):
        self.factor = self.add_weight(name="factor", shape=(), initializer="ones")

    def call(self, x):
        self.add_loss(tf.exp(-self.factor) * tf.reduce_mean(x**2) + self.factor)
        return x


@pytest.mark.parametrize("compiled", [{}, {"run_eagerly": True}])
def test_a_weight_that_multiplies_an_empty_replicas_mean(compiled):
    def build():
        return linear(LearntPenalty())

    data = np.concatenate([X, X])[:9], np.concatenate([Y, Y])[:9]
    h.assert_close(*(fitted(replicas, "mse", data, build, **compiled) for replicas in (2, 0)))


@pytest.mark.parametrize("size", [None, 5])
def test_a_loss_may_need_more_rows_than_a_replica_has(size):
    def hardest(y_true, y_pred):
        return tf.reduce_mean(tf.math.top_k((y_true - y_pred)[:, 0] ** 2, 8).values)

    x = np.arange(12, dtype="float32")[:, None] / 8
    with h.scope(2):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
        ksb.prepare(model, micro_batch_size=size).compile(keras.optimizers.SGD(0.25), hardest)
    model.fit(x, 0 * x, batch_size=12, shuffle=False, verbose=0)
    h.assert_close(model.get_weights(), [[[1 - 0.5 * np.mean(x[4:].astype(float) ** 2)]]])
