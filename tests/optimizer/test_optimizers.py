"""One update of a wrapped optimizer equals its base's step on the one big batch."""

import importlib.util

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras
from tests.helpers.optimizers import Handmade, fit_loss, step_on_pieces, weights

O = keras.optimizers  # noqa: E741


def _built_in(module, base):
    skipped = ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
    found = {name: getattr(module, name) for name in dir(module) if name not in skipped}
    return {n: c for n, c in found.items() if isinstance(c, type) and issubclass(c, base)}


def _case(cls, **options):
    return lambda wrap, model: wrap(cls)(**options)


def _keras_multi(wrap, model):
    inner = O.Adam(0.01), O.SGD(0.1, momentum=0.5)
    return wrap(O.MultiOptimizer)(lambda variable: inner[len(variable.shape) == 1])


SCHEDULE = O.schedules.ExponentialDecay(0.2, 1, 0.5)
CASES = {name: _case(cls) for name, cls in _built_in(O, O.Optimizer).items()}
CASES |= {
    "handmade": _case(Handmade),
    "schedule": _case(O.SGD, learning_rate=SCHEDULE, momentum=0.9),
    "decay": _case(O.AdamW, learning_rate=0.01, weight_decay=5.0),
    "global_clipnorm": _case(O.SGD, learning_rate=0.5, global_clipnorm=0.1),
    "clipnorm": _case(O.SGD, learning_rate=0.5, clipnorm=0.05),
    "clipvalue": _case(O.SGD, learning_rate=0.5, clipvalue=0.02),
    "ema": _case(O.SGD, learning_rate=0.1, use_ema=True, ema_momentum=0.5),
}
if h.KERAS_3 and tuple(map(int, keras.__version__.split(".")[:2])) < (3, 12):
    CASES.pop("Muon", None)  # Keras's own fails on TensorFlow.
if hasattr(O, "MultiOptimizer"):
    CASES["multi"] = _keras_multi
if not h.KERAS_3:
    CASES |= {f"legacy {n}": _case(c) for n, c in _built_in(O.legacy, O.legacy.Optimizer).items()}
    CASES["legacy clipped"] = _case(O.legacy.SGD, learning_rate=SCHEDULE, global_clipnorm=0.1)
if importlib.util.find_spec("tensorflow_addons"):
    from tensorflow_addons import optimizers as addons

    CASES |= {
        "addons AdamW": _case(addons.AdamW, weight_decay=0.1),
        "addons SGDW": _case(addons.SGDW, weight_decay=0.1, learning_rate=0.1),
        "addons LAMB": _case(addons.LAMB),
        "addons RectifiedAdam": _case(addons.RectifiedAdam),
        "addons Lookahead": lambda wrap, _: wrap(addons.Lookahead)(O.legacy.SGD(0.1), 2),
        "addons MovingAverage": lambda wrap, _: wrap(addons.MovingAverage)(O.legacy.SGD(0.1)),
        "addons multi": lambda wrap, model: wrap(addons.MultiOptimizer)(
            [(O.legacy.Adam(0.01), model.layers[:2]), (O.SGD(0.1), model.layers[2])]
        ),
    }


def check_case(case, replicas, steps, mode="graph", **options):
    stock = h.dense_model(keras.layers.BatchNormalization)
    stock_optimizer = CASES[case](lambda cls: cls, stock)

    def wrap(cls):
        wrapped = ksb.wrap_optimizer(cls)
        return lambda *a, **k: wrapped(*a, gradient_accumulation_steps=steps, **options, **k)

    with h.scope(replicas):
        model = h.dense_model()
        optimizer = CASES[case](wrap, model)
    width = replicas or 1
    rows = 4 * width * (steps if options.get("accumulation_reduction") == "sum" else 1)
    # These optimizers do more in `build` than make slots, so the traced step has to build them.
    lazily = any(name in case for name in ("Nadam", "multi", "Lookahead", "Moving", "ema"))
    train = h.trainer(replicas, model, optimizer, mode, fit_loss(model, rows), lazily=lazily)
    expected = (0.0, 1.0)
    for update in range(2):
        data = h.pieces([(4, 3)] * width * steps, seed=update)
        for start in range(0, len(data), width):
            train(data[start : start + width])
        step_on_pieces(stock, stock_optimizer, data)
        expected = reference.moving(data, 0.5, *expected)
    if case == "ema":
        optimizer.finalize_variable_values(model.trainable_weights)
        stock_optimizer.finalize_variable_values(stock.trainable_weights)
    h.assert_close(weights(model), weights(stock))
    h.assert_statistics(model.layers[0], expected)
    assert int(optimizer.iterations.numpy()) == 2
    return optimizer, stock_optimizer


@pytest.mark.parametrize("case", CASES)
def test_every_optimizer_accumulates_over_replicas(case):
    if case == "Nadam" and not h.KERAS_3:
        # It counts steps in Python, so its own result changes when it is traced.
        check_case(case, 0, 2, "eager")
    else:
        check_case(case, 2, 2)


@pytest.mark.parametrize("case", [c for c in CASES if c == "Adam" or c.endswith(("multi", "ema"))])
def test_without_accumulation_the_state_is_the_stock_state(case):
    optimizer, stock = check_case(case, 2, 1)

    def sizes(o):
        return [tuple(v.shape) for v in (o.variables() if callable(o.variables) else o.variables)]

    assert sizes(optimizer) == sizes(stock)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replicas", "mode", "options"),
    [
        (0, "eager", {}),
        (0, "graph", {"accumulation_reduction": "sum"}),
        (0, "xla", {}),
        (1, "graph", {}),
        (2, "eager", {"sync_after_accumulate": False}),
        (4, "graph", {"sync_after_accumulate": False, "accumulation_reduction": "sum"}),
    ],
)
def test_modes_and_options(replicas, mode, options):
    check_case("global_clipnorm", replicas, 3, mode, **options)


@pytest.mark.parametrize("steps", [1, 2])
def test_an_optimizer_can_communicate_in_its_step(steps):
    class Counting(O.SGD):
        def apply_gradients(self, grads_and_vars):
            replicas = tf.distribute.get_replica_context().all_reduce("SUM", 1.0)
            return super().apply_gradients([(g * replicas, v) for g, v in grads_and_vars])

    stock, data = h.dense_model(keras.layers.BatchNormalization), h.pieces([(4, 3)] * 2 * steps)
    step_on_pieces(stock, O.SGD(0.2), data)
    with h.scope(2):
        model = h.dense_model()
        optimizer = ksb.wrap_optimizer(Counting)(0.1, gradient_accumulation_steps=steps)
    train = h.trainer(2, model, optimizer, loss=fit_loss(model, 8))
    for start in range(0, len(data), 2):
        train(data[start : start + 2])
    h.assert_close(weights(model), weights(stock))


@h.keras_2_only
def test_an_optimizer_keeps_its_own_way_to_sum():
    def averaged(pairs):
        context = tf.distribute.get_replica_context()
        return [(context.all_reduce("MEAN", g), v) for g, v in pairs]

    stock, data = h.dense_model(keras.layers.BatchNormalization), h.pieces([(4, 3)] * 2)
    step_on_pieces(stock, O.SGD(0.05), data)
    with h.scope(2):
        model = h.dense_model()
        optimizer = ksb.wrap_optimizer(O.legacy.SGD)(0.1, gradient_aggregator=averaged)
    h.trainer(2, model, optimizer, loss=fit_loss(model, 8))(data)
    h.assert_close(weights(model), weights(stock))


def test_wrapping_twice_changes_nothing():
    assert ksb.wrap_optimizer(h.SGD) is h.SGD is ksb.wrap_optimizer(O.SGD)
    optimizer = ksb.wrap_optimizer(O.SGD, bn_momentum=0.5)(gradient_accumulation_steps=3)
    config = optimizer.get_config()
    assert ksb.wrap_optimizer(optimizer) is optimizer
    assert isinstance(optimizer, O.SGD)
    assert optimizer.get_config() == config
    assert (optimizer.gradient_accumulation_steps, optimizer.bn_momentum) == (3, 0.5)


def test_an_instance_keeps_its_state_and_exclusions():
    data, results = h.pieces([(4, 3)] * 3), []
    for wrap in (ksb.wrap_optimizer, lambda optimizer: optimizer):
        model, optimizer = h.dense_model(keras.layers.BatchNormalization), O.AdamW(0.1, 2.0)
        optimizer.exclude_from_weight_decay(var_names=["gamma"])
        step_on_pieces(model, optimizer, data[:1])
        assert wrap(optimizer) is optimizer
        step_on_pieces(model, optimizer, data[1:])
        results.append(weights(model))
    h.assert_close(*results, 0)


@h.keras_3_only
def test_an_instance_keeps_what_keras_had_accumulated():
    data, results = h.pieces([(4, 3)] * 6), []
    for wrap in (ksb.wrap_optimizer, lambda optimizer: optimizer):
        model = h.dense_model(keras.layers.BatchNormalization)
        optimizer = O.SGD(0.1, momentum=0.5, gradient_accumulation_steps=3)
        for index, x in enumerate(data):
            step_on_pieces(model, wrap(optimizer) if index >= 4 else optimizer, [x])
        results.append([*weights(model), optimizer.iterations.numpy()])
    h.assert_close(*results, 1e-6)


@h.keras_3_only
def test_apply_without_variables_and_a_static_loss_scale():
    layer, (x,) = h.built_layer((None, 3)), h.pieces([(4, 3)])
    optimizer = h.SGD(1.0, loss_scale_factor=100.0)
    optimizer.build(layer.trainable_weights)
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(tf.reduce_sum(layer(x, training=True)))
    optimizer.apply(tape.gradient(loss, layer.trainable_weights))
    h.assert_statistics(layer, reference.moments([x]))
    h.assert_close([layer.beta.numpy()], [np.full(3, -4.0)])


@pytest.mark.skipif(not hasattr(O, "MultiOptimizer"), reason="needs Keras's MultiOptimizer")
def test_wrapped_inside_wrapped_sums_once():
    stock, data = h.dense_model(keras.layers.BatchNormalization), h.pieces([(4, 3)] * 4)
    step_on_pieces(stock, O.SGD(0.1), data)
    with h.scope(2):
        model, inner = h.dense_model(), h.SGD(0.1, gradient_accumulation_steps=2)
        optimizer = ksb.wrap_optimizer(O.MultiOptimizer(lambda _: inner))
    train = h.trainer(2, model, optimizer, loss=fit_loss(model, 8))
    train(data[:2])
    train(data[2:])
    h.assert_close(weights(model), weights(stock))


def test_two_optimizers_as_in_a_gan():
    with h.scope(2):
        generator, critic = (h.built_layer((None, 3)) for _ in range(2))
        optimizers = [h.SGD(0.0, gradient_accumulation_steps=2) for _ in range(2)]

    def step(data):
        noise, real = data
        with tf.GradientTape(persistent=True) as tape:
            fake = generator(noise, training=True)
            fooled = critic(fake, training=True)
            judged = critic(real, training=True) + critic(tf.stop_gradient(fake), training=True)
        for layer, optimizer, loss in zip((generator, critic), optimizers, (fooled, judged)):
            variables = layer.trainable_weights
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    noise, real = h.pieces([(4, 3)] * 4), h.pieces([(4, 3)] * 4, seed=1)
    train = h.runner(2, step)
    train(list(zip(noise[:2], real[:2])))
    train(list(zip(noise[2:], real[2:])))
    fakes = [reference.normalize(x.astype(float), x, 1, 0)[0] for x in noise]
    h.assert_statistics(generator, reference.moments(noise))
    h.assert_statistics(critic, reference.moments(real + fakes))


def test_callbacks_work_and_spare_the_statistics():
    x = np.concatenate(h.pieces([(4, 3)] * 4))
    with h.scope(2):
        model = h.dense_model(momentum=0.0)
        model.compile(h.SGD(0.1, use_ema=True, gradient_accumulation_steps=2), "mse")
    callbacks = [
        *([keras.callbacks.SwapEMAWeights(swap_on_epoch=True)] if h.KERAS_3 else []),
        keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9),
        keras.callbacks.EarlyStopping("loss", 1e9, patience=2, restore_best_weights=True),
    ]
    history = model.fit(x, x[:, :2], 8, 9, 0, callbacks, validation_data=(x, x[:, :2]))
    assert len(history.epoch) == 3
    assert float(model.optimizer.learning_rate.numpy()) == pytest.approx(0.025)
    h.assert_statistics(model.layers[0], reference.moments([x]))


@h.keras_2_only
@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("way", ["aggregate_gradients", "by hand", "legacy"])
def test_skipping_aggregation_keeps_the_promise_or_warns(way, steps):
    stock, data = h.dense_model(keras.layers.BatchNormalization), h.pieces([(4, 3)] * 2 * steps)
    step_on_pieces(stock, O.SGD(0.1), data)
    with h.scope(2):
        model = h.dense_model()
        base = O.legacy.SGD if way == "legacy" else O.SGD
        optimizer = ksb.wrap_optimizer(base)(0.1, gradient_accumulation_steps=steps)

    def step(x):
        with tf.GradientTape() as tape:
            loss = fit_loss(model, 8)(x)
        pairs = zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        if way == "aggregate_gradients":
            pairs = optimizer.aggregate_gradients(pairs)
            return optimizer.apply_gradients(pairs, skip_gradients_aggregation=True)
        pairs = [(g if ksb.is_statistic(v) else ksb.all_reduce(g), v) for g, v in pairs]
        return optimizer.apply_gradients(pairs, experimental_aggregate_gradients=False)

    train = h.runner(2, step)
    if way == "aggregate_gradients":
        train(data[:2])
    else:
        with pytest.warns(UserWarning, match="skip_gradients_aggregation"):
            train(data[:2])
    if steps == 2:
        train(data[2:])
    h.assert_close(weights(model), weights(stock))
    h.assert_statistics(model.layers[0], reference.moving(data, 0.5))
