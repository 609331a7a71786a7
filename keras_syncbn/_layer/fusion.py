"""Runs the activation that follows a call inside the call's own kernels.

No graph is rewired. A call's output carries a note, from which the activation computes its result
straight from the call's input. The output still exists for whoever else reads it, and TensorFlow
drops it if nobody does. The activation's gradient carries such a note back to the call.
"""

import dataclasses

import tensorflow as tf

from keras_syncbn._compat import tf_internals
from keras_syncbn._layer import gradients, kernels
from keras_syncbn._layer.activations import Activation
from keras_syncbn._layer.dispatch import Runner
from keras_syncbn._layer.layout import Layout


@dataclasses.dataclass(frozen=True)
class Output:
    """The note on a call's output, which says how to compute it."""

    run: Runner
    layout: Layout
    x: tf.Tensor
    affine: kernels.Affine

    def compute(self, tail: kernels.Tail | None = None) -> tf.Tensor:
        return self.layout.unfold(self.run(kernels.outputs, self.x, self.affine, tail))

    def note_on(self, outputs: tf.Tensor) -> None:
        outputs.syncbn_output = self


def activate(inputs: tf.Tensor, activation: Activation) -> tf.Tensor | None:
    """Returns the activation of `inputs`, or None if they are not a call's to fuse."""
    found = _find_output(inputs)
    if found is None or tf_internals.have_tangents([inputs]):
        return None
    output, residual = found
    tail = kernels.Tail(activation, None if residual is None else _folded(output.layout, residual))
    z = output.compute(tail)

    def backward(dz: tf.Tensor) -> tf.Tensor:
        dz = tf.convert_to_tensor(dz)
        if residual is not None and activation.is_plain_relu():
            # The result shows the slope, and is less to read than both terms of the sum.
            return tf.raw_ops.ReluGrad(gradients=dz, features=z)
        layout = output.layout.for_gradient(dz)
        upstream = kernels.ThroughTail(_folded(layout, dz), output.affine, tail)
        value = layout.unfold(output.run(kernels.output_gradient, output.x, upstream))
        dy = gradients.with_gradient(value, [inputs, dz], lambda d: second_order(dz, d))
        # A residual needs this gradient written out, and then reading it is the cheaper way.
        if residual is None:
            gradients.note_upstream(dy, upstream)
        return dy

    def second_order(dz: tf.Tensor, upstream: tf.Tensor) -> list[tf.Tensor]:
        # Copies, so that no gradient is followed from `dz` back to `inputs`.
        both = [tf.identity(inputs), tf.identity(dz)]
        dy = activation.gradient(*both)
        return tf.gradients(dy, both, upstream, stop_gradients=both, unconnected_gradients="zero")

    return gradients.with_gradient(z, [inputs], backward)


def _find_output(inputs: tf.Tensor) -> tuple[Output, tf.Tensor | None] | None:
    """Returns the note of the call that gave `inputs`, and what was added to its output."""
    if not tf.is_symbolic_tensor(inputs) or inputs.graph is not tf.compat.v1.get_default_graph():
        return None
    if output := getattr(inputs, "syncbn_output", None):
        return output, None
    if inputs.op.type not in ("AddV2", "AddN") or len(inputs.op.inputs) != 2:
        return None
    first, second = inputs.op.inputs
    # An addition might broadcast along any axis whose size is unknown, though hardly the batch's.
    shape = first.shape
    if shape.rank is None or shape != second.shape or not shape[1:].is_fully_defined():
        return None
    for own, other in ((first, second), (second, first)):
        if output := getattr(own, "syncbn_output", None):
            tf_internals.record_plain_sum(inputs)
            return output, other
    return None


def _folded(layout: Layout, values: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(layout.fold(values))
