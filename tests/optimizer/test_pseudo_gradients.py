"""What a user's step may do to all gradients, and what it may not."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras
from tests.helpers.loops import adaptive_clip
from tests.helpers.optimizers import fit_loss, weights

HARMLESS = {
    "global norm": lambda gs, vs: tf.clip_by_global_norm(gs, 0.1)[0],
    "norm": lambda gs, vs: [tf.clip_by_norm(g, 0.01) for g in gs],
    "value": lambda gs, vs: [tf.clip_by_value(g, -1e-3, 1e-3) for g in gs],
    "adaptive": lambda gs, vs: list(map(adaptive_clip, gs, vs)),
    "unit norm": lambda gs, vs: [g / tf.linalg.global_norm(gs) for g in gs],
    "guarded": lambda gs, vs: [
        tf.where(tf.math.is_finite(g), g, 0.0) for g in tf.clip_by_global_norm(gs, 0.1)[0]
    ],
    "doubled": lambda gs, vs: [2 * g for g in gs],
    "times 100": lambda gs, vs: [100 * g for g in gs],
    "negated": lambda gs, vs: [-g for g in gs],
    "L1 and L2": lambda gs, vs: [g + 0.1 * tf.sign(v) + 0.2 * v for g, v in zip(gs, vs)],
}
HARMFUL = {
    "noise": lambda g: g + tf.random.stateless_normal(g.shape, (1, 2), stddev=1e-6),
    "centralization": lambda g: g - tf.reduce_mean(g, 0) if g.shape.rank > 1 else g,
    "centering": lambda g: g - tf.reduce_mean(g, -1, keepdims=True),
    "sign": tf.sign,
}
ZEROING = {
    "float16": lambda g: tf.cast(tf.cast(g, tf.float16), g.dtype),
    "threshold": lambda g: tf.where(tf.abs(g) > 1e-6, g, 0.0),
}


def editing(change):
    def edit(pairs):
        gradients, variables = zip(*pairs)
        return list(zip(change(gradients, list(map(tf.convert_to_tensor, variables))), variables))

    return edit


@pytest.mark.parametrize(
    ("change", "mode"), [*((name, "eager") for name in HARMLESS), ("guarded", "xla")]
)
def test_harmless_changes_give_the_stock_weights(change, mode):
    def moves(model, optimizer, mode):
        before = weights(model)
        train = h.trainer(0, model, optimizer, mode, fit_loss(model, 8), editing(HARMLESS[change]))
        for x in data:
            train([x])
        return [new - old for new, old in zip(weights(model), before)]

    def stock_moves(rate):
        stock = h.dense_model(keras.layers.BatchNormalization)
        return moves(stock, keras.optimizers.SGD(rate), "eager")

    data, model = h.pieces([(8, 3)] * 2), h.dense_model()
    # However hard the change clips, this rate moves a weight by 10,000 times the tolerance.
    rate = 1e-4 / max(np.abs(move).max() for move in stock_moves(1e-3)).item()
    h.assert_close(moves(model, h.SGD(rate), mode), stock_moves(rate))
    expected = reference.moving(data[1:], 0.5, *reference.moving(data[:1], 0.5))
    h.assert_statistics(model.layers[0], expected)


@pytest.mark.parametrize("mean", [0, 1e4])
def test_replicas_may_clip_by_different_factors(mean):
    layer, optimizer = h.setup(2, (None, 3))
    data = h.pieces([(3, 3), (50, 3)], mean=mean)
    clip = editing(lambda gs, _: tf.clip_by_global_norm(gs, 1e-3)[0])
    h.trainer(2, layer, optimizer, edit=clip)(data)
    h.assert_statistics(layer, reference.moments(data))


def test_they_vanish_from_a_norm():
    model, (x,) = h.dense_model(), h.pieces([(4096, 3)], mean=100)
    with tf.GradientTape() as tape:
        loss = 1e-3 * fit_loss(model, 4096)(x)
    pairs = list(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))
    true = tf.linalg.global_norm([g for g, v in pairs if not ksb.is_statistic(v)])
    assert tf.linalg.global_norm([g for g, _ in pairs]) == true > 0


@pytest.mark.parametrize(
    ("sizes", "change"),
    [((2, 5), "global norm"), ((2, 5), "L1 and L2"), ((2, 2, 3), "negated"), ((1,) * 40, None)],
)
def test_several_calls_in_a_step(sizes, change):
    layer, data = h.built_layer((None, 3)), h.pieces([(n, 3) for n in sizes])

    def loss(parts):
        return sum(tf.reduce_sum(tf.sin(layer(x, training=True))) for x in parts)

    h.trainer(0, layer, h.SGD(0.0), "eager", loss, change and editing(HARMLESS[change]))([data])
    h.assert_statistics(layer, reference.moments(data))


def test_two_equal_calls_are_not_one_doubled_call():
    layer, (x,) = h.built_layer((None, 3)), h.pieces([(3, 3)])

    def loss(x):
        return layer(x, training=True) + layer(x, training=True)

    h.trainer(0, layer, h.SGD(0.0), "eager", loss)([x])
    h.assert_statistics(layer, reference.moments([x, x]))


@pytest.mark.parametrize("size", [1e-9, 1e-4])
def test_tiny_values_raise_no_false_alarm(size):
    layer, (x,) = h.built_layer((None, 3)), h.pieces([(8, 3)])
    x = (x - x.mean(0)) * np.float32(1e-3) + np.float32(size)
    shrink = editing(lambda gs, _: [g * 2.0**-24 for g in gs])
    h.trainer(0, layer, h.SGD(0.0), "eager", edit=shrink)([x])
    mean, variance = reference.moments([x])
    h.assert_close([layer.moving_mean.numpy() * 1e3], [mean * 1e3])
    np.testing.assert_allclose(layer.moving_variance.numpy(), variance, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "mode", "channels"),
    [
        *((name, "eager", 3) for name in HARMFUL),
        *((name, "eager", 1) for name in ("noise", "centralization", "sign")),
        ("noise", "graph", 3),
    ],
)
def test_other_changes_are_refused(change, mode, channels):
    layer, data = h.built_layer((None, channels)), h.pieces([(8, channels)])
    edit = editing(lambda gs, _: list(map(HARMFUL[change], gs)))
    before = layer.get_weights()
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="is_statistic"):
        h.trainer(0, layer, h.SGD(1.0), mode, edit=edit)(data)
    h.assert_close(layer.get_weights(), before, 0)


def compiled_model_that_applies(change):
    class Changing(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*data, self(data[0], training=True))
            gradients = map(change, tape.gradient(loss, self.trainable_weights))
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights))
            return {"loss": loss}

    model = ksb.wrap_model(Changing([keras.Input((3,)), ksb.BatchNormReplica()]))
    model.compile("sgd", "mse", jit_compile=True)
    return model


def test_under_xla_the_statistics_stay_and_fit_raises():
    model, (x,), ended = compiled_model_that_applies(tf.sign), h.pieces([(8, 3)]), []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ended.append(True))
    with pytest.raises(ValueError, match="is_statistic"):
        model.fit(x, x, epochs=2, verbose=0, callbacks=[watch])
    assert not ended
    h.assert_statistics(model.layers[0], (0.0, 1.0), 0)


@pytest.mark.parametrize(
    ("change", "mode", "replicas"),
    [("float16", "eager", 0), ("threshold", "eager", 2), ("float16", "graph", 2)],
)
def test_compression_that_leaves_zeros_counts_all_the_same(change, mode, replicas):
    layer, optimizer = h.setup(replicas, (None, 3), momentum=0.5)
    edit = editing(lambda gs, _: list(map(ZEROING[change], gs)))
    train, expected = h.trainer(replicas, layer, optimizer, mode, edit=edit), (0.0, 1.0)
    for seed in range(3):
        train(data := h.pieces([(8, 3)] * max(replicas, 1), seed=seed))
        expected = reference.moving(data, 0.5, *expected)
    h.assert_statistics(layer, expected)


def test_zeros_count_under_xla_too():
    model, (x,) = compiled_model_that_applies(ZEROING["threshold"]), h.pieces([(8, 3)])
    model.fit(x, x, verbose=0)
    h.assert_statistics(model.layers[0], reference.moving([x], 0.99))


def test_a_plain_step_can_be_compiled_after_it_was_traced():
    (layer, optimizer), (x,) = h.setup(0, (None, 3)), h.pieces([(8, 3)])
    traced = h.trainer(0, layer, optimizer).function.get_concrete_function(x)
    tf.function(lambda x: traced(x), jit_compile=True, autograph=False)(x)  # XLA cannot print.
    h.assert_statistics(layer, reference.moments([x]))


def test_a_branch_that_is_not_taken_moves_nothing():
    layer, (x,) = h.built_layer((None, 3)), h.pieces([(8, 3)])

    def loss(data):
        x, taken = data
        return tf.reduce_sum(tf.sin(tf.cond(taken, lambda: layer(x, training=True), lambda: x)))

    train = h.trainer(0, layer, h.SGD(0.0), loss=loss)
    for taken in (True, False):
        train([(x, taken)])
    h.assert_statistics(layer, reference.moments([x]))


@pytest.mark.parametrize(("mode", "traced"), [("eager", False), ("eager", True), ("graph", False)])
def test_forward_mode_differentiation(mode, traced):
    layer, (x, tangent) = h.built_layer((None, 3)), h.pieces([(5, 3)] * 2)

    def push(data):
        with tf.autodiff.ForwardAccumulator(*data) as accumulator:
            y = (tf.function(layer.__call__) if traced else layer)(data[0], training=True)
        return accumulator.jvp(y)

    ahead, behind = (
        reference.normalize(x + s * tangent.astype(float), x, 1, 0)[0] for s in (1e-5, -1e-5)
    )
    h.assert_close(h.runner(0, push, mode)([(x, tangent)]), [(ahead - behind) / 2e-5])
