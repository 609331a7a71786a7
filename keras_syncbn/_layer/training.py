"""A training-mode call: the forward pass, and the hand-written backward pass."""

from __future__ import annotations

import dataclasses
from typing import Any

import tensorflow as tf

from keras_syncbn import _carrier, _collectives
from keras_syncbn._layer import coefficients, dispatch, kernels, sweeps
from keras_syncbn._layer.layout import Layout
from keras_syncbn._layer.options import Options
from keras_syncbn._layer.totals import total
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
    run = dispatch.choose(inputs, axis)
    parts = run(kernels.moments, layout.fold(inputs), layout.fold_mask(mask))
    return Moments(*(part[0] for part in parts))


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
    run = dispatch.choose(inputs, axis)
    mask = layout.fold_mask(mask)
    watched = layout.fold(inputs)

    # A tape that saw the kernels would keep their intermediate values.
    x, *weights = map(tf.stop_gradient, (watched, gamma, beta, _carrier.statistics_of(layer)[0]))
    equal = options.weighting == "equal"
    if group_size > 1 or (equal and _collectives.replica_count() > 1):
        y, scaling, pseudo_gradients = run(
            kernels.synchronized_forward,
            x,
            _collectives.gather(run(kernels.packed_sums, x, mask)),
            _collectives.replica_id(),
            coefficients.Pooling(group_size, equal),
            options.epsilon,
            *weights,
        )
    else:
        y, scaling, pseudo_gradients = run(kernels.forward, x, mask, options.epsilon, *weights)
    call = _Call(run, mask, scaling, options.epsilon, group_size)

    @tf.custom_gradient
    def normalized(x: tf.Tensor, gamma: tf.Tensor, _beta: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return y, lambda dy: call.gradients(x, gamma, tf.convert_to_tensor(dy))

    return layout.unfold(normalized(_carrier.emit(watched, layer, pseudo_gradients), gamma, beta))


@dataclasses.dataclass(frozen=True)
class _Call:
    """All that the backward pass keeps, besides the input."""

    run: dispatch.Runner
    mask: tf.Tensor | None
    scaling: tf.Tensor  # stacked
    epsilon: float
    group_size: int

    def gradients(self, x: tf.Tensor, gamma: tf.Tensor, dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The gradients of x, gamma and beta, which are differentiable in their turn."""

        # The second order may be traced where the forward pass's own tensors are out of reach.
        mask = None if self.mask is None else tf.identity(self.mask)
        call = dataclasses.replace(self, mask=mask, scaling=tf.identity(self.scaling))

        @tf.custom_gradient
        def backward(*inputs: tf.Tensor) -> tuple[tuple[tf.Tensor, ...], Any]:
            first = call._first_order(*map(tf.stop_gradient, inputs))
            return first, lambda *upstream: call._second_order(inputs, upstream)

        dy.set_shape(x.shape)
        return backward(tf.identity(x), tf.identity(gamma), dy)

    def _pool(self, sums: tf.Tensor) -> tf.Tensor:
        if self.group_size == 1:
            return sums
        return _collectives.all_reduce(sums, group_size=self.group_size)

    def _first_order(self, x: tf.Tensor, gamma: tf.Tensor, dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
        inputs, scaling = (x, dy, self.mask), self.scaling
        if self.group_size == 1:
            return self.run(kernels.backward, *inputs, gamma, scaling)
        sums = self.run(kernels.gradient_sums, *inputs, scaling)
        pooled = self._pool(sums)
        return self.run(kernels.synchronized_backward, *inputs, gamma, sums, pooled, scaling)

    def _second_order(
        self, inputs: tuple[tf.Tensor, ...], upstream: tuple[tf.Tensor, ...]
    ) -> list[tf.Tensor]:
        """Differentiates the textbook formula twice: rare enough to leave to the tape."""
        x, gamma, dy = inputs
        center, _, _, weight = coefficients.Scaling.unstack(self.scaling)
        beta = tf.zeros_like(gamma)
        with tf.GradientTape(watch_accessed_variables=False) as outer:
            outer.watch(inputs)
            with tf.GradientTape(watch_accessed_variables=False) as inner:
                inner.watch((x, gamma, beta))
                centered = tf.cast(x, center.dtype) - center
                centered, live_dy = sweeps.live_values(centered, dy, self.mask)
                counted = sweeps.only(self.mask, centered)
                sums = tf.stack([total(counted), total(tf.square(counted))])
                mean, square = tf.unstack(self._pool(sums * weight))
                y = (centered - mean) * tf.math.rsqrt(square - tf.square(mean) + self.epsilon)
                y = y * sweeps.spread(gamma, y) + sweeps.spread(beta, y)
            first = inner.gradient(y, (x, gamma, beta), live_dy)
        return outer.gradient(first, list(inputs), list(map(tf.convert_to_tensor, upstream)))
