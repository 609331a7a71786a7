"""The affine maps of the forward and the backward pass, per channel."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from keras_syncbn._kernels import sources
from keras_syncbn._kernels.passes import broadcastable, by_channel
from keras_syncbn._statistics.memory import GradientUnits
from keras_syncbn._statistics.payload import GradientSums


class Renorm(NamedTuple):
    """What batch renormalization corrects a batch's moments towards, and by how much at most."""

    mean: tf.Tensor
    stddev: tf.Tensor
    rmin: float = 0.0
    rmax: float = float("inf")
    dmax: float = float("inf")


class Scaling(NamedTuple):
    """A call computes xhat = (x - center - residual) * inverse_std, and y = gamma xhat + beta."""

    center: tf.Tensor
    residual: tf.Tensor
    inverse_std: tf.Tensor
    weight: tf.Tensor  # the share of each local value in the moments
    # Only a call with a memory keeps the number of values in its micro-batch.
    values: tf.Tensor | None = None
    # Only renormalization has these. It takes r xhat + d for xhat, and holds both constant.
    r: tf.Tensor | None = None
    d: tf.Tensor | None = None

    @classmethod
    def of(
        cls, estimate: sources.Estimate, epsilon: float, renorm: Renorm | None, remembers: bool
    ) -> Scaling:
        center, residual, variance, weight, count = estimate
        # Rounding can leave a variance just below 0. `abs` keeps a NaN on every device.
        inverse_std = tf.math.rsqrt(tf.abs(variance) + epsilon)
        if epsilon == 0:
            # A call without data would otherwise have gradients of 0 * inf.
            inverse_std = tf.where(count > 0, inverse_std, tf.zeros_like(inverse_std))
        scaling = cls(center, residual, inverse_std, weight, count if remembers else None)
        if renorm is None:
            return scaling
        stddev = tf.maximum(broadcastable(renorm.stddev, center), epsilon**0.5)
        r = tf.sqrt(tf.abs(variance) + epsilon) / stddev
        d = ((center - broadcastable(renorm.mean, center)) + residual) / stddev
        return scaling._replace(
            r=tf.clip_by_value(r, renorm.rmin, renorm.rmax),
            d=tf.clip_by_value(d, -renorm.dmax, renorm.dmax),
        )

    def stack(self) -> StackedScaling:
        present = {name: row for name, row in self._asdict().items() if row is not None}
        for name in present.keys() & {"weight", "values"}:
            present[name] = tf.broadcast_to(present[name], tf.shape(self.center))
        return StackedScaling(tf.stack(list(present.values())), tuple(present))

    def unstack(self) -> Scaling:
        return self

    def scale(self, gamma: tf.Tensor) -> tf.Tensor:
        """Returns the slope of y in x."""
        scale = self.inverse_std * broadcastable(gamma, self.center)
        return scale if self.r is None else scale * self.r

    def forward(self, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the scale and the offset of `passes.outputs`."""
        scale = self.scale(gamma)
        offset = broadcastable(beta, scale) - self.residual * scale
        return scale, offset if self.d is None else offset + self.d * broadcastable(gamma, scale)

    def normalized_sums(self, sum_dy: tf.Tensor, sum_dy_centered: tf.Tensor) -> GradientSums:
        """Takes the result of `passes.gradient_sums`."""
        return GradientSums(sum_dy, (sum_dy_centered - self.residual * sum_dy) * self.inverse_std)

    def backward(
        self, gamma: tf.Tensor, pooled: GradientSums, memory: tf.Tensor | None, units: GradientUnits
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the scale, the slope and the intercept of `passes.input_gradient`."""
        weight = self.weight
        if memory is not None and units.reads_memory is not False:
            remembered = sources.read_memory(memory, self.center)
            joint_weight = tf.math.reciprocal_no_nan(self.values + remembered.gradient_count)
            joint = map(tf.add, pooled, remembered.gradient_sums(self.values, units))
            # Without the memory, this is the exact derivative of what the call has computed.
            weight = tf.where(units.reads_memory, joint_weight, weight)
            pooled = GradientSums(*(tf.where(units.reads_memory, *s) for s in zip(joint, pooled)))
        slope = -weight * self.inverse_std * pooled.sum_dy_xhat
        return self.scale(gamma), slope, -weight * pooled.sum_dy - slope * self.residual

    def parameter_gradients(self, own: GradientSums, dtype: tf.DType) -> list[tf.Tensor]:
        """Returns the gradients of gamma and beta, from the replica's own sums."""
        of_gamma = own.sum_dy_xhat
        if self.r is not None:
            of_gamma = of_gamma * self.r + own.sum_dy * self.d
        parts = of_gamma, own.sum_dy
        return [tf.cast(tf.reduce_sum(by_channel(part), 0), dtype) for part in parts]


class StackedScaling(NamedTuple):
    """A `Scaling` as one tensor, since each result of a kernel costs XLA a program.

    Plain ops do not stack it, or `auto_mixed_precision` would cast all its rows to float16.
    """

    rows: tf.Tensor
    names: tuple[str, ...]

    def unstack(self) -> Scaling:
        return Scaling(**dict(zip(self.names, tf.unstack(self.rows))))
