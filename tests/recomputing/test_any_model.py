"""Branches, concatenations and steps that call layers themselves are recomputed, or it warns."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._recomputing import cuts
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.recomputed import copied

layers, WIDTH = keras.layers, 8
(X,) = h.pieces([(6, WIDTH)])


def dense(count):
    return [layers.Dense(WIDTH, "tanh") for _ in range(count)]


class Stepping(keras.Model):
    """Its step never calls the model. `through` applies the layers."""

    def __init__(self, through, count=6, penalty=False):
        super().__init__()
        self.through, self.penalty, self.stack = through, penalty, dense(count)
        self.norm = layers.BatchNormalization()
        for layer in (*self.stack, self.norm):
            layer(tf.constant(X))
        self.built = True

    def loss_of(self, x):
        if not self.penalty:
            return tf.reduce_mean(tf.sin(self.through(self, x)))
        with tf.GradientTape() as tape:
            tape.watch(x)
            score = self.through(self, x)
        return tf.reduce_sum(tape.gradient(score, x) ** 2)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.loss_of(data[0])
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return {"loss": loss}


def in_a_row(model, x):
    return functools.reduce(lambda x, f: f(x), model.stack, model.norm(x, training=True))


def in_branches(model, x):
    def inner(y):
        return tf.switch_case(tf.size(y) % 2, [lambda: in_a_row(model, y), lambda: y])

    return tf.cond(tf.reduce_sum(x) > -1e9, lambda: x + inner(tf.sin(x)), lambda: x)


def in_a_function(model, x):
    return tf.function(functools.partial(in_a_row, model), autograph=False)(x)


def weights_after_a_step(recompute, *arguments, jit=False, **options):
    keras.utils.set_random_seed(0)
    model = ksb.prepare(Stepping(*arguments, **options), recompute=recompute)
    model.compile(h.SGD(1.0), jit_compile=jit)
    model.train_on_batch(X, X)
    return model.get_weights()


@pytest.mark.parametrize(
    ("through", "options"),
    [
        (in_a_row, {}),
        (in_branches, {}),
        pytest.param(in_branches, {"jit": True}, marks=pytest.mark.slow),
    ],
)
def test_a_step_that_calls_the_layers_recomputes_them(through, options):
    with copied() as kinds:
        results = [weights_after_a_step(each, through, **options) for each in (True, False)]
    h.assert_close(*results)
    assert "MatMul" in kinds()


class Branching(keras.Model):
    def __init__(self):
        super().__init__()
        self.block = keras.Sequential([keras.Input((WIDTH,)), *dense(3)])

    def call(self, x):
        return tf.cond(tf.reduce_sum(x) > 0, lambda: self.block(x), lambda: x)


def gradient_graph(model):
    def gradient(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(x, training=True)))
        return tape.gradient(loss, model.trainable_weights)

    return tf.function(gradient).get_concrete_function(tf.TensorSpec((64, WIDTH)))


def test_a_branch_in_a_call_is_computed_again_as_a_whole():
    (model := Branching())(tf.constant(X))
    with copied() as kinds:
        gradient_graph(ksb.prepare(model, recompute=True))
    assert kinds().count("MatMul") == 3


def test_the_gradient_of_a_recomputed_branch_can_be_differentiated():
    (model := Branching())(rows := tf.abs(tf.random.normal((64, WIDTH))))
    results = []
    for recompute in (False, True):
        first = gradient_graph(ksb.prepare(model, recompute=recompute))
        with tf.GradientTape() as tape:
            penalty = tf.reduce_sum(first(rows)[0] ** 2)
        results.append(tape.gradient(penalty, model.trainable_weights))
    h.assert_close(*results)


def test_a_concatenation_is_made_again_from_all_its_parts():
    x = inputs = keras.Input((WIDTH,))
    for layer in dense(6):
        x = layers.Concatenate()([x, layer(layers.Activation("tanh")(x))])
    model, rows = keras.Model(inputs, x), tf.random.normal((64, WIDTH))
    wanted = gradient_graph(model)(rows)
    traced = gradient_graph(ksb.prepare(model, recompute=True))
    h.assert_close(traced(rows), wanted)
    copies = [op for op in traced.graph.get_operations() if op.name.endswith("concat/again")]
    assert max(len(op.inputs) for op in copies) > 3
    assert not any(op.get_attr("_XlaCompile") for op in copies)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            {"through": in_a_row, "penalty": True, "count": 12},
            "little memory, because its backward pass",
        ),
        ({"through": in_a_function}, "the whole step in one"),
    ],
)
def test_it_warns_of_what_it_cannot_reach(options, cause):
    model = ksb.prepare(Stepping(**options), recompute=True)
    model.compile(h.SGD())
    with pytest.warns(ksb.SyncBNWarning, match=cause):
        tf.function(model.train_step).get_concrete_function((X, X))


def test_it_warns_of_a_loop_and_of_an_inner_function():
    stack = [keras.Input((WIDTH,)), layers.Reshape((WIDTH, 1)), layers.SimpleRNN(16)]
    block = keras.Sequential([keras.Input((WIDTH,)), *dense(3)])
    block.call = tf.function(block.call)
    for model in (keras.Sequential(stack), block):
        with pytest.warns(ksb.SyncBNWarning, match="made in a loop, .* in an inner `tf.function`"):
            gradient_graph(ksb.prepare(model, recompute=True))


class Adversarial(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = [
            keras.Sequential([keras.Input((WIDTH,)), *dense(4), layers.BatchNormalization()])
            for _ in range(2)
        ]
        self.optimizers, self.built = [h.SGD(1.0), h.SGD(1.0)], True

    def train_step(self, data):
        for part, optimizer in zip(self.parts, self.optimizers):
            with tf.GradientTape() as tape:
                made = self.parts[0](data[0], training=True)
                loss = tf.reduce_mean(tf.sin(1 + self.parts[1](made, training=True)))
            weights = part.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return {"loss": loss}


@pytest.mark.slow
def test_two_optimizers_on_synchronized_replicas():
    results = []
    with copied() as kinds:
        for recompute in (True, False):
            keras.utils.set_random_seed(0)
            with h.scope(2):
                model = ksb.prepare(Adversarial(), synchronized=True, recompute=recompute)
                model.compile()
            model.fit(X, X, verbose=0, shuffle=False)
            results.append(model.get_weights())
    h.assert_close(*results)
    assert "MatMul" in kinds()


@pytest.mark.parametrize("is_sequential", [True, False])
def test_a_clone_keeps_the_options_of_the_model(is_sequential):
    model = keras.Sequential([keras.Input((WIDTH,)), *dense(6)])
    model = model if is_sequential else keras.Model(model.inputs[0], model.outputs[0])
    options = {"recompute": True, "loss_splits": True, "micro_batch_size": 2}
    clone = keras.models.clone_model(ksb.prepare(model, **options))
    assert options.items() <= clone.get_config()["keras_syncbn"].items()
    clone.compile("sgd", "mse")
    with copied() as kinds:
        assert np.isfinite(clone.train_on_batch(X, X))
    assert "MatMul" in kinds()


def test_unknown_sizes_do_not_hide_the_activations(monkeypatch):
    sizes, choose = [], cuts.choose

    def noting(forward):
        sizes.extend(
            a.size for key, a in forward.activations.items() if key.deref().op.type == "Tanh"
        )
        return choose(forward)

    monkeypatch.setattr(cuts, "choose", noting)
    model = keras.Sequential([keras.Input((32, 32, WIDTH)), *dense(6), layers.Dense(1, "sigmoid")])
    ksb.prepare(model, recompute=True).compile("sgd", "binary_crossentropy")
    specs = tf.TensorSpec(model.input_shape), tf.TensorSpec(model.output_shape)
    with copied() as kinds:
        tf.function(model.train_step).get_concrete_function(specs)
    assert "Tanh" in kinds() and len(set(sizes)) == 1
