"""Finds the layers of a model."""

from typing import Any

from keras_syncbn import _compat
from keras_syncbn._compat import keras


def all_layers(root: Any) -> list[Any]:
    return [root, *_compat.layers.sublayers(root)]


def normalizations(root: Any) -> list[Any]:
    """The batch normalization layers, stock or not, each once."""
    return [layer for layer in all_layers(root) if isinstance(layer, _compat.layers.Normalization)]


def check_model(caller: str, model: Any) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"`{caller}` takes a `{keras.__name__}.Model`. Received: {model!r}. Put a single "
            "layer into a `Sequential`. For `tf_keras`, first set TF_USE_LEGACY_KERAS=1."
        )


def check_built(caller: str, model: Any) -> None:
    check_model(caller, model)
    if not model.built:
        raise ValueError(
            f"`{caller}` needs a built model, but '{model.name}' is not built. Give it an "
            "`Input`, or call it on a batch first."
        )


def required_normalizations(caller: str, model: Any) -> list[Any]:
    check_built(caller, model)
    if layers := normalizations(model):
        return layers
    raise ValueError(
        f"Model '{model.name}' has no batch normalization layer, so `{caller}` has nothing to do. "
        "`wrap_model` and `wrap_optimizer` work without it."
    )
