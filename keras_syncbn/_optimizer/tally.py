"""Which weights have had a gradient in an unfinished update, and what its micro-batches weigh."""

import dataclasses

import numpy as np
import tensorflow as tf

# This stands for a total weight of 0, which could not be told from having no gradient.
_NO_WEIGHT = float(np.finfo(np.float32).tiny)


@dataclasses.dataclass(frozen=True)
class Tally:
    """Reads and writes the saved variable `touched`, which has an entry for each weight.

    An entry is 0 if the weight has had no gradient. Otherwise it is minus the micro-batches' total
    weight, or 1 if they count equally, as in format 1. These facts share one variable, because
    Keras drops the whole state of an optimizer whose file has another number of variables.
    """

    entries: tf.Variable
    pending: tf.Variable

    def has_gradient(self) -> tf.Tensor:
        return tf.not_equal(self.entries, 0)

    def counts_equally(self) -> tf.Tensor:
        return tf.reduce_any(self.entries > 0)

    def divisor(self) -> tf.Tensor:
        """Returns the total weight of the micro-batches."""
        least, pending = tf.reduce_min(self.entries), tf.cast(self.pending, tf.float32)
        return tf.where(least < 0, tf.where(least < -_NO_WEIGHT, -least, 0.0), pending)

    def add(self, places: list[int], weight: tf.Tensor | float) -> None:
        """Counts a micro-batch that has gradients for the weights at these places."""
        entry = tf.where(
            self.counts_equally(), 1.0, -tf.maximum(self.divisor() + weight, _NO_WEIGHT)
        )
        marked = self.has_gradient() | np.isin(range(self.entries.shape[0]), places)
        self.entries.assign(tf.where(marked, entry, 0.0), read_value=False)
        self.pending.assign_add(1, read_value=False)
