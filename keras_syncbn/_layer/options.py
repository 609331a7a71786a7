"""The layer's settings that do not shape its weights."""

from __future__ import annotations

import dataclasses
import sys

from keras_syncbn import _checks


@dataclasses.dataclass
class Options:
    """Checked on creation, singly and together."""

    momentum: float = 0.99
    epsilon: float = 1e-3
    synchronized: bool = False
    group_size: int | None = None
    weighting: str = "count"
    virtual_batch_size: int | None = None
    unbiased: bool = True

    def __post_init__(self) -> None:
        self.momentum = _checks.number("momentum", self.momentum, 1)
        self.epsilon = _checks.number("epsilon", self.epsilon, sys.float_info.max)
        self.synchronized = _checks.flag("synchronized", self.synchronized)
        self.group_size = _checks.optional_count("group_size", self.group_size)
        self.weighting = _checks.choice("weighting", self.weighting, ("count", "equal"))
        self.virtual_batch_size = _checks.optional_count(
            "virtual_batch_size", self.virtual_batch_size
        )
        self.unbiased = _checks.flag("unbiased", self.unbiased)
        if self.synchronized and self.virtual_batch_size is not None:
            raise ValueError(
                "`virtual_batch_size` splits a replica's batch and `synchronized=True` joins the "
                "replicas' batches, so they exclude each other. Drop one of them."
            )
        for name, default in (("group_size", None), ("weighting", "count")):
            if not self.synchronized and getattr(self, name) != default:
                raise ValueError(
                    f"`{name}={getattr(self, name)!r}` applies only with `synchronized=True`. "
                    f"Set that, or drop `{name}`."
                )

    @classmethod
    def of(cls, layer: object, **changes: object) -> Options:
        """The settings of a layer, stock or not, with some changed."""
        held = {name: getattr(layer, name) for name in NAMES if hasattr(layer, name)}
        return cls(**{**held, **changes})

    def check_axis(self, axis: int) -> None:
        if axis == 0 and self.virtual_batch_size is not None:
            raise ValueError(
                "`virtual_batch_size` splits axis 0, which `axis` names as the channel axis. "
                "Drop `virtual_batch_size`, or put the batch on axis 0."
            )

    def apply_to(self, layer: object) -> None:
        for name in NAMES:
            setattr(layer, name, getattr(self, name))


NAMES = tuple(field.name for field in dataclasses.fields(Options))
