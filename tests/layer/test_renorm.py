"""`renorm=True`: Keras's batch renormalization, fed once per update with the pooled moments."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras
from tests.helpers.models import Norm
from tests.helpers.one_layer import BETA, GAMMA, differentiate, flatten

CLIPPING = {"rmin": 0.8, "rmax": 1.5, "dmax": 1.0}
RENORM = {"renorm": True, "renorm_clipping": CLIPPING, "renorm_momentum": 0.25}
STATE = np.array([[1, 2, 3], [4, 0.5, 2], [2, 0.7, 1.5], [0.5, 4, 2], [0.5, 1.2, 3]])
stock_has_it = pytest.mark.skipif(
    "renorm" not in inspect.signature(Norm.__init__).parameters,
    reason="the stock layer of this Keras has no renormalization",
)


def make(shape, **options):
    layer = h.built_layer(shape, momentum=0.5, **RENORM, **options)
    layer.set_weights([GAMMA, BETA, *STATE])
    return layer


@pytest.mark.parametrize(("shape", "axis"), [((5, 3), -1), ((4, 3, 2048), 1)])
def test_outputs_and_gradients(shape, axis):
    x, dy = h.pieces([shape] * 2)
    actual = differentiate(make(shape, axis=axis), tf.constant(x), tf.constant(dy))
    rows = reference.rows(x, axis), reference.rows(dy, axis)
    expected = reference.renormalize(*rows, GAMMA, BETA, STATE, **CLIPPING)
    h.assert_close(flatten(actual, axis), expected)


@pytest.mark.parametrize("options", [{}, {"updates": "call", "synchronized": True}])
def test_the_state_takes_the_pooled_moments(options):
    steps = 1 if options else 2
    with h.scope(2):
        plain, layer = h.built_layer((None, 3)), make((None, 3), **options)
        model = keras.Sequential([keras.Input((3,)), layer, plain])
        optimizer = h.SGD(0.0, gradient_accumulation_steps=steps)
    data, train = h.pieces([(2, 3), (5, 3)] * steps), h.trainer(2, model, optimizer)
    for start in range(0, len(data), 2):
        train(data[start : start + 2])
    h.assert_close(layer.get_weights()[2:7], reference.renorm_state(data, STATE, 0.5, 0.25))
    groups = [np.concatenate(data)] if options else data
    outputs = [reference.renormalize(x, x, GAMMA, BETA, STATE, **CLIPPING)[0] for x in groups]
    h.assert_statistics(plain, reference.moments(outputs))


@stock_has_it
@pytest.mark.parametrize("updates", ["optimizer", "call"])
def test_it_equals_the_stock_layer_there_and_back(updates, tmp_path):
    stock, model = (h.dense_model(Norm, **RENORM) for _ in range(2))

    def train(each, optimizer):
        for x in h.pieces([(6, 3)] * 2):
            h.trainer(0, each, optimizer, "eager")([x])

    train(stock, keras.optimizers.SGD(1.0))
    train(ksb.convert(model, unbiased=False, updates=updates), h.SGD(1.0))
    h.assert_close(model.layers[0].get_weights()[:7], stock.layers[0].get_weights())
    model.save(tmp_path / "model.keras")
    loaded = ksb.revert(keras.models.load_model(tmp_path / "model.keras"))
    for each in (stock, loaded):
        train(each, keras.optimizers.SGD(1.0))
    h.assert_close(loaded.get_weights(), stock.get_weights())


def test_convert_starts_it_from_the_moving_statistics():
    model, (x,) = h.dense_model(Norm), h.pieces([(4, 3)])
    model.layers[0].set_weights([GAMMA, BETA, *STATE[:2]])
    expected, stddev = model(x), np.sqrt(STATE[1] + 1e-3)
    ksb.convert(model, renorm=True)
    h.assert_close(model.get_weights()[2:7], [*STATE[:2], stddev, STATE[0], stddev])
    # Without clipping, renormalization gives the outputs of inference.
    before = model.get_weights()
    h.assert_close([model(x, training=True)], [expected])
    model.set_weights(before)
    h.assert_close([ksb.convert(model, renorm=False)(x)], [expected], 1e-6)


@pytest.mark.parametrize("cls", [ksb.BatchNormReplica, pytest.param(Norm, marks=stock_has_it)])
def test_recalibrate_sets_all_the_statistics(cls):
    model, (x,) = h.dense_model(cls, **RENORM), h.pieces([(12, 3)], mean=5)
    ksb.recalibrate(model, x, batch_size=5, verbose=0)
    expected = reference.renorm_state([x], STATE, 0, 0, unbiased=cls is not Norm)
    h.assert_close(model.get_weights()[2:7], expected)
