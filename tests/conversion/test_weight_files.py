"""Weights go between stock and converted models, and objects pickle."""

import itertools
import pickle
from copy import deepcopy

import h5py
import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import models, reference, saved
from tests.helpers.harness import keras
from tests.helpers.models import X, randomized


@pytest.mark.parametrize("build", models.BUILDERS)
def test_weight_files_go_both_ways(build, tmp_path):
    path, converted, stock = tmp_path / "model.weights.h5", ksb.convert(build()), build()
    randomized(converted).save_weights(path)
    stock.load_weights(path)
    h.assert_close([stock(X)], [converted(X)], 1e-6)
    stock.set_weights([w + 0.25 for w in stock.get_weights()])
    stock.save_weights(path)
    written = path.read_bytes()
    converted.load_weights(path)
    h.assert_close([converted(X)], [stock(X)], 1e-6)
    assert path.read_bytes() == written and list(tmp_path.iterdir()) == [path]


def test_a_checkpoint_from_fit_serves_a_stock_model(tmp_path):
    path, model = str(tmp_path / "model.weights.h5"), ksb.convert(models.sequential())
    ksb.wrap_model(model).compile("adam", "mse")
    checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    model.fit(X, X[:, :2], verbose=0, callbacks=[checkpoint])
    stock = models.sequential()
    stock.load_weights(path)
    h.assert_statistics(stock.layers[0], reference.moving([X], 0.5))
    h.assert_close([stock(X)], [model(X)], 1e-6)


def two_layers(first, last):
    return keras.Sequential([keras.Input((3,)), first(), last()])


@pytest.mark.parametrize("name", ["model.weights.h5", "model.keras"])
def test_files_go_between_all_mixtures_of_both_layers(name, tmp_path):
    kinds = list(itertools.product((models.Norm, ksb.BatchNormReplica), repeat=2))
    sources = [*(two_layers(*each) for each in kinds), ksb.prepare(two_layers(*kinds[0]))]
    for source in map(randomized, sources):
        (source.save if name == "model.keras" else source.save_weights)(tmp_path / name)
        for target in (two_layers(*each) for each in kinds):
            target.load_weights(tmp_path / name)
            h.assert_close(models.values(target), models.values(source), 0)


@pytest.mark.parametrize("name", ["model.weights.h5", "model.keras"])
def test_a_released_file_goes_into_any_mixture_too(name):
    path = h.ROOT / "tests/fixtures/0.3.0" / ("keras3" if h.KERAS_3 else "keras2")
    expected = saved.read_files(path, "keras", 0)
    for count in (0, 1, 4):
        stack = [keras.Input((3,))]
        for place in range(4):
            norm = ksb.BatchNormReplica() if place < count else models.Norm()
            stack += [keras.layers.Dense(2, use_bias=False), norm, keras.layers.Activation("swish")]
        (model := keras.Sequential(stack)).load_weights(path / name)
        h.assert_close(models.values(model), models.values(expected), 0)


def test_an_older_file_of_a_mixed_list_numbers_each_kind_apart(tmp_path):
    path, kinds = tmp_path / "model.weights.h5", (ksb.BatchNormReplica, models.Norm)
    (source := randomized(two_layers(*kinds))).save_weights(path)
    with h5py.File(path, "r+") as file:
        file.move("layers/batch_normalization", "layers/batch_norm_replica")
        file.move("layers/batch_normalization_1", "layers/batch_normalization")
    (target := two_layers(*kinds)).load_weights(path)
    h.assert_close(models.values(target), models.values(source), 0)


def test_a_backbone_takes_a_stock_backbones_file(tmp_path):
    stock, model = randomized(models.sequential()).layers[1], ksb.prepare(models.sequential())
    stock.save_weights(tmp_path / "backbone.weights.h5")
    model.layers[1].load_weights(tmp_path / "backbone.weights.h5")
    h.assert_close(models.values(model.layers[1]), stock.get_weights(), 0)


@h.keras_3_only
@pytest.mark.skipif(
    h.KERAS_3 and keras.version().startswith("3.10."),
    reason="Keras 3.10 cannot read a layer whose weights lie in two shards",
)
def test_sharded_files_go_both_ways(tmp_path):
    path, kinds = tmp_path / "model.weights.json", [ksb.prepare, lambda model: model]
    for make_source, make_target in (kinds, kinds[::-1]):
        source = randomized(make_source(models.functional()))
        source.save_weights(path, max_shard_size=100 / 2**30)
        (target := make_target(models.functional())).load_weights(path)
        h.assert_close(models.values(target), models.values(source), 0)
    assert len(list(tmp_path.iterdir())) > 3


def test_a_file_that_may_not_be_overwritten_is_left_alone(tmp_path, monkeypatch):
    (path := tmp_path / "model.weights.h5").write_bytes(b"precious")
    monkeypatch.setattr("builtins.input", lambda _: "n")
    ksb.prepare(models.sequential()).save_weights(path, overwrite=False)
    assert path.read_bytes() == b"precious"


class Pair(keras.layers.Layer):
    """Keras 2 lists both layers' trainable weights before their statistics."""

    def __init__(self):
        super().__init__()
        self.first, self.second = models.Norm(), models.Norm()

    def call(self, x):
        return self.second(tf.sin(self.first(x)))


@pytest.mark.parametrize(
    "build", [models.functional, lambda: keras.Sequential([keras.Input((3,)), Pair()])]
)
def test_set_weights_takes_either_list(build):
    stock, model = randomized(build()), ksb.wrap_model(ksb.convert(build()))
    for weights in (stock.get_weights, model.get_weights):
        model.set_weights(weights())
        h.assert_close([model(X)], [stock(X)], 1e-6)


@models.register
class Shifted(ksb.BatchNormReplica):
    def build(self, input_shape):
        super().build(input_shape)
        self.shift = self.add_weight(name="shift", shape=(3,))
        self.calls = self.add_weight(name="calls", shape=(2,), trainable=False)

    def call(self, inputs, training=None, mask=None):
        return super().call(inputs, training, mask) + self.shift + tf.reduce_sum(self.calls)


@pytest.mark.parametrize("options", [{}, {"renorm": True}])
def test_a_subclass_saves_the_weights_that_it_adds(options, tmp_path):
    model = ksb.convert(randomized(keras.Sequential([keras.Input((3,)), Shifted()])), **options)
    model.save(tmp_path / "model.keras")
    h.assert_close([keras.models.load_model(tmp_path / "model.keras")(X)], [model(X)], 0)


def test_a_wrapped_model_pickles_in_the_middle_of_an_update():
    model = saved.train(saved.start(0), saved.BATCHES[: saved.STOP])
    copy = pickle.loads(pickle.dumps(model))
    assert type(copy) is type(model) and type(copy.optimizer) is type(model.optimizer)
    rest = saved.BATCHES[saved.STOP :]
    h.assert_close(*(saved.train(each, rest).get_weights() for each in (copy, model)), 1e-6)


@pytest.mark.parametrize("used", [False, True])
def test_a_wrapped_optimizer_pickles_like_a_stock_one(used):
    base = keras.optimizers.Adam if h.KERAS_3 else keras.optimizers.legacy.Adam
    wrapped = ksb.wrap_optimizer(base, bn_momentum=0.5)
    assert pickle.loads(pickle.dumps(wrapped)) is wrapped
    layer, optimizer = h.built_layer((None, 3)), wrapped(0.5, gradient_accumulation_steps=2)
    data = h.pieces([(4, 3)] * 2)
    if used:
        h.trainer(0, layer, optimizer, "eager")(data[:1])
    # No stock optimizer of Keras 2 pickles, but the legacy ones can be copied.
    copy = pickle.loads(pickle.dumps(optimizer)) if h.KERAS_3 else deepcopy(optimizer)
    assert isinstance(copy, base) and copy.get_config() == optimizer.get_config()
    # Keras 3 restores a stock optimizer without its slots, and Keras 2 with them.
    for x in data[1:] if used and not h.KERAS_3 else data:
        h.trainer(0, layer, copy, "eager")([x])
    h.assert_statistics(layer, reference.moving(data, 0.5))


def test_a_config_leaves_the_class_alone():
    class Watched(models.Net):
        def get_config(self):
            seen.append(type(self))
            return super().get_config()

    seen, model = [], Watched()
    model(np.ones((1, 3), "float32"))
    ksb.wrap_model(model).get_config()
    assert seen == [type(model)] != [Watched]
