"""Chooses where to cut a forward pass into segments, so that the step's peak of memory is least.

An activation that a later segment reads is kept. The others are dropped, and computed again when
the backward pass reaches their segment. The last segment is reached at once, and drops nothing.
"""

import numpy as np

from keras_syncbn._recomputing.activations import ForwardPass

# The search for the least peak ends within this share of it.
_PRECISION = 0.02


def choose(forward: ForwardPass) -> list[int]:
    """Returns the places at which the segments start."""
    if not any(activation.needed for activation in forward.activations.values()):
        return [0]
    costs = _Costs(forward)
    low, high, best = 0.0, costs.peak(np.zeros(1), 0, len(costs.places) - 1)[0], [0]
    while high - low > _PRECISION * high:
        limit = (low + high) / 2
        if found := costs.cuts_within(limit):
            high, best = limit, found
        else:
            low = limit
    return best


class _Costs:
    """A cut can stand before any op that makes an activation. These are numbered in their order."""

    def __init__(self, forward: ForwardPass) -> None:
        activations = list(forward.activations.values())
        made, read, size, needed = (
            np.array([getattr(a, name) for a in activations])
            for name in ("made_at", "last_read", "size", "needed")
        )
        self.places = np.unique([0, *made, len(forward.operations)])
        self._needed_before = np.append(0, np.cumsum(size * needed))[
            np.searchsorted(made, self.places)
        ]
        # For each cut: of the activations that cross it, the bytes that are made from each cut on.
        self._crossing = []
        for place in self.places:
            crosses = (made < place) & (read >= place)
            self._crossing.append(
                (made[crosses], np.append(np.cumsum(size[crosses][::-1])[::-1], 0))
            )
        self._largest = np.append(size, 0)[np.searchsorted(made, self.places)]

    def peak(self, kept: np.ndarray, first: int, end: int) -> np.ndarray:
        """Returns the peak in the backward pass of each segment that starts from `first` on."""
        starts = slice(first, first + len(kept))
        activations = self._needed_before[end] - self._needed_before[starts]
        # An op's gradient reads one tensor and writes another, of about its activation's size.
        gradients = 2 * np.maximum.accumulate(self._largest[first:end][::-1])[::-1][: len(kept)]
        return kept + activations + gradients

    def cuts_within(self, limit: float) -> list[int] | None:
        """Returns the cuts that keep the least, of those whose peak is within the limit."""
        kept, previous = np.zeros(len(self.places)), np.zeros(len(self.places), int)
        for end in range(1, len(self.places)):
            made, from_there = self._crossing[end]
            total = kept[:end] + from_there[np.searchsorted(made, self.places[:end])]
            fits = self.peak(kept[:end], 0, end) <= limit
            # The longest last segment is best, as it is not computed again.
            wanted = np.arange(end) if end == len(self.places) - 1 else total
            previous[end] = np.argmin(np.where(fits, wanted, np.inf))
            kept[end] = total[previous[end]] if fits.any() else np.inf
        if np.isinf(kept[-1]):
            return None
        cuts = [previous[-1]]
        while cuts[0]:
            cuts.insert(0, previous[cuts[0]])
        return self.places[cuts].tolist()
