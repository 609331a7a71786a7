"""The hand-written backward pass of a training-mode call."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from keras_syncbn import _collectives, _tracing
from keras_syncbn._compat import Nest, tf_internals
from keras_syncbn._kernels import kernels, passes
from keras_syncbn._kernels.coefficients import Scaling
from keras_syncbn._kernels.dispatch import KernelRunner
from keras_syncbn._kernels.summation import total
from keras_syncbn._statistics.memory import GradientUnits
from keras_syncbn._statistics.payload import GradientSums


def with_gradient(results: Nest, inputs: Nest, backward: Callable[..., Nest]) -> Nest:
    """Returns `results`, which were computed from `inputs`, with `backward` as their gradient."""
    attach = tf.custom_gradient(lambda *_: (results, backward))
    return tf_internals.free_gradient_with_graph(attach(*inputs))


def in_this_graph(structure: Nest) -> Nest:
    """Returns copies of the tensors that belong to the graph which is being traced.

    A gradient may be traced in another graph than its forward pass. A tape cannot follow the
    originals into a branch, and the next order could not reach them at all.
    """
    if tf.executing_eagerly():
        return structure
    return _tracing.filled(structure, map(tf.identity, _tracing.tensors_in(structure)))


def note_upstream(dy: tf.Tensor, upstream: kernels.ThroughTail) -> None:
    """Notes on a gradient how a backward pass can compute it, and so need not read it."""
    dy.syncbn_upstream = upstream


def noted_upstream(dy: tf.Tensor) -> kernels.ThroughTail | None:
    return getattr(dy, "syncbn_upstream", None)


@dataclasses.dataclass(frozen=True)
class BackwardPass:
    """The gradients of one call, which are differentiable in their turn."""

    run: KernelRunner
    kept: kernels.Kept
    group_size: int
    units: Callable[[], GradientUnits]

    def __call__(
        self, x: tf.Tensor, gamma: tf.Tensor, dy: tf.Tensor, noted: kernels.ThroughTail | None
    ) -> kernels.Gradients:
        x, gamma, kept = in_this_graph((x, gamma, self.kept))
        units, inputs = self.units(), (x, dy, gamma)
        first = self._first_order(inputs, noted, kept, units)
        if tf.executing_eagerly() and not tf_internals.tape_is_recording():
            return first
        dx, dgamma, dbeta = with_gradient(
            first[:3], inputs, lambda *upstream: self._second_order(inputs, upstream, kept, units)
        )
        return kernels.Gradients(dx, dgamma, dbeta, first.sums)

    def _pool(self, sums: tf.Tensor) -> tf.Tensor:
        if self.group_size == 1:
            return sums
        return _collectives.all_reduce(sums, group_size=self.group_size)

    def _first_order(
        self,
        inputs: tuple[tf.Tensor, ...],
        noted: kernels.ThroughTail | None,
        kept: kernels.Kept,
        units: GradientUnits,
    ) -> kernels.Gradients:
        x, dy, gamma = map(tf.stop_gradient, inputs)
        upstream, exchanged = noted or dy, None
        if self.group_size > 1:
            own = self.run(kernels.gradient_sums, x, upstream, kept)
            exchanged = own, _collectives.sum_in_group(own, self.group_size)
        return self.run(kernels.backward, x, upstream, gamma, kept, units, exchanged)

    def differentiable_outputs(self, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        """Computes the output again with ops that TensorFlow can differentiate itself."""
        scaling = self._differentiable_scaling(x, self.kept)
        return passes.outputs(x, scaling.center, *scaling.forward(gamma, beta))

    def _differentiable_scaling(self, x: tf.Tensor, kept: kernels.Kept) -> Scaling:
        """Returns the call's scaling as a function of x.

        A memory and the corrections of renormalization are constants.
        """
        scaling = kept.scaling.unstack()
        deviations = passes.zero_masked(
            kept.mask, passes.widen(x) - scaling.center - scaling.residual
        )
        sums = tf.stack([total(deviations), total(tf.square(deviations))]) * scaling.weight
        # These are zero, and have the derivatives of the mean and of the mean square.
        shift, growth = tf.unstack(self._pool(sums - tf.stop_gradient(sums)))
        growth = (growth - tf.square(shift)) * tf.square(scaling.inverse_std)
        return scaling._replace(
            residual=scaling.residual + shift,
            inverse_std=scaling.inverse_std * tf.math.rsqrt(1 + growth),
        )

    def _second_order(
        self,
        inputs: tuple[tf.Tensor, ...],
        upstream: tuple[tf.Tensor, ...],
        kept: kernels.Kept,
        units: GradientUnits,
    ) -> list[tf.Tensor]:
        """Lets a tape differentiate the first order, which is rare enough to need no kernel."""
        x, dy, gamma = inputs = in_this_graph(inputs)
        with tf_internals.allowing_tapes(), tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            scaling = self._differentiable_scaling(x, kept)
            centered, live_dy = passes.live_values(passes.widen(x) - scaling.center, dy, kept.mask)
            own = scaling.normalized_sums(total(live_dy), total(live_dy * centered))
            pooled = GradientSums(*tf.unstack(self._pool(tf.stack(own))))
            *first, _ = kernels.gradients_from_sums(x, dy, gamma, kept, units, scaling, own, pooled)
        wanted = [
            tf.zeros_like(value) if gradient is None else tf.convert_to_tensor(gradient)
            for value, gradient in zip(first, upstream)
        ]
        return tape.gradient(first, list(inputs), wanted)
