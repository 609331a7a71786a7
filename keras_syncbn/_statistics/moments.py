"""The count, mean and squared deviations of some values, and how such triples merge."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from keras_syncbn import _collectives


class Moments(NamedTuple):
    """Three float64 tensors of one shape. Where the count is zero, so is the rest."""

    count: tf.Tensor
    mean: tf.Tensor
    squares: tf.Tensor  # the sum of squared deviations from the mean

    @classmethod
    def from_sums(
        cls, origin: tf.Tensor, count: tf.Tensor, first: tf.Tensor, second: tf.Tensor
    ) -> Moments:
        """Takes the sums of x - origin and of its square."""
        offset = tf.math.divide_no_nan(first, count)
        mean = tf.where(count > 0, origin + offset, tf.zeros_like(offset))
        squares = second - first * offset
        # Unlike `maximum`, which differs between devices, this keeps a NaN.
        squares = tf.where(squares < 0, tf.zeros_like(squares), squares)
        return cls(tf.broadcast_to(count, tf.shape(mean)), mean, squares)

    @classmethod
    def over_replicas(cls, own: tf.Tensor) -> Moments:
        """Pools the stacked moments that each replica passes, in one collective."""
        return cls(*tf.unstack(_collectives.gather(own), axis=1)).merged()

    def to_sums(self, origin: tf.Tensor) -> tf.Tensor:
        """Stacks what `from_sums` takes. Sums about one origin merge by adding."""
        offset = self.mean - origin
        first = self.count * offset
        return tf.stack([self.count, first, self.squares + first * offset])

    def merged(self) -> Moments:
        """Pools the parts along the first axis, by Chan's formula."""
        if self.mean.shape[0] == 1:
            return Moments(*(tf.squeeze(part, 0) for part in self))
        count = tf.reduce_sum(self.count, 0)
        mean = tf.math.divide_no_nan(tf.reduce_sum(self.count * self.mean, 0), count)
        squares = self.squares + self.count * tf.square(self.mean - mean)
        return Moments(count, mean, tf.reduce_sum(squares, 0))

    def merged_with(self, other: Moments) -> Moments:
        return Moments(*map(tf.stack, zip(self, other))).merged()

    def variance(self, unbiased: bool | tf.Tensor = False) -> tf.Tensor:
        corrected = tf.logical_and(unbiased, self.count > 1)
        return tf.math.divide_no_nan(self.squares, self.count - tf.cast(corrected, tf.float64))


def work_dtype(dtype: tf.DType | str) -> tf.DType:
    """Returns the type in which values of `dtype` are summed, which is float32 at least."""
    return tf.float64 if dtype == tf.float64 else tf.float32


def round_to_bits(value: tf.Tensor, bits: int) -> tf.Tensor:
    """Rounds a float64 tensor to this many significant bits.

    A cast there and back would be shorter, but XLA may remove such a pair.
    """
    dropped = 53 - bits
    raised = tf.bitcast(value, tf.int64) + tf.constant(1 << dropped >> 1, tf.int64)
    kept = tf.bitwise.bitwise_and(raised, tf.constant(-1 << dropped, tf.int64))
    return tf.bitcast(kept, tf.float64)
