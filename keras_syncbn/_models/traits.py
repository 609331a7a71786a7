"""What `convert` and `wrap_model` add to a model's class, and how that is saved."""

import dataclasses
import functools
import inspect
from typing import Any

import tensorflow as tf

from keras_syncbn import _compat, _subclassing
from keras_syncbn._compat import keras
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._layer.options import Options
from keras_syncbn._models import finding, swapping
from keras_syncbn._optimizer.factory import wrap_optimizer

_KEY = "keras_syncbn"


class _Changed(_compat.Mixin):
    """A container that its own code would load unconverted and unwrapped.

    Its config has the options of each normalization layer in it, or None for a stock one. A loaded
    container is converted as soon as it has all those layers, which it may make only in `build`.
    """

    _syncbn_base: type
    _syncbn_wrapped = False

    def get_config(self) -> dict[str, Any]:
        cls = type(self)
        # Keras writes a config by itself only for a class that does not override this method.
        _compat.layers.set_class(self, self._syncbn_base)
        try:
            config = self.get_config()
        finally:
            _compat.layers.set_class(self, cls)
        layers = vars(self).get("_syncbn_pending") or [
            dataclasses.asdict(Options.of(layer)) if isinstance(layer, BatchNormReplica) else None
            for layer in finding.normalizations(self)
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
        if finding.normalizations(self) and not isinstance(self, keras.Model):
            self.built = True  # or Keras 2 would make the layers again at the first call
        _convert_pending(self)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().__call__(*args, **kwargs)
        _convert_pending(self)
        return outputs


class _Wrapped(_compat.Mixin):
    _syncbn_base: Any
    _syncbn_wrapped = True

    def compile(self, *args: Any, **kwargs: Any) -> None:
        def wrapped(value: Any) -> Any:
            return (
                wrap_optimizer(value) if isinstance(value, _compat.optimizers.OPTIMIZERS) else value
            )

        with _compat.scope_of(self.distribute_strategy):
            # A custom `compile` may take several optimizers, under any names.
            bound = inspect.signature(super().compile).bind(*args, **kwargs)
            if "optimizer" in bound.signature.parameters:
                bound.apply_defaults()
                optimizer = _compat.models.resolve_optimizer(bound.arguments["optimizer"])
                bound.arguments["optimizer"] = optimizer
            super().compile(
                *map(wrapped, bound.args), **{k: wrapped(v) for k, v in bound.kwargs.items()}
            )
            wrap_compiled(self)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        base = self._syncbn_base
        if (base.compile, base.compile_from_config) == (
            keras.Model.compile,
            keras.Model.compile_from_config,
        ):
            with _compat.scope_of(self.distribute_strategy):
                _compat.models.compile_from_config(self, config)
        else:
            super().compile_from_config(config)


class ChangedModel(_subclassing.Loader):
    """Loads a saved model or layer that was converted or wrapped."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        record = config.pop(_KEY)
        return _restore(_subclassing.load_base(config), record)


def base_class(container: Any) -> type:
    return getattr(type(container), "_syncbn_base", type(container))


def mark(container: Any, wrapped: bool = False) -> None:
    """Makes the container save its conversions, and perhaps wraps it too."""
    wrapped = wrapped or isinstance(container, _Wrapped)
    _compat.layers.set_class(container, _derive(base_class(container), wrapped))


def unmark(container: Any) -> None:
    vars(container).pop("_syncbn_pending", None)
    _compat.layers.set_class(container, base_class(container))


def wrap_compiled(model: Any) -> None:
    """Wraps the optimizers that a model holds, with the loss scaler that `compile` may add."""
    for value in list(vars(model).values()):
        if isinstance(value, _compat.optimizers.OPTIMIZERS):
            wrap_optimizer(value)
    _compat.models.after_compile(model)
    _compat.models.forget_traces(model)


@functools.cache
def _derive(base: type, wrapped: bool) -> type:
    mixins = (_Wrapped, _compat.models.TrainingHooks, _Changed) if wrapped else (_Changed,)
    return ChangedModel.derive(base, mixins, _syncbn_base=base)


def _restore(container: Any, record: dict[str, Any]) -> Any:
    mark(container, record["wrapped"])
    if any(record["layers"]):
        # A tuple in `vars`, out of sight of Keras's trackers.
        vars(container)["_syncbn_pending"] = tuple(record["layers"])
        _convert_pending(container)
    return container


def _convert_pending(container: Any) -> None:
    pending = vars(container).get("_syncbn_pending")
    if pending and len(layers := finding.normalizations(container)) == len(pending):
        del vars(container)["_syncbn_pending"]
        for layer, options in zip(layers, pending):
            if options:
                swapping.to_replica(layer, swapping.plan(layer, options))
