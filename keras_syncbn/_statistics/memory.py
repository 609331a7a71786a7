"""The memory of `accumulated=True`, and the rule by which the optimizer writes it."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from keras_syncbn._statistics.moments import Moments, round_to_bits
from keras_syncbn._statistics.payload import GRADIENT_SUMS_UNIT, Decoded, GradientSums


class Memory(NamedTuple):
    """The rows of a layer's memory, per channel. All zeros is an empty memory.

    It is stored after its decay, ready for the next micro-batch, so the layer need not know K.
    """

    # The forward memory. Its mean has two parts, so that float32 holds a large one precisely.
    count: tf.Tensor
    center: tf.Tensor
    residual: tf.Tensor
    squares: tf.Tensor
    # The backward memory. Each dy is multiplied by its micro-batch's weight, and is unscaled.
    gradient_count: tf.Tensor
    sum_dy: tf.Tensor
    sum_dy_xhat: tf.Tensor
    # A backward pass that is not told its loss scale or weight infers them from earlier ones.
    loss_scale: tf.Tensor
    weight_per_value: tf.Tensor  # 0 if the micro-batches count equally

    def after(
        self,
        batch: Moments,
        calls: tf.Tensor,
        sums: GradientSums,
        units: GradientUnits,
        steps: tf.Tensor,
    ) -> Memory:
        """Merges a micro-batch in, and decays the result for the next one. All is in float64."""
        kept = Moments(self.count, self.center + self.residual, self.squares).merged_with(batch)
        forward, backward = 1 - 1 / (2 * steps - 1), 1 - 1 / steps
        center = round_to_bits(kept.mean, 24)
        one, zero = tf.ones_like(center), tf.zeros_like(center)
        loss_scale = (
            one if units.loss_scale is None else one * tf.cast(units.loss_scale, tf.float64)
        )
        weight = one if units.weight is None else one * tf.cast(units.weight, tf.float64)
        values = self.gradient_count + batch.count
        recent_weight = self.weight_per_value * self.gradient_count + weight * calls
        return Memory(
            kept.count * forward,
            center,
            kept.mean - center,
            kept.squares * forward,
            values * backward,
            (self.sum_dy + sums.sum_dy * weight / loss_scale) * backward,
            (self.sum_dy_xhat + sums.sum_dy_xhat * weight / loss_scale) * backward,
            loss_scale,
            zero if units.weight is None else tf.math.divide_no_nan(recent_weight, values),
        )

    def gradient_sums(self, count: tf.Tensor, units: GradientUnits) -> GradientSums:
        """Returns the remembered sums in the units of a current dy with `count` values."""
        dtype = self.sum_dy.dtype
        if units.weight is None:
            inferred = self.weight_per_value * count
            weight = tf.where(self.weight_per_value > 0, inferred, tf.ones_like(inferred))
        else:
            weight = tf.cast(units.weight, dtype)
        scale = self.loss_scale if units.loss_scale is None else tf.cast(units.loss_scale, dtype)
        factor = tf.math.divide_no_nan(scale, weight)
        return GradientSums(self.sum_dy * factor, self.sum_dy_xhat * factor)


class GradientUnits(NamedTuple):
    """The loss scale and the weight of the current micro-batch. Each is None if it is not known."""

    loss_scale: tf.Tensor | None = None
    weight: tf.Tensor | None = None
    # This is false for the gradient of any loss but the one that trains the layer.
    reads_memory: bool | tf.Tensor = True


def update(
    old: tf.Tensor, decoded: Decoded, carried: tf.Tensor, units: GradientUnits, steps: tf.Tensor
) -> tf.Tensor:
    """Returns some layers' joined memories after a micro-batch.

    `carried` has the carriers' rows of `GradientSums`. A micro-batch that is not finite in one of
    the layers enters none of the memories.
    """
    sums = GradientSums(*tf.unstack(carried / (decoded.factor * GRADIENT_SUMS_UNIT)))
    new = Memory(*tf.unstack(old)).after(decoded.moments, decoded.calls, sums, units, steps)
    # A layer in a branch that was not taken has a factor of 0.
    stacked = tf.where(tf.not_equal(decoded.factor, 0), tf.stack(new), old)
    return tf.where(tf.reduce_all(tf.abs(stacked) <= float(tf.float32.max)), stacked, old)
