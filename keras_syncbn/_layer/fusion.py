"""Runs the activation that follows a call inside the call's own kernels.

No graph is rewired. A call's output carries a note, from which the activation computes its result
straight from the call's input. The output still exists for whoever else reads it, and TensorFlow
drops it if nobody does. The activation's gradient carries such a note back to the call.
On a CPU, XLA still keeps that gradient in a temporary buffer, because two passes use it.
"""

import dataclasses

import tensorflow as tf

from keras_syncbn._compat import tf_internals
from keras_syncbn._kernels import kernels
from keras_syncbn._kernels.dispatch import KernelRunner
from keras_syncbn._kernels.layout import Layout
from keras_syncbn._layer import gradients
from keras_syncbn._layer.activations import Activation


@dataclasses.dataclass(frozen=True)
class Output:
    """The note on a call's output, which says how to compute it."""

    run: KernelRunner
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
    # XLA may repeat a smooth activation for each reader, and round it differently each time. The
    # gradient of a maximum would then find no value that equals it. XLA fuses the plain ops itself.
    if tf_internals.in_xla() and not activation.is_piecewise_linear():
        return None
    output, residual = found
    if residual is not None and inputs.shape[0] is None:
        output, residual = _with_equal_rows(inputs, output, residual)
    tail = kernels.Tail(activation, None if residual is None else _folded(output.layout, residual))
    z = output.layout.keep_channels_first(output.compute(tail), output.affine.beta)

    def backward(dz: tf.Tensor) -> tf.Tensor:
        dz = tf.convert_to_tensor(dz)
        if residual is not None and activation.is_plain_relu():
            # The result shows the slope, and is less to read than both terms of the sum.
            return tf.raw_ops.ReluGrad(gradients=dz, features=z)
        layout = output.layout.for_gradient(dz)
        upstream = kernels.ThroughTail(_folded(layout, dz), output.affine, tail)
        value = layout.unfold(output.run(kernels.output_gradient, output.x, upstream))
        both = [gradients.in_this_graph(inputs), dz]
        dy = gradients.with_gradient(value, both, lambda d: _second_order(activation, both, d))
        # A residual needs this gradient written out, and then reading it is the cheaper way.
        if residual is None:
            gradients.note_upstream(dy, upstream)
        return dy

    return gradients.with_gradient(z, [inputs], backward)


def _second_order(
    activation: Activation, both: list[tf.Tensor], upstream: tf.Tensor
) -> list[tf.Tensor]:
    """`both` are the activation's input and the gradient of its result."""
    both = gradients.in_this_graph(both)
    dy = activation.gradient(*both)
    return tf.gradients(dy, both, upstream, stop_gradients=both, unconnected_gradients="zero")


def _with_equal_rows(
    total: tf.Tensor, output: Output, residual: tf.Tensor
) -> tuple[Output, tf.Tensor]:
    """Repeats a term of the addition that turns out to have one row. Otherwise nothing is copied.

    The addition's usual gradient would read the shape of the unfused output, and so compute it.
    """
    own = output.layout.unfold(output.x)
    rows = [tf.shape(residual if term is residual else own)[0] for term in total.op.inputs]
    shape = [tf.where(tf.equal(rows[0], 1), rows[1], rows[0]), *total.shape[1:]]

    def backward(dy: tf.Tensor) -> list[tf.Tensor]:
        dy = tf.convert_to_tensor(dy)
        # The first axis is summed if the term was repeated, and else none is.
        axes = (tf.range(tf.sign(tf.abs(shape[0] - count))) for count in rows)
        return [
            tf.ensure_shape(tf.reduce_sum(dy, each, keepdims=True), total.shape) for each in axes
        ]

    tf_internals.replace_gradient(total, backward)
    own, residual = (tf.broadcast_to(tf.stop_gradient(term), shape) for term in (own, residual))
    layout = output.layout.for_gradient(own)
    return dataclasses.replace(output, layout=layout, x=layout.fold(own)), residual


def _find_output(inputs: tf.Tensor) -> tuple[Output, tf.Tensor | None] | None:
    """Returns the note of the call that gave `inputs`, and what was added to its output."""
    if not tf.is_symbolic_tensor(inputs) or inputs.graph is not tf.compat.v1.get_default_graph():
        return None
    if output := getattr(inputs, "syncbn_output", None):
        return output, None
    if inputs.op.type not in ("AddV2", "AddN") or len(inputs.op.inputs) != 2:
        return None
    first, second = inputs.op.inputs
    # An addition might broadcast along any axis whose size is unknown.
    shape = first.shape
    if shape.rank is None or shape != second.shape or not shape[1:].is_fully_defined():
        return None
    for own, other in ((first, second), (second, first)):
        if output := getattr(own, "syncbn_output", None):
            if inputs.shape[0] is not None:
                tf_internals.replace_gradient(inputs, lambda dy: [dy, dy])
            return output, other
    return None


def _folded(layout: Layout, values: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(layout.fold(values))
