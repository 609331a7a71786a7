"""Estimates the bytes of a step that recomputing cannot reach."""

import numpy as np
import tensorflow as tf

from keras_syncbn._compat import graphs
from keras_syncbn._recomputing import activations
from keras_syncbn._recomputing.activations import ForwardPass, storage, value_inputs, viewed

# Any backward pass holds about this many gradients of activations at a time.
_USUALLY_HELD = 4


def in_functions(forward: ForwardPass, later: list[tf.Operation]) -> float:
    """Returns what loops and inner functions hand on to their gradients, besides weights."""
    weights = {str(op.outputs[0].shape) for op in later if op.type == "ReadVariableOp"}
    readers, total = set(later), 0.0
    # The layers' own kernels hand on only their moments.
    least = max((each.size for each in forward.activations.values()), default=0) / 16
    for operation in filter(graphs.calls_function, forward.operations):
        for output in () if hasattr(operation, "syncbn_recomputes") else operation.outputs:
            if forward.activation_of(output) or readers.isdisjoint(output.consumers()):
                continue
            if element := graphs.element_of(output):
                each = activations.usual_count(element) * element.dtype.size
                total += each * activations.USUAL_SIZE
            elif output.dtype.is_floating and str(output.shape) not in weights:
                total += size if (size := forward.size_of(output)) > least else 0
    return total


def in_backward_pass(forward: ForwardPass, later: list[tf.Operation]) -> float:
    """Returns how much more than usual the backward pass holds of its own values at a time.

    Only values with an activation's shape count, as the others do not grow with the batch.
    """
    sizes = {str(key.deref().shape): each.size for key, each in forward.activations.items()}
    reads = [place for place, op in enumerate(later) if any(map(forward.activation_of, op.inputs))]
    # What follows the last such read is an optimizer, or another pass.
    backward = list(enumerate(later[: max(reads, default=0) + 1]))
    last_read = {storage(t).ref(): place for place, op in backward for _, t in value_inputs(op)}
    changes = np.zeros(len(backward))
    for place, operation in backward:
        for output in operation.outputs if operation.inputs else ():
            size = sizes.get(str(output.shape), 0) if viewed(output) is None else 0
            changes[place] += size
            changes[last_read.get(output.ref(), place)] -= size
    return max(0.0, np.cumsum(changes).max() - _USUALLY_HELD * max(sizes.values(), default=0))
