"""SavedModel and `.h5` files, and models with the habits of KerasHub's tasks."""

import functools
import json

import numpy as np
import pytest

import keras_syncbn as ksb
from keras_syncbn._conversion import serialization
from keras_syncbn._layer.layer_search import normalizations
from tests.helpers import harness as h
from tests.helpers import models
from tests.helpers.harness import keras
from tests.helpers.models import Norm, X, fit, randomized, register, values


def functional():
    inputs = keras.Input((3,))
    return keras.Model(inputs, keras.layers.Dense(1)(keras.layers.ReLU()(Norm()(inputs))))


def half_trained(build):
    """Returns a prepared model with one layer that warms up, and one that does not."""
    model = keras.Sequential([keras.Input((3,)), Norm(), build()])
    randomized(model.layers[1])
    ksb.prepare(model).compile(keras.optimizers.SGD(0.1, 0.5), keras.losses.MeanSquaredError())
    fit(model, X, 4)
    return model


@h.keras_2_only
@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file")
@pytest.mark.parametrize("build", [models.small, functional])
def test_an_h5_file_resumes_exactly(build, tmp_path):
    (model := half_trained(build)).save(tmp_path / "model.h5")
    loaded = keras.models.load_model(tmp_path / "model.h5")
    assert serialization.is_wrapped(loaded)
    for each in (model, loaded):
        fit(each, X, 4)
    h.assert_close(values(loaded), values(model), 0)


@h.keras_2_only
@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file")
def test_an_h5_file_resumes_an_update_on_two_replicas(tmp_path):
    model = ksb.prepare(models.small(), synchronized=True)
    model.compile(h.SGD(0.1, gradient_accumulation_steps=3), keras.losses.Huber())
    fit(model, X, 4)
    model.save(tmp_path / "model.h5")
    with h.scope(2):
        loaded = keras.models.load_model(tmp_path / "model.h5")
    for each in (model, loaded):
        fit(each, X, 4)
    h.assert_close(values(loaded), values(model))


@h.keras_2_only
@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file")
def test_an_h5_file_loads_with_a_loss_scaler(tmp_path):
    model = ksb.prepare(randomized(models.small()))
    scaler = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=8.0)
    model.compile(scaler, keras.losses.Huber())
    fit(model, X, 4)
    model.save(tmp_path / "model.h5")
    loaded = keras.models.load_model(tmp_path / "model.h5")
    for each in (model, loaded):
        fit(each, X, 4)
    h.assert_close(values(loaded), values(model), 1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("build", [models.small, functional])
@pytest.mark.parametrize("name", ["model.h5", pytest.param("saved", marks=h.keras_2_only)])
def test_the_older_formats_load_whole_and_train_on(name, build, compiled, tmp_path):
    model, loss = ksb.prepare(randomized(build()), synchronized=True), keras.losses.Huber()
    if compiled:
        model.compile("sgd", loss)
    (model.save if compiled else functools.partial(keras.models.save_model, model))(tmp_path / name)
    loaded = keras.models.load_model(tmp_path / name)
    assert len(loaded.layers) == len(model.layers) and normalizations(loaded)[0].synchronized
    for each in (model, loaded):
        # Keras 3 cannot go on with the optimizer from an `.h5` file, whatever the model.
        if h.KERAS_3 or not compiled:
            each.compile("sgd", loss)
        fit(each, X, 4)
    assert serialization.is_wrapped(loaded)
    h.assert_close(values(loaded), values(model), 1e-6)


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file")
def test_an_h5_file_takes_several_memories(tmp_path):
    model = ksb.prepare(
        keras.Sequential([keras.Input((3,)), Norm(), functional()]), accumulated=True
    )
    model.compile(h.SGD(gradient_accumulation_steps=2), keras.losses.Huber())
    fit(model, X, 4)
    model.save(tmp_path / "model.h5")
    h.assert_close(values(keras.models.load_model(tmp_path / "model.h5")), values(model), 0)


@register
class Backbone(keras.Model):
    def __init__(self, width=2, name=None):
        inputs = keras.Input((3,))
        super().__init__(inputs, keras.layers.Dense(width)(Norm()(inputs)), name=name)
        self.width = width

    def get_config(self):
        return {"width": self.width, "name": self.name}

    @classmethod
    def from_config(cls, config):
        return cls(**config)


@register
class Task(keras.Model):
    """Compiles itself, and writes presets that must name its own classes."""

    def __init__(self, backbone, name=None):
        inputs = keras.Input((3,))
        super().__init__(inputs, keras.layers.Dense(1)(backbone(inputs)), name=name)
        self.backbone = backbone
        self.compile()

    def compile(self, optimizer="auto", loss="mse", **kwargs):
        optimizer = keras.optimizers.SGD(0.1) if optimizer == "auto" else optimizer
        super().compile(optimizer=optimizer, loss=loss, **kwargs)

    def get_config(self):
        return {"backbone": keras.layers.serialize(self.backbone), "name": self.name}

    @classmethod
    def from_config(cls, config):
        return cls(keras.layers.deserialize(config["backbone"]), config["name"])

    def save_to_preset(self, directory):
        config = keras.utils.serialize_keras_object(self)
        kept = {key: value for key, value in config.items() if not key.endswith("_config")}
        (directory / "task.json").write_text(json.dumps(kept))
        self.save_weights(str(directory / "task.weights.h5"))

    @classmethod
    def from_preset(cls, directory):
        config = json.loads((directory / "task.json").read_text())
        assert issubclass(keras.utils.get_registered_object(config["registered_name"]), cls)
        task = keras.utils.deserialize_keras_object(config)
        task.load_weights(str(directory / "task.weights.h5"))
        return task


@pytest.mark.filterwarnings("ignore:.*`compile\\(\\)` was not called", "ignore:Skipping variable")
def test_a_task_that_compiles_itself_loads_and_trains_on(tmp_path):
    model = ksb.prepare(randomized(Task(Backbone())))
    model.save(tmp_path / "task.keras")
    loaded = keras.models.load_model(tmp_path / "task.keras")
    before = values(model)
    for each in (model, loaded):
        fit(each, X, 4)
    h.assert_close(values(loaded), values(model), 0)
    assert not any(map(np.array_equal, values(model), before))


@pytest.mark.filterwarnings("ignore:Skipping variable")
def test_a_preset_loads_as_the_stock_task(tmp_path):
    model = ksb.prepare(randomized(Task(Backbone())))
    model.save_to_preset(tmp_path)
    loaded = Task.from_preset(tmp_path)
    assert type(loaded) is Task and serialization.is_wrapped(model)
    h.assert_close([loaded(X)], [model(X)], 1e-6)
