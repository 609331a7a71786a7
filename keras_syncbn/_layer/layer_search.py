"""Finds the layers of a model."""

from keras_syncbn import _compat
from keras_syncbn._compat import Layer, Model, keras


def all_layers(root: Layer) -> list[Layer]:
    return [root, *_compat.sublayers(root)]


def normalizations(root: Layer) -> list[Layer]:
    """Returns the batch normalization layers, stock or not, each once."""
    return [layer for layer in all_layers(root) if isinstance(layer, _compat.layers.Normalization)]


def check_model(caller: str, model: Model) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"`{caller}` takes a `{keras.__name__}.Model`. Received: {model!r}. Put a single "
            "layer into a `Sequential`. For `tf_keras`, first set TF_USE_LEGACY_KERAS=1."
        )


def check_built(caller: str, model: Model) -> None:
    check_model(caller, model)
    # A container without a `call`, such as a GAN, is never built itself.
    layers = normalizations(model)
    if not model.built and not (layers and all(layer.built for layer in layers)):
        raise ValueError(
            f"`{caller}` needs a built model, but '{model.name}' is not built. Give it an "
            "`Input`, or call it on a batch first."
        )


def required_normalizations(caller: str, model: Model) -> list[Layer]:
    check_built(caller, model)
    if layers := normalizations(model):
        return layers
    raise ValueError(
        f"Model '{model.name}' has no batch normalization layer, so `{caller}` has nothing to do. "
        "`wrap_model` and `wrap_optimizer` work without it."
    )


def holds(model: Model, layers: list[Layer]) -> bool:
    """Whether the model is or contains one of these layers."""
    return not set(map(id, layers)).isdisjoint(map(id, all_layers(model)))
