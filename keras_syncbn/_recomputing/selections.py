"""Ops that select some of their input's values, such as a maximum.

Their gradients find the selected values by comparing the op's input with its output. A copy of
the input may differ in its last bit, so both must come from the same pass.
"""

import collections
import re
from collections.abc import Iterable, Sequence

import tensorflow as tf

from keras_syncbn._compat import graphs

_SELECTION = re.compile(
    r"(Max|Min|.*MaxPool.*|.*Segment(Max|Min)|TensorScatter(Max|Min)|TopK)(V\d)?"
)


def selects(operation: tf.Operation) -> bool:
    return bool(_SELECTION.fullmatch(operation.type))


def selects_inside(operation: tf.Operation) -> bool:
    """Whether this op is a call, a branch or a loop that has such an op in its body."""
    return any(map(_SELECTION.fullmatch, graphs.types_inside(operation)))


def comparisons(
    selections: Iterable[tf.Operation], reads: Sequence[tuple[tf.Operation, tf.Tensor]]
) -> dict[tf.Operation, tf.Operation]:
    """Returns the ops of a backward pass that compare, each with the selection that it is about.

    `reads` pairs the ops of that pass with their inputs. A gradient may reshape or gather the
    output before it compares, and that op is returned too.
    """
    readers = collections.defaultdict(list)
    for operation, tensor in reads:
        readers[tensor.ref()].append(operation)
    found: dict[tf.Operation, tf.Operation] = {}
    for selection in selections:
        values = [tensor for tensor in selection.inputs if tensor.dtype.is_floating]
        of_input = {reader for tensor in values for reader in readers[tensor.ref()]}
        for reader in readers[selection.outputs[0].ref()]:
            following = (each for output in reader.outputs for each in output.consumers())
            if comparing := of_input.intersection([reader, *following]):
                found |= dict.fromkeys([reader, *comparing], selection)
    return found
