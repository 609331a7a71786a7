"""Imports the Keras that `tf.keras` stands for."""

import importlib
import os
from typing import Any, TypeAlias

import tensorflow as tf

if os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"):
    import tf_keras as keras
else:
    import keras

KERAS_3 = hasattr(keras, "ops")

Initializer: TypeAlias = str | keras.initializers.Initializer
Layer: TypeAlias = keras.layers.Layer
Model: TypeAlias = keras.Model
Optimizer: TypeAlias = keras.optimizers.Optimizer
Variable: TypeAlias = tf.Variable  # Keras 3's own variables stand for one too.
# This is a tensor or an array, or lists, tuples and dicts of them.
Nest: TypeAlias = Any
Config: TypeAlias = dict[str, Any]

if keras.backend.backend() != "tensorflow":
    raise ValueError(
        f"keras_syncbn needs the TensorFlow backend, but Keras uses '{keras.backend.backend()}'. "
        "Set the environment variable KERAS_BACKEND=tensorflow before importing Keras."
    )


def internal(module: str) -> Any:
    """Imports a private module of the running Keras."""
    return importlib.import_module(f"{keras.__name__}.src.{module}")


def class_reference(cls: type) -> Config:
    """Returns the entries by which Keras names a class in a saved config."""
    reference = internal("saving.serialization_lib").serialize_with_public_class(cls)
    return {key: reference[key] for key in ("module", "class_name", "registered_name")}


def instance_of(reference: Config, config: Config) -> Any:
    """Makes an object of the class that `class_reference` has named."""
    name, module, known = reference["class_name"], reference["module"] or "", {}
    if not KERAS_3:
        # While it reads a SavedModel or an `.h5` file, Keras 2 looks for nothing but the name.
        found = keras.utils.get_registered_object(reference["registered_name"])
        package, dot, inside = module.partition(".")
        if found is None and package in ("keras", "tf_keras"):
            found = getattr(importlib.import_module(keras.__name__ + dot + inside), name, None)
        known = {name: found} if isinstance(found, type) else {}
    return keras.utils.deserialize_keras_object(
        {**reference, "config": config}, custom_objects=known
    )


def set_class(target: object, cls: type) -> None:
    """Gives an object another class, past the `__setattr__` in which Keras would track that."""
    if type(target) is not cls:
        object.__setattr__(target, "__class__", cls)


def sublayers(layer: Layer, recursive: bool = True) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=recursive))


def unsupported(cause: str) -> RuntimeError:
    return RuntimeError(
        f"keras_syncbn cannot work safely with this version of Keras, because {cause}. Install a "
        "newer keras_syncbn, or a Keras that docs/compatibility.md lists."
    )


def has_keras_steps(model_class: type[Model]) -> bool:
    """Whether a class trains and tests with the steps that Keras has written."""
    own = model_class.train_step, model_class.test_step
    return own == (keras.Model.train_step, keras.Model.test_step)


def has_keras_training(model_class: type[Model]) -> bool:
    """Whether Keras has written both a class's training step and its total loss."""
    own = model_class.train_step, model_class.compute_loss
    return own == (keras.Model.train_step, keras.Model.compute_loss)
