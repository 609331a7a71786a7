"""A `WholeBatchLoss` gets views that a step has stacked along the rows in one device's order."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.in_pieces import X, Y, outcome, started, with_loss


def time_first(model, x):
    """`TimeDistributed` and a `Flatten` do this."""
    return tf.reshape(tf.transpose(tf.stack([model(x), model(-x)]), (1, 0, 2)), (-1, 4))


def heads_in_rows(model, x):
    return tf.concat(tf.split(model(tf.concat([x, -x, 2 * x], 0)), 3), 1)


def views_first(views):
    return tf.reshape(tf.tanh(tf.transpose(views, (1, 0, 2))), (-1, 2))


def summed_in_a_loop(model, x):
    """A recurrent layer has the time steps first within its loop."""
    steps = tf.transpose(model(x)[:, None] * [[1.0], [2.0], [3.0], [4.0]], (1, 0, 2))
    return tf.transpose(tf.scan(tf.add, steps), (1, 0, 2))


def dense_with_time_first(rows):
    steps = tf.transpose(rows[:, None] * [[1.0], [2.0], [3.0], [4.0]], (1, 0, 2))
    return tf.transpose(tf.tensordot(steps, tf.eye(2), 1), (1, 0, 2))


def masked(model, x):
    return tf.boolean_mask(model(x), x[:, 0] > 0.3)


def at_places(model, x):
    return tf.gather_nd(outputs := model(x), tf.where(outputs > 0))[:, None]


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
    "transposed": lambda model, x: views_first(tf.stack([model(x), model(x**2)], 1)),
    "transposed heads": lambda model, x: views_first(
        tf.reshape(tf.concat([model(x), model(x**2)], 1), (-1, 2, 2))
    ),
    "before a loop": lambda model, x: summed_in_a_loop(
        model, tf.reshape(tf.stack([x, x**2]), (-1, 3))
    )[:, -1],
    "positions of a loop": lambda model, x: tf.reshape(
        summed_in_a_loop(model, tf.concat([x, x**2], 0)), (-1, 2)
    ),
    "merged for a while": lambda model, x: tf.reshape(
        dense_with_time_first(STACKS["stack"](model, x)), (-1, 2)
    ),
    "einsum": lambda model, x: model(
        tf.reshape(tf.einsum("bvc->vbc", tf.stack([x, x**2], 1)), (-1, 3))
    ),
    "flattened and joined": lambda model, x: tf.concat(
        [STACKS["flattened"](model, x), model(x)[:, :1]], 0
    ),
    "sliced and joined": lambda model, x: tf.concat(
        [STACKS["two of three"](model, x), model(x)], 0
    ),
    "masked rows": masked,
    "repeated": lambda model, x: model(tf.repeat(x, 2, 0)),
    "a loop over rows": lambda model, x: tf.map_fn(tf.tanh, model(tf.concat([x, x**2], 0))),
    "a loop over views": lambda model, x: tf.reshape(
        tf.map_fn(model, tf.stack([x, x**2, -x])), (-1, 2)
    ),
    "masked": lambda model, x: masked(model, tf.concat([x, -x, x**2], 0)),
    "masked and joined": lambda model, x: tf.concat(
        [masked(model, tf.concat([x, -x], 0)), model(x)], 0
    ),
    "masked positions": lambda model, x: at_places(model, tf.concat([x, -x], 0)),
    "sorted by class": lambda model, x: model(tf.concat([x[x[:, 0] > 0], x[x[:, 0] <= 0]], 0)),
    "gathered half": lambda model, x: tf.gather(
        model(tf.concat([x, x**2], 0)), tf.range(tf.shape(x)[0])
    ),
    "within a function": lambda model, x: tf.function(heads_in_rows)(
        model, tf.concat([x, x**2], 0)
    ),
    "interleaved": lambda model, x: tf.reshape(
        tf.transpose(tf.reshape(model(tf.concat([x, x**2], 0)), (2, -1, 2)), (1, 0, 2)), (-1, 2)
    ),
}


def by_place(y_true, y_pred):
    """Any other order of the rows gives another value."""
    return tf.reduce_sum(y_pred, 1) * tf.sin(tf.range(tf.shape(y_pred)[0], dtype=tf.float32))


def stepping(stack):
    return with_loss(lambda model, x, *_: ksb.WholeBatchLoss(by_place)(*[stack(model, x)] * 2))


@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_in_pieces(stack):
    found = (outcome(started(size, stepping(stack)), evaluates=False) for size in (4, None))
    h.assert_close(*found)


@pytest.mark.filterwarnings("ignore:.*has its own `train_step`")
def test_interleaved_views_with_a_piece_of_one_row():
    build = stepping(STACKS["interleaved"])
    models = [started(size, build) for size in (2, None)]
    logs = [model.train_on_batch(X[:3], Y[:3], return_dict=True) for model in models]
    h.assert_close(*([each["own"]] for each in logs))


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


def swapped(model, x):
    rows = tf.shape(x)[0]
    return tf.gather(model(tf.concat([x, -x], 0)), tf.roll(tf.range(2 * rows), rows, 0))


def twice(x):
    return tf.tile(tf.range(tf.shape(x)[0]), [2])


def crops(model, x):
    boxes = tf.repeat([[0, 0, 0.7, 1], [0.3, 0, 1, 1]], tf.shape(x)[0], 0)
    return model(tf.image.crop_and_resize(x[:, :, None, None], boxes, twice(x), (3, 1))[..., 0, 0])


def broadcast(model, x):
    return model(tf.reshape(tf.constant([[[1.0]], [[0.5]]]) * x[None], (-1, 3)))


def with_prototypes(model, x):
    return tf.concat([model(x), prototypes(model)], 0)


REFUSED = {
    "prototypes": (with_prototypes, "prototypes or a queue"),
    "masked prototypes": (
        lambda model, x: (rows := with_prototypes(model, x))[rows[:, 0] > -9],
        "prototypes or a queue",
    ),
    "gathered": (swapped, "order of its rows"),
    "tiled places": (lambda model, x: model(tf.gather(x, twice(x))), "order of its rows"),
    "crops": (crops, "order of its rows"),
    "crops of views": (lambda model, x: crops(model, tf.concat([x, -x], 0)), "order of its rows"),
    "crops and a view": (
        lambda model, x: tf.concat([crops(model, x), model(x)], 0),
        "order of its rows",
    ),
    "crops of views and a view": (
        lambda model, x: tf.concat([crops(model, tf.concat([x, -x], 0)), model(x)], 0),
        "order of its rows",
    ),
    "function": (lambda model, x: tf.function(STACKS["concat"])(model, x), "order of its rows"),
    "branch": (
        lambda model, x: model(tf.cond(x[0, 0] > 0, *[lambda: tf.concat([x, -x], 0)] * 2)),
        "order of its rows",
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*has its own `train_step`")
@pytest.mark.parametrize(("size", "replicas"), [(4, 0), (None, 2)])
@pytest.mark.parametrize(("stack", "cause"), REFUSED.values(), ids=REFUSED)
def test_rows_that_cannot_be_put_in_order_are_refused(stack, cause, size, replicas):
    with h.scope(replicas):
        model = stepping(stack)()
        ksb.prepare(model, micro_batch_size=size).compile("sgd", "mse")
    before = model.get_weights()
    with pytest.raises(tf.errors.InvalidArgumentError, match=cause):
        model.fit(X, Y, verbose=0)
    h.assert_close(model.get_weights(), before, 0)


@pytest.mark.filterwarnings("ignore:.*has its own `train_step`")
@pytest.mark.parametrize(("size", "jit"), [(1, False), (2, False), (4, True)])
def test_broadcast_views_are_refused_however_many_rows_a_piece_has(size, jit):
    with pytest.raises(tf.errors.InvalidArgumentError, match="order of its rows"):
        started(size, stepping(broadcast), jit_compile=jit).train_on_batch(X[:8], Y[:8])


@pytest.mark.parametrize(("size", "replicas"), [(4, 0), (None, 2)])
def test_rows_in_an_unknown_order_serve_a_loss_that_does_not_depend_on_it(size, replicas):
    spread = ksb.WholeBatchLoss(lambda _, rows: tf.math.reduce_std(rows))
    build = with_loss(lambda model, x, *_: spread(*[crops(model, x)] * 2))
    with h.scope(replicas):
        model = ksb.prepare(build(), micro_batch_size=size)
        model.compile(keras.optimizers.SGD(0.3, 0.5), "mse")
    h.assert_close(*(outcome(each, evaluates=False) for each in (model, started(None, build))))


def test_an_input_may_come_from_the_gradient_of_another_loss():
    def attacked(model, x, y, *_):
        with tf.GradientTape() as tape:
            tape.watch(x)
            error = keras.losses.MeanSquaredError()(y, model(x))
        outputs = model(x + 0.1 * tf.sign(tape.gradient(error, x)))
        return ksb.WholeBatchLoss(by_place)(outputs, outputs)

    with h.scope(2):
        model = ksb.prepare(with_loss(attacked)())
        model.compile(keras.optimizers.SGD(0.3, 0.5), "mse")
    stock = started(None, with_loss(attacked))
    h.assert_close(*(outcome(each, evaluates=False) for each in (model, stock)))


@pytest.mark.parametrize("stack", [lambda model, x: model(x), STACKS["concat"]])
def test_a_loss_can_read_the_rows_that_are_known_while_tracing(stack):
    def stepping():
        mean = ksb.WholeBatchLoss(lambda _, rows: tf.reduce_sum(rows**2) / rows.shape[0])
        return with_loss(lambda model, x, *_: mean(*[stack(model, x)] * 2))

    models = [started(size, stepping()) for size in (4, None)]
    with pytest.warns(ksb.SyncBNWarning, match="its own `train_step`"):
        logs = [model.train_on_batch(X[:8], Y[:8], return_dict=True) for model in models]
    h.assert_close(*([each["own"]] for each in logs))
