"""A `WholeBatchLoss` gets views that a step has stacked along the rows in one device's order."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.in_pieces import X, Y, linear, outcome, started
from tests.helpers.trainers import descend


def time_first(model, x):
    """`TimeDistributed` and a `Flatten` do this."""
    return tf.reshape(tf.transpose(tf.stack([model(x), model(-x)]), (1, 0, 2)), (-1, 4))


def heads_in_rows(model, x):
    return tf.concat(tf.split(model(tf.concat([x, -x, 2 * x], 0)), 3), 1)


STACKS = {
    "concat": lambda model, x: model(tf.concat([x, x**2], 0)),
    "tile": lambda model, x: model(tf.tile(x, [3, 1])),
    "stack": lambda model, x: model(tf.reshape(tf.stack([x, x**2]) / 2, (-1, 3))),
    "nested": lambda model, x: tf.concat([model(tf.concat([x, -x], 0)), model(x**2)], 0),
    "uneven": lambda model, x: model(tf.concat([x[x[:, 0] > 0], x**2], 0)),
    "side by side": lambda model, x: model(tf.reshape(tf.stack([x, x**2], 1), (-1, 3))),
    "a half": lambda model, x: tf.split(model(tf.concat([x, x**2], 0)), 2)[1],
    "two of three": lambda model, x: model(tf.concat([x, x**2, -x], 0))[tf.shape(x)[0] :],
    "flattened": lambda model, x: tf.reshape(model(tf.concat([x, x**2], 0)), (-1, 1)),
    "time first": lambda model, x: time_first(model, tf.concat([x, x**2], 0)),
    "positions": lambda model, x: tf.reshape(time_first(model, x), (-1, 2)),
    "heads in the rows": lambda model, x: heads_in_rows(model, tf.concat([x, x**2], 0)),
    "cut and joined": lambda model, x: tf.concat([model(x[:1]), model(x[1:])], 0),
    "interleaved": lambda model, x: tf.reshape(
        tf.transpose(tf.reshape(model(tf.concat([x, x**2], 0)), (2, -1, 2)), (1, 0, 2)), (-1, 2)
    ),
}


def by_place(y_true, y_pred):
    """Any other order of the rows gives another value."""
    return tf.reduce_sum(y_pred, 1) * tf.sin(tf.range(tf.shape(y_pred)[0], dtype=tf.float32))


def stepping(stack):
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                stacked = stack(self, data[0])
                loss = ksb.WholeBatchLoss(by_place)(stacked, stacked)
            descend(self.optimizer, tape, loss, self.trainable_weights)
            return {"own": loss}

    return lambda: linear(cls=Own)


@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_in_pieces(stack):
    found = (outcome(started(size, stepping(stack)), evaluates=False) for size in (4, None))
    h.assert_close(*found)


@pytest.mark.parametrize(("size", "jit"), [(None, False), (2, False), (4, True)])
def test_on_replicas_and_under_xla(size, jit):
    build = stepping(STACKS["nested"])
    with h.scope(0 if jit else 2):
        model = ksb.prepare(build(), micro_batch_size=size)
        model.compile(keras.optimizers.SGD(0.3, 0.5), "mse", jit_compile=jit)
    h.assert_close(*(outcome(each, evaluates=False) for each in (model, started(None, build))))


def test_an_unreduced_loss_in_your_own_loop_returns_the_replicas_rows():
    class ByPlace(keras.losses.Loss):
        call = staticmethod(lambda *given: by_place(*given[-2:]))

    def step(x):
        stacked = tf.concat([x, x**2], 0)
        return ksb.WholeBatchLoss(ByPlace(reduction="none"))(stacked, stacked)

    x = np.float64(X[:5])
    whole = np.concatenate([x, x**2]).sum(1) * np.sin(np.arange(10))
    found = h.runner(2, step, "graph")([X[:3], X[3:5]])
    h.assert_close(list(found), [whole[[0, 1, 2, 5, 6, 7]], whole[[3, 4, 8, 9]]])


@pytest.mark.filterwarnings("ignore:.*has its own `train_step`")
def test_an_eager_step_says_that_it_cannot_see_the_order():
    model = started(4, stepping(STACKS["concat"]), run_eagerly=True)
    with pytest.warns(ksb.SyncBNWarning, match="views that you have stacked"):
        model.train_on_batch(X, Y)


@pytest.mark.filterwarnings("ignore:.*has its own `train_step`")
def test_views_before_the_rows_are_refused():
    model = started(4, stepping(lambda model, x: tf.stack([model(x), model(-x)])))
    with pytest.raises(ValueError, match="does not have the rows first"):
        model.train_on_batch(X[:8], Y[:8])


def prototypes(model):
    return tf.tanh(model.layers[0].kernel)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(("size", "replicas"), [(4, 0), (None, 2), (2, 2)])
def test_rows_that_all_pieces_and_replicas_share_count_once(size, replicas):
    build = stepping(lambda model, x: prototypes(model))
    with h.scope(replicas):
        model = ksb.prepare(build(), micro_batch_size=size)
        model.compile(keras.optimizers.SGD(0.3, 0.5), "mse")
    found = (outcome(each, evaluates=False) for each in (model, started(None, build)))
    h.assert_close(*found)


@pytest.mark.filterwarnings("ignore:.*has its own `train_step`")
@pytest.mark.parametrize(("size", "replicas"), [(4, 0), (None, 2)])
def test_shared_rows_among_the_batchs_are_refused(size, replicas):
    with h.scope(replicas):
        model = stepping(lambda model, x: tf.concat([model(x), prototypes(model)], 0))()
        ksb.prepare(model, micro_batch_size=size).compile("sgd", "mse")
    before = model.get_weights()
    with pytest.raises(tf.errors.InvalidArgumentError, match="prototypes or a queue"):
        model.fit(X, Y, verbose=0)
    h.assert_close(model.get_weights(), before, 0)
