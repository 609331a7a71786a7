"""A training-mode call: the forward pass, and the hand-written backward pass."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from keras_syncbn import _carrier, _collectives
from keras_syncbn._layer import coefficients, dispatch, sweeps
from keras_syncbn._layer.layout import Layout
from keras_syncbn._layer.options import Options
from keras_syncbn._moments import Moments


def vectorized_map_error(layer: _carrier.Owner) -> ValueError:
    return ValueError(
        f"Layer '{layer.name}' cannot train inside `tf.vectorized_map`, which drops custom "
        "gradients. `TimeDistributed` uses it when the time axis is unknown. Apply the layer "
        "directly to the whole input: it takes any rank."
    )


def measure(inputs: tf.Tensor, mask: tf.Tensor | None, axis: int) -> Moments:
    """The per-channel moments of an input's unmasked values."""
    layout = Layout(inputs, axis)
    sweep = dispatch.choose(inputs, axis).sweep
    sums = sweep(sweeps.moment_sums, layout.fold(inputs), layout.fold_mask(mask))
    return Moments(*(tf.reshape(part, [-1]) for part in coefficients.moments(*sums)))


def normalize(
    layer: _carrier.Owner,
    options: Options,
    inputs: tf.Tensor,
    mask: tf.Tensor | None,
    axis: int,
    gamma: tf.Tensor,
    beta: tf.Tensor,
) -> tf.Tensor:
    """Normalizes by the batch's moments, and emits them as the layer's pseudo-gradients."""
    group_size = _collectives.resolve_group_size(options.group_size) if options.synchronized else 1
    layout = Layout(inputs, axis, options.virtual_batch_size)
    plan = dispatch.choose(inputs, axis)
    mask = layout.fold_mask(mask)
    watched = layout.fold(inputs)

    # A tape that saw the kernels would keep their intermediate values.
    x, *parameters = map(tf.stop_gradient, (watched, gamma, beta, _carrier.statistics_of(layer)[0]))
    sums = plan.sweep(sweeps.moment_sums, x, mask)
    equal = options.weighting == "equal"
    if group_size > 1 or (equal and _collectives.replica_count() > 1):
        scaling, pseudo_gradients = plan.arithmetic(
            coefficients.synchronized,
            options.epsilon,
            *parameters,
            sums[0].dtype,
            coefficients.Pooling(group_size, equal),
            _collectives.replica_id(),
            _collectives.gather(plan.arithmetic(coefficients.packed_moments, *sums)),
        )
    else:
        scaling, pseudo_gradients = plan.arithmetic(
            coefficients.local, options.epsilon, *parameters, *sums
        )
    y = plan.sweep(sweeps.outputs, x, scaling.center, scaling.scale, scaling.offset)

    call = _Call(plan, mask, scaling, options.epsilon, group_size)

    @tf.custom_gradient
    def normalized(x: tf.Tensor, gamma: tf.Tensor, _beta: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return y, lambda dy: call.gradients(x, gamma, tf.convert_to_tensor(dy))

    return layout.unfold(normalized(_carrier.emit(watched, layer, pseudo_gradients), gamma, beta))


@dataclasses.dataclass(frozen=True)
class _Call:
    """All that the backward pass keeps, besides the input."""

    plan: dispatch.Plan
    mask: tf.Tensor | None
    scaling: coefficients.Scaling
    epsilon: float
    group_size: int

    def gradients(self, x: tf.Tensor, gamma: tf.Tensor, dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The gradients of x, gamma and beta, which are differentiable in their turn."""

        @tf.custom_gradient
        def backward(*inputs: tf.Tensor) -> tuple[tuple[tf.Tensor, ...], Any]:
            x, _, dy = map(tf.stop_gradient, inputs)
            return self._first_order(x, dy, gamma.dtype), lambda *d: self._second_order(inputs, d)

        dy.set_shape(x.shape)
        return backward(x, gamma, dy)

    def _pool(self, sums: tf.Tensor) -> tf.Tensor:
        if self.group_size == 1:
            return sums
        return _collectives.all_reduce(sums, group_size=self.group_size)

    def _first_order(self, x: tf.Tensor, dy: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, ...]:
        center, scale = self.scaling.center, self.scaling.scale
        sums = self.plan.sweep(sweeps.gradient_sums, x, dy, center, self.mask)
        slope, intercept, of_gamma, of_beta = self.plan.arithmetic(
            coefficients.backward, dtype, sums, self._pool(sums), *self.scaling
        )
        dx = self.plan.sweep(
            sweeps.input_gradient, x, dy, center, scale, slope, intercept, self.mask
        )
        return dx, of_gamma, of_beta

    def _second_order(
        self, inputs: tuple[tf.Tensor, ...], upstream: tuple[tf.Tensor, ...]
    ) -> list[tf.Tensor]:
        """Differentiates the textbook formula twice: rare enough to leave to the tape."""
        x, gamma, dy = inputs
        center = self.scaling.center
        beta = tf.zeros_like(gamma)
        with tf.GradientTape(watch_accessed_variables=False) as outer:
            outer.watch(inputs)
            with tf.GradientTape(watch_accessed_variables=False) as inner:
                inner.watch((x, gamma, beta))
                centered, live_dy = sweeps.live_values(x, dy, center, self.mask)
                counted = sweeps.only(self.mask, centered)
                sums = tf.stack([sweeps.total(counted), sweeps.total(tf.square(counted))])
                weight = tf.cast(self.scaling.weight, center.dtype)
                mean, square = tf.unstack(self._pool(sums * weight))
                y = (centered - mean) * tf.math.rsqrt(square - tf.square(mean) + self.epsilon)
                y = y * sweeps.spread(gamma, y) + sweeps.spread(beta, y)
            first = inner.gradient(y, (x, gamma, beta), live_dy)
        return outer.gradient(first, list(inputs), list(map(tf.convert_to_tensor, upstream)))
