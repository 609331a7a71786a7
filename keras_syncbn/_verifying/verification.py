"""What `verify` returns, and how it is worded."""

import dataclasses
import math
import textwrap
from typing import Literal, NamedTuple

from keras_syncbn._compat import Config
from keras_syncbn._measuring import tables

Cause = Literal["step", "normalization", "state"]
Kind = Literal["gradient", "change"]
_MOST_LISTED = 5
# With these options, the layers do not normalize as stock ones do on the whole batch.
_APPROXIMATE = ("accumulated", "group_size", "renorm", "virtual_batch_size", "weighting")


class Difference(NamedTuple):
    """How far a variable's gradient or change is from stock's, relative to that."""

    name: str
    kind: Kind
    error: float | None  # None for statistics that were only held against bounds


class Findings(NamedTuple):
    """What the verdict shows of the comparison, beyond its figures."""

    differences: tuple[Difference, ...]
    # If our gradient is a multiple of stock's, this is the factor.
    factor: float | None
    # Whether the floor was low enough to judge the step apart from its normalization.
    has_judged_step: bool


@dataclasses.dataclass(frozen=True)
class Setting:
    """What was run, as far as the verdict's advice depends on it."""

    options: Config
    rows: int
    replicas: int
    batches: int
    pieces: int
    # These are the options in which the prepared layers differ from the stock ones.
    layer_changes: frozenset[str]
    is_size_lowered: bool
    is_synchronized: bool
    has_own_step: bool
    has_added_loss: bool
    own_layers: tuple[str, ...]
    # These random layers, which were off, augment each row with others.
    blending: tuple[str, ...]
    pads_text: bool
    # A loss takes two passes, and a random layer, which was off, cannot repeat its numbers.
    cannot_repeat: bool
    # These layers are called several times in a step.
    pooled: tuple[str, ...]
    has_sparse_gradient: bool
    is_random: bool
    # The figures are from float32, although the model has mixed precision.
    is_widened: bool
    warnings: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Verification:
    """Whether a prepared model's update is stock Keras's on the whole batch.

    It prints as a verdict.

    Attributes:
        error: The distance between the two gradients, relative to stock's.
        floor: The same for two stock runs that differ only in rounding and in their random seeds.
        equal: Whether gradients and state agree about as well as those two runs do. It is None if
            the floor is too high to tell.
        cause: None unless `equal` is false. It is "step" if the gradients differ even when the
            layers use their moving statistics. Else it is "normalization" if they differ, and
            "state" if only the state does.
    """

    error: float
    floor: float
    equal: bool | None
    cause: Cause | None
    _setting: Setting
    _findings: Findings

    def __repr__(self) -> str:
        paragraphs = [textwrap.fill(f"{self._verdict()} {self._figures()}", 100)]
        if self._findings.differences:
            paragraphs.append(tables.as_text(_table(self._findings.differences[:_MOST_LISTED])))
        paragraphs += [_wrapped(text) for text in (*self._advice(), *self._notes())]
        return "\n\n".join(paragraphs)

    def _repr_html_(self) -> str:
        return tables.as_html([], repr(self))

    def _verdict(self) -> str:
        setting = self._setting
        ways = [f"on {setting.replicas} replicas"] * (setting.replicas > 1)
        ways += [f"in {setting.batches} accumulated batches"] * (setting.batches > 1)
        ways += [f"in {setting.pieces} pieces"] * (setting.pieces > 1)
        update = f"an update of {setting.rows} rows {' and '.join(ways) or 'on one device'}"
        if self.equal is None:
            return f"Cannot tell whether {update} is that of stock Keras on the whole batch."
        if self.equal:
            return f"Equal: {update} is that of stock Keras on the whole batch."
        word = "Approximate" if self._approximating() else "Different"
        return f"{word}: {update} is not that of stock Keras on the whole batch."

    def _figures(self) -> str:
        if math.isinf(self.floor):
            return "Stock Keras itself gives no gradient that is finite and not zero."
        if math.isinf(self.error):
            return "Its gradient is not finite, and stock's is."
        error, floor = f"{self.error:.2g}", f"{self.floor:.2g}"
        return f"The gradients differ by {error}, and those of two stock runs by {floor}."

    def _approximating(self) -> list[str]:
        changes = self._setting.layer_changes if self.cause == "normalization" else ()
        return [name for name in _APPROXIMATE if name in changes]

    def _advice(self) -> list[str]:
        if self.equal:
            return [_line("Write:", self._setting.options)]
        if self.equal is None:
            return [self._for_no_verdict()]
        changes_state = any(row.kind == "change" for row in self._findings.differences)
        of_state = [self._for_state()] * changes_state
        if self.cause == "state":
            return of_state
        return [self._for_step() if self.cause == "step" else self._for_normalization(), *of_state]

    def _for_no_verdict(self) -> str:
        if math.isinf(self.floor):
            return "Look for NaN in the data, and check that the model trains with stock Keras."
        if self._setting.is_random:
            return (
                "No fault has shown, but the step draws random numbers of its own, which could "
                "hide one. For a verdict, pass those numbers in with the data, or switch them off "
                "in `build`."
            )
        return (
            "No fault has shown, but rounding alone changes this model's gradient so much that it "
            "could hide one. For a verdict, use more rows or trained weights."
        )

    def _for_step(self) -> str:
        setting, factor, fixes = self._setting, self._findings.factor, []
        counts = setting.replicas, setting.batches, setting.pieces
        factors = [count**power for count in counts if count > 1 for power in (1, -1)]
        if factor is not None and any(math.isclose(factor, each, rel_tol=0.15) for each in factors):
            fixes.append(
                f"The gradient is {factor:.2g} times stock's, so a loss is scaled wrongly."
            )
            if setting.batches > 1:
                fixes[-1] += (
                    ' For a loss that sums, give the optimizer `accumulation_reduction="sum"`.'
                )
            if setting.replicas > 1:
                fixes[-1] += (
                    " A Keras loss object and Keras's own `compute_loss` are scaled for you, so do "
                    "not divide them by the number of replicas. Divide a sum of plain ops by "
                    "`keras_syncbn.all_reduce(rows)`."
                )
        if setting.options.get("loss_splits"):
            fixes.append("If the loss mixes rows, drop `loss_splits=True`.")
        if setting.batches > 1:
            fixes.append(
                "A loss that mixes rows, such as Dice, cannot reach across accumulated batches. "
                "Use `micro_batch_size` in place of `gradient_accumulation_steps`."
            )
        if setting.has_own_step:
            fixes.append(
                "If your `train_step` or `compute_loss` mixes rows, as a contrastive loss does, "
                "put that part in `keras_syncbn.WholeBatchLoss`."
            )
        if setting.has_own_step and max(counts) > 1:
            fixes.append(
                "Your step runs on each part of the update. So a mean of plain ops does not count "
                "by its replica's rows, a penalty is added on each replica, and clipping acts "
                "before the parts are added. Use a Keras loss object, a regularizer, and the "
                "optimizer's `global_clipnorm`."
            )
        if setting.has_added_loss:
            fixes.append("Give `add_loss` a mean over the rows, and not a sum.")
        if setting.own_layers:
            fixes.append(
                f"If your code in {_listed(setting.own_layers)} mixes rows, or draws numbers from "
                "a fixed seed, it does so for each part alone. Across replicas, take its sums with "
                "`keras_syncbn.all_reduce`."
            )
        if setting.pads_text:
            fixes.append(
                "`TextVectorization` pads each part to its own length. Give it an "
                "`output_sequence_length`, or mask the padding."
            )
        head = (
            "The cause is the step, and not batch normalization: the loss is another one, or "
            "something else mixes the rows of a batch. Mend this before you train."
        )
        return "\n".join([head, *(f"- {fix}" for fix in fixes)])

    def _for_normalization(self) -> str:
        setting = self._setting
        loss = "The loss is right." if self._findings.has_judged_step else "The loss is unchecked."
        if names := self._approximating():
            return (
                f"That is by design: with {_listed([f'`{name}`' for name in names])}, the layers "
                f"do not normalize exactly as on the whole batch. {loss}"
            )
        harm = f"{loss} With many rows in each that does no harm, and `advise` tells."
        if setting.batches * setting.pieces > 1:
            return _line(
                "The cause is normalization: each part of the update is normalized by its own "
                f"rows. {harm} To come close to the whole batch, write:",
                setting.options | {"accumulated": True},
            )
        if setting.replicas > 1 and not setting.is_synchronized:
            return _line(
                f"The cause is normalization: each replica normalizes its own rows. {harm} To be "
                "exact, write:",
                setting.options | {"synchronized": True},
            )
        return (
            "The cause is normalization, although these options should be exact. Do not train "
            "with them. Try `fuse=False` and `recompute=False`, and report this as a fault."
        )

    def _for_state(self) -> str:
        setting = self._setting
        text = "Apart from their gradients, some variables have changed otherwise than with stock."
        if setting.batches * setting.pieces > 1:
            text += (
                " The step runs for each part of the update, so it assigns them that often, and "
                "before the update. Move a teacher, or clip weights, in a callback instead. A "
                "layer that assigns in its call, as `SpectralNormalization` does, is exact only if "
                "the batch is not cut into parts."
            )
        if setting.replicas > 1:
            text += (
                " Each replica assigns what it has computed from its own rows, so first sum that "
                "with `keras_syncbn.all_reduce`."
            )
        return f"{text} Unless you mean that, mend it before you train."

    def _notes(self) -> list[str]:
        setting, notes = self._setting, []
        if setting.replicas == setting.batches == setting.pieces == 1:
            notes.append(
                "The batch was not split. Pass the `strategy` or the `micro_batch_size` that you "
                "will train with."
            )
        if setting.is_size_lowered and self.equal is False:
            notes.append(
                "`micro_batch_size` was lowered, so that these rows make two pieces. If it is not "
                "below a replica's rows in training either, drop it, as it splits nothing."
            )
        if self.equal and setting.has_own_step:
            notes.append(
                "This was a first update, so a term that your step adds later is unchecked."
            )
            if setting.replicas > 1 and setting.rows // setting.batches % setting.replicas == 0:
                notes[-1] += (
                    " The replicas had equally many rows. If your data ends in a short batch, "
                    "check again with one more row."
                )
        if setting.has_sparse_gradient and setting.batches * setting.pieces > 1:
            notes.append(
                "An embedding's gradient reaches the optimizer dense, where stock's is sparse. "
                "Their sums were compared. The weights may still move otherwise than stock's, "
                "because Keras clips each repeat of an index alone, and Keras 3 squares it alone."
            )
        if setting.blending and max(setting.replicas, setting.batches, setting.pieces) > 1:
            notes.append(
                f"The verdict leaves out {_listed(setting.blending)}, as random layers were off. "
                "In training, such a layer blends a row only with those of its own part, and a "
                "single row with none. To blend the whole batch, apply it in the dataset."
            )
        if setting.cannot_repeat:
            notes.append(
                "Training will refuse the model's random layers, which cannot repeat their numbers "
                "for the loss's two passes. Before you make them, call "
                "`keras.backend.experimental.enable_tf_random_generator()`."
            )
        if setting.pooled:
            notes.append(
                f"The step calls some layers several times ({_listed(setting.pooled)}). By design "
                "their statistics move once in each update, where stock's move in each call. So "
                "they were only checked against the range of the calls' moments."
            )
        if setting.is_widened:
            notes.append(
                "With mixed precision no fault showed, but rounding could have hidden one. So the "
                "verdict and its figures are from the same model in float32."
            )
        if setting.is_random and self.equal is not None:
            notes.append("The step draws random numbers of its own, which raise the floor.")
        return notes + [f"Training will warn: {text}" for text in setting.warnings]


def _line(text: str, options: Config) -> str:
    arguments = "".join(f", {name}={value!r}" for name, value in options.items())
    return f"{text}\n    model = keras_syncbn.prepare(build(){arguments})"


def _wrapped(text: str) -> str:
    """Fills each line of a text. A line of code is indented, and stays as it is."""
    return "\n".join(
        line
        if line.startswith(" ")
        else textwrap.fill(line, 100, subsequent_indent="  " * line.startswith("-"))
        for line in text.splitlines()
    )


def _listed(names: tuple[str, ...] | list[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def _table(rows: tuple[Difference, ...]) -> tables.Table:
    def shown(error: float | None) -> str:
        return "out of range" if error is None else f"{error:.2g}" if error < 100 else "over 100"

    return [("variable", "its", "is off by"), *((n, kind, shown(e)) for n, kind, e in rows)]
