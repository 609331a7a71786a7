"""`prepare`, and its parts `convert` and `wrap_model`, and `revert`."""

import enum
import os
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from keras_syncbn import _arguments, _compat
from keras_syncbn._compat import Config, Layer, Model, Variable, keras
from keras_syncbn._conversion import (  # noqa: F401
    fused_activations,
    holders,
    serialization,
    swapping,
    weight_files,
)
from keras_syncbn._conversion.transaction import all_or_nothing
from keras_syncbn._fit import frozen_layers, pieces
from keras_syncbn._fit.upkeep import optimizers_of, our_layers, updaters_of
from keras_syncbn._layer import layer_search
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._layer.options import NAMES, LayerOptions
from keras_syncbn._losses import choosing

AnyModel = TypeVar("AnyModel", bound=keras.Model)


class _Default(enum.Enum):
    """None switches `micro_batch_size` off, so another value must mean that it is not given."""

    KEPT = enum.auto()

    def __repr__(self) -> str:
        return "<kept>"


def prepare(
    model: AnyModel,
    *,
    loss_splits: bool | None = None,
    micro_batch_size: int | _Default | None = _Default.KEPT,
    **options: Any,
) -> AnyModel:
    """Readies a built model to train as on the whole batch, in place.

    It is `convert` with the `options`, and then `wrap_model` with the other arguments. It passes
    `fuse=True`, `momentum_warmup=True` and `trainable_statistics=False` unless they are given or
    excluded. It also takes a model without batch normalization. A second call changes only the
    options that it is given. An error or an interrupt leaves the model as it was, or finished.

    Returns:
        The model. If it was compiled it still is, and its optimizer keeps its slots and its
        `iterations`, so a run can switch over in the middle. So do compiled models inside it.

    Example:
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
        >>> prepare(model, accumulated=True).layers[0].momentum_warmup
        True
    """
    layer_search.check_built("prepare", model)
    set_options = _planned_steps(model, loss_splits, micro_batch_size)
    layers = layer_search.normalizations(model)

    def with_defaults(layer: Layer) -> Config:
        # A layer that was prepared before keeps its options, as far as the new ones allow.
        defaults = {"fuse": True, "momentum_warmup": True, "trainable_statistics": False}
        defaults = {} if vars(layer).get("_wraps_model") else defaults
        by_call = options.get("updates", vars(layer).get("updates")) == "call"
        return defaults | ({"momentum_warmup": False} if by_call else {}) | options

    apply = _planned("prepare", model, layers, with_defaults, options)
    compiled = [part for part in _parts_holding(model, layers) if optimizers_of(part)]
    with all_or_nothing(model):
        # The optimizers are wrapped first, while the variables that they were built on still exist.
        for each in (model, *compiled):
            serialization.wrap(each)
        apply()
        for each in (model, *compiled):
            set_options(each)
            serialization.wrap(each)
            for updater in updaters_of(each):
                updater.follow_conversion(each)
    return model


def convert(model: AnyModel, **layer_options: Any) -> AnyModel:
    """Makes every `BatchNormalization` of a built model a `BatchNormReplica`, in place.

    Predictions, weights, names, sharing and `trainable` flags are kept. If any layer cannot be
    converted, nothing changes. Weight files then go both ways between the model and a stock one.

    Args:
        model: A Functional, Sequential or subclassed model, nested to any depth.
        **layer_options: For every layer: `synchronized`, `group_size`, `weighting`,
            `virtual_batch_size`, `unbiased`, `updates`, `accumulated`, `fuse`, `momentum_warmup`,
            `trainable_statistics`, `renorm`, `renorm_clipping`, `renorm_momentum`, `momentum` or
            `epsilon`. For the whole model: `recompute`.

    With `fuse=True`, an activation layer that follows a converted layer, with a residual addition
    in between or not, runs inside that layer's kernels in training. That changes no result.

    With `recompute=True`, a traced training step keeps only a few activations, and computes the
    others again in the backward pass. That changes no result either.

    Returns:
        The model. It is uncompiled. Compile again any other model that holds a converted layer.

    Example:
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
        >>> type(convert(model, synchronized=True).layers[0]).__name__
        'BatchNormReplica'
    """
    layer_search.check_built("convert", model)
    layers = layer_search.normalizations(model)
    if set(layer_options) != {"recompute"}:
        layer_search.required_normalizations("convert", model)
    apply = _planned("convert", model, layers, lambda _: layer_options, layer_options)
    with all_or_nothing(model):
        apply()
        for each in (model, *_parts_holding(model, layers)):
            _uncompile(each)
    return model


def _planned(
    caller: str,
    model: Model,
    layers: list[Layer],
    options_for: Callable[[Layer], Config],
    given: Config,
) -> Callable[[], None]:
    """Checks all the options, and returns a function that applies them."""
    if unknown := sorted(set(given) - {*NAMES, "recompute"}):
        raise TypeError(
            f"`{caller}` can set `recompute` and the layer options {NAMES}. Received: {unknown}"
        )
    recompute = _arguments.flag(
        "recompute", given.get("recompute", serialization.recomputes(model))
    )
    if not layers:
        LayerOptions(**_of_layers(given))
    plans = [swapping.plan(layer, _of_layers(options_for(layer))) for layer in layers]

    def apply() -> None:
        for layer, options in zip(layers, plans):
            swapping.to_replica(layer, options)
        fused_activations.follow_options(model)
        for container in _opaque_containers(model, outermost=True):
            serialization.mark(container)
        if "recompute" in given:
            serialization.set_recompute(model, recompute)

    return apply


def _of_layers(options: Config) -> Config:
    return {name: value for name, value in options.items() if name != "recompute"}


def wrap_model(
    model: AnyModel,
    *,
    loss_splits: bool | None = None,
    micro_batch_size: int | _Default | None = _Default.KEPT,
) -> AnyModel:
    """Makes a model's `compile` wrap its optimizer, and its `fit` work under any split, in place.

    `fit`, `evaluate` and `predict` then run on multiple workers, with batches that do not divide,
    and with `steps_per_execution`. Replicas and micro-batches count by their size. A custom
    `train_step` is kept, and the wrapping survives saving. With `jit_compile=True`, XLA compiles
    each replica's forward and backward pass, which Keras 3 declines to do under a strategy.

    Each compiled loss is taken on all replicas' rows, so that a Dice or contrastive loss is the
    whole batch's. Keras's own losses that treat each row alone need no such gathering.

    Args:
        model: Any Keras model.
        loss_splits: True says that your own losses treat each row alone too, and saves the
            gathering. None keeps what the model has, which at first is False.
        micro_batch_size: Each replica takes its rows of a batch in pieces of this many. The batch
            is still one update, and its loss reaches across the pieces. None switches that off.

    Returns:
        The model. If it was compiled, it still is, and its optimizer is wrapped.
    """
    layer_search.check_model("wrap_model", model)
    set_options = _planned_steps(model, loss_splits, micro_batch_size)
    with all_or_nothing(model):
        set_options(model)
        serialization.wrap(model)
    return model


def _planned_steps(
    model: Model, loss_splits: bool | None, size: int | _Default | None
) -> Callable[[Model], None]:
    """Checks the options of a model's steps, and returns a function that gives a model those."""
    splits = None if loss_splits is None else _arguments.flag("loss_splits", loss_splits)
    if not isinstance(size, _Default) and (
        size := _arguments.optional_count("micro_batch_size", size)
    ):
        pieces.check_model(model)

    def apply(each: Model) -> None:
        if splits is not None:
            choosing.set_loss_splits(each, splits)
        if not isinstance(size, _Default):
            pieces.set_size(each, size)

    return apply


def revert(model: AnyModel, *, copy: bool = False) -> AnyModel:
    """Undoes `convert` and `wrap_model` in place, so that the model loads without this package.

    Args:
        model: A model that was converted or wrapped.
        copy: Leave the model as it is, so that it trains on, and return a stock copy of it.

    Returns:
        The stock model, uncompiled, with the same predictions.
    """
    if serialization.base_class(model) is type(model):
        layer_search.required_normalizations("revert", model)
    layers = our_layers(model)
    for layer in layers:
        if type(layer) is not BatchNormReplica:
            raise ValueError(
                f"Layer '{layer.name}' is a {type(layer).__name__}, a subclass of "
                "`BatchNormReplica`, and would lose its own behaviour. Replace it, or serve the "
                "model through `model.export`."
            )
        swapping.check_revertible(layer)
    if _arguments.flag("copy", copy):
        twin = _copy_of(model)
        return revert(twin) if layers or serialization.base_class(twin) is not type(twin) else twin
    # The models whose steps `wrap_model` has changed need compiling again too.
    changed = [m for m in layer_search.all_layers(model) if serialization.is_wrapped(m)]
    with all_or_nothing(model):
        for layer in layers:
            swapping.to_stock(layer)
        fused_activations.follow_options(model)
        for container in layer_search.all_layers(model):
            serialization.unmark(container)
        for each in (model, *_parts_holding(model, layers + changed)):
            for updater in updaters_of(each):
                updater.follow_conversion(each)
            _uncompile(each)
    return model


def _uncompile(model: Model) -> None:
    _compat.models.uncompile(model)
    frozen_layers.forget(model)


def _opaque_containers(layer: Layer, outermost: bool) -> list[Layer]:
    """Finds the containers whose config may not list their layers.

    These are the outermost ones of a user's own class, and every such model inside them.
    """
    if isinstance(layer, BatchNormReplica) or not layer_search.normalizations(layer):
        return []
    opaque = serialization.base_class(layer) not in _compat.models.TRANSPARENT
    found = [layer] if opaque and (outermost or isinstance(layer, keras.Model)) else []
    for child in _compat.sublayers(layer, recursive=False):
        found += _opaque_containers(child, outermost and not opaque)
    return found


def _parts_holding(model: Model, layers: list[Layer]) -> list[Model]:
    """Returns the models inside this one that are or hold any of these layers."""
    parts = (part for part in _compat.sublayers(model) if isinstance(part, keras.Model))
    return [part for part in parts if layer_search.holds(part, layers)]


def stock_weights(model: Model) -> list[Variable]:
    """Returns the variables that a model's stock twin has, in its order.

    They pair a student with a teacher in another mode, and feed a stock model's `set_weights`.

    Example:
        >>> model = keras.Sequential([keras.Input((3,)), BatchNormReplica()])
        >>> len(model.weights), len(stock_weights(model))
        (5, 4)
    """
    if not isinstance(model, keras.layers.Layer):
        raise TypeError(f"`stock_weights` takes a Keras model or layer. Received: {model!r}")
    return _compat.layers.stock_weights(model)


def _copy_of(model: AnyModel) -> AnyModel:
    """Saves and loads the model, which also carries what layers have adapted, such as words."""
    parts = layer_search.all_layers(model)
    known = {
        cls.__name__: cls
        for cls in map(serialization.base_class, parts)
        if not cls.__module__.startswith(("keras", "tf_keras"))
    }
    try:
        with tempfile.TemporaryDirectory() as directory:
            model.save(path := os.path.join(directory, "copy.keras"))
            copy = keras.models.load_model(path, known, compile=False, safe_mode=False)
        for mine, theirs in zip(stock_weights(copy), stock_weights(model), strict=True):
            # Keras 2 lists a vocabulary among the weights, and the file has carried that.
            if hasattr(mine, "assign"):
                mine.assign(theirs.numpy())
        for mine, theirs in zip(layer_search.all_layers(copy), parts):
            if getattr(theirs, "is_adapted", False):
                mine.finalize_state()  # Keras 2 would leave a `Discretization` without its bins.
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(
            f"`revert(copy=True)` makes model '{model.name}' anew from its config, which failed. "
            "Give its classes a `get_config`, or build a stock model yourself and pass "
            f"`stock_weights(model)` to its `set_weights`. The cause was: {error}"
        ) from error
    return copy
