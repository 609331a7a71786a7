"""Chooses the rows of the next trial of memory.

Trials start at a few rows, and each is as large as the line through the earlier ones allows.
"""

import bisect
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# A step's peak depends on the order in which its ops happen to run. This leaves room for that.
_ROOM = 1.12
# A trial has at most this many times the rows of the one before.
GROWTH = 6
# No trial is run that is expected to need more than this many times the budget.
_MOST_EXCESS = 1.25
# A line is trusted for up to this many times the rows of its last trial.
_WORTH_A_TRIAL = 1.7
# A peak is level if twice the rows raise it by less than this.
_LEVEL = 1.1
# A peak may rise in steps, so a slope is taken from a trial with at most this part of the rows.
_APART = 0.75
# By chance, one peak is hardly ever this many times another.
_CLEARLY = 1.4


class Peak(NamedTuple):
    """The memory of one trial, in MB."""

    held: float  # the weights, the optimizer and the batch
    step: float

    @property
    def total(self) -> float:
        return self.held + self.step

    @property
    def with_room(self) -> float:
        return self.held + _ROOM * self.step


class Line:
    """The peaks that one kind of trial has had, by its number of rows."""

    def __init__(self, measure: Callable[[int], Peak]) -> None:
        self._measure = measure
        self.peaks: dict[int, Peak] = {}

    def grow(self, first: int, target: int, budget: float) -> int:
        """Measures ever more rows. Returns how many of the target fit."""
        rows = min(first, target)
        while (peak := self._at(rows)) and rows < target:
            if peak.with_room > budget:
                if self.rows_within(budget) or not self._is_level_at(rows):
                    break
                rows = min(2 * rows, target)
                continue
            # The gradients of the weights may have hidden what the rows add so far.
            safe = rows * (_MOST_EXCESS * budget - peak.held) / max(peak.step, 1e-6)
            may_leap = target <= GROWTH * rows and (self.growth > _CLEARLY or target <= safe)
            if may_leap and self._safe_rows(target, budget) == target:
                rows = target  # A line may be off by that much, and the whole batch is best.
                continue
            most = self.rows_within(budget)
            reach = _WORTH_A_TRIAL if len(self._below_last()) > 1 else _LEVEL
            if most < min(target, reach * rows):
                break
            rows = self._safe_rows(int(min(most, safe, GROWTH * rows, target)), budget)
        return (
            target
            if rows == target and peak.with_room <= budget
            else min(self.rows_within(budget), target - 1)
        )

    def _is_level_at(self, rows: int) -> bool:
        """Whether the fewest rows take about as much as these, so that more are safe to try.

        Such a peak is scratch space, of which a convolution on a CPU may take more for fewer rows.
        """
        if rows > 1 and min(self.peaks) > rows // 2:
            self._at(rows // 2)
        fewest = sorted(fewer for fewer in self.peaks if fewer <= rows // 2)[:2]
        return any(self.peaks[rows].step < _LEVEL * self.peaks[fewer].step for fewer in fewest)

    def run_up_to(self, first: int, target: int, budget: float) -> Peak:
        """Measures ever more rows. Returns the target's peak, or one that is too high already."""
        rows = min(first, target)
        while True:
            # The peak of pieces is mostly level, and a chance drop says nothing of the next.
            peak = self._at(rows)._replace(step=max(each.step for each in self.peaks.values()))
            self.peaks[rows] = peak
            if peak.with_room > budget or rows == target:
                return peak
            # It takes three trials to see a bend.
            wanted = min((4 if len(self.peaks) > 2 else 2) * rows, target)
            if len(self.peaks) == 1 or self.growth < _CLEARLY:
                is_safe = len(self.peaks) > 1 and self._safe_rows(wanted, budget) == wanted
                rows = wanted if is_safe else min(2 * rows, target)
            elif self.total_at(wanted) > _MOST_EXCESS * budget:
                return Peak(peak.held, self.total_at(target) - peak.held)
            else:
                rows = self._safe_rows(wanted, budget)

    @property
    def _bend(self) -> float:
        """The MB for each square of the rows, as a loss needs that pairs each row with each."""
        last = max(self.peaks)
        rows, peaks = zip(*[*self._below_last().items(), (last, self.peaks[last])][-3:])
        slopes = np.diff([peak.step for peak in peaks]) / np.diff(rows)
        return max(0, (slopes[-1] - slopes[0]) / (last - rows[0]))

    @property
    def is_bent(self) -> bool:
        """Whether the peak has clearly grown faster than the rows."""
        last = max(self.peaks)
        few = max((rows for rows in self.peaks if rows <= last // 2), default=last)
        return self.peaks[last].step / last > _CLEARLY * self.peaks[few].step / few

    @property
    def growth(self) -> float:
        """How many times the first trial's step the last one's has taken."""
        return self.peaks[max(self.peaks)].step / max(self.peaks[min(self.peaks)].step, 1e-6)

    def _safe_rows(self, wanted: int, budget: float) -> int:
        """Returns the most rows up to these that the next trial may have, but at least one more."""
        last, before, bend = max(self.peaks), max(self._below_last()), self._bend
        wanted = min(wanted, 2 * last) if self.is_bent else wanted

        def expected(rows: int) -> float:
            return self.total_at(rows) + bend * (rows - last) * (rows - before)

        more = bisect.bisect(range(last + 1, wanted + 1), _MOST_EXCESS * budget, key=expected)
        return last + max(1, more)

    def _at(self, rows: int) -> Peak:
        self.peaks[rows] = self._measure(rows)
        return self.peaks[rows]

    def rows_within(self, budget: float) -> int:
        """Returns the most rows that fit, between two trials or beyond the last."""
        rows = max((n for n, peak in self.peaks.items() if peak.with_room <= budget), default=0)
        if not rows:
            return 0
        slope, own = self.slope("with_room"), self.peaks[rows].with_room
        if more := min((n for n in self.peaks if n > rows), default=0):
            slope = (self.peaks[more].with_room - own) / (more - rows)
        return math.floor(rows + (budget - own) / slope)

    def estimated_rows(self, budget: float) -> int:
        """Returns the same. If no trial has fitted, it goes in proportion from the smallest."""
        rows, peak = min(self.peaks.items())
        part = (budget - peak.held) / max(peak.with_room - peak.held, 1e-6)
        return self.rows_within(budget) or max(0, int(rows * part))

    def total_at(self, rows: int) -> float:
        last = max(self.peaks)
        return self.peaks[last].total + (rows - last) * self.slope("total")

    def slope(self, kind: str) -> float:
        """Returns the MB for each further row, from the last trial and the one before."""
        below, many = self._below_last(), max(self.peaks)
        # Scratch space that an earlier trial has needed is not due to the further rows.
        low = below[few := max(below)]._replace(step=max(peak.step for peak in below.values()))
        return max((getattr(self.peaks[many], kind) - getattr(low, kind)) / (many - few), 1e-6)

    def _below_last(self) -> dict[int, Peak]:
        """Returns the trials well below the last, and one of no rows.

        With only the latter, the step is taken to grow in proportion, the most that is usual.
        """
        *earlier, (most, last) = points = sorted(self.peaks.items())
        none = points[0][1]._replace(step=0)
        apart = ((rows, peak) for rows, peak in earlier if rows <= _APART * most)
        return {0: none} | {rows: peak for rows, peak in apart if peak.step <= last.step}
