"""What `advise` returns, and how it is worded."""

import dataclasses
import textwrap

from keras_syncbn._measuring import tables

# A split whose worst layer has more noise than this costs accuracy. docs/study.md has the evidence.
HARMFUL_NOISE = 0.19
# Recomputing makes a batch fit that is up to about this many times too large.
_RECOMPUTE_GAIN = 4
_MOST_LISTED = 5


@dataclasses.dataclass(frozen=True)
class LayerNoise:
    """How far the pieces' own moments put a layer's outputs from the whole batch's.

    The noise is the root mean square over all values, in standard deviations.
    """

    name: str
    noise: float


@dataclasses.dataclass(frozen=True)
class Split:
    """An update has `micro_batches` on each of `replicas`, and each of these pieces has `rows`."""

    replicas: int
    micro_batches: int
    rows: int

    @property
    def pieces(self) -> int:
        return self.replicas * self.micro_batches


@dataclasses.dataclass(frozen=True, repr=False)
class Advice:
    """Whether a split hurts, and what to write. It prints as a verdict."""

    layers: tuple[LayerNoise, ...]  # worst first
    options: dict[str, bool]  # for `prepare`
    loss_splits: bool | None
    _split: Split
    _can_recompute: bool

    def __repr__(self) -> str:
        paragraphs = [textwrap.fill(self._verdict(), 100)]
        if starved := [row for row in self.layers if row.noise > HARMFUL_NOISE]:
            paragraphs.append(tables.as_text(_table(starved[:_MOST_LISTED])))
        arguments = "".join(f", {name}={value}" for name, value in self.options.items())
        paragraphs.append(f"Write:\n    model = keras_syncbn.prepare(model{arguments})")
        paragraphs += [textwrap.fill(note, 100) for note in self._notes()]
        return "\n\n".join(paragraphs)

    def _verdict(self) -> str:
        rows, pieces = self._split.rows, self._split.pieces
        if pieces == 1:
            return "The batch is not split, so no harm is done."
        split = f"Splitting each batch of {rows * pieces} into {pieces} pieces of {rows}"
        if not self.layers:
            return f"{split} does no harm to normalization, as no layer uses the batch's moments."
        noise = f"{self.layers[0].noise:.2f} standard deviations"
        if not self.options:
            return f"{split} does no harm to normalization. No output moves by more than {noise}."
        starved = sum(row.noise > HARMFUL_NOISE for row in self.layers)
        return (
            f"{split} hurts. {starved} of {len(self.layers)} normalization layers see too little "
            f"of the batch, which moves their outputs by up to {noise}."
        )

    def _notes(self) -> list[str]:
        split, notes = self._split, []
        accumulates, mixes = split.micro_batches > 1, self.loss_splits is False
        if mixes:
            notes.append("The loss mixes rows, so the mean over the pieces is another loss.")
            if split.replicas > 1:
                notes[-1] += " Across replicas, a prepared model takes it on all rows by itself."
            if accumulates:
                notes[-1] += " Nothing mends that across micro-batches, so make them few and large."
        fits = split.micro_batches <= _RECOMPUTE_GAIN
        if accumulates and self._can_recompute and (mixes or fits):
            across = ", synchronized=True" if split.replicas > 1 else ""
            if fits:
                gain = "If the batch then fits, you need no accumulation, and the result is exact."
            else:
                gain = "You then need fewer micro-batches."
            notes.append(
                f"`prepare(model, recompute=True{across})` fits up to about {_RECOMPUTE_GAIN} "
                f"times the rows in the same memory. {gain}"
            )
        return notes

    def _repr_html_(self) -> str:
        return tables.as_html(_table(list(self.layers)), repr(self))

    def plot(self) -> "tables.Figure":
        """Draws the layers' noise, and returns the matplotlib figure. Needs the `plot` extra."""
        figure, (axes,) = tables.panels([row.name for row in self.layers], 1)
        axes.barh(range(len(self.layers)), [row.noise for row in self.layers])
        axes.axvline(HARMFUL_NOISE, color="black", linewidth=1)
        axes.set_xlabel("noise from the split, in standard deviations (harmful beyond the line)")
        return figure


def _table(rows: list[LayerNoise]) -> tables.Table:
    return [("layer", "noise"), *((row.name, f"{row.noise:.2f}") for row in rows)]
