"""A layer whose moments reach no optimizer moves its statistics by its own calls, and only then."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras

SETUPS = [(0, "eager"), (0, "graph"), (0, "xla"), (2, "eager"), (2, "graph")]


def normalizing(**options):
    stack = [keras.Input((3,)), keras.layers.BatchNormalization(momentum=0.5)]
    return ksb.prepare(keras.Sequential(stack), momentum_warmup=False, **options)


def batches(replicas, steps=3):
    """Returns for each step the replicas' rows, of which they have different numbers."""
    return [h.pieces([(5, 3), (2, 3)][: replicas or 1], mean=8, seed=s) for s in range(steps)]


def moved_by(calls):
    expected = 0.0, 1.0
    for rows in calls:
        expected = reference.moving(rows, 0.5, *expected)
    return expected


def descend(optimizer, variables, loss):
    with tf.GradientTape() as tape:
        value = tf.reduce_sum(tf.sin(loss()))
    optimizer.apply_gradients(zip(tape.gradient(value, variables), variables))


def call_only(student, teacher, optimizer, x):
    teacher(x, training=True)


def outside_the_tape(student, teacher, optimizer, x):
    target = teacher(x, training=True)
    descend(optimizer, student.trainable_weights, lambda: student(x, training=True) - target)


def behind_stop_gradient(student, teacher, optimizer, x):
    def loss():
        return student(x, training=True) - tf.stop_gradient(teacher(x, training=True))

    descend(optimizer, student.trainable_weights + teacher.trainable_weights, loss)


def only_gamma_and_beta(student, teacher, optimizer, x):
    descend(optimizer, teacher.trainable_weights[:2], lambda: teacher(x, training=True))


def in_a_branch(student, teacher, optimizer, x):
    tf.cond(
        tf.shape(x)[0] + tf.reduce_sum(tf.cast(x > 1e9, tf.int32)) > 0,
        lambda: teacher(x, training=True),
        lambda: x,
    )


def run(loop, replicas, mode):
    with h.scope(replicas):
        student, teacher, optimizer = normalizing(), normalizing(), h.SGD(0.0)
        if loop is not call_only and mode != "eager":
            mine = {
                outside_the_tape: student.trainable_weights,
                only_gamma_and_beta: teacher.trainable_weights[:2],
            }
            optimizer.build(mine.get(loop, student.trainable_weights + teacher.trainable_weights))
    step = h.runner(replicas, lambda x: loop(student, teacher, optimizer, x), mode)
    for rows in batches(replicas):
        step(rows)
    return student.layers[0], teacher.layers[0]


@pytest.mark.parametrize(("replicas", "mode"), SETUPS)
@pytest.mark.parametrize(
    "loop", [call_only, outside_the_tape, behind_stop_gradient, only_gamma_and_beta]
)
def test_each_layer_moves_once_in_a_step(loop, replicas, mode):
    student, teacher = run(loop, replicas, mode)
    h.assert_statistics(teacher, moved_by(batches(replicas)))
    trains = loop in (outside_the_tape, behind_stop_gradient)
    h.assert_statistics(student, moved_by(batches(replicas) if trains else []))


@pytest.mark.parametrize("replicas", [0, 2])
def test_a_call_in_a_branch(replicas):
    h.assert_statistics(run(in_a_branch, replicas, "graph")[1], moved_by(batches(replicas)))


@pytest.mark.parametrize(
    ("replicas", "mode"), [(0, "eager"), (0, "graph"), (2, "eager"), (2, "graph")]
)
@pytest.mark.parametrize("trace", [tf.function, tf.recompute_grad])
def test_a_layer_that_an_optimizer_updates_moves_once(trace, replicas, mode):
    with h.scope(replicas):
        model, optimizer = normalizing(), h.SGD(0.0)
        optimizer.build(model.trainable_weights)
    call = trace(lambda x: model(x, training=True))
    step = h.runner(
        replicas, lambda x: descend(optimizer, model.trainable_weights, lambda: call(x)), mode
    )
    for rows in batches(replicas):
        step(rows)
    h.assert_statistics(model.layers[0], moved_by(batches(replicas)))


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_each_call_in_a_replicas_loop_moves_the_layer(mode):
    with h.scope(2):
        teacher = normalizing()

    @tf.function
    def calls(x):
        for shift in tf.range(3.0):
            teacher(x + shift, training=True)

    step = h.runner(2, lambda x: calls(x), mode)
    for rows in batches(2, 2):
        step(rows)
    shifted = [[x + shift for x in rows] for rows in batches(2, 2) for shift in range(3)]
    h.assert_statistics(teacher.layers[0], moved_by(shifted))


def test_a_traced_step_may_assign_a_teachers_statistics_after_its_call():
    teacher, ((x,),) = normalizing(), batches(0, 1)

    @tf.function
    def step():
        teacher(x, training=True)
        teacher.layers[0].moving_mean.assign(teacher.layers[0].moving_mean + 1)

    step()
    mean, variance = moved_by([[x]])
    h.assert_statistics(teacher.layers[0], (mean + 1, variance))


def test_gradients_that_one_function_takes_and_another_applies():
    model, optimizer = normalizing(), h.SGD(0.0)

    @tf.function
    def gradients(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(x, training=True)))
        return tape.gradient(loss, model.trainable_weights)

    apply = tf.function(
        lambda found: optimizer.apply_gradients(zip(found, model.trainable_weights))
    )
    data = [h.pieces([(4, 3)] * 6, seed=seed) for seed in range(2)]
    for micro_batches in data:
        apply(list(map(tf.add_n, zip(*map(gradients, micro_batches)))))
    h.assert_statistics(model.layers[0], moved_by(data))


def test_refreshing_after_training_and_loading_over_a_waiting_call():
    model, optimizer, data = normalizing(), h.SGD(0.0), batches(0, 4)
    for (x,) in data[:2]:
        descend(optimizer, model.trainable_weights, lambda x=x: model(x, training=True))
    for (x,) in data[2:]:
        model(x, training=True)
    h.assert_statistics(model.layers[0], moved_by(data))

    descend(optimizer, model.trainable_weights, lambda: model(x, training=True))
    with tf.GradientTape():
        model(x, training=True)
    model.set_weights(normalizing().get_weights())
    model(x)
    h.assert_statistics(model.layers[0], (0.0, 1.0), 0)


@pytest.mark.parametrize(
    ("replicas", "compiled"), [(0, {"run_eagerly": True}), (2, {}), (2, {"jit_compile": True})]
)
def test_a_teacher_in_fit(replicas, compiled):
    class Distilling(keras.Model):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = normalizing(), normalizing()
            self.seen = tf.Variable(tf.zeros(3), False, aggregation=tf.VariableAggregation.MEAN)

        def call(self, x):
            return self.student(x)

        def train_step(self, x):
            behind_stop_gradient(self.student, self.teacher, self.optimizer, x)
            self.seen.assign(tf.identity(self.teacher.layers[0].moving_mean))
            return {"rows": tf.shape(x)[0]}

    with h.scope(replicas):
        model = ksb.wrap_model(Distilling())
        model.compile(keras.optimizers.SGD(0.0), **compiled)
    data = batches(2)
    model.fit(np.concatenate(tf.nest.flatten(data)), batch_size=7, shuffle=False, verbose=0)
    for each in (model.student, model.teacher):
        h.assert_statistics(each.layers[0], moved_by(data))
    # What follows the update, such as an average with the student, sees the teacher's move.
    h.assert_close([model.seen], moved_by(data)[:1])


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_an_update_leaves_what_a_loop_by_hand_has_learnt(mode):
    model, optimizer, data = normalizing(), h.SGD(0.0), batches(0, 7)

    def by_hand(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x, training=True))
        return tape.gradient(loss, model.trainable_weights)

    step = h.runner(0, by_hand, mode)
    gradients = [step(rows)[0] for rows in data][-1]
    optimizer.apply_gradients(zip(gradients, model.trainable_weights))
    h.assert_statistics(model.layers[0], moved_by([*data, data[-1]]))


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_clipping_all_trainable_variables_leaves_the_statistics_alone(mode):
    model, optimizer = normalizing(), h.SGD(0.1)
    optimizer.build(model.trainable_weights)

    def step(x):
        descend(optimizer, model.trainable_weights, lambda: model(x, training=True))
        for variable in model.trainable_variables:
            variable.assign(tf.clip_by_value(variable, -0.1, 0.1))

    train = h.runner(0, step, mode)
    for rows in batches(0):
        train(rows)
    h.assert_statistics(model.layers[0], moved_by(batches(0)))


@pytest.mark.parametrize("suffix", [".weights.h5", ".keras"])
def test_files_and_lists_fit_either_setting(suffix, tmp_path):
    values = [np.full(3, value, "float32") for value in (1, 2, 3, 4)]
    for saved in (False, True):
        model, other = (normalizing(trainable_statistics=each) for each in (saved, not saved))
        assert len(model.trainable_weights) == (5 if saved else 3)
        model.set_weights(values)
        (model.save if suffix == ".keras" else model.save_weights)(
            path := str(tmp_path / f"{saved}{suffix}")
        )
        other.load_weights(path)
        h.assert_close(other.get_weights(), model.get_weights(), 0)
        h.assert_close(other.get_weights()[:4], values, 0)
        if suffix == ".keras":
            assert keras.models.load_model(path).layers[0].trainable_statistics == saved
