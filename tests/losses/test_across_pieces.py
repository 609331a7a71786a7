"""With `micro_batch_size`, each loss is that of the whole batch."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._compat import row_axes
from tests.helpers import harness as h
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
from tests.helpers.trainers import contrastive, dice

SEQUENCES = np.stack([X, X**2, -X], 1) * (np.arange(3) < np.arange(13)[:, None] // 2 % 4)[..., None]
SEQUENCES, LABELS = (
    np.float32(SEQUENCES),
    np.where(SEQUENCES[..., 0] > 0.5, 1, -(SEQUENCES[..., 1] > 0).astype(int)),
)


@pytest.mark.parametrize(
    ("loss", "size", "replicas", "compiled"),
    [
        (dice, 1, 0, {}),
        (contrastive, 4, 0, {"run_eagerly": True}),
        (contrastive, 2, 3, {}),
        pytest.param(dice, 4, 0, {"jit_compile": True}, marks=pytest.mark.slow),
        pytest.param(dice, 2, 2, {"jit_compile": True}, marks=pytest.mark.slow),
        (keras.losses.MeanSquaredError("sum"), 2, 2, {}),
    ],
)
def test_a_compiled_loss(loss, size, replicas, compiled):
    assert_as_stock(size, loss=loss, replicas=replicas, **compiled)


@h.keras_3_only
def test_sample_weights_may_come_and_go():
    loss, found = keras.losses.MeanSquaredError("mean_with_sample_weight"), []
    for model in (started(size, loss=loss) for size in (4, None)):
        logs = [model.train_on_batch(X, Y, weights) for weights in (None, X[:, 0] ** 2, None)]
        found.append([*model.get_weights(), logs])
    h.assert_close(*found)


def test_a_loss_that_is_not_reduced():
    assert_as_stock(4, loss=keras.losses.MeanSquaredError("none"), data=(X[:9], Y[:9]))


def test_a_loss_that_knows_of_the_replicas_sees_all_rows_of_each():
    class Scaled(keras.losses.Loss):
        def call(self, y_true, y_pred):
            return (
                tf.reduce_max(y_pred - y_true) / tf.distribute.get_strategy().num_replicas_in_sync
            )

    found = [started(size, loss=Scaled(reduction="sum"), replicas=2) for size in (2, 2)]
    ksb.prepare(found[1], micro_batch_size=None)
    h.assert_close(*(outcome(model, (X[:8], Y[:8]), evaluates=False) for model in found))


@pytest.mark.parametrize("replicas", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_each_output_has_its_own_count_and_needs_no_forward_pass(replicas):
    rows = []

    def noting(x):
        zero = tf.py_function(
            lambda x: rows.append(len(x)) or 0.0, [tf.stop_gradient(x)], tf.float32
        )
        return x + tf.reshape(zero, ())

    def build():
        x = layers.Masking()(inputs := keras.Input((3, 3)))
        pooled = layers.Lambda(noting, output_shape=(9,))(layers.Flatten()(inputs))
        heads = dense(name="masked")(x), dense(2, "softmax", name="sparse")(inputs)
        return keras.Model(inputs, [*heads, dense(name="pooled")(pooled)])

    losses = ["mse", keras.losses.SparseCategoricalCrossentropy(ignore_class=-1), "mae"]
    data = SEQUENCES, [np.sin(SEQUENCES[..., :2]), LABELS, Y]
    ours, stock = (started(size, build, losses, replicas) for size in (2, None))
    rows.clear()
    found = outcome(ours, data, evaluates=False)
    assert sum(rows) == 13
    wanted = outcome(stock, data, evaluates=False)
    h.assert_close(found[:7], wanted[:7])


class Temperature(layers.Layer):
    def build(self, _):
        self.scale = self.add_weight(name="scale", shape=(), initializer="ones")

    def call(self, x):
        return x


@pytest.mark.parametrize(("replicas", "eagerly"), [(0, True), (2, False)])
def test_a_weight_that_only_the_loss_reads(replicas, eagerly):
    latest = []

    def build():
        latest.append(Temperature())
        return linear(latest[-1])

    def loss(y_true, y_pred):
        return dice(y_true, y_pred ** latest[-1].scale)

    assert_as_stock(
        2, build, lambda *given: loss(*given), replicas, run_eagerly=eagerly and not replicas
    )


@pytest.mark.parametrize("replicas", [0, 2])
def test_the_losses_of_an_own_step(replicas):
    views, mse = ksb.WholeBatchLoss(contrastive), keras.losses.MeanSquaredError()

    def loss_of(model, x, y):
        first, is_labelled = model(x), y[:, 0] > 0.5
        return 0.3 * views(first, model(x**2)) + mse(y[is_labelled], first[is_labelled])

    assert_as_stock(2, with_loss(loss_of), replicas=replicas, evaluates=False)


@h.keras_3_only
@pytest.mark.parametrize("eagerly", [False, True])
def test_both_passes_draw_the_same_numbers_and_the_first_leaves_no_trace(eagerly):
    def build():
        return linear(layers.Dropout(0.4, seed=1), layers.SpectralNormalization(dense(3, None, 2)))

    keras.utils.set_random_seed(0)
    ours = started(3, build, dice, metrics=[keras.metrics.TruePositives()], run_eagerly=eagerly)
    stock = started(None, build, dice)
    stock.set_weights(ours.get_weights())
    logs = ours.train_on_batch(X[:9], Y[:9], return_dict=True)
    # The kernel is assigned in each piece, so each piece's gradient is taken before the next.
    start = [variable.numpy() for variable in stock.variables]
    outputs = tf.concat([stock(x, training=True) for x in np.split(X[:9], 3)], 0)
    with tf.GradientTape() as tape:
        tape.watch(outputs)
        loss = dice(Y[:9], outputs)
    for variable, value in zip(stock.variables, start):
        variable.assign(value)
    gradients = []
    for x, upstream in zip(np.split(X[:9], 3), np.split(tape.gradient(loss, outputs), 3)):
        with tf.GradientTape() as tape:
            output = stock(x, training=True)
        gradients.append(tape.gradient(output, stock.trainable_weights, tf.constant(upstream)))
    stock.optimizer.apply(list(map(tf.add_n, zip(*gradients))), stock.trainable_weights)
    h.assert_close([*ours.get_weights(), logs["loss"]], [*stock.get_weights(), loss])
    assert logs[
        "true_positives" if "true_positives" in logs else min(set(logs) - {"loss"})
    ] == np.sum(outputs > 0.5)


@pytest.mark.slow
def test_a_small_gradient_survives_float16():
    keras.mixed_precision.set_global_policy("mixed_float16")

    def optimizer():
        return keras.optimizers.SGD(1e7)

    def small(y_true, y_pred):
        return 1e-7 * dice(*(tf.cast(each, tf.float32) for each in (y_true, y_pred)))

    ours, stock = (
        outcome(started(n, loss=small, optimizer=optimizer), evaluates=False) for n in (2, None)
    )
    h.assert_close(ours[:2], stock[:2], 5e-3)


def noisy(x):
    return x + tf.random.normal(tf.shape(x))


def stacked_views(model, x, y):
    return model.compute_loss(x, tf.concat([y, y], 0), model(tf.concat([x, -x], 0)))


def in_a_branch(model, x, y):
    return tf.cond(x[0, 0] < 99, lambda: ksb.WholeBatchLoss(dice)(y, model(x)), lambda: 0.0)


def reading_another_tensor(model, x, y):
    spread = tf.math.reduce_std(x)
    return ksb.WholeBatchLoss(lambda *given: dice(*given) * spread)(y, model(x))


def reading_other_rows(model, x, y):
    return ksb.WholeBatchLoss(lambda *given: dice(*given) * tf.reduce_max(x))(y, model(x))


@pytest.mark.filterwarnings("ignore:.*has its own `train_step`")
@pytest.mark.parametrize(
    ("build", "eagerly", "message"),
    [
        (lambda: linear(layers.Lambda(noisy)), False, "random op RandomStandardNormal in"),
        (lambda: linear(layers.Lambda(noisy)), True, "cannot be repeated"),
        (with_loss(stacked_views), False, "several views"),
        (with_loss(in_a_branch), False, "in a branch"),
        (with_loss(reading_another_tensor), False, "not among its arguments"),
        (with_loss(reading_another_tensor), True, "not among its arguments"),
        (with_loss(reading_other_rows), True, "not among its arguments"),
    ],
)
def test_what_two_passes_cannot_do_is_refused(build, eagerly, message):
    model = started(2, build, dice, run_eagerly=eagerly)
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y, verbose=0)
    h.assert_close(model.get_weights(), before, 0)


class Pairing(keras.Model):
    def __init__(self, pair):
        super().__init__()
        self.pair, self.tower = pair, layers.Dense(4)

    def call(self, x):
        return self.pair(self.tower(x))


@pytest.mark.parametrize(
    ("pair", "rows", "replicas", "size"),
    [
        (lambda z: tf.matmul(z, z, transpose_b=True), 8, 2, None),
        (lambda z: tf.reduce_sum(z[:, None] * z[None], -1), 7, 2, None),
        (lambda z: tf.einsum("ik,jk->ij", z, z), 8, 0, 4),
    ],
)
def test_outputs_that_pair_the_rows_are_refused(pair, rows, replicas, size):
    with h.scope(replicas):
        model = Pairing(pair)
        model(X[:2])
        ksb.prepare(model, micro_batch_size=size)
        model.compile("sgd", lambda _, scores: tf.linalg.diag_part(tf.nn.log_softmax(scores)))
    with pytest.raises(ValueError, match=r"pairs each row with each.*loss_splits"):
        model.fit(X[:rows], np.zeros(rows), 8, verbose=0)


@pytest.mark.parametrize("shape", [(4, 4, 4), (None, None, 4)])
def test_another_axis_of_the_same_length_is_not_taken_for_the_rows(shape):
    found = []

    @tf.function(autograph=False)
    def attend(x):
        by_time = tf.cumsum(tf.transpose(x, (1, 0, 2)))
        scores = tf.matmul(x, tf.transpose(by_time, (1, 0, 2)), transpose_b=True)
        found.extend(map(row_axes.pairs_rows, (x, scores, tf.reshape(x, (tf.shape(x)[0], -1)))))

    attend.get_concrete_function(tf.TensorSpec(shape))
    assert found == [False] * 3


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_lookup_table_before_the_loss(eagerly):
    def build():
        lookup = layers.IntegerLookup(vocabulary=[0, 1, 2], output_mode="one_hot")
        return keras.Sequential([keras.Input((1,), dtype="int64"), lookup, dense()])

    assert_as_stock(4, build, dice, data=(np.arange(13)[:, None] % 4, Y), run_eagerly=eagerly)


def of_position(y_true, y_pred):
    return keras.losses.sparse_categorical_crossentropy(tf.abs(y_true), y_pred)


def ignoring(y_true, y_pred):
    return keras.losses.SparseCategoricalCrossentropy(ignore_class=-1)(y_true, y_pred)


@pytest.mark.parametrize(
    ("loss", "masks", "replicas", "compiled"),
    [
        (of_position, True, 0, {"run_eagerly": True}),
        (of_position, True, 2, {}),
        (ignoring, False, 0, {}),
    ],
)
def test_accumulated_batches_count_by_what_their_loss_divides_by(loss, masks, replicas, compiled):
    def build():
        return linear(*[layers.Masking()] * masks, shape=(3, 3), activation="softmax")

    def optimizer():
        return h.SGD(0.3, 0.5, gradient_accumulation_steps=4)

    ours = started(2, build, loss, replicas, optimizer=optimizer, **compiled)
    # The first batch is masked throughout, and the last is short.
    x, y = (np.concatenate([part[:2], part]) for part in (SEQUENCES, LABELS))
    found, wanted = outcome(ours, (x, y), 4), outcome(started(None, build, loss), (x, y), 15)
    h.assert_close(found[:2], wanted[:2])


@pytest.mark.parametrize("replicas", [0, 2])
def test_a_metric_that_a_whole_loss_updates_counts_each_batch_once(replicas):
    found = []
    for size in (2, None):
        with h.scope(replicas if size else 0):
            tracker = keras.metrics.Mean()

        def tracked(y_true, y_pred, tracker=tracker):
            tracker.update_state(value := dice(y_true, y_pred))
            return value

        found.append([*outcome(started(size, loss=tracked, replicas=replicas)), tracker.result()])
    h.assert_close(*found)


def test_a_weight_of_an_eager_loss_has_its_gradient_from_the_first_piece_on():
    class Dropping(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = ksb.WholeBatchLoss(self.scaled)(data[1], self.layers[0](data[0]))
            pairs = zip(tape.gradient(loss, self.weights), self.weights)
            self.optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])
            return {"own": loss}

        def scaled(self, y_true, y_pred):
            return contrastive(y_true, y_pred * self.layers[1].kernel[0])

    def build():
        return linear(dense(), cls=Dropping, use_bias=False)

    assert_as_stock(4, build, run_eagerly=True, evaluates=False)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_weight_that_only_the_second_replica_uses_is_trained():
    class Routed(keras.Model):
        def __init__(self):
            super().__init__()
            self.common, self.rare = dense(), dense(seed=2)

        def call(self, x):
            chosen = tf.cast(x[:, :1] == X[7, 0], tf.float32)
            if tf.executing_eagerly() and not tf.reduce_sum(chosen):
                return self.common(x)
            return self.common(x) + chosen * self.rare(x)

    def build():
        (model := Routed())(X)
        return model

    assert_as_stock(2, build, replicas=2, run_eagerly=True, data=(X[:9], Y[:9]))


@h.keras_3_only
@pytest.mark.parametrize("replicas", [0, 2])
def test_loss_splits_leaves_out_keras_losses_that_mix_rows(replicas):
    assert_as_stock(2, loss=keras.losses.Dice(), replicas=replicas, options={"loss_splits": True})


@h.keras_2_only
@pytest.mark.parametrize("by_position", [True, False])
@pytest.mark.parametrize(("size", "replicas"), [(3, 0), (None, 2), (3, 2)])
def test_a_loss_on_ragged_outputs_counts_by_what_it_averages(size, replicas, by_position):
    def build():
        inputs = keras.Input((None, 3), ragged=True)
        outputs = dense(1)(inputs)
        return keras.Model(inputs, outputs if by_position else tf.squeeze(outputs, 2))

    lengths, loss = [1, 1, 1, 1, 4, 2, 3], keras.losses.MeanSquaredError()
    targets = Y[:, :1] if by_position else Y[:, 0]
    data = tuple(tf.RaggedTensor.from_row_lengths(each, lengths) for each in (X, targets))
    with h.scope(replicas):
        ours = ksb.prepare(build(), micro_batch_size=size)
        ours.compile(keras.optimizers.SGD(0.3, 0.5), loss)
    h.assert_close(outcome(ours, data), outcome(started(None, build, loss), data))
