"""`audit` and its report."""

import dataclasses
import math
import textwrap
from collections.abc import Iterator

import numpy as np

from keras_syncbn._compat import Nest, keras
from keras_syncbn._measuring import tables
from keras_syncbn._measuring.meter import Measurement, MomentMeter

_HEADER = ("layer", "mean error (std)", "variance ratio", "values", "mode")
# This is the severity of a mean that is off by 0.1 and a variance that is off by a tenth.
_HEALTHY = 0.15


@dataclasses.dataclass(frozen=True)
class LayerAudit:
    """One layer's stored statistics against the data's, each at its worst channel.

    The layer's epsilon is added to both variances, as it is when the layer normalizes.
    """

    name: str
    mean_error: float  # in the data's standard deviations
    variance_ratio: float  # stored over the data's
    values: int  # per channel
    trains: bool  # False if the layer is frozen, or is called in inference mode

    @property
    def severity(self) -> float:
        """About how far a typical output moves, in standard deviations."""
        if math.isnan(self.mean_error) or not self.variance_ratio > 0:
            return math.inf
        return self.mean_error + abs(math.log(self.variance_ratio)) / 2


@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """The layers' audits, worst first. It prints as a table with a verdict."""

    layers: tuple[LayerAudit, ...]

    def __iter__(self) -> Iterator[LayerAudit]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: int) -> LayerAudit:
        return self.layers[index]

    def _cells(self) -> list[tuple[str, ...]]:
        return [
            (
                row.name,
                f"{row.mean_error:.3f}",
                f"{row.variance_ratio:.3f}",
                f"{row.values:,}",
                "training" if row.trains else "inference",
            )
            for row in self
        ]

    def _verdict(self) -> str:
        off = [row for row in self if row.severity > _HEALTHY]
        if not off:
            finding = "The stored statistics fit this data, so they need no mending."
        else:
            frozen = not any(row.trains for row in off)
            step = (
                "Those layers are frozen. If that is not meant, thaw them and run"
                if frozen
                else "To mend them, run"
            )
            finding = (
                f"The stored statistics of {len(off)} of {len(self)} layers do not fit this data. "
                f"{step} `keras_syncbn.recalibrate(model, data)`."
            )
        return textwrap.fill(
            f"{finding} This judges the statistics, and not the split: a model that trained on "
            "too few rows at a time can be poor all the same. `keras_syncbn.advise` judges that.",
            100,
        )

    def __repr__(self) -> str:
        return f"{tables.as_text([_HEADER, *self._cells()])}\n\n{self._verdict()}"

    def _repr_html_(self) -> str:
        return tables.as_html([_HEADER, *self._cells()], self._verdict())

    def plot(self) -> "tables.Figure":
        """Draws the table, and returns the matplotlib figure. Needs the `plot` extra."""
        figure, (left, right) = tables.panels([row.name for row in self], 2)
        places = range(len(self))
        left.barh(places, [row.mean_error for row in self])
        left.set_xlabel("error of the mean, in standard deviations")
        right.barh(places, [row.variance_ratio - 1 for row in self], left=1)
        right.axvline(1, color="black", linewidth=1)
        right.set_xlabel("stored variance / true variance")
        return figure


def audit(
    model: keras.Model,
    data: Nest,
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
) -> Audit:
    """Reports how far each layer's stored statistics are from those of `data`. Changes nothing.

    It takes the arguments of `recalibrate` and compares with the same moments. Stock and frozen
    layers are included.

    Returns:
        A sequence of rows with `name`, `mean_error` and `variance_ratio`, worst first. It prints
        as a table, and has `plot()`.

    Example:
        >>> stock = keras.layers.BatchNormalization(epsilon=0)
        >>> model = keras.Sequential([keras.Input((1,)), stock])
        >>> worst = audit(model, np.array([[4.0], [8.0]]), verbose=0)[0]
        >>> worst.mean_error, worst.variance_ratio
        (3.0, 0.25)
    """
    rows = map(_compare, MomentMeter("audit", model, data, steps, batch_size).run(verbose))
    return Audit(tuple(sorted(rows, key=lambda row: -row.severity)))


def _compare(found: Measurement) -> LayerAudit:
    layer = found.layer
    mean, variance = (
        weight.numpy().astype(np.float64).ravel()
        for weight in (layer.moving_mean, layer.moving_variance)
    )
    with np.errstate(all="ignore"):
        errors = np.abs(mean - found.mean) / np.sqrt(found.variance + layer.epsilon)
        ratios = (variance + layer.epsilon) / (found.variance + layer.epsilon)
        ratio = ratios[np.argmax(np.abs(np.log(ratios)))]
    return LayerAudit(layer.name, float(errors.max()), float(ratio), found.values, found.trains)
