"""`convert`, `wrap_model` and `revert`."""

from typing import Any, TypeVar

from keras_syncbn import _compat
from keras_syncbn._compat import keras
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._layer.options import NAMES
from keras_syncbn._models import finding, swapping, traits

Model = TypeVar("Model", bound=keras.Model)


def convert(model: Model, **layer_options: Any) -> Model:
    """Makes every `BatchNormalization` of a built model a `BatchNormReplica`, in place.

    Predictions, weights, names, sharing and `trainable` flags are kept. If any layer cannot be
    converted, nothing changes. Load a stock model's weight files before converting.

    Args:
        model: A Functional, Sequential or subclassed model, nested to any depth.
        **layer_options: For every layer: `synchronized`, `group_size`, `weighting`,
            `virtual_batch_size`, `unbiased`, `momentum` or `epsilon`.

    Returns:
        The model, uncompiled.

    Example:
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
        >>> type(convert(model, synchronized=True).layers[0]).__name__
        'BatchNormReplica'
    """
    layers = finding.required_normalizations("convert", model)
    if unknown := sorted(set(layer_options) - set(NAMES)):
        raise TypeError(f"`convert` can set the layer options {NAMES}. Received: {unknown}")
    plans = [swapping.plan(layer, layer_options) for layer in layers]
    for layer, options in zip(layers, plans):
        swapping.to_replica(layer, options)
    for container in _opaque_containers(model, outermost=True):
        traits.mark(container)
    _uncompile(model)
    return model


def wrap_model(model: Model) -> Model:
    """Makes a model's `compile` wrap its optimizer, and its `fit` work under any split, in place.

    `fit`, `evaluate` and `predict` then run on multiple workers, with batches that do not divide,
    and with `steps_per_execution`. Each replica's loss is weighted by its rows. A custom
    `train_step` is kept, and the wrapping survives saving.

    Returns:
        The model. If it was compiled, it still is, and its optimizer is wrapped.
    """
    finding.check_model("wrap_model", model)
    traits.mark(model, wrapped=True)
    with _compat.scope_of(model.distribute_strategy):
        traits.wrap_compiled(model)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert` and `wrap_model` in place, so that the model loads without this package.

    Returns:
        The model, uncompiled, with the same predictions.
    """
    if traits.base_class(model) is type(model):
        finding.required_normalizations("revert", model)
    layers = [layer for layer in finding.all_layers(model) if isinstance(layer, BatchNormReplica)]
    for layer in layers:
        if type(layer) is not BatchNormReplica:
            raise ValueError(
                f"Layer '{layer.name}' is a {type(layer).__name__}, a subclass of "
                "`BatchNormReplica`, and would lose its own behaviour. Replace it, or serve the "
                "model through `model.export`."
            )
    for layer in layers:
        swapping.to_stock(layer)
    for container in finding.all_layers(model):
        traits.unmark(container)
    _uncompile(model)
    return model


def _opaque_containers(layer: Any, outermost: bool) -> list[Any]:
    """Those whose config may not list their layers: the outermost, and every model in them."""
    if isinstance(layer, BatchNormReplica) or not finding.normalizations(layer):
        return []
    opaque = traits.base_class(layer) not in _compat.models.TRANSPARENT
    found = [layer] if opaque and (outermost or isinstance(layer, keras.Model)) else []
    for child in _compat.layers.sublayers(layer, recursive=False):
        found += _opaque_containers(child, outermost and not opaque)
    return found


def _uncompile(model: Any) -> None:
    for layer in finding.all_layers(model):
        if isinstance(layer, keras.Model):
            _compat.models.uncompile(layer)
