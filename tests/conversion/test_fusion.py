"""`convert(model, fuse=True)` changes no result."""

import math
import pickle

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import models, reference
from tests.helpers.harness import keras

layers = keras.layers
erf = np.vectorize(math.erf)
# Each layer, and its function in NumPy.
ACTIVATIONS = {
    "relu": (layers.ReLU, lambda y: np.maximum(y, 0)),
    "capped": (lambda: layers.ReLU(1.5), lambda y: np.clip(y, 0, 1.5)),
    "leaky": (lambda: layers.LeakyReLU(0.25), lambda y: np.maximum(y, y / 4)),
    "swish": (lambda: layers.Activation("swish"), lambda y: y / (1 + np.exp(-y))),
    "gelu": (lambda: layers.Activation("gelu"), lambda y: y * (1 + erf(y / 2**0.5)) / 2),
}
if h.KERAS_3:
    ACTIVATIONS["hard swish"] = (
        lambda: layers.Activation("hard_swish"),
        lambda y: y * np.clip(y + 3, 0, 6) / 6,
    )


def block(activation=layers.ReLU, residual=False, shape=(3,), **options):
    inputs = keras.Input(shape)
    y = layers.BatchNormalization(**options)(inputs)
    return keras.Model(inputs, activation()(layers.Add()([inputs, y]) if residual else y))


def gradients(model, x, dy):
    @tf.function(autograph=False)
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            z = model(x, training=True)
        return z, *tape.gradient(z, [x, *model.trainable_weights[:2]], tf.constant(dy))

    return run(tf.constant(x))


# The larger input takes the compiled kernels.
@pytest.mark.slow
@pytest.mark.parametrize(("rows", "residual"), [(20, True), (6001, False), (6001, True)])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_matches_float64(name, rows, residual, fused):
    make, function = ACTIVATIONS[name]
    model = ksb.convert(block(make, residual), fuse=True)
    gamma, beta = np.array([0.5, 1.0, -2.0]), np.array([0.25, -1.0, 1.0])
    model.layers[1].set_weights([gamma, beta, np.zeros(3), np.ones(3)])
    x, dz = h.pieces([(rows, 3)] * 2, mean=-1.0)

    wide = x.astype("float64")
    y = reference.normalize(wide, dz, gamma, beta)[0] + residual * wide
    dy = dz * (function(y + 1e-7) - function(y - 1e-7)) / 2e-7
    _, dx, dgamma, dbeta = reference.normalize(wide, dy, gamma, beta)
    h.assert_close(gradients(model, x, dz), [function(y), dx + residual * dy, dgamma, dbeta])
    assert len(fused) == 1


@pytest.mark.parametrize(("batch", "residual"), [(32, False), (None, False), (None, True)])
def test_the_unfused_output_and_its_gradient_are_never_computed(batch, residual):
    model = ksb.convert(block(residual=residual, shape=(256, 3)), fuse=True)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x, training=True) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    traced = tf.function(step, autograph=False).get_concrete_function(
        tf.TensorSpec((batch, 256, 3))
    )
    kinds = [node.op for node in h.after_grappler(traced).node]
    # These take the moments, the activation's result, and the gradients.
    assert kinds.count("PartitionedCall") == 3 and "Relu" not in kinds


def network(shape=(5, 3), policy="float32", masked=False):
    """The second layer's output is also read by itself, and the third's is not activated."""
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    inputs = keras.Input(shape)
    x = layers.Masking()(inputs) if masked else inputs
    x = layers.Activation("swish")(layers.BatchNormalization(momentum=0.5)(x))
    y = layers.BatchNormalization(momentum=0.5)(layers.Dense(3)(x))
    z = layers.ReLU()(y + x)
    return keras.Model(inputs, layers.Add()([layers.BatchNormalization()(z), y]))


MODES = {
    "default": (2, {}),
    "synchronized": (2, {"synchronized": True, "weighting": "equal"}),
    "accumulated": (2, {"accumulated": True}),
    "call": (0, {"updates": "call", "renorm": True}),
    "virtual batches": (0, {"virtual_batch_size": 3}),
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_trains_as_without(mode, fused):
    replicas, options = MODES[mode]
    data = h.pieces([(4, 5, 3)] * 4)
    for x in data:
        x[1, 3:] = 0
    results = []
    for fuse in (False, True):
        with h.scope(replicas):
            model = ksb.convert(network(masked=True), fuse=fuse, **options)
            optimizer = h.SGD(1.0, gradient_accumulation_steps=2 if mode == "accumulated" else None)
        step = h.trainer(replicas, model, optimizer)
        step(data[:2]), step(data[2:])
        results.append(model.get_weights())
    h.assert_close(*results)
    assert len(fused) == 2 * max(replicas, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "jit", "tolerance"),
    [("mixed_float16", False, 2e-3), ("mixed_bfloat16", False, 2e-2), ("float32", True, 1e-5)],
)
def test_other_types_and_a_compiled_fit_train_as_without(policy, jit, tolerance, fused):
    (x,) = h.pieces([(40, 256, 3)])
    results = []
    for fuse in (False, True):
        model = ksb.convert(network(x.shape[1:], policy), fuse=fuse)
        model.compile(h.SGD(0.1), "mse", jit_compile=jit, loss_weights=[0.1])
        model.fit(x, np.sin(x), batch_size=32, shuffle=False, verbose=0)
        results.append(model.get_weights())
    h.assert_close(*results, tolerance)
    assert fused and np.abs(results[1][0] - 1).max() > 1e-3


def test_second_order_and_the_gradients_of_inner_outputs_are_kept(fused):
    (x,) = map(tf.constant, h.pieces([(6, 3)]))
    results = []
    for fuse in (False, True):
        model = ksb.convert(network((3,)), fuse=fuse)
        inner = [layer.output for layer in model.layers[1:]]
        reader = keras.Model(model.inputs[0], inner)

        @tf.function(autograph=False)
        def penalty(reader=reader):
            with tf.GradientTape() as outer:
                with tf.GradientTape() as tape:
                    outputs = reader(x, training=True)
                    loss = tf.reduce_sum(tf.sin(outputs[-1]))
                first = tape.gradient(loss, outputs)
                size = tf.reduce_sum(tf.square(first))
            weights = [w for w in reader.trainable_weights if not ksb.is_statistic(w)]
            return *outputs, *first, *outer.gradient(size, weights)

        results.append(penalty())
    h.assert_close(*results)
    assert len(fused) == 2


def test_forward_mode_takes_the_stock_activation():
    x, tangent = map(tf.constant, h.pieces([(6, 3)] * 2))

    @tf.function(autograph=False)
    def follow(model):
        with tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
            z = model(x, training=True)
        return accumulator.jvp(z)

    h.assert_close([follow(ksb.convert(block(), fuse=True))], [follow(block())])


@pytest.mark.parametrize("other", ["tanh", "softmax", "broadcast"])
def test_anything_else_is_left_as_it_is(other, fused):
    inputs = keras.Input((2, 3))
    y = layers.BatchNormalization()(inputs)
    if other == "broadcast":
        model = keras.Model(inputs, layers.ReLU()(y + inputs[:, :1]))
    else:
        model = keras.Model(inputs, layers.Activation(other)(y))
    x, dz = h.pieces([(4, 2, 3)] * 2)
    expected = gradients(model, x, dz)
    h.assert_close(gradients(ksb.convert(model, fuse=True), x, dz), expected)
    assert not fused


@models.register
class Unit(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm, self.activation = layers.BatchNormalization(), layers.ReLU(6.0)

    def call(self, x, training=None):
        return self.activation(x + self.norm(x, training=training))


def subclassed():
    model = Unit()
    model(tf.ones((1, 3)))
    return model


def sequential():
    return keras.Sequential([keras.Input((3,)), layers.BatchNormalization(), layers.LeakyReLU()])


@pytest.mark.parametrize("make", [block, sequential, subclassed])
def test_saving_keeps_it_and_revert_undoes_it(make, tmp_path, fused):
    x, dz = h.pieces([(4, 3)] * 2)
    stock, model = make(), make()
    classes, expected = list(map(type, model.layers)), gradients(stock, x, dz)
    ksb.convert(ksb.convert(model), fuse=True).save(tmp_path / "model.keras")
    for copy in (
        keras.models.load_model(tmp_path / "model.keras"),
        pickle.loads(pickle.dumps(model)),
    ):
        h.assert_close(gradients(copy, x, dz), expected)
    assert len(fused) == 2

    stock.save_weights(str(tmp_path / "stock.weights.h5"))
    model.load_weights(str(tmp_path / "stock.weights.h5"))
    model.save_weights(str(tmp_path / "fused.weights.h5"))
    (twin := make()).load_weights(str(tmp_path / "fused.weights.h5"))
    h.assert_close(twin.get_weights(), stock.get_weights(), 0)
    assert list(map(type, ksb.revert(model).layers)) == classes
    assert "keras_syncbn" not in model.to_json()
