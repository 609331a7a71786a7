"""Replicas that take turns keep their own added losses and tensors."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.models import Norm

X = np.float32([[1], [1], [3], [3]])
MODES = [{"synchronized": True}, {"accumulated": True}, {"updates": "call"}]
# Keras 2 cannot run `fit` eagerly on several replicas.
EAGERLY = [False, pytest.param(True, marks=h.keras_3_only)]
pytestmark = pytest.mark.filterwarnings("ignore:.*merely synchronized")


class MeanSquare(keras.layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_mean(x**2))
        return x


def mean_square(x):
    return tf.reduce_sum(x**2)


def unit(**options):
    return keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)


def no_loss(y_true, y_pred):
    return 0 * y_pred


def one_update(stack, options, eagerly=False, cls=keras.Sequential, replicas=2, x=X, **fit):
    """Returns the logged loss, and the gradient of the first weight, which starts at 1."""
    with h.scope(replicas):
        model = cls(stack())
        model(x)
        ksb.prepare(model, **options)
        model.compile(keras.optimizers.SGD(1.0), no_loss, run_eagerly=eagerly)
    logs = model.fit(x, x, batch_size=len(x), shuffle=False, verbose=0, **fit).history
    return logs["loss"][0], 1 - model.trainable_weights[0].numpy().item()


@pytest.mark.parametrize("eagerly", EAGERLY)
@pytest.mark.parametrize("options", MODES, ids=str)
def test_an_added_loss_stays_its_replicas_own(options, eagerly):
    found = one_update(lambda: [unit(), MeanSquare(), Norm()], options, eagerly)
    h.assert_close(found, [5, 10])


def test_an_activity_regularizer_does_too_on_unequal_shards():
    x = np.float32([[1], [1], [3], [3], [6]])
    stack = lambda: [unit(activity_regularizer=mean_square), Norm()]  # noqa: E731
    found = one_update(stack, {"synchronized": True}, replicas=3, x=x)
    # Some versions of Keras divide such a loss by the rows, so the stock layer gives each shard's.
    dense, total = stack()[0], 0.0
    for shard in np.array_split(x, 3):
        dense(shard)
        total += float(dense.losses[0]) * len(shard) / len(x)
    h.assert_close(found, [total, 2 * total])


def test_a_loss_behind_a_synchronized_layer_is_logged_once():
    loss, _ = one_update(lambda: [unit(), Norm(epsilon=0.0), MeanSquare()], {"synchronized": True})
    h.assert_close([loss], [1])


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_an_own_loop_over_layers_made_by_hand_keeps_its_losses(mode):
    with h.scope(2):
        stack = [unit(), MeanSquare(), ksb.BatchNormReplica(synchronized=True), MeanSquare()]
        model = keras.Sequential([keras.Input((1,)), *stack])

    def step(x):
        model(x, training=True)
        return model.losses

    for found, first in zip(h.runner(2, step, mode)([X[:2], X[2:]]), (1, 9)):
        h.assert_close(sorted(found), sorted([first, 1 / 1.001]))


class Keeping(keras.Model):
    """Adds the loss mean(x²) from a tensor that it has kept across the normalization."""

    def __init__(self, layers):
        super().__init__()
        self.first, self.norm = layers
        self.kept = []

    def call(self, x, training=None):
        self.keep(self.first(x))
        y = self.norm(x, training=training)
        self.add_loss(tf.reduce_mean(self.take() ** 2))
        return y

    def keep(self, x):
        self.hidden = x

    def take(self):
        return self.hidden


class InNewDict(Keeping):
    def keep(self, x):
        self.named = {"x": [x]}

    def take(self):
        return self.named["x"][0]


class InClearedList(Keeping):
    def keep(self, x):
        del self.kept[:]
        self.kept.append(x)

    def take(self):
        return self.kept[0]


class Outside(Keeping):
    def keep(self, x):
        Outside.hidden = x


class OnStack(Keeping):
    def keep(self, x):
        self.kept.append(x)

    def take(self):
        return self.kept.pop()


class OnlyIfUnset(Keeping):
    hidden = None

    def keep(self, x):
        self.hidden = x if self.hidden is None else self.hidden

    def take(self):
        hidden, self.hidden = self.hidden, None
        return hidden


class FilledLater(Keeping):
    """Clears the attribute before one turn, and fills it before the next."""

    empty = None

    def call(self, x, training=None):
        self.hidden, first = self.empty, self.first(x)
        y = self.norm(x, training=training)
        self.keep(first)
        y += self.norm(x, training=training)
        self.add_loss(tf.reduce_mean(self.hidden**2))
        return y

    def keep(self, x):
        if self.hidden is None:
            self.hidden = x


class SummedFromZero(FilledLater):
    empty = 0.0

    def keep(self, x):
        self.hidden += x


@pytest.mark.parametrize("eagerly", EAGERLY)
@pytest.mark.parametrize(
    "cls", [Keeping, InNewDict, InClearedList, OnStack, FilledLater, SummedFromZero]
)
def test_a_tensor_on_self_stays_its_replicas_own(cls, eagerly):
    found = one_update(lambda: [unit(), Norm()], {"synchronized": True}, eagerly, cls)
    h.assert_close(found, [5, 10])


@pytest.mark.parametrize("eagerly", EAGERLY)
@pytest.mark.parametrize("cls", [Outside, OnlyIfUnset])
def test_a_tensor_that_cannot_be_kept_apart_is_named(cls, eagerly):
    with pytest.raises(ValueError, match=r"(?s)read the tensor .* another replica.*`add_loss`"):
        one_update(lambda: [unit(), Norm()], {"synchronized": True}, eagerly, cls)
    # The error leaves nothing behind.
    h.assert_close(one_update(lambda: [unit(), MeanSquare(), Norm()], MODES[0]), [5, 10])


def test_a_step_cannot_return_another_replicas_tensor():
    class Returning(Outside):
        def take(self):
            return tf.zeros(())

        def call(self, x, training=None):
            y = super().call(x, training)
            self.read = [Outside.hidden]
            return y

        def train_step(self, data):
            return super().train_step(data) | {"hidden": self.read[0]}

    with pytest.raises(ValueError, match="another replica"):
        one_update(lambda: [unit(), Norm()], {"synchronized": True}, False, Returning)


class AfterTheLoss(OnStack):
    """Is right with stock Keras, whose replicas take no turn before the optimizer's."""

    def call(self, x, training=None):
        self.kept.append(self.first(x))
        return x

    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        added = tf.reduce_mean(self.kept[-1] ** 2) / 2
        del self.kept[:]
        return loss + added


@pytest.mark.parametrize("eagerly", EAGERLY)
def test_a_gathered_loss_leaves_each_replica_what_it_has_appended(eagerly):
    _, gradient = one_update(lambda: [unit(), None], {}, eagerly, AfterTheLoss)
    h.assert_close([gradient], [10])


@h.keras_3_only
def test_a_cache_and_a_total_stay_shared():
    class Sharing(Keeping):
        table, total = None, 0.0

        def call(self, x, training=None):
            if training:
                self.table = tf.ones(1) if self.table is None else self.table
                self.total += tf.reduce_sum(x * self.table)
                totals.append(self.total)
            y = super().call(x, training)
            return y * self.table if training else y

    totals = []
    one_update(lambda: [unit(), Norm()], {"synchronized": True}, True, Sharing, epochs=2)
    assert list(map(float, totals)) == [2, 8, 10, 16]


def test_ops_return_what_they_do_on_one_device():
    class Splitting(keras.layers.Layer):
        def call(self, x):
            kinds.update(map(type, (tf.split(x, 1, 1), tf.unstack(x, axis=1), tf.shape_n([x, x]))))
            return x

    kinds = set()
    one_update(lambda: [unit(), Splitting()], {})
    assert kinds == {list}


@pytest.mark.parametrize("eagerly", EAGERLY)
def test_a_tensor_array_in_an_attribute_stays_its_replicas_own(eagerly):
    class Holding(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = Norm()

        def call(self, x, training=None):
            self.kept = tf.TensorArray(x.dtype, 1).write(0, x)
            y = self.norm(x, training=training)
            self.add_loss(tf.reduce_mean(self.kept.read(0) ** 2))
            return y

    h.assert_close(one_update(lambda: [unit(), Holding()], MODES[0], eagerly), [5, 10])


def test_an_eager_step_may_take_a_gradient_on_each_side_of_a_turn():
    def step(x):
        slopes = []
        for _ in range(2):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.reduce_sum(tf.reshape(x, [1] * 7 + [-1]) ** 2)
            slopes.append(tape.gradient(loss, x))
            ksb.all_reduce(loss)
        return slopes[-1]

    h.assert_close(h.runner(2, step, "eager")([X[:2], X[2:]]), [2 * X[:2], 2 * X[2:]])
