"""What `advise` returns, and how it is worded."""

import dataclasses
import textwrap
from typing import NamedTuple

from keras_syncbn._compat import Config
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
    """Each of `replicas` takes its run of a batch's rows, `size` at a time or else all at once.

    An update has `batches` such batches.
    """

    batch_size: int
    replicas: int
    size: int | None
    batches: int = 1

    @property
    def update_rows(self) -> int:
        return self.batch_size * self.batches

    @property
    def own_rows(self) -> int:
        return -(-self.batch_size // self.replicas)

    @property
    def rows(self) -> int:
        """The rows of the longest piece."""
        return min(self.size or self.own_rows, self.own_rows)

    @property
    def pieces_of_batch(self) -> int:
        """The pieces in which a replica takes one batch."""
        return -(-self.own_rows // self.rows)

    @property
    def micro_batches(self) -> int:
        return self.pieces_of_batch * self.batches

    @property
    def pieces(self) -> int:
        return len(self.bounds())

    def bounds(self) -> dict[tuple[int, int], tuple[int, int]]:
        """Returns where each piece that has rows starts and ends, by its replica and its number."""
        found = {}
        for batch in range(self.batches):
            begin, end = batch * self.batch_size, (batch + 1) * self.batch_size
            for replica, first in enumerate(range(begin, end, self.own_rows)):
                last = min(first + self.own_rows, end)
                starts = range(first, last, self.rows)
                for number, start in enumerate(starts, batch * self.pieces_of_batch):
                    found[replica, number] = start, min(start + self.rows, last)
        return found


class Memory(NamedTuple):
    """What trials within a budget have found, in MB."""

    budget: float
    peak: float
    stock: float | None
    shapes_vary: bool


class Circumstances(NamedTuple):
    """What else the wording depends on."""

    split: Split
    memory: Memory | None
    # The loss is more than the compiled one, and only a trial of the step could judge it.
    needs_function: bool
    # The step mixes rows outside its compiled loss.
    mixes_elsewhere: bool
    # This many normalization layers are frozen.
    frozen: int


@dataclasses.dataclass(frozen=True, repr=False)
class Advice:
    """How a batch fits, whether its split hurts, and what to write. It prints as a verdict."""

    layers: tuple[LayerNoise, ...]  # worst first
    options: Config  # for `prepare`
    loss_splits: bool | None
    _given: Circumstances

    @property
    def peak_mb(self) -> float | None:
        """The memory that a device needs with these options, or None without `memory_mb`."""
        return self._given.memory.peak if self._given.memory else None

    def __repr__(self) -> str:
        paragraphs = [textwrap.fill(text, 100) for text in (*self._first(), self._verdict())]
        if starved := [row for row in self.layers if row.noise > HARMFUL_NOISE]:
            paragraphs.append(tables.as_text(_table(starved[:_MOST_LISTED])))
        arguments = "".join(f", {name}={value}" for name, value in self.options.items())
        paragraphs.append(f"Write:\n    model = keras_syncbn.prepare(model{arguments})")
        paragraphs += [textwrap.fill(note, 100) for note in self._notes()]
        return "\n\n".join(paragraphs)

    def _first(self) -> list[str]:
        split, memory, found = self._given.split, self._given.memory, []
        if self._given.mixes_elsewhere and split.pieces > 1:
            found.append(
                "First of all: your step mixes the rows of a batch outside its compiled loss, and "
                "would see only one piece at a time. That part belongs in "
                "`keras_syncbn.WholeBatchLoss`, and `add_loss` takes a mean, not a sum. Then check "
                "it with `keras_syncbn.verify`."
            )
        if memory:
            ways = ["with recomputing"] * ("recompute" in self.options)
            ways += [f"in pieces of {split.rows}"] * (split.pieces_of_batch > 1)
            way = ", ".join(ways) or "as they are"
            stock = "more" if memory.stock is None else f"about {_rounded(memory.stock)}"
            found.append(
                f"A device's {split.own_rows} rows fit {way}. They need {_rounded(memory.peak)} of "
                f"the {memory.budget:g} MB, where stock Keras needs {stock}."
            )
        return found

    def _verdict(self) -> str:
        rows, pieces = self._given.split.rows, self._given.split.pieces
        if pieces == 1:
            return "The batch is not split, so no harm is done."
        whole = "update" if self._given.split.batches > 1 else "batch"
        whole += f" of {self._given.split.update_rows}"
        split = f"Splitting each {whole} into {pieces} pieces of {rows}"
        if not self.layers:
            return f"{split} does no harm to normalization, as no layer uses the batch's moments."
        noise = f"{self.layers[0].noise:.2f} standard deviations"
        if not (starved := sum(row.noise > HARMFUL_NOISE for row in self.layers)):
            return f"{split} does no harm to normalization. No output moves by more than {noise}."
        return (
            f"{split} hurts. {starved} of {len(self.layers)} normalization layers see too little "
            f"of the batch, which moves their outputs by up to {noise}."
        )

    def _notes(self) -> list[str]:
        given, notes = self._given, []
        if given.split.batches > 1 and self.loss_splits is False:
            notes.append(
                "The loss mixes rows, and cannot reach across the batches that "
                "`gradient_accumulation_steps` joins. Drop that, and train with "
                f"`batch_size={given.split.update_rows}` and `micro_batch_size={given.split.rows}`."
            )
        elif given.split.pieces > 1 and self.loss_splits is False and not given.mixes_elsewhere:
            notes.append(
                "The loss mixes rows. A prepared model takes it on the whole batch by itself."
            )
            if given.split.micro_batches > 1:
                notes[-1] += (
                    " That costs one more forward pass, and holds for `micro_batch_size`, but not "
                    "for `gradient_accumulation_steps`."
                )
        if given.split.pieces > 1 and given.needs_function:
            notes.append(
                "Your layers or your step may mix rows outside the compiled loss. For a trial of "
                "the real step, pass a function that makes and compiles the model."
            )
        if given.frozen:
            notes.append(
                f"{given.frozen} normalization layers are frozen. The answer may change once they "
                "train, so ask again then."
            )
        if given.memory and given.memory.shapes_vary:
            notes.append(
                "The batches' shapes vary. The trials cover only the largest that they saw, and a "
                "larger one needs more memory."
            )
        if given.memory and given.split.replicas > 1:
            notes.append(
                "The trials ran on one device, with a gathered loss at its full size. The buffers "
                "in which the replicas exchange gradients come on top."
            )
        if not given.memory and 1 < given.split.micro_batches <= _RECOMPUTE_GAIN:
            across = ", synchronized=True" if given.split.replicas > 1 else ""
            notes.append(
                f"`prepare(model, recompute=True{across})` fits up to about {_RECOMPUTE_GAIN} "
                "times the rows in the same memory. If the batch then fits, you need no pieces, "
                "and the result is exact."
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


def _rounded(megabytes: float) -> str:
    return f"{megabytes:.{0 if megabytes >= 10 else 1}f}"


def _table(rows: list[LayerNoise]) -> tables.Table:
    return [("layer", "noise"), *((row.name, f"{row.noise:.2f}") for row in rows)]
