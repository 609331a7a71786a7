"""Judges how far our updates are from stock's, by how far stock's are from each other."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_syncbn._verifying.runs import Outcome

# A distance is within the noise if it is at most this many times the floor, or at most the least.
_TIMES_THE_FLOOR, _LEAST_LIMIT = 3.0, 1e-4
# Above this floor, a distance within the noise proves nothing.
_HIGHEST_FLOOR = 0.1
# One variable's gradient is judged alone if its own floor is below this part of it. As that floor
# is less sure than the whole gradient's, it may be exceeded this many times more.
_CLEAR_GRADIENT, _MORE_FOR_ONE = 0.01, 10
# A variable's new value may be rounded by this many of its last bits.
_LAST_BITS = 8


class Round(NamedTuple):
    """Three updates from the same values, which for the last differ in their rounding."""

    ours: Outcome
    stock: Outcome
    stock_again: Outcome


class Distance(NamedTuple):
    """How far one variable's gradient or change is from stock's, in the Euclidean norm."""

    error: float
    floor: float
    size: float  # the norm of stock's
    rounding: float = 0.0

    @property
    def relative(self) -> float:
        return _ratio(self.error, self.size)

    def with_earlier(self, other: "Distance") -> "Distance":
        return self._replace(error=min(self.error, other.error), floor=max(self.floor, other.floor))


@dataclasses.dataclass
class Comparison:
    """The evidence of one or more rounds. Variables are named by their places.

    Rounding may flip a ReLU in one update and not in another. A fault shows in every round and
    such a flip does not, so the least error and the greatest floor count.
    """

    # A change of these variables is taken to be at least this large, where it is judged.
    least_sizes: dict[int, float] = dataclasses.field(default_factory=dict)
    error: float = math.inf
    floor: float = 0.0
    # If our gradient is a multiple of stock's, this is the factor.
    factor: float | None = None
    gradients: dict[int, Distance] = dataclasses.field(default_factory=dict)
    state: dict[int, Distance] = dataclasses.field(default_factory=dict)

    def add(self, latest: Round) -> None:
        places = sorted({place for outcome in latest for place in outcome.gradients})
        gradients = {place: _of_gradient(latest, place) for place in places}
        error, floor, size = (_norm([d[i] for d in gradients.values()]) for i in range(3))
        self.floor = max(self.floor, _ratio(floor, size) if size else math.inf)
        if (error := _ratio(error, size)) <= self.error:
            self.error, self.factor = error, _factor(latest)
        for place, new in gradients.items():
            self.gradients[place] = new.with_earlier(self.gradients.get(place, new))
        for place in set.intersection(*(set(outcome.state) for outcome in latest)):
            new = _of_state(latest, place)
            new = new._replace(size=max(new.size, self.least_sizes.get(place, 0.0)))
            self.state[place] = new.with_earlier(self.state.get(place, new))

    @property
    def limit(self) -> float:
        return max(_TIMES_THE_FLOOR * self.floor, _LEAST_LIMIT)

    @property
    def gradients_differ(self) -> bool:
        return self.error > self.limit or bool(self._far_off())

    def _far_off(self) -> list[int]:
        """A large gradient may hide a wrong small one, which Adam would follow just as far."""
        return [
            place
            for place, d in self.gradients.items()
            if d.floor < _CLEAR_GRADIENT * d.size
            and d.error > _MORE_FOR_ONE * max(_TIMES_THE_FLOOR * d.floor, self.limit * d.size)
        ]

    @property
    def can_tell(self) -> bool:
        return self.floor <= _HIGHEST_FLOOR

    @property
    def is_sharp(self) -> bool:
        """Whether the gradients agree so closely that no noise could hide a fault."""
        return self.can_tell and self.error <= _LEAST_LIMIT and not self._far_off()

    def differing_state(self) -> list[int]:
        """Returns the variables whose change is not stock's, the farthest first."""
        # One number's own floor may be small by chance, so the gradients' floor counts too.
        limit = min(self.limit, _TIMES_THE_FLOOR * _HIGHEST_FLOOR)
        found = {
            place: d.relative
            for place, d in self.state.items()
            if d.error > _TIMES_THE_FLOOR * d.floor + limit * d.size + d.rounding
        }
        return sorted(found, key=lambda place: -found[place])

    def differing_gradients(self) -> list[int]:
        """Returns the variables that add most to the error, the farthest first."""
        most = max((d.error for d in self.gradients.values()), default=0)
        large = (place for place, d in self.gradients.items() if d.error >= most / 100 > 0)
        chosen = large if self.error > self.limit else self._far_off()
        return sorted(chosen, key=lambda place: -self.gradients[place].error)


def _of_gradient(latest: Round, place: int) -> Distance:
    ours, stock, again = (_wide(outcome.gradients.get(place, 0.0)) for outcome in latest)
    return Distance(_norm(ours - stock), _norm(again - stock), _norm(stock))


def _of_state(latest: Round, place: int) -> Distance:
    ours, (stock,), (again,) = (_change(outcome, place) for outcome in latest)
    value = latest.stock.state[place]
    last_bit = float(np.spacing(value.dtype.type(1))) if value.dtype.kind in "fV" else 0.0
    rounding = _LAST_BITS * last_bit * _norm(np.where(np.isfinite(_wide(value)), _wide(value), 0))
    error = max(_norm(copy - stock) for copy in ours)
    return Distance(error, _norm(again - stock), _norm(stock), rounding)


def _change(outcome: Outcome, place: int) -> np.ndarray:
    """An infinite value, such as a best loss so far, changes by the value that it gets."""
    before, after = (
        np.nan_to_num(_wide(value), nan=np.nan, posinf=0, neginf=0)
        for value in (outcome.start[place], outcome.state[place])
    )
    return after - before


def _factor(latest: Round) -> float | None:
    ours, stock = latest.ours.gradients, latest.stock.gradients
    product = sum(np.vdot(_wide(ours[p]), _wide(stock[p])) for p in ours.keys() & stock.keys())
    sizes = [_norm(list(map(_norm, each.values()))) for each in (ours, stock)]
    is_parallel = 0 < math.prod(sizes) < math.inf and product > 0.999 * math.prod(sizes)
    return sizes[0] / sizes[1] if is_parallel else None


def _wide(values: np.ndarray | float | Sequence[float]) -> np.ndarray:
    return np.asarray(values).astype(np.float64, copy=False)


def _norm(values: np.ndarray | Sequence[float]) -> float:
    """NaN counts as infinite, so that it compares as the greatest."""
    norm = float(np.linalg.norm(_wide(values).ravel()))
    return math.inf if math.isnan(norm) else norm


def _ratio(distance: float, size: float) -> float:
    if not distance:
        return 0.0
    return distance / size if 0 < size < math.inf else math.inf
