"""Measures a step on ever more rows, without going far beyond a budget of memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

# A step's peak varies by about this part, with the order in which its ops happen to run.
_NOISE = 0.12
# No trial is run that could need more than this many times the budget.
_MOST_EXCESS = 1.4
# A line through two trials is trusted for up to this many times the rows of the larger one.
_REACH = 1.5


class Peak(NamedTuple):
    """The memory of one trial, in MB."""

    held: float  # the weights, the optimizer and the whole batch
    step: float
    # An update may hold one more copy of its largest weight, if its ops run in another order.
    largest_weight: float = 0

    @property
    def total(self) -> float:
        return self.held + self.step

    @property
    def with_room(self) -> float:
        return self.held + self.largest_weight + (1 + _NOISE) * self.step

    def spare(self, budget: float) -> float:
        """Returns how many times this step fits the budget, with room for its noise."""
        return 1 + (budget - self.with_room) / max((1 + _NOISE) * self.step, 1e-6)


def highest(*peaks: Peak) -> Peak:
    return max(peaks, key=lambda peak: peak.total)


class Line(dict[int, Peak]):
    """The peaks that one kind of trial has had, by its number of rows."""

    def most_that_fitted(self, budget: float) -> int:
        return max((rows for rows, peak in self.items() if peak.with_room <= budget), default=0)

    def rows_within(self, budget: float) -> float:
        """Estimates the most rows that fit, between two trials or beyond the last."""
        rows = self.most_that_fitted(budget)
        if not rows:
            return max(0, min(self) * self[min(self)].spare(budget))
        if more := min((other for other in self if other > rows), default=0):
            slope = (self[more].with_room - self[rows].with_room) / (more - rows)
        else:
            slope = (1 + _NOISE) * self._slope()
        return rows + (budget - self[rows].with_room) / slope

    def total_at(self, rows: int) -> float:
        """Estimates the MB for these rows, which are at least those of the last trial."""
        return self[max(self)].total + (rows - max(self)) * self._slope()

    def is_safe(self, rows: int, budget: float) -> bool:
        """Whether a trial of these rows, at least those of the last one, stays near the budget."""
        last, peak = max(self.items())
        return peak.held + peak.step * (rows / last) ** 2 <= _MOST_EXCESS * budget

    def well_below_last(self) -> int:
        """Returns the rows of the latest trial that is clearly smaller than the last, or else 0."""
        last = max(self)
        smaller = (n for n in self if n * _REACH <= last and self[n].step <= self[last].step)
        return max(smaller, default=0)

    def _slope(self) -> float:
        """Returns the MB for each further row. From one trial, it goes in proportion."""
        last, few = max(self), self.well_below_last()
        return max((self[last].step - (self[few].step if few else 0)) / (last - few), 1e-6)


def of_rows_at_once(measure: Callable[[int], Peak], first: int, target: int, budget: float) -> Line:
    """Takes ever more rows, until it is clear whether the target fits, or else how many do."""
    line, rows = Line(), min(first, target)
    while True:
        peak = line[rows] = measure(rows)
        if rows == target:
            return line
        if peak.with_room <= budget:
            most = line.rows_within(budget)
            if line.well_below_last() and most < _REACH * rows and most * _REACH < target:
                return line
            rows = min(_safe_rows(rows, peak, peak.step, budget), target)
        elif not line.most_that_fitted(budget) and _is_scratch_space(line, measure, budget):
            rows = min(2 * rows, target)
        else:
            return line


def _is_scratch_space(line: Line, measure: Callable[[int], Peak], budget: float) -> bool:
    """Whether half the rows take as much as the last trial's, so that more are safe to try.

    A convolution on a CPU may take more scratch space for a few rows than for some more.
    """
    rows = max(line)
    if rows == 1 or line[rows].held > budget:
        return False
    if rows // 2 not in line:
        line[rows // 2] = measure(rows // 2)
    return line[rows].step < (1 + _NOISE) * line[min(line)].step


def of_pieces(
    measure: Callable[[int], Peak], size: int, seen: int, target: int, budget: float
) -> tuple[int, Peak]:
    """Takes ever more pieces, up to the target or too high a peak. Returns those rows and that.

    Most of the peak is a piece's, and stays level. What a whole loss needs grows with the rows,
    so it starts near the most rows that the loss has `seen` in any trial.
    """

    def rounded(most: int, beyond: int) -> int:
        """Each shape of a piece needs a trace, so the target's own shapes are preferred."""
        own = (most - (most - rest) % size for rest in (0, target % size))
        return min(max((rows for rows in own if rows > beyond), default=most), target)

    # One piece has the update too, and shows in many quick steps how high its peak can be.
    if (peak := measure(size)).with_room > budget:
        return size, peak
    rows = first = rounded(max(seen, math.ceil(1.25 * size)), size)
    peak = at_first = highest(peak, measure(first))
    growing = peak.step
    while rows < target and peak.with_room <= budget:
        rows = rounded(_safe_rows(rows, peak, growing, budget), rows)
        peak = highest(peak, measure(rows))
        risen = peak.step - (1 - _NOISE) * at_first.step
        growing = min(peak.step, risen * rows / (rows - first))
    return rows, peak


def _safe_rows(rows: int, peak: Peak, growing: float, budget: float) -> int:
    """Returns the most rows that the next trial may have, if these MB of the peak grow with them.

    At worst they grow with the square of the rows, as for a loss that pairs each row with each.
    """
    room = _MOST_EXCESS * budget - peak.total
    return max(rows + 1, int(rows * math.sqrt(1 + room / max(growing, 1e-6))))
