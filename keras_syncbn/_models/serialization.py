"""What `convert` and `wrap_model` add to a model's class, and how that is saved."""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from keras_syncbn import _compat, _subclassing
from keras_syncbn._compat import keras
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._layer.options import LayerOptions
from keras_syncbn._models import fused_activations, layer_search, swapping, weight_files
from keras_syncbn._models.wrapped_model import WrappedModelMixin

_KEY = "keras_syncbn"


class _RecordsConversions(_compat.Mixin):
    """Records the conversions in a container's config, and applies them again on loading.

    The config has the options of each normalization layer in it, or None for a stock one. A loaded
    container is converted as soon as it has all those layers, which it may make only in `build`.
    """

    _syncbn_base: type
    _syncbn_wrapped = False

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        layers = vars(self).get("_syncbn_pending") or [
            dataclasses.asdict(LayerOptions.of(layer))
            if isinstance(layer, BatchNormReplica)
            else None
            for layer in layer_search.normalizations(self)
        ]
        record = {"wrapped": self._syncbn_wrapped, "layers": list(layers)}
        return {**config, _KEY: record, **_subclassing.describe(self._syncbn_base)}

    @classmethod
    def from_config(cls, config: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        config = {key: value for key, value in config.items() if key != _subclassing.BASE_KEY}
        record = config.pop(_KEY, {"wrapped": cls._syncbn_wrapped, "layers": []})
        return _restore(cls._syncbn_base.from_config(config, *args, **kwargs), record)  # type: ignore[attr-defined]

    def build_from_config(self, config: dict[str, Any]) -> None:
        super().build_from_config(config)
        if layer_search.normalizations(self) and not isinstance(self, keras.Model):
            self.built = True  # Keras 2 would otherwise make the layers again at the first call.
        _convert_pending(self)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().__call__(*args, **kwargs)
        _convert_pending(self)
        return outputs


class ChangedModel(_subclassing.Loader):
    """Loads a saved model or layer that was converted or wrapped."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        record = config.pop(_KEY)
        return _restore(_subclassing.load_base(config), record)


def base_class(container: Any) -> type:
    return getattr(type(container), "_syncbn_base", type(container))


def is_wrapped(container: Any) -> bool:
    return isinstance(container, WrappedModelMixin)


def mark(container: Any, wrapped: bool = False) -> None:
    """Makes the container save its conversions, and perhaps wraps it too."""
    wrapped = wrapped or is_wrapped(container)
    _compat.layers.set_class(container, _derive(base_class(container), wrapped))
    if isinstance(container, keras.Model):
        weight_files.attach(container)


def unmark(container: Any) -> None:
    vars(container).pop("_syncbn_pending", None)
    weight_files.detach(container)
    _compat.layers.set_class(container, base_class(container))


@functools.cache
def _derive(base: type, wrapped: bool) -> type:
    # Keras writes a config by itself only if `get_config` carries the mark of its default one.
    # `wraps` passes on that mark where the base class has it.
    @functools.wraps(base.get_config)  # type: ignore[attr-defined]
    def get_config(self: Any) -> dict[str, Any]:
        return _RecordsConversions.get_config(self)

    mixins = (WrappedModelMixin,) * wrapped
    return ChangedModel.derive(
        base,
        (*mixins, _RecordsConversions),
        (_derive, (base, wrapped)),
        _syncbn_base=base,
        get_config=get_config,
    )


def _restore(container: Any, record: dict[str, Any]) -> Any:
    mark(container, record["wrapped"])
    if any(record["layers"]):
        # A tuple in `vars` is out of sight of Keras's trackers.
        vars(container)["_syncbn_pending"] = tuple(record["layers"])
        _convert_pending(container)
    return container


def _convert_pending(container: Any) -> None:
    pending = vars(container).get("_syncbn_pending")
    if pending and len(layers := layer_search.normalizations(container)) == len(pending):
        del vars(container)["_syncbn_pending"]
        for layer, options in zip(layers, pending):
            if options:
                swapping.to_replica(layer, swapping.plan(layer, options))
        fused_activations.follow_options(container)
