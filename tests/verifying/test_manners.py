"""`verify` takes data as users have it, refuses what it cannot check, and leaves no trace."""

import random

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.trainers import Norm, compiled, layers, values

X, Y = values(3), values(1, seed=1)


def build(*before, optimizer="sgd", shape=(3,)):
    model = keras.Sequential([keras.Input(shape), *before, layers.Dense(1)])
    return compiled(model, "mse", optimizer, run_eagerly=True)


def verified(build=build, data=(X, Y), **options):
    return ksb.verify(build, data, **{"batch_size": 6, "verbose": 0} | options)


def test_random_numbers_names_and_arrays_stay_as_they_were():
    def drawn(between):
        keras.backend.clear_session()
        keras.utils.set_random_seed(1)
        between()
        keras_own = keras.random.normal(()) if h.KERAS_3 else 0
        numbers = random.random(), np.random.random(), *tf.compat.v1.get_seed(None), keras_own
        return [*map(float, numbers), (model := build()).name, model.get_weights()[0].tolist()]

    x = X.copy()
    assert drawn(lambda: verified(data=(x, Y))) == drawn(lambda: None)
    assert (x == X).all() and not tf.distribute.has_strategy()


def test_a_shared_layer_without_training_is_left_as_it_was():
    scaling, noise = layers.Normalization(), layers.GaussianNoise(1.0)
    scaling.adapt(X)
    before = scaling.get_weights()
    assert verified(lambda: build(scaling, noise)).equal
    h.assert_close(scaling.get_weights(), before, 0)
    assert type(noise) is layers.GaussianNoise


def test_batches_of_other_sizes_and_lengths_are_joined():
    seen = []

    def noting():
        return build(layers.Lambda(lambda x: seen.append(x) or x), shape=(None, 3))

    batches = ((np.ones((4, n, 3)), np.ones((4, n, 1))) for n in (2, 3, 4))
    assert verified(noting, batches).equal
    assert np.sum(seen[-1], (1, 2)).tolist() == [6] * 4 + [9] * 2


def test_it_shows_progress_and_escapes_names(capsys):
    found = verified(verbose="auto", momentum=0.5)
    assert "5/5" in capsys.readouterr().out and "momentum=0.5" in str(found)
    rows = found._findings._replace(differences=(("<b>", "change", 1.0),))
    object.__setattr__(found, "_findings", rows)
    assert "&lt;b&gt;" in found._repr_html_()


def reusing(make, use):
    part = make()
    return lambda: use(part)


def under_strategy():
    with h.scope(2):
        return build()


def training_another_variable(outside):
    class Own(keras.Sequential):
        def train_step(self, data):
            self.optimizer.apply_gradients([(tf.ones(()), outside)])

    return compiled(Own([keras.Input((3,)), layers.Dense(1)]), run_eagerly=True)


def loose_weight():
    return keras.Variable(1.0) if h.KERAS_3 else tf.Variable(1.0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (build, "takes a function"),
        (lambda: lambda: None, "must return a"),
        (lambda: reusing(build, lambda model: model), "the same model twice"),
        (lambda: lambda: keras.Sequential([keras.Input((3,)), Norm()]), "not compiled"),
        (lambda: lambda: ksb.prepare(build()), "is prepared"),
        (lambda: reusing(lambda: layers.Dense(3, name="body"), build), "share '.*body/"),
        (lambda: reusing(lambda: Norm(trainable=False, name="old"), build), "share 'old'"),
        (lambda: reusing(keras.optimizers.SGD, lambda o: build(optimizer=o)), "share .*optimizer"),
        (lambda: reusing(lambda: iter((2, 3)), lambda n: build(layers.Dense(next(n)))), "differ"),
        (lambda: under_strategy, "out of `build`"),
        (lambda: reusing(loose_weight, training_another_variable), "does not hold"),
    ],
)
def test_a_wrong_build_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        verified(make())


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="has 24 rows, but `verify` needs 25"):
        verified(batch_size=25)
    with pytest.raises(ValueError, match="no targets"):
        verified(data=X)
    with pytest.raises(TypeError, match="`strategy` must be"):
        verified(strategy=2)
    with h.scope(2), pytest.raises(ValueError, match="outside the strategy's scope"):
        verified()
