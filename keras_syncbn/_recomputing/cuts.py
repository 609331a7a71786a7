"""Chooses where to cut a forward pass into segments, so that the step's peak of memory is least.

An activation that a later segment reads is kept. The others are dropped, and computed again when
the backward pass reaches their segment. The last segment is reached at once, and drops nothing.
"""

import numpy as np

from keras_syncbn._recomputing.activations import ForwardPass

# The search for the least peak ends within this share of it.
_PRECISION = 0.02
# Kept bytes count this much more, as they also lie beside all the gradients and temporaries.
_KEPT_WEIGHT = 1.5


def choose(forward: ForwardPass) -> list[int]:
    """Returns the places at which the segments start."""
    if not any(activation.needed for activation in forward.activations.values()):
        return [0]
    costs = _Costs(forward)
    low, high, best = 0.0, costs.peak(np.zeros(1), len(costs.places) - 1)[0], [0]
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
        activations = sorted(forward.activations.values(), key=lambda each: each.made_at)
        made, read, size, needed = (
            np.array([getattr(a, name) for a in activations])
            for name in ("made_at", "last_read", "size", "needed")
        )
        self.places = np.unique([0, *made, len(forward.operations)])
        needed_so_far = np.append(0, np.cumsum(size * needed))
        self._needed_before = needed_so_far[np.searchsorted(made, self.places)]
        # For each cut: of the activations that cross it, the bytes that are made from each cut on.
        self._crossing = []
        for place in self.places:
            crosses = (made < place) & (read >= place)
            from_there = np.append(np.cumsum(size[crosses][::-1])[::-1], 0)
            self._crossing.append((made[crosses], from_there))

    def peak(self, kept: np.ndarray, end: int) -> np.ndarray:
        """Estimates the peak of the segment up to `end`, for each cut at which it may start.

        Gradients are left out. They depend little on where the cuts are.
        """
        return _KEPT_WEIGHT * kept + self._needed_before[end] - self._needed_before[:end]

    def cuts_within(self, limit: float) -> list[int] | None:
        """Returns the cuts that keep the least, of those whose peak is within the limit."""
        kept, previous = np.zeros(len(self.places)), np.zeros(len(self.places), int)
        for end in range(1, len(self.places)):
            made, from_there = self._crossing[end]
            total = kept[:end] + from_there[np.searchsorted(made, self.places[:end])]
            fits = self.peak(kept[:end], end) <= limit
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
