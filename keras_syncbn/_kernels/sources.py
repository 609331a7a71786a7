"""Which moments normalize a call: its own, its group's, or those together with a memory.

XLA may repeat this arithmetic for every value of the next pass, so it stays in the type of the
passes. A mean is kept as two numbers, a center and a residual, and loses nothing by that.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from keras_syncbn._kernels.passes import Sums, broadcastable, by_channel
from keras_syncbn._statistics.memory import Memory
from keras_syncbn._statistics.moments import Moments


class Estimate(NamedTuple):
    """The mean, as center + residual, and the biased variance that a call normalizes with."""

    center: tf.Tensor
    residual: tf.Tensor
    variance: tf.Tensor
    weight: tf.Tensor  # the share of each local value in these moments
    count: tf.Tensor  # the number of values in the call's group, or of its voting replicas


def own(sums: Sums) -> Estimate:
    """Normalizes each virtual batch, or else the whole input, by its own moments."""
    count = tf.cast(sums.count, sums.first.dtype)
    weight = tf.math.reciprocal_no_nan(count)
    residual = sums.first * weight
    return Estimate(
        sums.origin, residual, sums.second * weight - tf.square(residual), weight, count
    )


def pack(sums: Sums) -> tf.Tensor:
    """Stacks what a replica tells the others."""
    count = tf.broadcast_to(tf.cast(sums.count, sums.first.dtype), tf.shape(sums.first))
    return tf.concat(sums._replace(count=count), 0)


class Group(NamedTuple):
    """The sums of all replicas, and which of them normalize the calling one."""

    gathered: tf.Tensor  # what `pack` returned on each replica
    replica: tf.Tensor
    size: int
    equal: bool  # whether each replica that is not empty counts the same

    def estimate(self) -> Estimate:
        """Merges the moments of the replica's group, by Chan's formula."""
        members = self.gathered
        if self.size < members.shape[0]:
            members = tf.gather(
                members, self.replica // self.size * self.size + tf.range(self.size)
            )
        origin, count, first, second = tf.unstack(members[:, :, None], axis=1)
        residual = tf.math.divide_no_nan(first, count)
        variance = tf.math.divide_no_nan(second, count) - tf.square(residual)

        votes = tf.reduce_sum(self._votes(count), 0)
        shares = tf.math.divide_no_nan(self._votes(count), votes)
        center = tf.reduce_sum(shares * origin, 0)
        offsets = (origin - center) + residual
        residual = tf.reduce_sum(shares * offsets, 0)
        variance = tf.reduce_sum(shares * (variance + tf.square(offsets - residual)), 0)
        own_count = self._own_sums().count
        weight = tf.math.divide_no_nan(self._votes(own_count), own_count * votes)
        return Estimate(center, residual, variance, weight, votes)

    def moments(self, of_all: bool) -> Moments:
        """Returns the replica's part in the moving statistics, or the parts of all replicas."""
        everyone = Sums(*tf.unstack(self.gathered, axis=1))
        parts = (everyone if of_all else self._own_sums()).moments()
        if not self.equal:
            return parts
        # The true count is shared evenly among the replicas that are not empty.
        counts = tf.cast(by_channel(everyone.count), tf.float64)
        share = tf.math.divide_no_nan(tf.reduce_sum(counts, 0), tf.reduce_sum(tf.sign(counts), 0))
        count = tf.sign(parts.count) * share
        return Moments(count, parts.mean, parts.variance() * count)

    def _own_sums(self) -> Sums:
        return Sums(*tf.split(self.gathered[self.replica], len(Sums._fields)))

    def _votes(self, count: tf.Tensor) -> tf.Tensor:
        return tf.sign(count) if self.equal else count


def read_memory(stacked: tf.Tensor, like: tf.Tensor) -> Memory:
    return Memory(*tf.unstack(broadcastable(stacked, like)))


def with_memory(batch: Estimate, stacked: tf.Tensor) -> Estimate:
    """Merges the micro-batch's moments into the remembered ones."""
    memory = read_memory(stacked, batch.center)
    weight = tf.math.reciprocal_no_nan(batch.count + memory.count)
    remembered = memory.count * weight
    distance = (memory.center - batch.center) + (memory.residual - batch.residual)
    shift = remembered * distance
    variance = (batch.count * (batch.variance + shift * distance) + memory.squares) * weight
    return Estimate(batch.center, batch.residual + shift, variance, weight, batch.count)
