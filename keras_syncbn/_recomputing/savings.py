"""Adds up what recomputing saves in one traced step, and warns if that is little."""

import dataclasses
from typing import NamedTuple

from keras_syncbn import _warnings
from keras_syncbn._compat import Model


class Sizes(NamedTuple):
    """Estimates in bytes, of what lies between a forward pass and its gradient."""

    dropped: float
    in_functions: float  # what loops and inner functions keep for their gradients
    in_backward_pass: float  # what the backward pass holds of its own values, beyond the usual


@dataclasses.dataclass
class Savings:
    """Has the sizes of each forward pass of a model's step whose gradient has been found."""

    model: Model
    expects_gradient: bool = False
    passes: list[Sizes] = dataclasses.field(default_factory=list)

    def add(self, sizes: Sizes | None) -> None:
        self.passes += [sizes] if sizes else []

    def warn_if_little(self) -> None:
        cause = self.expects_gradient and self._cause()
        if cause and "_syncbn_warned" not in vars(self.model):
            amount = "little" if any(each.dropped for each in self.passes) else "no"
            vars(self.model)["_syncbn_warned"] = amount
            _warnings.warn(
                f"Model '{self.model.name}' has `recompute=True`, but saves {amount} memory, "
                f"because {cause}."
            )

    def _cause(self) -> str | None:
        """A saving is little if more than that stays out of reach."""
        if not self.passes:
            return (
                "no gradient in the function or loop that calls it reads its activations. Trace "
                "the whole step in one `tf.function`, or stop the tape if it needs no gradient. A "
                "model of one layer has nothing to recompute"
            )
        dropped, in_functions, in_backward_pass = zip(*self.passes)
        if sum(in_functions) > sum(dropped):
            return (
                "most of its activations are made in a loop, as in a recurrent layer, in an inner "
                "`tf.function`, or in a branch under a persistent or second tape. Do without "
                "that, or use `micro_batch_size`"
            )
        if not any(dropped):
            return "it has too few activations that can be computed again. Drop `recompute`"
        if max(in_backward_pass) > sum(dropped):
            return (
                "its backward pass holds more than can be dropped, as for a gradient penalty. "
                "Use `micro_batch_size`"
            )
        return None


def poor_saving(model: Model) -> str | None:
    """Returns "little" or "no" if the model is known to save that much memory."""
    return "no" if model.run_eagerly else vars(model).get("_syncbn_warned")
