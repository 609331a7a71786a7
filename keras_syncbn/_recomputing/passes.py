"""Finds where a replica's forward pass ends and its backward pass begins, by data flow.

A model hands out a few tensors: its outputs, and its added losses. The loss is computed from
those. Only a gradient goes back to the values inside a call. So the backward pass begins at the
first op that reads such a value after its call has returned.
"""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from keras_syncbn._compat import graphs
from keras_syncbn._recomputing.savings import Savings


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a model with `recompute=True`, or of one of its layers, in a traced graph."""

    start: tf.Operation  # an op that is made just before the call
    is_own: Callable[[tf.Operation], bool]  # whether an op is the calling replica's
    savings: Savings  # those of the step that it is part of
    end: tf.Operation | None = None  # one that is made just after it
    handed_out: frozenset[str] = frozenset()  # the names of the tensors that it has left for others

    def holds(self, operation: tf.Operation) -> bool:
        return graphs.is_between(operation, self.start, self.end) and self.is_own(operation)


def split(
    operations: Sequence[tf.Operation], calls: Sequence[Call]
) -> tuple[list[tf.Operation], list[tf.Operation]]:
    """Returns the forward pass that starts with the first of these calls, and all later ops.

    `operations` are the replica's ops from the start of that call on. Further calls before the
    first gradient belong to the same forward pass. A gradient that a call takes within itself, as
    a force field does, is part of that call.
    """
    starting = {call.start: call for call in calls}
    inner_values: set[str] = set()
    made: set[str] = set()
    call = None
    for place, operation in enumerate(operations):
        call = call or starting.get(operation)
        if call is None:
            if any(tensor.name in inner_values for tensor in operation.inputs):
                return list(operations[:place]), list(operations[place:])
        elif operation is call.end:
            inner_values |= made - call.handed_out
            call, made = None, set()
        elif operation.inputs:  # Constants and captured tensors are shared with later ops.
            made.update(tensor.name for tensor in operation.outputs)
    return list(operations), []
