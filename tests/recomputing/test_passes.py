"""The backward pass is found by data flow, whatever the ops are named and wherever they run."""

import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.recomputed import copied

pytestmark = h.keras_3_only
DEPTH = 9


class Chain(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.stack = [keras.layers.Dense(8, "tanh") for _ in range(DEPTH)]

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return x


class OnTheHost(Chain):
    def call(self, x):
        with tf.device("CPU:0"):
            return super().call(x)


class ForceField(Chain):
    """Takes a gradient before most of its forward pass."""

    def call(self, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            energy = tf.sin(self.stack[0](x))
        return super().call(tape.gradient(energy, x))


class WithAddedLosses(Chain):
    def call(self, x):
        for layer in self.stack:
            x = layer(x)
            self.add_loss(tf.reduce_mean(x) / 100)
        return x


CASES = {
    "named gradient_tape": (lambda: Chain(name="gradient_tape"), 0),
    "named gradients": (lambda: Chain(name="gradients"), 0),
    "a device block": (OnTheHost, 0),
    "a device block on two replicas": (OnTheHost, 2),
    "an inner gradient": (ForceField, 0),
    "added losses": (WithAddedLosses, 0),
}


@pytest.mark.filterwarnings("ignore:Model .force_field.* saves little memory")
@pytest.mark.parametrize("case", CASES)
def test_each_replica_recomputes_its_own_activations(case):
    make, replicas = CASES[case]
    data, results = h.pieces([(6, 8)] * (replicas or 1)), []
    for recompute in (False, True):
        keras.utils.set_random_seed(0)
        with h.scope(replicas):
            model, optimizer = make(), h.SGD(1.0)
            model(tf.constant(data[0]))
            ksb.prepare(model, recompute=recompute)

        def loss(x, model=model):
            return tf.reduce_mean(model(x) ** 2) + sum(model.losses)

        with copied() as kinds:
            h.trainer(replicas, model, optimizer, loss=loss)(data)
        results.append(model.get_weights())
    h.assert_close(*results)
    assert DEPTH // 3 <= kinds().count("MatMul") / (replicas or 1) <= DEPTH + 1


def test_two_calls_before_one_gradient_are_one_forward_pass():
    model, (x,) = Chain(), h.pieces([(6, 8)])
    model(x)
    ksb.prepare(model, recompute=True)
    with copied() as kinds:
        h.trainer(0, model, h.SGD(), loss=lambda x: tf.reduce_mean(model(x) * model(2 * x)))([x])
    # Only the end of the second call is kept.
    assert kinds().count("MatMul") > DEPTH


@pytest.mark.parametrize("runs", [1, 3])
@pytest.mark.parametrize("communicates", [False, True])
def test_replicas_recompute_though_none_waits_after_its_backward_pass(communicates, runs):
    with h.scope(2):
        strategy, model = tf.distribute.get_strategy(), Chain()
        model(x := tf.constant(h.pieces([(6, 8)])[0]))
        ksb.prepare(model, recompute=True)

    def summed(value):
        context = tf.distribute.get_replica_context()
        return context.all_reduce("SUM", value) if communicates else value

    def gradients():
        inputs = summed(tf.identity(x))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(inputs) ** 2)
        return tape.gradient(loss, model.weights, summed(tf.ones(())))

    with copied() as kinds:
        try:
            raise MemoryError
        except MemoryError:  # This is where a program would turn to recomputing.
            tf.function(lambda: [strategy.run(gradients) for _ in range(runs)])()
    assert DEPTH // 2 < kinds().count("MatMul") / (2 * runs) <= DEPTH + 1
