"""A loss object that a user's step or layer calls itself gives one device's update and logs."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.in_pieces import dense, linear, outcome, started
from tests.helpers.mixing_losses import dice

layers, Mse = keras.layers, keras.losses.MeanSquaredError
X = np.concatenate(h.pieces([(5, 3)] * 2)) / 4
Y = np.abs(np.sin(X[:, :2]))


class Reduced(keras.losses.Loss):
    """Returns one number, which Keras 3 does not divide by the number of replicas."""

    def call(self, y_true, y_pred):
        return tf.reduce_mean(tf.abs(y_true - y_pred))


class Adding(layers.Layer):
    def __init__(self, loss):
        super().__init__()
        self.adds = loss

    def call(self, x):
        self.add_loss(0.5 * self.adds(tf.ones_like(x), x))
        return x


def fitted(replicas, loss_of=None, last=(), total_of=None, rows=9, eagerly=False):
    """Trains on 9 rows and then on 1. Returns the weights and each batch's logged loss."""

    class Model(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = loss_of(self, data[1], self(data[0], training=True))
            self.optimizer.apply_gradients(
                zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            )
            self.tracker.update_state(tf.where(loss > -1, tf.stop_gradient(loss), 0.0))
            undone = loss * tf.distribute.get_strategy().num_replicas_in_sync
            return {"own": loss, "tracked": self.tracker.result(), "undone": undone}

        def compute_loss(self, x=None, y=None, y_pred=None, *args, **kwargs):
            total = super().compute_loss(x, y, y_pred, *args, **kwargs)
            return total + total_of(y, y_pred) if total_of else total

    if loss_of is None:
        del Model.train_step
    with h.scope(replicas):
        model = Model([keras.Input((3,)), dense(), *map(Adding, last)])
        model.tracker = keras.metrics.Mean(name="mean")
        (ksb.prepare(model) if replicas else model).compile(
            keras.optimizers.SGD(0.5), "mae", run_eagerly=eagerly
        )
    seen = []
    note = keras.callbacks.LambdaCallback(
        on_batch_end=lambda _, logs: seen.append(
            [logs.get(name, 0) for name in ("own", "tracked", "undone")]
        )
    )
    model.fit(X, Y, rows, shuffle=False, verbose=0, callbacks=[note])
    return [*model.get_weights(), seen]


def in_own_function(loss):
    traced = tf.function(lambda y, p: loss(y, p))
    return lambda _, y, p: traced(y, p)


STEPS = {
    "mean": lambda _, y, p: Mse()(y, p),
    "other rows": lambda _, y, p: sum(
        [Mse()(y, p), 0.3 * Mse()(tf.concat([y, y], 0), tf.concat([p, -p], 0))]
    ),
    "learnt weight": lambda model, y, p: tf.exp(model.weights[1][0]) * Mse()(y, p),
    "of a weight": lambda model, y, p: Mse()(y, p) + Mse()(tf.ones((3, 2)), model.weights[0]),
    "ignored labels": lambda _, y, p: keras.losses.SparseCategoricalCrossentropy(ignore_class=-1)(
        tf.where(y[:, 0] > 0.3, 1, -1), p
    ),
    "one number": lambda _, y, p: Reduced()(y, p),
    "whole batch": lambda _, y, p: ksb.WholeBatchLoss(dice)(y, p) + Mse()(y, p),
    "compute_loss": lambda model, y, p: model.compute_loss(None, y, p),
}


@pytest.mark.parametrize("step", STEPS)
def test_in_a_step(step):
    rows = 10 if step == "ignored labels" else 9
    h.assert_close(fitted(2, STEPS[step], rows=rows), fitted(0, STEPS[step], rows=rows))


@h.keras_3_only
def test_in_an_eager_step():
    h.assert_close(fitted(2, STEPS["other rows"], eagerly=True), fitted(0, STEPS["other rows"]))


def test_in_a_function_of_the_steps_own():
    shared, stock = in_own_function(Mse()), fitted(0, STEPS["mean"])
    for _ in range(2):
        h.assert_close(fitted(2, shared)[:2], stock[:2])


@h.keras_3_only
def test_one_that_may_mix_rows_warns_where_it_cannot_be_gathered():
    with pytest.warns(ksb.SyncBNWarning, match="cannot communicate"):
        fitted(2, in_own_function(Reduced(reduction="sum_over_batch_size")))


@pytest.mark.parametrize(
    "step",
    [None, STEPS["compute_loss"], lambda model, y, p: tf.add_n(model.losses)],
    ids=["keras", "compute_loss", "by hand"],
)
def test_in_a_layer(step):
    # Keras 2 refuses a mean while it builds the model in the strategy's scope.
    added = [ksb.WholeBatchLoss(dice), *[Mse()] * h.KERAS_3]
    h.assert_close(fitted(2, step, added)[:2], fitted(0, step, added)[:2])


def test_in_compute_loss():
    def total_of(y, p):
        return Mse()(y, p) + ksb.WholeBatchLoss(dice)(y, p)

    h.assert_close(fitted(2, total_of=total_of), fitted(0, total_of=total_of))


def test_a_step_that_sums_and_divides_by_itself_is_left_alone():
    def step(_, y, p):
        summed, by_row = Mse(reduction="sum")(y, p), Mse(reduction="none")(y, p)
        return (summed + tf.reduce_sum(by_row)) / 9

    h.assert_close(fitted(2, step)[:2], fitted(0, step)[:2])


def test_one_number_in_a_branch_is_the_mean_over_the_replicas():
    reduced = Reduced()

    def loss_of(model, y, predicted):
        return tf.cond(tf.size(y) > 0, lambda: reduced(y, predicted), lambda: 0.0)

    with pytest.warns(ksb.SyncBNWarning, match="the mean of what each takes on its own rows"):
        found = fitted(2, loss_of)
    h.assert_close(found[:2], fitted(0, loss_of)[:2])


def test_a_list_of_parts_that_is_given_to_a_mean_counts_whole():
    mse, means = Mse(), []

    def loss_of(model, y, predicted):
        loss = mse(y, predicted)
        means[-1].update_state([loss, loss + 2 * loss])
        return loss

    for replicas in (0, 2):
        with h.scope(replicas):
            means.append(keras.metrics.Mean())
        fitted(replicas, loss_of)
    h.assert_close([means[1].result()], [means[0].result()])


def test_a_summed_loss_over_the_batch_size_is_logged_whole():
    summed = Mse(reduction="sum")

    def loss_of(model, y, predicted):
        return summed(y, predicted) / 9

    ours, stock = fitted(2, loss_of), fitted(0, loss_of)
    h.assert_close([*ours[:2], np.array(ours[2])[:, :2]], [*stock[:2], np.array(stock[2])[:, :2]])


def towards_one(reduction="sum_over_batch_size"):
    return lambda values: Mse(reduction=reduction)(tf.ones_like(values), values)


class TowardsOne(keras.regularizers.Regularizer):
    def __call__(self, values):
        return towards_one()(values)


class Anchored(layers.Dense):
    """Adds a loss on fixed points, as for a boundary condition."""

    def call(self, x):
        # Keras 2 refuses a loss object while it builds a model in a strategy's scope.
        if not tf.distribute.in_cross_replica_context():
            self.add_loss(towards_one()(super().call(tf.constant(X[:6]))))
        return super().call(x)


class Tracking(keras.Sequential):
    def compute_loss(self, *args, **kwargs):
        self.part.update_state(total := super().compute_loss(*args, **kwargs))
        return 2 * total


def tracking():
    model = linear(cls=Tracking, kernel_regularizer="l2")
    model.part = keras.metrics.Mean(name="part")
    return model


class Penalizing(keras.Sequential):
    def compute_loss(self, *args, **kwargs):
        penalty = towards_one("sum")(2 * self.layers[-1].kernel)
        return super().compute_loss(*args, **kwargs) + 0.01 * penalty


def averaged_sum(values):
    return towards_one("sum")(values) / tf.cast(tf.maximum(1, tf.shape(values)[0]), tf.float32)


PLACES = {
    "a weight's regularizer": lambda: linear(kernel_regularizer=TowardsOne()),
    "a sum that a layer averages": lambda: linear(dense(3), Adding(lambda _, x: averaged_sum(x))),
    "fixed points": lambda: linear(Anchored(3, kernel_initializer="identity")),
    "a summed penalty on weights": lambda: linear(cls=Penalizing),
    "Keras's total, tracked in one's own": tracking,
}


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("place", PLACES)
def test_a_loss_object_in_other_places(place, size):
    stock = started(None, PLACES[place])
    with h.scope(2):
        ours = ksb.prepare(PLACES[place](), micro_batch_size=size)
        ours.compile(keras.optimizers.SGD(0.3, 0.5), "mse")
    # The last batch leaves a replica empty.
    h.assert_close(*([*outcome(m, (X, Y)), m.predict(X, verbose=0)] for m in (ours, stock)))
