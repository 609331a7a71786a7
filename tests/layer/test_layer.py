"""Outputs and gradients of one replica, and the layer as a Keras citizen."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._kernels import dispatch, summation
from keras_syncbn._kernels.passes import SumMethod
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras
from tests.helpers.one_layer import BETA, GAMMA, differentiate, flatten, make


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["OPS", "XLA_CPU", "XLA_GPU"])
@pytest.mark.parametrize(
    ("axis", "policy", "masked", "tolerance"),
    [
        (-1, "float32", False, 1e-5),
        (1, "float32", True, 1e-5),
        (1, "float64", False, 1e-10),
        (-1, "mixed_float16", True, 2e-3),
        (-1, "mixed_bfloat16", False, 2**-8),  # one rounding of the output to 8 bits
    ],
)
def test_every_engine_matches_the_reference(monkeypatch, engine, axis, policy, masked, tolerance):
    monkeypatch.setattr(dispatch, "choose", lambda *_: getattr(dispatch, engine))
    shape, dtype = (11, 3, 4, 3), policy.removeprefix("mixed_")
    x, dy = h.pieces([shape] * 2, dtype, mean=-2.0)
    mask = np.arange(132).reshape(np.delete(shape, axis)) % 3 > 0 if masked else None
    actual = differentiate(make(shape, axis=axis, dtype=policy), *map(tf.constant, (x, dy)), mask)
    assert actual[0].dtype == actual[1].dtype == dtype
    weights = mask.ravel() if masked else None
    rows = reference.rows(x, axis), reference.rows(dy, axis)
    h.assert_close(
        flatten(actual, axis), reference.normalize(*rows, GAMMA, BETA, weights), tolerance
    )


def test_flat_rows_are_right_whether_their_number_is_compiled_or_not():
    layer = keras.Sequential([keras.Input((128,)), ksb.BatchNormReplica()]).layers[0]
    spec = tf.TensorSpec((None, 128))
    function = tf.function(lambda x, dy: differentiate(layer, x, dy), input_signature=[spec] * 2)
    for batch in (513, 512, 0):
        x, dy = h.pieces([(batch, 128)] * 2)
        found = function(x, dy)
        if batch:
            h.assert_close(flatten(found), reference.normalize(x, dy, 1, 0))
    kinds = {op.type for op in function.get_concrete_function().graph.get_operations()}
    assert "StatelessIf" in kinds and found[0].shape == (0, 128)


def test_one_trace_serves_round_odd_and_empty_batches():
    layer = make((None, 256, 3))
    spec = tf.TensorSpec((None, 256, 3))
    function = tf.function(lambda x, dy: differentiate(layer, x, dy), input_signature=[spec] * 2)
    for batch in (64, 65, 1):
        x, dy = h.pieces([(batch, 256, 3)] * 2, mean=1e4)
        dy -= 10_002
        expected = reference.normalize(reference.rows(x), reference.rows(dy), GAMMA, BETA)
        h.assert_close(flatten(function(x, dy))[:3], expected[:3], 2e-5)
    empty = tf.zeros((0, 256, 3))
    h.assert_close(function(empty, empty), [empty, empty, np.zeros(3), np.zeros(3)], 0)


@pytest.mark.parametrize(
    ("spec", "shapes", "compiled"),
    [
        ((None, 8, 8, 16), [(n, 8, 8, 16) for n in (32, 31)], True),
        ((None, 64, 16), [(3, 64, 16)], True),
        ((None, 16, 64), [(250, 16, 64)], False),
        ((None, 1024), [(n, 1024) for n in (8, 257)], False),
        ((None, 1024), [(n, 1024) for n in (100, 256)], True),
        ((4, None, 64), [(4, n, 64) for n in (128, 129)], False),
    ],
)
def test_images_sequences_and_usual_batches_are_compiled_but_not_points_or_tokens(
    monkeypatch, spec, shapes, compiled
):
    # An engine that doubles the gradient of beta shows which calls it served.
    def doubled(terms, *inputs):
        return [2 * total for total in summation.one_by_one(terms, *inputs)]

    monkeypatch.setattr(
        dispatch, "XLA_CPU", dispatch.KernelRunner(SumMethod(True, doubled), jit=True)
    )
    layer = h.built_layer(spec)
    function = tf.function(
        lambda x: differentiate(layer, x, tf.ones_like(x))[3], input_signature=[tf.TensorSpec(spec)]
    )
    for shape in shapes:
        rows = np.prod(shape[:-1])
        assert function(tf.zeros(shape))[0] == rows * (2 if compiled else 1)


@pytest.mark.parametrize("square_first", [False, True])
def test_nan_under_the_mask_reaches_no_gradient(square_first):
    layer, (x,) = make((None, 3)), h.pieces([(6, 3)])
    mask = np.array([True, False, True, True, False, True])
    x[1], x[4] = np.nan, np.inf
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True, mask=mask)
        loss = (
            tf.where(mask[:, None], y**2, 0) if square_first else tf.where(mask[:, None], y, 0) ** 2
        )
    dx, dgamma, dbeta = tape.gradient(loss, [x, layer.gamma, layer.beta])
    kept = reference.rows(x, mask=mask)
    dy = 2 * reference.normalize(kept, kept, GAMMA, BETA)[0]
    h.assert_close((y[mask], dx[mask], dgamma, dbeta), reference.normalize(kept, dy, GAMMA, BETA))
    assert not dx[~mask].numpy().any()


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("mask", [None, np.array([True, True, False, True, True])])
def test_a_gradient_penalty_has_the_right_gradient(wrap, mask):
    layer, (x,) = make((None, 3), dtype="float64"), h.pieces([(5, 3)], "float64")

    def penalty(x, gamma=GAMMA, beta=BETA):
        y = reference.normalize(x, x, gamma, beta, mask)[0]
        return sum((g**2).sum() for g in reference.normalize(x, np.cos(y), gamma, beta, mask)[1:])

    @wrap
    def gradients(x):
        sources = [x, layer.gamma, layer.beta]
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.sin(
                    layer(x, training=True, mask=None if mask is None else tf.constant(mask))
                )
            loss = tf.add_n([tf.reduce_sum(g**2) for g in inner.gradient(y, sources)])
        return outer.gradient(loss, sources)

    expected = [
        reference.slope(penalty, x),
        reference.slope(lambda gamma: penalty(x, gamma=gamma), GAMMA),
        reference.slope(lambda beta: penalty(x, beta=beta), BETA),
    ]
    h.assert_close(gradients(tf.constant(x)), expected, 1e-7)


@pytest.mark.parametrize(("rows", "known"), [(5, True), (8192, True), (8192, False)])
def test_persistent_and_outer_tapes_around_a_traced_layer(rows, known):
    layer, optimizer = make((None, 3), dtype="float64"), h.SGD(0.0)
    x, dy = h.pieces([(rows, 3)] * 2, "float64")
    spec = tf.TensorSpec((rows if known else None, 3), tf.float64)
    traced = tf.function(
        lambda x: layer(x, training=True, mask=None if known else x[:, 0] < 99), [spec]
    )
    watched, variables = tf.constant(x), layer.trainable_weights
    with tf.GradientTape() as outer:
        with tf.GradientTape(persistent=True) as inner:
            inner.watch(watched)
            y = traced(watched)
        penalty = inner.gradient(y, watched, tf.constant(dy)) ** 2
    expected = reference.slope(lambda g: (reference.normalize(x, dy, g, BETA)[1] ** 2).sum(), GAMMA)
    of_penalty = outer.gradient(penalty, variables)
    h.assert_close(of_penalty[:1], [expected], 1e-7)
    of_output = inner.gradient(y, variables, tf.constant(dy))
    h.assert_close(of_output[:2], reference.normalize(x, dy, GAMMA, BETA)[2:], 1e-10)
    for gradients in (of_penalty, of_output):
        layer.moving_mean.assign(np.zeros(3))
        optimizer.apply_gradients(zip(gradients, variables))
        h.assert_statistics(layer, reference.moments([x]))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("batch", "axis"), [(6, -1), (7, 1), (2, -1)])
def test_virtual_batches_are_normalized_alone(batch, axis, dynamic):
    shape = (batch, 3, 3)
    layer = make(shape, axis=axis, virtual_batch_size=3)
    x, dy = h.pieces([shape] * 2)
    x += np.arange(batch)[:, None, None]
    spec = tf.TensorSpec((None, 3, 3) if dynamic else shape)
    function = tf.function(lambda x, dy: differentiate(layer, x, dy), input_signature=[spec] * 2)
    parts = [
        reference.normalize(*(reference.rows(v[i : i + 3], axis) for v in (x, dy)), GAMMA, BETA)
        for i in range(0, batch, 3)
    ]
    y, dx, dgamma, dbeta = zip(*parts)
    expected = np.concatenate(y), np.concatenate(dx), sum(dgamma), sum(dbeta)
    h.assert_close(flatten(function(x, dy), axis), expected)


def test_virtual_batches_leave_the_statistics_whole():
    layer, optimizer = h.setup(2, (None, 2, 3), virtual_batch_size=2)
    data = h.pieces([(5, 2, 3), (0, 2, 3)])
    masks = [np.array([True, False, False, False, True]), np.zeros(0, bool)]
    h.trainer(2, layer, optimizer)(list(zip(data, masks)))
    h.assert_statistics(layer, reference.moments(data, masks=masks))


@pytest.mark.parametrize(("center", "scale"), [(False, True), (True, False), (False, False)])
def test_without_gamma_or_beta(center, scale):
    layer, optimizer = h.setup(0, (None, 3), center=center, scale=scale)
    (x,) = h.pieces([(5, 3)])
    h.assert_close([layer(x, training=True)], [reference.normalize(x, x, 1, 0)[0]])
    h.trainer(0, layer, optimizer)([x])
    h.assert_statistics(layer, reference.moments([x]))
    assert len(layer.weights) == 3 + center + scale


@pytest.mark.parametrize("axis", [1, -1])
def test_inference_equals_the_stock_layer(axis):
    (x,) = h.pieces([(1, 3, 2, 3)])
    stock = make(x.shape, cls=keras.layers.BatchNormalization, axis=axis)
    h.assert_close([make(x.shape, axis=axis)(x)], [stock(x)], 1e-6)


def test_a_forward_pass_changes_only_the_statistics():
    layer, (x,) = make((None, 3), momentum=0.5), h.pieces([(4, 3)])
    gamma, beta, *statistics, carrier = layer.get_weights()
    layer(x, training=True)
    expected = [gamma, beta, *reference.moving([x], 0.5, *statistics), carrier]
    h.assert_close(layer.get_weights(), expected)


def test_a_tensor_can_choose_the_mode():
    layer, (x,) = make((None, 3)), h.pieces([(4, 3)])
    function = tf.function(lambda flag: layer(x, training=flag))
    for flag in (True, False):
        h.assert_close([function(tf.constant(flag))], [layer(x, training=flag)])


@pytest.mark.parametrize("born_frozen", [False, True])
def test_freeze_and_thaw(born_frozen):
    model = keras.Sequential([keras.Input((3,)), h.dense_model(trainable=not born_frozen)])
    layer, (x,) = model.layers[0].layers[0], h.pieces([(8, 3)])
    assert isinstance(layer, keras.layers.BatchNormalization)
    for trainable, expected in ((False, (0.0, 1.0)), (True, reference.moving([x], 0.5))):
        layer.trainable = trainable
        before, same_as_inference = (
            layer.get_weights(),
            np.array_equal(layer(x), layer(x, training=True)),
        )
        layer.set_weights(before)
        assert same_as_inference != trainable
        model.compile(h.SGD(), "mse")
        model.fit(x, x[:, :2], verbose=0)
        h.assert_statistics(layer, expected)


def test_an_inference_call_trains_gamma_but_not_the_statistics():
    base = h.dense_model()
    h.trainer(0, base, h.SGD(0.1), loss=lambda x: base(x, training=False))(h.pieces([(8, 3)]))
    h.assert_statistics(base.layers[0], (0.0, 1.0), 0)
    assert (base.layers[0].gamma.numpy() != 1).all()


def test_statistics_update_with_gamma_and_beta_left_out():
    layer, data = h.built_layer((None, 3)), h.pieces([(8, 3)])
    optimizer = h.SGD(1.0)
    h.trainer(0, layer, optimizer, edit=lambda pairs: pairs[2:])(data)
    h.assert_statistics(layer, reference.moments(data))
    assert (layer.gamma.numpy() == 1).all()


def test_an_ema_teacher_can_average_all_weights():
    student, teacher = make((None, 3)), h.built_layer((None, 3))
    before = teacher.get_weights()

    @tf.function
    def average():
        for mine, theirs in zip(teacher.weights, student.weights):
            mine.assign(0.5 * mine + 0.5 * theirs)

    average()
    expected = [(a + b) / 2 for a, b in zip(before, student.get_weights())]
    h.assert_close(teacher.get_weights(), expected)


def test_config_regularizers_and_constraints():
    options = {"momentum": 0.5, "synchronized": True, "group_size": 1, "weighting": "equal"}
    options |= {"unbiased": False, "gamma_regularizer": keras.regularizers.L2(0.5)}
    layer = ksb.BatchNormReplica(beta_constraint=keras.constraints.NonNeg(), **options)
    twin = ksb.BatchNormReplica.from_config(layer.get_config())
    assert twin.get_config() == layer.get_config()
    assert (twin.group_size, twin.weighting, twin.unbiased) == (1, "equal", False)
    twin.build((None, 3))
    assert float(sum(twin.losses)) == 1.5
    h.trainer(0, twin, h.SGD(1.0))(h.pieces([(4, 3)]))
    assert not twin.beta.numpy().any()


def test_a_subclassed_model_is_built_by_fit():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm = ksb.BatchNormReplica(momentum=0.0, name="loop_body_clip_by_value")

        def call(self, x, training=None):
            return self.norm(x, training=training)

    with h.scope(2):
        model = Net()
        model.compile(h.SGD(), "mse")
    x = np.concatenate(h.pieces([(4, 3)] * 2))
    model.fit(x, x, batch_size=8, verbose=0)
    h.assert_statistics(model.norm, reference.moments([x]))
