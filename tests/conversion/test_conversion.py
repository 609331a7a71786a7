"""`convert` and `revert`."""

import pytest

import keras_syncbn as ksb
from keras_syncbn._layer.layer_search import normalizations
from tests.helpers import harness as h
from tests.helpers import models, reference
from tests.helpers.harness import keras
from tests.helpers.models import Norm, X, randomized


def summary(model):
    return [(id(n), n.name, n.trainable, id(n.gamma)) for n in normalizations(model)]


def kinds(model):
    return {type(layer) for layer in normalizations(model)}


@pytest.mark.slow
@pytest.mark.parametrize("build", models.BUILDERS)
def test_there_and_back(build):
    with h.scope(2):
        model = randomized(build())
        model.compile("sgd", "mse")
    before, cls, expected = summary(model), type(model), model.predict(X, verbose=0)
    names = sorted(getattr(w, "path", w.name) for w in model.weights)
    first = normalizations(model)[0]
    start = first.moving_mean.numpy(), first.moving_variance.numpy()

    assert ksb.convert(model, unbiased=False) is model
    assert (kinds(model), summary(model)) == ({ksb.BatchNormReplica}, before)
    assert isinstance(model, cls) and getattr(model, "optimizer", None) is None
    h.assert_close([model.predict(X, verbose=0)], [expected], 1e-6)

    with h.scope(2):
        ksb.wrap_model(model).compile("sgd", "mse")
    model.fit(X, X[:, :2], verbose=0)
    h.assert_statistics(first, reference.moving([X], 0.5, *start, unbiased=False))
    expected = model.predict(X, verbose=0)

    assert ksb.revert(model) is model
    assert (kinds(model), summary(model), type(model)) == ({Norm}, before, cls)
    assert sorted(getattr(w, "path", w.name) for w in model.weights) == names
    assert not any(map(ksb.is_statistic, model.weights))
    h.assert_close([model.predict(X, verbose=0)], [expected], 1e-6)
    with h.scope(2):
        model.compile("sgd", "mse")
    mean = first.moving_mean.numpy()
    model.fit(X, X[:, :2], verbose=0)
    assert (first.moving_mean.numpy() != mean).all()


@pytest.mark.parametrize("build", models.BUILDERS)
def test_a_converted_model_saves_and_loads(build, tmp_path):
    model = ksb.convert(randomized(build()), synchronized=True)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert kinds(loaded) == {ksb.BatchNormReplica}
    assert all(layer.synchronized for layer in normalizations(loaded))
    h.assert_close([loaded(X)], [model(X)], 0)


def test_a_frozen_model_thaws_after_conversion():
    model = models.sequential()
    model.trainable = False
    assert not ksb.convert(model).trainable_weights
    model.trainable = True
    model.compile(h.SGD(), "mse")
    model.fit(X, X[:, :2], verbose=0)
    h.assert_statistics(model.layers[0], reference.moving([X], 0.5))


def test_a_layer_that_is_built_later_is_converted_too():
    late = models.Net()
    late.spare = Norm(momentum=0.0)
    late(X)
    ksb.convert(late)
    late.spare(X)
    h.trainer(0, late.spare, h.SGD())([X])
    h.assert_statistics(late.spare, reference.moments([X]))


class Mine(Norm):
    pass


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        (lambda: Mine(name="odd"), {}, "'odd' is a Mine"),
        (lambda: Norm(synchronized=True, name="odd"), {"virtual_batch_size": 2}, "'odd'.*exclude"),
        (Norm, {"center": False}, "center"),
    ],
)
def test_a_refusal_changes_nothing(last, options, message):
    model = keras.Sequential([keras.Input((3,)), Norm(), last()])
    model.compile("sgd", "mse")
    with pytest.raises((ValueError, TypeError), match=message):
        ksb.convert(model, **options)
    assert type(model.layers[0]) is Norm and model.optimizer is not None


@pytest.mark.parametrize(
    "tool",
    [ksb.convert, ksb.revert, lambda m: ksb.audit(m, X), lambda m: ksb.recalibrate(m, X)],
)
def test_models_that_cannot_be_used_are_explained(tool):
    with pytest.raises(ValueError, match="not built"):
        tool(models.Net())
    with pytest.raises(ValueError, match="no batch normalization"):
        tool(keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]))
    with pytest.raises(TypeError, match="Sequential"):
        tool(Norm())


@pytest.mark.slow
@pytest.mark.parametrize("family", ["ResNet50", "MobileNetV2", "EfficientNetB0"])
def test_applications(family):
    model = randomized(
        getattr(keras.applications, family)(
            weights=None, include_top=False, input_shape=(32, 32, 3)
        )
    )
    (x,) = h.pieces([(2, 32, 32, 3)])
    expected, count = model(x), len(normalizations(model))
    h.assert_close([ksb.convert(model)(x)], [expected])
    assert sum(map(ksb.is_statistic, model.trainable_weights)) == 3 * count > 100
    h.assert_close([ksb.revert(model)(x)], [expected])


def test_models_that_share_converted_layers_must_be_compiled_again():
    backbone, untouched = models.sequential(), keras.Sequential([keras.layers.Dense(2)])
    outer = keras.Sequential([keras.Input((3,)), backbone, untouched])
    for model in (untouched, outer):
        model.compile("sgd", "mse")
    outer.fit(X, X[:, :2], verbose=0)
    outer.predict(X, verbose=0)
    ksb.convert(backbone, momentum=0.0)
    with pytest.raises((ValueError, RuntimeError), match="compile"):
        outer.fit(X, X[:, :2], verbose=0)
    ksb.convert(outer).compile(h.SGD(), "mse")
    outer.fit(X, X[:, :2], verbose=0)
    h.assert_statistics(backbone.layers[0], reference.moments([X]))
    h.assert_close([outer.predict(X, verbose=0)], [outer(X)], 1e-6)
    assert untouched.optimizer is not None


def test_an_outer_model_that_has_not_trained_stays_compiled():
    backbone = models.sequential()
    outer = keras.Sequential([keras.Input((3,)), backbone])
    outer.compile(h.SGD(), "mse")
    assert type(ksb.convert(backbone)) is keras.Sequential
    outer.fit(X, X[:, :2], verbose=0)
    h.assert_statistics(backbone.layers[0], reference.moving([X], 0.5))
