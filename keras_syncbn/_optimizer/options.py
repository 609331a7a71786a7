"""The settings that a wrapped optimizer has beyond its base's."""

import dataclasses

from keras_syncbn import _arguments


@dataclasses.dataclass
class OptimizerOptions:
    """The settings are checked on creation."""

    gradient_accumulation_steps: int | None = None
    accumulation_reduction: str = "mean"
    sync_after_accumulate: bool = True
    bn_momentum: float | None = None

    def __post_init__(self) -> None:
        self.gradient_accumulation_steps = _arguments.optional_count(
            "gradient_accumulation_steps", self.gradient_accumulation_steps
        )
        _arguments.choice("accumulation_reduction", self.accumulation_reduction, ("mean", "sum"))
        self.sync_after_accumulate = _arguments.flag(
            "sync_after_accumulate", self.sync_after_accumulate
        )
        if self.bn_momentum is not None:
            self.bn_momentum = _arguments.number("bn_momentum", self.bn_momentum, 1)

    @property
    def steps(self) -> int:
        return self.gradient_accumulation_steps or 1


NAMES = tuple(field.name for field in dataclasses.fields(OptimizerOptions))
