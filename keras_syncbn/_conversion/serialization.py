"""What `convert` and `wrap_model` add to a model's class, and how that is saved."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from keras_syncbn import _compat, _subclassing
from keras_syncbn._compat import Config, Layer, Model, keras
from keras_syncbn._conversion import fused_activations, swapping
from keras_syncbn._fit import pieces
from keras_syncbn._fit.upkeep import optimizers_of
from keras_syncbn._fit.wrapped_model import DrivenModel, WrappedModelMixin, wrap_compiled
from keras_syncbn._layer import layer_search
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._layer.options import LayerOptions
from keras_syncbn._losses import choosing
from keras_syncbn._recomputing.tracing import RecomputingMixin
from keras_syncbn._turns.turns import keep_apart

_KEY = "keras_syncbn"


class _RecordsConversions(_compat.layers.KeepsOrder):
    """Records the conversions in a container's config, and applies them again on loading.

    The config has the options of each normalization layer in it, or None for a stock one. A loaded
    container is converted as soon as it has all those layers, which it may make only in `build`.
    """

    _syncbn_base: type[Layer]
    _syncbn_wrapped = False

    def get_config(self) -> Config:
        config = super().get_config()
        layers = vars(self).get("_syncbn_pending") or [
            LayerOptions.of(layer).to_config() if isinstance(layer, BatchNormReplica) else None
            for layer in layer_search.normalizations(self)
        ]
        record = _options_of(self) | {"layers": list(layers)}
        return {**config, _KEY: record, **_subclassing.describe(self._syncbn_base)}

    @classmethod
    def from_config(cls, config: Config, *args: Any, **kwargs: Any) -> Any:
        config = {key: value for key, value in config.items() if key != _subclassing.BASE_KEY}
        record = config.pop(_KEY, {"wrapped": cls._syncbn_wrapped, "layers": []})
        return _restore(cls._syncbn_base.from_config(config, *args, **kwargs), record)

    def _save(self, filepath: str, *args: Any, **kwargs: Any) -> object:
        """Keras 2 joins the layers of a SavedModel only for its own classes, so it gets those."""
        is_file = str(filepath).endswith((".keras", ".h5", ".hdf5"))
        stock = [] if is_file or kwargs.get("save_format") == "h5" else _base_classes(self)
        save = self._syncbn_base.save
        with _subclassing.with_classes(e for e in stock if e[1] in _compat.models.TRANSPARENT):
            return save(self, filepath, *args, **kwargs)

    def _save_to_preset(self, *args: Any, **kwargs: Any) -> object:
        """KerasHub loads only a preset that names its own classes, so it gets the stock ones."""
        with _subclassing.with_classes(_base_classes(self)):
            return self.save_to_preset(*args, **kwargs)

    def build_from_config(self, config: Config) -> None:
        super().build_from_config(config)
        if layer_search.normalizations(self) and not isinstance(self, keras.Model):
            self.built = True  # Keras 2 would otherwise make the layers again at the first call.
        _convert_pending(self)

    @_compat.tf_internals.unconverted
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        keep_apart(self)
        outputs = super().__call__(*args, **kwargs)
        _convert_pending(self)
        return outputs


class ChangedModel(_subclassing.Loader):
    """Loads a saved model or layer that was converted or wrapped."""

    @classmethod
    def from_config(cls, config: Config) -> Any:
        config = dict(config)
        record = config.pop(_KEY)
        return _restore(_subclassing.load_base(config), record)


def base_class(container: Layer) -> type:
    return getattr(type(container), "_syncbn_base", type(container))


def is_wrapped(container: Layer) -> bool:
    return isinstance(container, WrappedModelMixin)


def recomputes(container: Layer) -> bool:
    return isinstance(container, RecomputingMixin)


def _options_of(container: Layer) -> Config:
    """Returns the options of the whole model, as they are saved."""
    record: Config = {"wrapped": is_wrapped(container)}
    record |= {"recompute": True} if recomputes(container) else {}
    record |= {"loss_splits": True} if choosing.loss_splits(container) else {}
    return record | ({"micro_batch_size": size} if (size := pieces.size_of(container)) else {})


def mark(container: Layer, wrapped: bool = False, recompute: bool | None = None) -> None:
    """Makes the container save its conversions, and perhaps wraps it too."""
    wrapped = wrapped or is_wrapped(container)
    recompute = recomputes(container) if recompute is None else recompute
    _compat.set_class(container, _derive(base_class(container), wrapped, recompute))


def wrap(model: Model) -> None:
    mark(model, wrapped=True)
    with _compat.scope_of(model.distribute_strategy):
        wrap_compiled(model)


def set_recompute(model: Model, recompute: bool) -> None:
    """A model of a user's own class may have no `call`, so the models in it recompute too."""
    opaque = base_class(model) not in _compat.models.TRANSPARENT
    for part in layer_search.all_layers(model):
        wanted = recompute and (part is model or (opaque and isinstance(part, keras.Model)))
        if wanted != recomputes(part):
            mark(part, recompute=wanted)


def unmark(container: Layer) -> None:
    vars(container).pop("_syncbn_pending", None)
    choosing.set_loss_splits(container, False)
    pieces.set_size(container, None)
    _compat.set_class(container, base_class(container))


@functools.cache
def _derive(base: type[Layer], wrapped: bool, recompute: bool = False) -> type:
    # Keras writes a config by itself only if `get_config` carries the mark of its default one.
    # `wraps` passes on that mark where the base class has it.
    @functools.wraps(base.get_config)
    def get_config(self: Any) -> Config:
        return _RecordsConversions.get_config(self)

    mixins = (WrappedModelMixin,) * wrapped + (RecomputingMixin,) * recompute
    savers = {
        "save": _RecordsConversions._save,
        "save_to_preset": _RecordsConversions._save_to_preset,
    }
    savers = savers if issubclass(base, keras.Model) else {}
    return ChangedModel.derive(
        base,
        (*mixins, _RecordsConversions),
        (_derive, (base, wrapped, recompute)),
        below=DrivenModel if wrapped else None,
        _syncbn_base=base,
        get_config=get_config,
        **{name: method for name, method in savers.items() if hasattr(base, name)},
    )


@functools.cache
def _named(cls: type, name: str) -> type:
    """Weight files do not hold the outermost class's name, so it is free to change."""
    named = ChangedModel.derive(cls, (), (_named, (cls, name)))
    named.__name__ = name
    return named


@contextlib.contextmanager
def _saving_h5(model: Model) -> Iterator[None]:
    """These files have the outermost class's own name in place of its registered one."""
    own: type = type(model)
    parts, name = layer_search.all_layers(model), keras.utils.get_registered_name(own)
    classes = [(model, _named(own, name))] if base_class(model) is not own else []
    changed = any(isinstance(part, BatchNormReplica | _RecordsConversions) for part in parts)
    inner = [part for part in parts[1:] if changed and isinstance(part, keras.Model)]
    with _subclassing.with_classes(classes), _compat.files.in_h5_style(inner):
        yield


_compat.files.around_h5(_saving_h5)


def _copy_options(model: Model, clone: Model) -> None:
    """Gives a clone the options that belong to the whole model. Its layers have their own."""
    if recomputes(model) or choosing.loss_splits(model) or pieces.size_of(model):
        _restore(clone, _options_of(model) | {"layers": []})


_compat.cloning.after_each(_copy_options)


def _base_classes(model: Model) -> list[tuple[Layer, type]]:
    marked = (part for part in layer_search.all_layers(model) if base_class(part) is not type(part))
    return [(part, base_class(part)) for part in marked]


def _restore(container: Layer, record: Config) -> Layer:
    mark(container, record["wrapped"])
    choosing.set_loss_splits(container, record.get("loss_splits", False))
    pieces.set_size(container, record.get("micro_batch_size"))
    if record.get("recompute"):
        set_recompute(container, True)
    if any(record["layers"]):
        # A tuple in `vars` is out of sight of Keras's trackers.
        vars(container)["_syncbn_pending"] = tuple(record["layers"])
        _convert_pending(container)
    if record["wrapped"] and optimizers_of(container):
        wrap(container)  # Its `__init__` has compiled it, before it had our class.
    return container


def _convert_pending(container: Layer) -> None:
    pending = vars(container).get("_syncbn_pending")
    if pending and len(layers := layer_search.normalizations(container)) == len(pending):
        del vars(container)["_syncbn_pending"]
        for layer, options in zip(layers, pending):
            if options:
                swapping.to_replica(layer, swapping.plan(layer, options))
        fused_activations.follow_options(container)
