"""A training-mode call: it normalizes, and passes its moments on to the moving statistics."""

import contextvars
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives
from keras_syncbn._compat import Layer, tf_internals
from keras_syncbn._kernels import dispatch, kernels, sources
from keras_syncbn._kernels.coefficients import Renorm
from keras_syncbn._kernels.layout import Layout
from keras_syncbn._layer import backward_memory, fusion, gradients
from keras_syncbn._layer.destinations import Destination, read
from keras_syncbn._layer.options import LayerOptions
from keras_syncbn._statistics.moments import Moments
from keras_syncbn._statistics.ownership import Owner

# While a model with `recompute=True` is being called, this stands for that call.
recomputed_call: contextvars.ContextVar[Any] = contextvars.ContextVar("recomputed", default=None)


def refuse_vectorizing(layer: Layer, *tensors: tf.Tensor) -> None:
    """Makes `tf.vectorized_map` raise if it comes to the op behind one of these tensors."""
    message = (
        f"Layer '{layer.name}' cannot train inside `tf.vectorized_map`, which drops custom "
        "gradients. `TimeDistributed` uses it when the time axis is unknown. Apply the layer "
        "directly to the whole input: it takes any rank."
    )
    for tensor in tensors:
        tf_internals.refuse_vectorizing(tensor, message)


def measure(inputs: tf.Tensor, mask: tf.Tensor | None, axis: int) -> Moments:
    """Returns the per-channel moments of an input's unmasked values."""
    layout = Layout(inputs, axis)
    run = dispatch.choose(inputs, axis)
    return Moments(*tf.unstack(run(kernels.moments, layout.fold(inputs), layout.fold_mask(mask))))


class TrainingCall:
    """One call, on an input that is folded into the shape that the kernels take."""

    def __init__(self, layer: Owner, inputs: tf.Tensor, mask: tf.Tensor | None, axis: int) -> None:
        self.layer, self.options = layer, LayerOptions.of(layer)
        transposes = dispatch.comes_channels_first(inputs, axis)
        self.layout = Layout(inputs, axis, self.options.virtual_batch_size, transposes)
        self.run = dispatch.choose(inputs, axis)
        self.inputs, self.mask = self.layout.fold(inputs), self.layout.fold_mask(mask)
        # A tape that saw the kernels would keep their intermediate values.
        self.x = tf.stop_gradient(self.inputs)

    def normalize(self, gamma: tf.Tensor, beta: tf.Tensor, destination: Destination) -> tf.Tensor:
        """Normalizes by the batch's moments, and sends them to the destination."""
        refuse_vectorizing(self.layer, self.x, gamma, beta)
        by = self._normalizer(gamma, beta)
        pooled = bool(by.group) or _collectives.replica_count() == 1
        report = destination.report(pooled)
        y, scaling, reported = self.run(
            kernels.forward, self.x, self.mask, by, self._in_one_launch(), report
        )
        source, *takes_sums = destination.take(reported, pooled, self.inputs)

        output = fusion.Output(
            self.run, self.layout, self.x, kernels.Affine(scaling, by.gamma, by.beta)
        )
        backward_pass = self._backward_pass(by, kernels.Kept(self.mask, scaling, by.memory))
        if not tf.executing_eagerly() and tf_internals.have_tangents([source, gamma, beta]):
            # In a graph, forward-mode differentiation follows the ops, not a custom gradient.
            y = backward_pass.differentiable_outputs(source, gamma, beta)
        y = output.compute() if y is None else self.layout.unfold(y)
        y = self._with_gradient(
            self.layout.keep_channels_first(y, by.beta),
            backward_pass,
            [source, gamma, beta],
            takes_sums,
        )
        if self.options.fuse and not tf.executing_eagerly():
            output.note_on(y)
        return y

    def _in_one_launch(self) -> bool:
        """A graph can drop an output that has a launch of its own, or repeat that launch alone."""
        return tf.executing_eagerly() or not (self.options.fuse or recomputed_call.get())

    def _normalizer(self, gamma: tf.Tensor, beta: tf.Tensor) -> kernels.Normalizer:
        gamma, beta = tf.stop_gradient(gamma), tf.stop_gradient(beta)
        return kernels.Normalizer(
            self.options.epsilon, gamma, beta, self._group(), self._memory(), self._renorm()
        )

    def _group(self) -> sources.Group | None:
        """Exchanges sums with the other replicas, if the call depends on them."""
        options, equal = self.options, self.options.weighting == "equal"
        size = _collectives.resolve_group_size(options.group_size) if options.communicates else 1
        if _collectives.replica_count() == 1 or (size == 1 and not equal):
            return None
        gathered = _collectives.exchange(self.run(kernels.packed_sums, self.x, self.mask))
        return sources.Group(gathered, _collectives.replica_id(), size, equal)

    def _memory(self) -> tf.Tensor | None:
        # A SavedModel does not hold the memory, which is the optimizer's.
        if self.layer.held_memory is None or tf_internals.in_saved_model():
            return None
        return read(self.layer.held_memory.variable)

    def _renorm(self) -> Renorm | None:
        if not self.options.renorm:
            return None
        state = (read(getattr(self.layer, name)) for name in ("renorm_mean", "renorm_stddev"))
        return Renorm(*state, **(self.options.renorm_clipping or {}))

    def _backward_pass(self, by: kernels.Normalizer, kept: kernels.Kept) -> gradients.BackwardPass:
        units = backward_memory.units_for_call(self.layer)
        return gradients.BackwardPass(self.run, kept, by.group.size if by.group else 1, units)

    def _with_gradient(
        self,
        y: tf.Tensor,
        backward_pass: gradients.BackwardPass,
        inputs: list[tf.Tensor],
        takes_sums: list[tf.Tensor],
    ) -> tf.Tensor:
        source, gamma, _ = inputs

        def backward(dy: tf.Tensor) -> list[tf.Tensor | None]:
            dy = tf.convert_to_tensor(dy)
            folded = self.layout.for_gradient(dy).fold(dy)
            *found, sums = backward_pass(source, gamma, folded, gradients.noted_upstream(dy))
            return found + [None if sums is None else tf.cast(sums, t.dtype) for t in takes_sums]

        return gradients.with_gradient(y, inputs + takes_sums, backward)
