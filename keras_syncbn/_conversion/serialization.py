"""What `convert` and `wrap_model` add to a model's class, and how that is saved."""

import functools
from typing import Any

import tensorflow as tf

from keras_syncbn import _compat, _subclassing
from keras_syncbn._compat import Config, Layer, Model, keras
from keras_syncbn._conversion import fused_activations, swapping, weight_files
from keras_syncbn._fit.wrapped_model import WrappedModelMixin, wrap_compiled
from keras_syncbn._layer import layer_search
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._layer.options import LayerOptions
from keras_syncbn._recomputing.tracing import RecomputingMixin
from keras_syncbn._turns.turns import keep_apart

_KEY = "keras_syncbn"


class _RecordsConversions(_compat.Mixin):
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
        record = {"wrapped": self._syncbn_wrapped, "layers": list(layers)}
        record |= {"recompute": True} if recomputes(self) else {}
        return {**config, _KEY: record, **_subclassing.describe(self._syncbn_base)}

    @classmethod
    def from_config(cls, config: Config, *args: Any, **kwargs: Any) -> Any:
        config = {key: value for key, value in config.items() if key != _subclassing.BASE_KEY}
        record = config.pop(_KEY, {"wrapped": cls._syncbn_wrapped, "layers": []})
        return _restore(cls._syncbn_base.from_config(config, *args, **kwargs), record)

    def _save(self, filepath: str, *args: Any, **kwargs: Any) -> object:
        """Keras says only a class's name if it cannot load it, so that name tells the package."""
        own: type = type(self)
        named = _named_for_package(own) if str(filepath).endswith(".keras") else own
        _compat.layers.set_class(self, named)
        try:
            return self._syncbn_base.save(self, filepath, *args, **kwargs)
        finally:
            _compat.layers.set_class(self, own)

    def build_from_config(self, config: Config) -> None:
        super().build_from_config(config)
        if layer_search.normalizations(self) and not isinstance(self, keras.Model):
            self.built = True  # Keras 2 would otherwise make the layers again at the first call.
        _convert_pending(self)

    @tf.autograph.experimental.do_not_convert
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


def mark(container: Layer, wrapped: bool = False, recompute: bool | None = None) -> None:
    """Makes the container save its conversions, and perhaps wraps it too."""
    wrapped = wrapped or is_wrapped(container)
    recompute = recomputes(container) if recompute is None else recompute
    _compat.layers.set_class(container, _derive(base_class(container), wrapped, recompute))
    if isinstance(container, keras.Model):
        weight_files.attach(container)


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
    weight_files.detach(container)
    _compat.layers.set_class(container, base_class(container))


@functools.cache
def _derive(base: type[Layer], wrapped: bool, recompute: bool = False) -> type:
    # Keras writes a config by itself only if `get_config` carries the mark of its default one.
    # `wraps` passes on that mark where the base class has it.
    @functools.wraps(base.get_config)
    def get_config(self: Any) -> Config:
        return _RecordsConversions.get_config(self)

    mixins = (WrappedModelMixin,) * wrapped + (RecomputingMixin,) * recompute
    return ChangedModel.derive(
        base,
        (*mixins, _RecordsConversions),
        (_derive, (base, wrapped, recompute)),
        _syncbn_base=base,
        get_config=get_config,
        **({"save": _RecordsConversions._save} if issubclass(base, keras.Model) else {}),
    )


@functools.cache
def _named_for_package(cls: type) -> type:
    """Weight files do not hold the outermost class's name, so it is free to change."""
    named = ChangedModel.derive(cls, (), (_named_for_package, (cls,)))
    named.__name__ = f"keras_syncbn.{cls.__name__}"
    return named


def _restore(container: Layer, record: Config) -> Layer:
    mark(container, record["wrapped"])
    if record.get("recompute"):
        set_recompute(container, True)
    if any(record["layers"]):
        # A tuple in `vars` is out of sight of Keras's trackers.
        vars(container)["_syncbn_pending"] = tuple(record["layers"])
        _convert_pending(container)
    return container


def _convert_pending(container: Layer) -> None:
    pending = vars(container).get("_syncbn_pending")
    if pending and len(layers := layer_search.normalizations(container)) == len(pending):
        del vars(container)["_syncbn_pending"]
        for layer, options in zip(layers, pending):
            if options:
                swapping.to_replica(layer, swapping.plan(layer, options))
        fused_activations.follow_options(container)
