"""The hand-written backward pass of a training-mode call, and the pseudo-gradients."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _tracing
from keras_syncbn._compat import tf_internals
from keras_syncbn._layer import kernels, passes
from keras_syncbn._layer.coefficients import Scaling
from keras_syncbn._layer.dispatch import Runner
from keras_syncbn._layer.summation import total
from keras_syncbn._statistics import ownership, payload
from keras_syncbn._statistics.memory import GradientUnits
from keras_syncbn._statistics.payload import GradientSums


def with_gradient(results: Any, inputs: Any, backward: Callable[..., Any]) -> Any:
    """Returns `results`, which were computed from `inputs`, with `backward` as their gradient."""
    attach = tf.custom_gradient(lambda *_: (results, backward))
    return tf_internals.free_gradient_with_graph(attach(*inputs))


def note_upstream(dy: tf.Tensor, upstream: kernels.ThroughTail) -> None:
    """Notes on a gradient how a backward pass can compute it, and so need not read it."""
    dy.syncbn_upstream = upstream


def noted_upstream(dy: tf.Tensor) -> kernels.ThroughTail | None:
    return getattr(dy, "syncbn_upstream", None)


def emit(inputs: tf.Tensor, layer: ownership.Owner, rows: tf.Tensor) -> list[tf.Tensor]:
    """Passes `inputs` on, and in the backward pass gives the payload to the layer's statistics.

    It sits on the input because a loss that is only a gradient penalty never meets the output.
    For a layer with a memory it returns a second tensor, whose gradient joins the payload.
    """
    mean, _, *others, carrier = statistics = ownership.statistics_of(layer)
    extra = (len(GradientSums._fields), *mean.shape)
    results = [inputs, tf.zeros(extra, mean.dtype)] if layer.accumulated else [inputs]

    def backward(upstream: tf.Tensor, *added: tf.Tensor | None) -> list[tf.Tensor]:
        if _compat.layers.stock_optimizer_is_asking(layer):
            ownership.refuse_stock_optimizer(layer.name)
        layer.delivery.note_backward_pass()
        carried = rows[: payload.CARRIER_ROWS]
        for sums in added:
            sums = tf.zeros(extra, carrier.dtype) if sums is None else sums
            carried = tf.concat([carried, sums * payload.GRADIENT_SUMS_UNIT], 0)
        payload.mark_untouched(carried)
        remainders = rows[payload.CARRIER_ROWS], rows[payload.CARRIER_ROWS + 1]
        return [upstream, *remainders, *(tf.zeros(v.shape, v.dtype) for v in others), carried]

    return with_gradient(results, [inputs, *map(tf.convert_to_tensor, statistics)], backward)


@dataclasses.dataclass(frozen=True)
class BackwardPass:
    """The gradients of one call, which are differentiable in their turn."""

    run: Runner
    kept: kernels.Kept
    group_size: int
    units: Callable[[], GradientUnits]

    def __call__(
        self, x: tf.Tensor, gamma: tf.Tensor, dy: tf.Tensor, noted: kernels.ThroughTail | None
    ) -> kernels.Gradients:
        kept = self.kept
        if not tf.executing_eagerly():
            # The second order may be traced where the forward pass's own tensors are out of reach.
            outer = x, gamma, kept
            x, gamma, kept = _tracing.filled(outer, map(tf.identity, _tracing.tensors_in(outer)))
        units, inputs = self.units(), (x, dy, gamma)
        first = self._first_order(inputs, noted, kept, units)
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
            exchanged = own, self._pool(own)
        return self.run(kernels.backward, x, upstream, gamma, kept, units, exchanged)

    def followed_outputs(self, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
        """Computes the output again with ops that TensorFlow can differentiate itself."""
        scaling = self._followed_scaling(x, self.kept)
        return passes.outputs(x, scaling.center, *scaling.forward(gamma, beta))

    def _followed_scaling(self, x: tf.Tensor, kept: kernels.Kept) -> Scaling:
        """Returns the call's scaling as a function of x.

        A memory and the corrections of renormalization are constants.
        """
        scaling = kept.scaling.unstack()
        deviations = passes.only(kept.mask, passes.widen(x) - scaling.center - scaling.residual)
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
        x, dy, gamma = inputs
        with tf_internals.allowing_tapes(), tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            scaling = self._followed_scaling(x, kept)
            centered, live_dy = passes.live_values(passes.widen(x) - scaling.center, dy, kept.mask)
            own = scaling.normalized_sums(total(live_dy), total(live_dy * centered))
            pooled = GradientSums(*tf.unstack(self._pool(tf.stack(own))))
            *first, _ = kernels.gradients_from_sums(x, dy, gamma, kept, units, scaling, own, pooled)
        wanted = [
            tf.zeros_like(value) if gradient is None else tf.convert_to_tensor(gradient)
            for value, gradient in zip(first, upstream)
        ]
        return tape.gradient(first, list(inputs), wanted)
