"""`recompute=True` changes no result, and keeps fewer activations."""

import functools
import pickle

import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.models import Norm
from tests.helpers.recomputed import Blocks, X, copied, train, unet

layers = keras.layers


class Stateful(layers.Layer):
    """Counts its calls, and adds a loss and a metric."""

    def build(self, input_shape):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)
        self.level = keras.metrics.Mean(name="level")

    def call(self, x, training=None):
        if training:
            self.calls.assign_add(1)
        self.add_loss(tf.reduce_mean(x**2))
        self.level.update_state(x)
        return x * (1 + self.calls / 10)


class Masked(layers.Layer):
    def compute_mask(self, inputs, mask=None):
        return inputs[..., 0] > 0

    def call(self, x):
        return x + 0


class Penalized(keras.Model):
    def train_step(self, data):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(data[0])
                loss = self.compute_loss(*data, predicted := self(data[0], training=True))
            loss += 100 * tf.reduce_sum(inner.gradient(loss, data[0]) ** 2)
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(outer.gradient(loss, weights), weights))
        return self.compute_metrics(*data, predicted, None)


def shared_and_frozen():
    shared = Norm()
    return [
        shared,
        layers.Dense(8, "tanh", trainable=False),
        shared,
        Masked(),
        Norm(),
        Norm(trainable=False),
    ]


def with_state():
    # Keras 2 cannot trace its own spectral normalization.
    normalized = layers.SpectralNormalization(layers.Dense(8)) if h.KERAS_3 else layers.Dense(8)
    return [layers.Dropout(0.3), layers.GaussianNoise(0.1), Stateful(), normalized]


# The model, and what else `train` gets.
CASES = {
    "shared, frozen and masked": (lambda: unet(shared_and_frozen), {"fuse": False}),
    "dropout and other state": (lambda: unet(with_state), {}),
    "subclassed": (Blocks, {"updates": "call", "renorm": True}),
    "unknown sizes": (lambda: unet(size=None), {"virtual_batch_size": 3}),
    "a gradient penalty in an own step": (lambda: unet(cls=Penalized), {}),
    # Under XLA, no seed fixes the dropout of Keras 2.
    "XLA": (lambda: unet(lambda: [layers.Dropout(0.3)] * h.KERAS_3), {"jit": True}),
    "two replicas": (unet, {"replicas": 2, "accumulated": True, "steps": 2}),
    "XLA on two replicas": (unet, {"replicas": 2, "jit": True}),
    # oneDNN may merge a bias into a convolution or its copy alone, which then rounds differently.
    "mixed precision": (lambda: unet(biases=False), {"policy": "mixed_bfloat16"}),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.filterwarnings("ignore:Model .penalized.* has `recompute=True`, but saves little")
@pytest.mark.parametrize("case", CASES)
def test_fit_gives_the_same_variables_and_logs(case):
    make, options = CASES[case][0], dict(CASES[case][1])
    replicas = options.pop("replicas", 0)
    keras.mixed_precision.set_global_policy(options.pop("policy", "float32"))
    with copied() as kinds:
        results = [
            train(make, recompute, h.scope(replicas), **options) for recompute in (True, False)
        ]
    h.assert_close(*results)
    assert {"Conv2D", "BatchMatMulV2", "MatMul"} & set(kinds()) and not any(
        "Collective" in kind for kind in kinds()
    )


def chain(depth):
    stack = [
        layer
        for _ in range(depth)
        for layer in (layers.Dense(64, use_bias=False), Norm(), layers.ReLU())
    ]
    return keras.Sequential([keras.Input((64,)), *stack])


def gradient_step(model, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(model(x, training=True)))
    return tape.gradient(loss, model.trainable_weights)


def test_the_backward_pass_reads_few_activations_and_takes_no_moments_again():
    def inspect(recompute):
        step = tf.function(
            functools.partial(gradient_step, ksb.prepare(chain(36), recompute=recompute))
        )
        graph = h.after_grappler(step.get_concrete_function(tf.TensorSpec((4096, 64))))
        calls = [node for node in graph.node if node.op == "PartitionedCall"]
        moments = [node for node in calls if "_forward_" in node.attr["f"].func.name]
        return len(moments), sum(
            "again" in node.name and node.op == "MatMul" for node in graph.node
        )

    assert inspect(False) == (36, 0)
    moments, repeated = inspect(True)
    assert moments == 36 and 18 < repeated < 36


def test_a_traced_gradient_can_be_differentiated_again():
    results, x = [], tf.constant(X[:, 0].reshape(-1, 3))
    for recompute in (False, True):
        keras.utils.set_random_seed(0)
        model = Blocks()
        model(x)
        first = tf.function(
            functools.partial(gradient_step, ksb.prepare(model, recompute=recompute))
        )
        with tf.GradientTape() as tape:
            penalty = tf.reduce_sum(first(x)[0] ** 2)
        results.append(
            tape.gradient(penalty, [w for w in model.trainable_weights if not ksb.is_statistic(w)])
        )
    h.assert_close(*results)


@pytest.mark.parametrize("make", [unet, Blocks])
def test_saving_keeps_it_and_revert_undoes_it(make, tmp_path):
    def recomputes(model):
        with copied() as kinds:
            tf.function(functools.partial(gradient_step, model)).get_concrete_function(X)
        return bool(kinds())

    model, stock = make(), make()
    model(X), stock(X)
    ksb.convert(model, recompute=True).save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    stock.load_weights(tmp_path / "model.weights.h5")
    h.assert_close([stock(X)], [model(X)], 1e-6)
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert recomputes(loaded) and recomputes(
        ksb.convert(pickle.loads(pickle.dumps(model)), fuse=True)
    )
    assert not recomputes(ksb.convert(loaded, recompute=False))
    assert not recomputes(ksb.revert(model)) and type(model) is type(stock)


@pytest.mark.parametrize(
    ("wrap", "cause"), [(lambda call: call, "too few"), (tf.function, "whole step in one")]
)
def test_it_warns_once_if_nothing_is_recomputed(wrap, cause):
    stack = [keras.Input((3,)), layers.Dense(1, use_bias=False), layers.Lambda(tf.sin)]
    model = ksb.prepare(keras.Sequential(stack), recompute=True)
    call = wrap(lambda x: model(x, training=True))
    with pytest.warns(ksb.SyncBNWarning, match=cause) as caught:
        for rows in (2, 3):
            h.trainer(0, model, h.SGD(), loss=call)([X[:rows, 0, 0]])
    assert sum(warning.category is ksb.SyncBNWarning for warning in caught) == 1
