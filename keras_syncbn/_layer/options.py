"""The layer's settings that `convert` can change."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Mapping

import tensorflow as tf

from keras_syncbn import _arguments, _compat
from keras_syncbn._compat import Config, Variable
from keras_syncbn._statistics.rules import as_momenta

_CLIPPING_KEYS = ("rmin", "rmax", "dmax")


@dataclasses.dataclass
class LayerOptions:
    """The settings are checked on creation, singly and together."""

    momentum: float | Variable = 0.99
    epsilon: float = 1e-3
    synchronized: bool = False
    group_size: int | None = None
    weighting: str = "count"
    virtual_batch_size: int | None = None
    unbiased: bool = True
    updates: str = "optimizer"
    accumulated: bool = False
    fuse: bool = False
    momentum_warmup: bool = False
    trainable_statistics: bool = True
    renorm: bool = False
    renorm_clipping: Mapping[str, float] | None = None
    renorm_momentum: float = 0.99

    def __post_init__(self) -> None:
        if not _is_variable(self.momentum):
            self.momentum = _arguments.number("momentum", self.momentum, 1)
        self.epsilon = _arguments.number("epsilon", self.epsilon, sys.float_info.max)
        self.synchronized = _arguments.flag("synchronized", self.synchronized)
        self.group_size = _arguments.optional_count("group_size", self.group_size)
        self.weighting = _arguments.choice("weighting", self.weighting, ("count", "equal"))
        self.virtual_batch_size = _arguments.optional_count(
            "virtual_batch_size", self.virtual_batch_size
        )
        self.unbiased = _arguments.flag("unbiased", self.unbiased)
        self.updates = _arguments.choice("updates", self.updates, ("optimizer", "call"))
        self.accumulated = _arguments.flag("accumulated", self.accumulated)
        self.fuse = _arguments.flag("fuse", self.fuse)
        self.momentum_warmup = _arguments.flag("momentum_warmup", self.momentum_warmup)
        self.trainable_statistics = _arguments.flag(
            "trainable_statistics", self.trainable_statistics
        )
        self.renorm = _arguments.flag("renorm", self.renorm)
        if self.renorm:
            self.renorm_momentum = _arguments.number("renorm_momentum", self.renorm_momentum, 1)
            self.renorm_clipping = _checked_clipping(self.renorm_clipping)
        elif isinstance(self.renorm_clipping, Mapping):
            self.renorm_clipping = dict(self.renorm_clipping)  # Keras has wrapped it for tracking.
        self._check_together()

    @property
    def communicates(self) -> bool:
        return self.synchronized or self.accumulated

    def _check_together(self) -> None:
        if self.momentum_warmup and self.updates == "call":
            raise ValueError(
                '`momentum_warmup=True` and `updates="call"` exclude each other, as the warm-up '
                "counts an optimizer's updates. Pass `momentum_warmup=False`, or drop `updates`."
            )
        if self.accumulated:
            for name in self._changed(
                "group_size", "weighting", "virtual_batch_size", "renorm", "updates"
            ):
                raise ValueError(
                    f"`{name}={getattr(self, name)!r}` and `accumulated=True` exclude each other. "
                    "The latter normalizes with a memory of all replicas' micro-batches, which the "
                    "optimizer writes. Drop one of them."
                )
        elif self.synchronized and self.virtual_batch_size is not None:
            raise ValueError(
                "`virtual_batch_size` splits a replica's batch and `synchronized=True` joins the "
                "replicas' batches, so they exclude each other. Drop one of them."
            )
        elif not self.synchronized:
            for name in self._changed("group_size", "weighting"):
                raise ValueError(
                    f"`{name}={getattr(self, name)!r}` applies only with `synchronized=True`. "
                    f"Set that, or drop `{name}`."
                )

    def _changed(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) != getattr(LayerOptions, name)]

    @classmethod
    def of(cls, layer: object, **changes: object) -> LayerOptions:
        """Returns the settings of a layer, stock or not, with some of them changed."""
        # A stock Keras 2 layer has a property `updates` that means something else.
        names = (name for name in NAMES if name != "updates" or name in vars(layer))
        held = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
        held["renorm"] = bool(held.get("renorm"))  # The stock layer takes any value for it.
        if held.get("accumulated"):
            held["synchronized"] = vars(layer).get("_asked_synchronized", True)
        return cls(**{**held, **changes})

    def to_config(self) -> Config:
        config = {name: getattr(self, name) for name in NAMES}
        with tf.init_scope():
            return config | {"momentum": float(as_momenta([self.momentum])[0])}

    def check_axis(self, axis: int) -> None:
        if axis == 0 and self.virtual_batch_size is not None:
            raise ValueError(
                "`virtual_batch_size` splits axis 0, which `axis` names as the channel axis. "
                "Drop `virtual_batch_size`, or put the batch on axis 0."
            )

    def apply_to(self, layer: object) -> None:
        for name in NAMES:
            setattr(layer, name, getattr(self, name))
        # A memory implies `synchronized`, but only for as long as the layer has one.
        vars(layer).update(synchronized=self.communicates, _asked_synchronized=self.synchronized)


NAMES = tuple(field.name for field in dataclasses.fields(LayerOptions))


def _is_variable(value: object) -> bool:
    raw = _compat.layers.raw(value)
    return isinstance(raw, tf.Variable) and raw.shape.rank == 0 and raw.dtype.is_floating


def _checked_clipping(clipping: Mapping[str, float] | None) -> dict[str, float]:
    clipping = clipping or {}
    if not isinstance(clipping, Mapping) or set(clipping) - set(_CLIPPING_KEYS):
        raise ValueError(
            f"`renorm_clipping` must be a dict with some of the keys {_CLIPPING_KEYS}. "
            f"Received: renorm_clipping={clipping!r}"
        )
    limits = {
        key: _arguments.number(f"renorm_clipping[{key!r}]", limit, float("inf"))
        for key, limit in clipping.items()
        if limit is not None
    }
    if limits.get("rmin", 0) > limits.get("rmax", float("inf")):
        raise ValueError(f"`renorm_clipping` needs rmin <= rmax. Received: {limits}")
    return limits
