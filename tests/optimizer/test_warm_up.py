"""Only statistics that still have their initial values warm up."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras
from tests.helpers.models import Norm

BATCHES = h.pieces([(8, 3)] * 4, mean=10)
TRAINED = np.float32([1, 2, 3]), np.float32([4, 5, 6])
FRESH = 0.0, 1.0


def stock(**options):
    """Has two layers that see the same input."""
    inputs = keras.Input((3,))
    both = keras.layers.Add()([Norm(name=name, **options)(inputs) for name in ("old", "new")])
    return keras.Model(inputs, both)


def load(model, statistics=TRAINED):
    model.get_layer("old").set_weights([np.ones(3), np.zeros(3), *statistics])
    return model


def prepared(model):
    ksb.prepare(model).compile(keras.optimizers.SGD(0.0, momentum=0.5), "mse")
    return model


def train(model, batches):
    x = np.concatenate(batches)
    model.fit(x, x, batch_size=len(batches[0]), shuffle=False, verbose=0)
    return model


def moved(statistics, batches, first=None):
    """Moves them at the plain momentum, or else in a warm-up that has had `first` updates."""
    for t, x in enumerate(batches, first or 0):
        momentum = 0.99 if first is None else min(0.99, t / (t + 9))
        statistics = reference.moving([x], momentum, *statistics)
    return statistics


def check(model, old, new):
    h.assert_statistics(model.get_layer("old"), old)
    h.assert_statistics(model.get_layer("new"), new)


@pytest.mark.parametrize(("replicas", "load_first"), [(0, True), (2, False)])
def test_each_layer_decides_alone(replicas, load_first):
    with h.scope(replicas):
        model = prepared(load(stock())) if load_first else load(prepared(stock()))
    check(train(model, BATCHES), moved(TRAINED, BATCHES), moved(FRESH, BATCHES, 0))


def test_a_second_compile_keeps_the_statistics():
    model = train(prepared(stock()), BATCHES[:2])
    model.compile("adam", "mse")
    expected = moved(moved(FRESH, BATCHES[:2], 0), BATCHES[2:])
    check(train(model, BATCHES[2:]), expected, expected)


def test_a_running_stock_optimizer_does_too():
    (model := stock()).compile(keras.optimizers.SGD(0.0), "mse")
    before = train(model, BATCHES[:2]).get_layer("old").get_weights()[2:]
    expected = moved(before, BATCHES[2:])
    check(train(ksb.prepare(model), BATCHES[2:]), expected, expected)


def test_switching_the_warm_up_on_later_does_too():
    model = ksb.prepare(stock(), momentum_warmup=False)
    model.compile("sgd", "mse")
    ksb.prepare(train(model, BATCHES[:2]), momentum_warmup=True)
    check(train(model, BATCHES[2:]), *[moved(FRESH, BATCHES)] * 2)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("way", ["set", "file", "checkpoint", "reset"])
def test_setting_the_statistics_opens_the_decision_again(way, tmp_path):
    model, path = train(prepared(stock()), BATCHES[:2]), str(tmp_path / "old.weights.h5")
    old, other = model.get_layer("old"), load(stock()).get_layer("old")
    expected = moved(TRAINED, BATCHES[2:])
    if way == "set":
        load(model)
    elif way == "file":
        keras.Sequential([keras.Input((3,)), other]).save_weights(path)
        keras.Sequential([keras.Input((3,)), old]).load_weights(path)
    elif way == "checkpoint":
        named = [{"m": each.moving_mean, "v": each.moving_variance} for each in (old, other)]
        tf.train.Checkpoint(**named[0]).read(tf.train.Checkpoint(**named[1]).write(path))
    else:
        load(model, (np.zeros(3), np.ones(3)))
        expected = moved(FRESH, BATCHES[2:], 0)
    check(train(model, BATCHES[2:]), expected, moved(FRESH, BATCHES, 0))


@pytest.mark.filterwarnings("ignore:.*legacy")
@pytest.mark.parametrize("kind", ["keras", "weights.h5", "checkpoint", "early checkpoint"])
def test_a_run_resumes_exactly(kind, tmp_path):
    model, path = train(prepared(load(stock())), BATCHES[:2]), str(tmp_path / f"run.{kind}")
    resumed = prepared(stock())
    if kind != "early checkpoint":
        resumed.optimizer.build(resumed.trainable_weights)
    if kind == "keras":
        model.save(path)
        resumed = keras.models.load_model(path)
    elif kind == "weights.h5":
        model.save_weights(path)
        resumed.load_weights(path)
    else:
        tf.train.Checkpoint(model=model).write(path)
        tf.train.Checkpoint(model=resumed).read(path).expect_partial()
    check(train(resumed, BATCHES[2:]), moved(TRAINED, BATCHES), moved(FRESH, BATCHES, 0))


def test_optimizer_state_goes_to_and_from_a_stock_model(tmp_path):
    path, model, twin = str(tmp_path / "run.weights.h5"), prepared(stock()), stock()
    twin.compile(keras.optimizers.SGD(0.0, momentum=0.5), "mse")
    train(twin, BATCHES[:1])
    train(model, BATCHES[:2]).save_weights(path)
    twin.load_weights(path)
    assert int(twin.optimizer.iterations) == 2
    h.assert_close(*([v.numpy() for v in m.optimizer.variables] for m in (twin, model)), 0)
    before = train(twin, BATCHES[:1]).get_layer("old").get_weights()[2:]
    twin.save_weights(path)
    (model := prepared(stock())).optimizer.build(model.trainable_weights)
    model.load_weights(path)
    assert int(model.optimizer.iterations) == 3
    check(train(model, BATCHES[2:]), *[moved(before, BATCHES[2:])] * 2)


def test_the_initial_values_are_the_layers_own():
    start = {"moving_mean_initializer": "ones", "moving_variance_initializer": "zeros"}
    check(train(prepared(stock(**start)), BATCHES), *[moved(FRESH, BATCHES, 0)] * 2)


def test_one_value_in_a_channel_moves_at_the_plain_momentum():
    rows = [x[:1] for x in BATCHES]
    check(train(prepared(stock()), rows), *[moved(FRESH, rows)] * 2)


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_stock_runs_checkpoint_does_not_warm_up(saved_again, tmp_path):
    (model := load(stock())).compile(keras.optimizers.SGD(0.0, momentum=0.5), "mse")
    train(model, BATCHES[:2])
    expected = [moved(model.get_layer(n).get_weights()[2:], BATCHES[2:]) for n in ("old", "new")]
    for name in ["stock", "prepared"][: 1 + saved_again]:
        path = tf.train.Checkpoint(model=model).write(str(tmp_path / name))
        tf.train.Checkpoint(model=(model := prepared(stock()))).read(path).expect_partial()
        model.optimizer.build(model.trainable_weights)
    check(train(model, BATCHES[2:]), *expected)


def test_setting_the_iterations_does_not_either():
    model = prepared(load(stock()))
    model.optimizer.iterations.assign(5)
    check(train(model, BATCHES), moved(TRAINED, BATCHES), moved(FRESH, BATCHES, 0))
