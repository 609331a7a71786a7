"""`convert`, `wrap_model` and `revert`."""

from typing import Any, TypeVar

from keras_syncbn import _compat
from keras_syncbn._compat import keras
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._layer.options import NAMES
from keras_syncbn._models import (
    fused_activations,
    layer_search,
    serialization,
    swapping,
    weight_files,
    wrapped_model,
)

Model = TypeVar("Model", bound=keras.Model)


def convert(model: Model, **layer_options: Any) -> Model:
    """Makes every `BatchNormalization` of a built model a `BatchNormReplica`, in place.

    Predictions, weights, names, sharing and `trainable` flags are kept. If any layer cannot be
    converted, nothing changes. Weight files then go both ways between the model and a stock one.

    Args:
        model: A Functional, Sequential or subclassed model, nested to any depth.
        **layer_options: For every layer: `synchronized`, `group_size`, `weighting`,
            `virtual_batch_size`, `unbiased`, `updates`, `accumulated`, `fuse`, `renorm`,
            `renorm_clipping`, `renorm_momentum`, `momentum` or `epsilon`.

    With `fuse=True`, an activation layer that follows a converted layer, with a residual addition
    in between or not, runs inside that layer's kernels in training. That changes no result.

    Returns:
        The model. It is uncompiled, as is every other one that has trained a converted layer.

    Example:
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
        >>> type(convert(model, synchronized=True).layers[0]).__name__
        'BatchNormReplica'
    """
    layers = layer_search.required_normalizations("convert", model)
    if unknown := sorted(set(layer_options) - set(NAMES)):
        raise TypeError(f"`convert` can set the layer options {NAMES}. Received: {unknown}")
    plans = [swapping.plan(layer, layer_options) for layer in layers]
    for layer, options in zip(layers, plans):
        swapping.to_replica(layer, options)
    fused_activations.follow_options(model)
    for container in _opaque_containers(model, outermost=True):
        serialization.mark(container)
    weight_files.attach(model)
    _uncompile(model, layers)
    return model


def wrap_model(model: Model) -> Model:
    """Makes a model's `compile` wrap its optimizer, and its `fit` work under any split, in place.

    `fit`, `evaluate` and `predict` then run on multiple workers, with batches that do not divide,
    and with `steps_per_execution`. Replicas and micro-batches count by their size. A custom
    `train_step` is kept, and the wrapping survives saving. With `jit_compile=True`, XLA compiles
    each replica's forward and backward pass, which Keras 3 declines to do under a strategy.

    Returns:
        The model. If it was compiled, it still is, and its optimizer is wrapped.
    """
    layer_search.check_model("wrap_model", model)
    serialization.mark(model, wrapped=True)
    with _compat.scope_of(model.distribute_strategy):
        wrapped_model.wrap_compiled(model)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert` and `wrap_model` in place, so that the model loads without this package.

    Returns:
        The model, uncompiled, with the same predictions.
    """
    if serialization.base_class(model) is type(model):
        layer_search.required_normalizations("revert", model)
    layers = [
        layer for layer in layer_search.all_layers(model) if isinstance(layer, BatchNormReplica)
    ]
    for layer in layers:
        if type(layer) is not BatchNormReplica:
            raise ValueError(
                f"Layer '{layer.name}' is a {type(layer).__name__}, a subclass of "
                "`BatchNormReplica`, and would lose its own behaviour. Replace it, or serve the "
                "model through `model.export`."
            )
        swapping.check_revertible(layer)
    # The models whose steps `wrap_model` has changed need compiling again too.
    changed = [m for m in layer_search.all_layers(model) if serialization.is_wrapped(m)]
    for layer in layers:
        swapping.to_stock(layer)
    fused_activations.follow_options(model)
    for container in layer_search.all_layers(model):
        serialization.unmark(container)
    _uncompile(model, layers + changed)
    return model


def _opaque_containers(layer: Any, outermost: bool) -> list[Any]:
    """Finds the containers whose config may not list their layers.

    These are the outermost ones of a user's own class, and every such model inside them.
    """
    if isinstance(layer, BatchNormReplica) or not layer_search.normalizations(layer):
        return []
    opaque = serialization.base_class(layer) not in _compat.models.TRANSPARENT
    found = [layer] if opaque and (outermost or isinstance(layer, keras.Model)) else []
    for child in _compat.layers.sublayers(layer, recursive=False):
        found += _opaque_containers(child, outermost and not opaque)
    return found


def _uncompile(model: Any, changed: list[Any]) -> None:
    """Uncompiles the model and its changed parts, and leaves no other model with a stale trace."""
    for part in layer_search.all_layers(model):
        if part is model or (isinstance(part, keras.Model) and layer_search.holds(part, changed)):
            _compat.models.uncompile(part)
    for other in layer_search.models_holding(changed):
        if other.train_function is None or other.run_eagerly:
            _compat.models.forget_traces(other)
        else:
            # Its optimizer was built on variables that are gone.
            _compat.models.uncompile(other)
