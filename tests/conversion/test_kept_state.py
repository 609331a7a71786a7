"""`prepare` and `revert` lose nothing that a run has."""

import os
import signal
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._conversion import swapping
from keras_syncbn._layer import weights
from keras_syncbn._layer.layer_search import all_layers, normalizations
from keras_syncbn._optimizer.updater import Updater
from tests.helpers import harness as h
from tests.helpers import models, reference
from tests.helpers.harness import keras
from tests.helpers.models import Norm, fit, values

X = np.concatenate(h.pieces([(4, 3)] * 8))
ACCUMULATING = {"gradient_accumulation_steps": 2} if h.KERAS_3 else {}


def running():
    """Returns a stock model with two normalization layers, in the middle of an update."""
    model = keras.Sequential([keras.Input((3,)), Norm(momentum=0.5), models.small()])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5, **ACCUMULATING), "mse", run_eagerly=True)
    fit(model, X[:12], 4)
    return model


def trained_on(model):
    fit(model, X[12:24], 4)
    return values(model)


def failing_at(owner, name, call, fail):
    calls, original = [], getattr(owner, name)

    def failing(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(None)
        if len(calls) == call:
            fail()
        return result

    return mock.patch.object(owner, name, failing)


def run_out_of_memory():
    raise MemoryError


PLACES = [(weights, "remove_statistics", 2), (weights, "take_over", 1)]
PREPARING = [*PLACES, (weights, "add_statistics", 2), (Updater, "follow_conversion", 1)]


@pytest.mark.parametrize(
    ("change", "place"),
    [(ksb.prepare, place) for place in PREPARING]
    + [(ksb.revert, place) for place in (*PLACES, (swapping, "to_stock", 2))],
    ids=lambda value: value[1] if isinstance(value, tuple) else value.__name__,
)
def test_an_error_leaves_the_model_as_it_was(change, place):
    start = running if change is ksb.prepare else lambda: ksb.prepare(running())
    model, control = start(), start()
    classes = list(map(type, [*all_layers(model), model.optimizer]))
    with failing_at(*place, run_out_of_memory), pytest.raises(MemoryError):
        change(model)
    assert list(map(type, [*all_layers(model), model.optimizer])) == classes
    h.assert_close(trained_on(model), trained_on(control), 0)
    h.assert_close(values(change(model)), values(control), 0)


def test_ctrl_c_lets_it_finish(request):
    # A shell starts a job in the background with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    model, control = running(), ksb.prepare(running())
    press = lambda: os.kill(os.getpid(), signal.SIGINT)  # noqa: E731
    with failing_at(*PLACES[0], press), pytest.raises(KeyboardInterrupt):
        ksb.prepare(model)
    h.assert_close(trained_on(model), trained_on(control), 0)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_compiled_discriminator_keeps_its_optimizer(frozen):
    def run(prepare):
        discriminator = running()
        optimizer, discriminator.trainable = discriminator.optimizer, not frozen
        gan = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), Norm(), discriminator])
        gan.compile("sgd", "mse")
        prepare(gan)
        assert discriminator.optimizer is optimizer
        discriminator.trainable = True
        return trained_on(discriminator)

    # With accumulation, the stock layer's statistics move at every micro-batch.
    options = {"unbiased": False, "updates": "call"} if h.KERAS_3 else {"unbiased": False}
    h.assert_close(run(lambda gan: ksb.prepare(gan, **options)), run(lambda gan: gan))
    alone = trained_on(ksb.prepare(running()))
    h.assert_close(run(ksb.prepare), alone)


def test_a_second_prepare_changes_only_what_it_is_given():
    model = ksb.prepare(models.small(), fuse=False, momentum_warmup=False, unbiased=False)
    (layer,) = normalizations(ksb.prepare(model, synchronized=True))
    assert (layer.fuse, layer.momentum_warmup, layer.unbiased) == (False, False, False)
    (layer,) = normalizations(ksb.prepare(ksb.prepare(models.small()), updates="call"))
    assert (layer.fuse, layer.momentum_warmup) == (True, False)


def half_way(replicas):
    with h.scope(replicas):
        model = ksb.prepare(h.dense_model(Norm), momentum_warmup=False, synchronized=True)
        model.compile(h.SGD(0.1, gradient_accumulation_steps=2), "mse")
    model.fit(X[:4], X[:4, :2], verbose=0)
    return model


@pytest.mark.parametrize("replicas", [0, 2])
def test_changing_the_mode_in_the_middle_of_an_update_keeps_the_moments(replicas):
    model = ksb.prepare(half_way(replicas), accumulated=True)
    model.fit(X[4:8], X[4:8, :2], verbose=0)
    h.assert_statistics(model.layers[0], reference.moving([X[:8]], 0.5))
    # The first micro-batch has met an empty memory, so the gradients are a control's too.
    control = half_way(replicas)
    control.fit(X[4:8], X[4:8, :2], verbose=0)
    h.assert_close(values(model), values(control))


@pytest.mark.parametrize("options", [{}, {"accumulated": True}])
def test_revert_in_the_middle_of_an_update(options):
    model = ksb.prepare(half_way(0), **options)
    optimizer, before = model.optimizer, values(model)
    h.assert_close(values(ksb.revert(model, copy=True)), before, 0)
    h.assert_close(ksb.revert(model).get_weights(), before, 0)
    # The optimizer can still finish its update, and train the stock model.
    optimizer.flush()
    control = half_way(0)
    control.optimizer.flush()
    h.assert_close(values(model)[4:], values(control)[4:])
    model.compile(optimizer, "mse")
    model.fit(X[:8], X[:8, :2], batch_size=4, verbose=0)
    assert int(optimizer.iterations) == 2


def scheduled():
    model, schedule = models.small(), keras.optimizers.schedules.CosineDecay(0.1, 16)
    optimizer = keras.optimizers.SGD(schedule, momentum=0.5, gradient_accumulation_steps=4)
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


@h.keras_3_only
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("way", ["in place", "weights"])
def test_a_stock_run_that_accumulates_goes_on_with_its_slots_and_schedule(way, scaled, tmp_path):
    def start():
        model = scheduled()
        if scaled:
            model.compile(keras.optimizers.LossScaleOptimizer(model.optimizer, 8.0, 3), "mse")
        return model

    def fresh():
        model = ksb.prepare(start())
        model.optimizer.build(model.trainable_weights)
        model.load_weights(tmp_path / "run.weights.h5")
        return model

    model, control = start(), start()
    for each in (model, control):
        fit(each, X[:24], 4)
    model.save_weights(tmp_path / "run.weights.h5")
    model = ksb.prepare(model) if way == "in place" else fresh()
    inner = [getattr(m.optimizer, "inner_optimizer", m.optimizer) for m in (model, control)]
    assert int(inner[0].iterations) == 1
    h.assert_close(*([optimizer.learning_rate] for optimizer in inner), 1e-7)
    model.save(tmp_path / "run.keras")
    model.save_weights(tmp_path / "run.weights.h5")
    fit(control, X[:24], 4)
    for each in (model, keras.models.load_model(tmp_path / "run.keras"), fresh()):
        fit(each, X[:24], 4)
        trained = [w.numpy() for w in each.trainable_weights if not ksb.is_statistic(w)]
        h.assert_close(trained, [w.numpy() for w in control.trainable_weights])


def test_a_copy_has_what_its_layers_have_adapted():
    numbers = keras.layers.Normalization()
    words = keras.layers.TextVectorization(output_mode="count")
    numbers.adapt(X)
    words.adapt(tf.constant(["a b", "b c c"]))
    inputs = [keras.Input((3,)), keras.Input((), dtype="string")]
    joined = keras.layers.Concatenate()(
        [numbers(inputs[0]), keras.layers.Dense(2)(words(inputs[1]))]
    )
    model = ksb.prepare(keras.Model(inputs, Norm()(joined)))
    x = [tf.constant(X[:2]), tf.constant(["c a", "b d"])]
    h.assert_close([ksb.revert(model, copy=True)(x)], [model(x)], 1e-6)


def test_a_callback_that_evaluates_a_prepared_model_leaves_the_stock_one_alone():
    other, model = ksb.prepare(models.small()), running()
    other.compile("sgd", "mse")
    classes = type(model), type(model.optimizer)
    evaluate = lambda *_: other.evaluate(X, X[:, :1], verbose=0)  # noqa: E731
    fit(model, X, 8, epochs=2, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=evaluate)])
    assert (type(model), type(model.optimizer)) == classes


def test_a_running_optimizer_with_averages_saves_and_loads(tmp_path):
    (model := models.small()).compile(keras.optimizers.SGD(0.1, use_ema=True), "mse")
    fit(model, X, 8)
    ksb.prepare(model).save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert int(loaded.optimizer.iterations) == 4
    h.assert_close(trained_on(loaded), trained_on(model), 0)


def test_a_copy_has_the_adapted_bins():
    (bins := keras.layers.Discretization(num_bins=4)).adapt(X)
    model = ksb.prepare(keras.Sequential([keras.Input((3,)), bins]))
    h.assert_close([ksb.revert(model, copy=True)(X)], [model(X)], 0)


@h.keras_3_only
def test_held_gradients_keep_their_loss_scale_factor():
    def run(prepare):
        model = models.small()
        model.compile(keras.optimizers.SGD(0.1, loss_scale_factor=64, **ACCUMULATING), "mse")
        fit(model, X[:4], 4)
        fit(prepare(model), X[4:8], 4)
        return model.layers[0].get_weights()

    h.assert_close(run(ksb.prepare), run(lambda model: model))


@pytest.mark.parametrize("scaled", [False, True])
def test_a_checkpoint_straight_after_prepare_resumes_exactly(scaled, tmp_path):
    def start():
        model, optimizer = models.small(), keras.optimizers.SGD(0.1, 0.5, **ACCUMULATING)
        scaler = keras.mixed_precision.LossScaleOptimizer
        model.compile(scaler(optimizer, initial_scale=8.0) if scaled else optimizer, "mse")
        return model

    fit(model := start(), X[:12], 4)
    path = tf.train.Checkpoint(model=ksb.prepare(model)).write(str(tmp_path / "run"))
    resumed = ksb.prepare(start())
    resumed.optimizer.build(resumed.trainable_weights)
    tf.train.Checkpoint(model=resumed).read(path).expect_partial()
    h.assert_close(trained_on(resumed), trained_on(model), 1e-6)


@pytest.mark.parametrize("whole", [False, True])
def test_freezing_takes_effect_at_the_next_compile_as_without_prepare(whole):
    """That is how a discriminator trains on while it is frozen inside its GAN."""
    results = []
    for prepared in (False, True):
        model = models.small()
        model.compile("sgd", "mse")
        models.fit(model, models.X, 8)
        (frozen := model if whole else model.layers[1]).trainable = False
        if prepared:
            ksb.prepare(model, unbiased=False)
        models.fit(model, models.X + 1, 8)
        assert not frozen.trainable and not frozen.trainable_weights
        results.append(models.values(model))
    h.assert_close(*results)
    frozen.trainable = True
    model.layers[1].trainable = False
    model.compile(model.optimizer, "mse")
    before = model.layers[1].get_weights()
    for _ in range(2):
        models.fit(ksb.prepare(model), models.X, 8)
    h.assert_close(model.layers[1].get_weights(), before, 0)
