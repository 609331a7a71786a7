"""Weighs a micro-batch whose loss has several terms, each of which divides by a count of its own.

The terms share one gradient, and so one weight. Each term wants that weight to be in proportion to
its count. Where they agree, the update is exact. Where they differ, the micro-batch gets the weight
between their wishes that is nearest to an equal one, which is what stock accumulation gives.
"""

import numpy as np
import tensorflow as tf

from keras_syncbn._optimizer.notes import Notes
from keras_syncbn._optimizer.tally import Tally
from keras_syncbn._sizes import Weight

# Terms beyond this many share their places with earlier ones.
_MOST_TERMS = 16


class Terms:
    """Keeps what each term has counted in the unfinished update."""

    def __init__(self, notes: Notes, strategy: tf.distribute.Strategy) -> None:
        self._counted = notes.add("counts_of_terms", np.zeros(_MOST_TERMS), strategy)

    def weigh(self, weight: Weight, tally: Tally) -> Weight:
        """Returns the weight with the count that is to be used."""
        least, most = self._wishes(weight, tally)
        so_far, pending = tally.total_weight(), tf.cast(tally.pending, tf.float32)
        equal = tf.math.divide_no_nan(1.0, pending)
        # No wish is finite if the earlier micro-batches were weighed otherwise, as in an old file.
        ratio = tf.where(
            tf.math.is_finite(least), tf.minimum(tf.maximum(equal, least), most), equal
        )
        return weight._replace(count=tf.where(so_far > 0, so_far * ratio, weight.count))

    def add(self, weight: Weight, tally: Tally) -> tf.Tensor:
        """Counts a micro-batch before the tally does. Returns whether its terms have disagreed."""
        least, most = self._wishes(weight, tally)
        self._counted.assign(self._so_far(tally) + _in_places(weight), read_value=False)
        return most > least * (1 + 1e-5)

    def _wishes(self, weight: Weight, tally: Tally) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the least and the most that any term's count is, over its count so far."""
        ratios = tf.cast(_in_places(weight) / self._so_far(tally), tf.float32)
        has_no_say = tf.math.is_nan(ratios)
        least = tf.reduce_min(tf.where(has_no_say, np.inf, ratios))
        return least, tf.reduce_max(tf.where(has_no_say, 0.0, ratios))

    def _so_far(self, tally: Tally) -> tf.Tensor:
        return self._counted * tf.cast(tf.sign(tally.pending), tf.float64)


def _in_places(weight: Weight) -> tf.Tensor:
    counts = [*weight.terms, *[0.0] * (-len(weight.terms) % _MOST_TERMS)]
    return tf.cast(tf.reduce_sum(tf.reshape(tf.stack(counts), [-1, _MOST_TERMS]), 0), tf.float64)
