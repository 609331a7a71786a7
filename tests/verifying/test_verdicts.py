"""`verify` reports what is wrong, with its cause, and nothing that is right."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._layer import destinations
from keras_syncbn._losses import known
from keras_syncbn._optimizer import warm_up
from keras_syncbn._turns import turns
from tests.helpers import harness as h
from tests.helpers import trainers
from tests.helpers.harness import keras
from tests.helpers.trainers import Norm, compiled, layers, values

DATA = values(3), abs(np.sin(values(2, seed=1)))


def verified(build, data=DATA, replicas=2, **options):
    strategy = h.strategy(replicas)
    return ksb.verify(build, data, batch_size=9, strategy=strategy, verbose=0, **options)


def network(*middle, loss="mse", optimizer="sgd", cls=keras.Sequential, **options):
    head = layers.Dense(2, "sigmoid", dtype="float32")
    model = cls([keras.Input((3,)), layers.Dense(4), *middle, head])
    return compiled(model, loss, optimizer, **options)


def with_step(loss_of, after=lambda model, x: None):
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = loss_of(self, *data)
            trainers.descend(self.optimizer, tape, loss, self.trainable_weights)
            after(self, data[0])
            return {"own": loss}

    return Own


def usual_loss(model, x, y):
    return model.compute_loss(x, y, model(x, training=True))


class Adding(layers.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def call(self, x):
        self.add_loss(self.reduce(x**2))
        return x


def assert_reports(found, cause, *words):
    text = " ".join(str(found).split())
    assert (found.equal, found.cause) == (False, cause), text
    assert all(word in text for word in words), text


@pytest.mark.parametrize(
    ("program", "replicas"),
    [
        (trainers.gan, 0),
        (trainers.text, 0),
        pytest.param(trainers.byol, 2, marks=pytest.mark.slow),
        pytest.param(trainers.unet, 2, marks=pytest.mark.slow),
        pytest.param(trainers.simclr, 0, marks=pytest.mark.slow),
    ],
)
def test_a_right_program_is_equal(program, replicas):
    found = verified(*program(), replicas, synchronized=True, recompute=True)
    assert (found.equal, found.cause) == (True, None), found
    assert found.error < 1e-5 and 0 < found.floor < 1e-5


def test_a_mean_of_zero_and_recurrent_dropout_raise_no_alarm():
    def build():
        recurrent = [layers.RepeatVector(2), layers.SimpleRNN(2, dropout=0.5)]
        return network(Norm(), layers.Dense(4), Norm(), *recurrent, run_eagerly=True)

    assert verified(build, replicas=0).equal


@pytest.mark.slow
def test_it_lowers_the_loss_scale_under_xla():
    keras.mixed_precision.set_global_policy("mixed_float16")
    found = verified(lambda: network(Norm(), jit_compile=True), (DATA[0], DATA[1] * 300), 0)
    assert found.equal and 1e-5 < found.floor < 0.01


def test_float32_decides_where_16_bits_cannot():
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    found = verified(
        lambda: network(layers.Lambda(lambda x: tf.sin(x * 100)), run_eagerly=True), replicas=0
    )
    assert found.equal and found.floor < 0.01 and "float32" in str(found)


def test_a_lowered_micro_batch_size_is_named():
    found = verified(lambda: network(Norm()), replicas=0, micro_batch_size=9)
    assert_reports(found, "normalization", "`micro_batch_size` was lowered")


def augmented(make):
    def build():
        stack = [make(), layers.Flatten(), layers.Dense(2)]
        return compiled(keras.Sequential([keras.Input((5, 5, 3)), *stack]), "mse", "sgd")

    images = np.random.default_rng(0).normal(size=(9, 5, 5, 3)).astype("float32")
    return verified(build, (images, DATA[1][:9]), replicas=0, micro_batch_size=4)


def test_a_random_crop_keeps_its_size():
    assert augmented(lambda: layers.RandomCrop(3, 4)).equal


@pytest.mark.skipif(not h.KERAS_3, reason="Keras 2 has no such layer.")
def test_a_random_layer_that_blends_rows_is_named():
    text = " ".join(str(augmented(lambda: layers.MixUp(name="blend"))).split())
    assert "leaves out blend" in text


def test_other_randomness_is_named():
    def build():
        noisy = layers.Lambda(lambda x: x + 9 * tf.random.normal(tf.shape(x)))
        return network(noisy, run_eagerly=True)

    found = verified(build, replicas=0)
    assert (found.equal, found.cause) == (None, None) and "random numbers" in str(found)


def test_replicas_that_normalize_alone():
    assert_reports(verified(lambda: network(Norm())), "normalization", "synchronized=True)")


def test_a_scale_of_zero_hides_nothing():
    assert (
        verified(lambda: network(Norm(), Norm(gamma_initializer="zeros"))).cause == "normalization"
    )


def test_accumulation_is_exact_without_normalization_and_else_approximate():
    def accumulating(*middle, loss="mse"):
        optimizer = h.SGD(gradient_accumulation_steps=2)
        return network(*middle, loss=loss, optimizer=optimizer, run_eagerly=True)

    assert verified(accumulating, replicas=0).equal
    found = verified(lambda: accumulating(Norm()), replicas=0, accumulated=True)
    assert_reports(found, "normalization", "Approximate", "by design", "18 rows")
    found = verified(lambda: accumulating(loss=ksb.WholeBatchLoss(trainers.dice)), replicas=0)
    assert_reports(found, "step", "micro_batch_size", "Training will warn")


@pytest.mark.slow
def test_a_layer_that_centres_over_the_batch():
    def build():
        return network(Norm(), layers.Lambda(lambda x: x - tf.reduce_mean(x, 0), name="centring"))

    assert_reports(verified(build, synchronized=True), "step", "centring", "all_reduce")


def test_a_contrastive_loss_by_hand():
    def loss_of(model, x, y):
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        return tf.reduce_mean(trainers.contrastive(y, model(x))) / replicas

    assert_reports(verified(lambda: network(cls=with_step(loss_of))), "step", "WholeBatchLoss")


def test_a_summed_added_loss():
    assert_reports(verified(lambda: network(Adding(tf.reduce_sum))), "step", "`add_loss` a mean")


def test_a_loss_that_is_divided_twice():
    cls = with_step(lambda *given: tf.nn.scale_regularization_loss(usual_loss(*given)))
    assert_reports(verified(lambda: network(cls=cls)), "step", "0.5 times stock's")


def test_a_plain_variable_that_each_replica_assigns():
    def build():
        cls = with_step(usual_loss, lambda model, x: model.centre.assign(tf.reduce_mean(x, 0)))
        model, first = network(cls=cls), tf.VariableAggregation.ONLY_FIRST_REPLICA
        model.centre = tf.Variable(tf.zeros(3), trainable=False, aggregation=first, name="centre")
        return model

    assert_reports(verified(build), "state", "centre")


# Each test below puts back a fault of release 0.3.0.


@pytest.mark.slow
@h.keras_3_only
def test_added_losses_that_are_mixed_up(monkeypatch):
    monkeypatch.setattr(turns._compat.layers, "shared_losses", lambda _: [])
    monkeypatch.setattr(turns._Run, "check_reads", lambda *_: None)
    found = verified(lambda: network(Adding(tf.reduce_mean), Norm()), synchronized=True)
    assert found.equal is False


def test_a_warm_up_that_wipes_trained_statistics(monkeypatch):
    monkeypatch.setattr(warm_up, "_counts", lambda _, noted, *rest: noted[:, 0] * 0)
    found = verified(lambda: network(Norm(), run_eagerly=True), replicas=0)
    assert_reports(found, "state", "moving_mean")


def test_a_teacher_with_stale_statistics(monkeypatch):
    def build():
        cls = with_step(usual_loss, lambda model, x: model.layers[0].teacher(x, training=True))
        model = cls([layers.Dense(2)])
        model.layers[0].teacher = keras.Sequential([keras.Input((3,)), Norm(name="teacher")])
        model.build((None, 3))
        return compiled(model, "mse", run_eagerly=True)

    monkeypatch.setattr(destinations, "usual", lambda _: destinations.ToCallback(lambda _: None))
    assert_reports(verified(build, replicas=0), "state", "teacher/moving_mean")


@pytest.mark.parametrize("calls", [1, 2])
def test_statistics_that_a_critic_clips(calls):
    def clip(model, _):
        for weight in model.trainable_weights:
            weight.assign(tf.clip_by_value(weight, -0.1, 0.1))

    def build():
        cls = with_step(lambda m, x, y: sum(usual_loss(m, x + i, y) for i in range(calls)), clip)
        return network(Norm(), cls=cls, run_eagerly=True)

    assert verified(build, replicas=0).equal
    assert_reports(verified(build, replicas=0, trainable_statistics=True), "state", "moving_var")


def test_a_dice_loss_that_is_not_gathered(monkeypatch):
    monkeypatch.setattr(known, "treats_rows_alone", lambda _: True)
    assert_reports(verified(lambda: network(loss=trainers.dice)), "step")


def test_a_large_gradient_does_not_hide_a_wrong_small_one():
    def build():
        x = keras.Input((3,))
        model = keras.Model(x, [layers.Dense(1)(x), layers.Dense(2, "sigmoid")(x)])
        optimizer = h.SGD(gradient_accumulation_steps=2)
        return compiled(model, ["mse", trainers.dice], optimizer, run_eagerly=True)

    found = verified(build, (DATA[0], [1e5 * DATA[0][:, :1], DATA[1]]), replicas=0)
    assert_reports(found, "step")
    assert found.error < 1e-4


def test_pieces_are_made_smaller_until_there_are_two():
    def build(*middle):
        return lambda: network(*(make() for make in middle), loss=trainers.dice)

    assert verified(build(), replicas=0, micro_batch_size=64).equal
    found = verified(build(Norm), replicas=0, micro_batch_size=64)
    assert_reports(found, "normalization", "2 pieces", "micro_batch_size=64, accumulated=True")


def test_a_teacher_that_starts_as_a_copy_and_moves_for_each_piece():
    def follow(model, _):
        model.teacher.assign(0.9 * model.teacher + 0.1 * model.layers[0].kernel)

    def build():
        model = network(cls=with_step(usual_loss, follow), optimizer=keras.optimizers.SGD(0.0))
        model.teacher = tf.Variable(model.layers[0].kernel.numpy(), trainable=False, name="teacher")
        return model

    assert_reports(verified(build, replicas=0, micro_batch_size=3), "state", "teacher")


def clip_bias(model, _):
    bias = model.layers[0].bias
    bias.assign(tf.nn.relu(bias))


def halve_rate(model, _):
    model.optimizer.learning_rate.assign(model.optimizer.learning_rate / 2)


@pytest.mark.parametrize(("after", "name"), [(clip_bias, "bias"), (halve_rate, "learning_rate")])
def test_what_a_step_in_pieces_assigns_after_its_update(after, name):
    def build():
        return network(cls=with_step(usual_loss, after))

    assert_reports(verified(build, replicas=0, micro_batch_size=4), "state", name)
    assert verified(build, replicas=0).equal


def test_a_weight_that_is_assigned_to_no_effect_raises_no_alarm():
    def keep(model, _):
        kernel = model.layers[0].kernel
        kernel.assign(tf.clip_by_value(kernel, -9, 9))

    cls = with_step(usual_loss, keep)
    found = verified(lambda: network(cls=cls, optimizer="adam"), replicas=0, micro_batch_size=4)
    assert found.equal, found


def test_an_embedding_whose_gradient_becomes_dense_is_named():
    def build():
        stack = [keras.Input((), dtype="int32"), layers.Embedding(3, 2)]
        return compiled(keras.Sequential(stack), "mse")

    data = np.arange(9) % 3, DATA[1][:9]
    assert "reaches the optimizer dense" in str(verified(build, data, 0, micro_batch_size=4))
    assert "dense" not in str(verified(build, data, 0))
