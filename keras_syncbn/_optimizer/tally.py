"""Which weights have had a gradient in an unfinished update, and what its micro-batches weigh."""

import dataclasses

import numpy as np
import tensorflow as tf

_NO_GRADIENT, _EQUAL_WEIGHTS = 0.0, 1.0
# A total weight of 0 is stored as this, because an entry of 0 means that there is no gradient.
_ALMOST_ZERO = float(np.finfo(np.float32).tiny)


@dataclasses.dataclass(frozen=True)
class Tally:
    """Reads and writes the saved variables `pending` and `touched`.

    `pending` is the number of micro-batches. `touched` has an entry for each weight:

        0      The weight has had no gradient.
        -w     It has had one, and the micro-batches weigh w in all.
        1      It has had one, and each micro-batch weighs 1 until the update is finished.

    The total weight has no variable of its own, because Keras drops the whole state of an optimizer
    whose file has another number of variables.
    """

    entries: tf.Variable
    pending: tf.Variable

    def has_gradient(self) -> tf.Tensor:
        return tf.not_equal(self.entries, _NO_GRADIENT)

    def counts_equally(self) -> tf.Tensor:
        """Whether the update was begun without weights, as by a stock optimizer."""
        return tf.reduce_any(tf.equal(self.entries, _EQUAL_WEIGHTS))

    def total_weight(self) -> tf.Tensor:
        """Returns what the micro-batches so far weigh together."""
        stored = -tf.reduce_min(self.entries)
        weighted = tf.where(stored > _ALMOST_ZERO, stored, 0.0)
        return tf.where(stored > 0, weighted, tf.cast(self.pending, tf.float32))

    def add(self, places: list[int], weight: tf.Tensor | float) -> None:
        """Counts a micro-batch that has gradients for the weights at these places."""
        has_new_gradient = np.isin(range(self.entries.shape[0]), places)
        has_gradient = self.has_gradient() | has_new_gradient
        total = tf.maximum(self.total_weight() + weight, _ALMOST_ZERO)
        entry = tf.where(self.counts_equally(), _EQUAL_WEIGHTS, -total)
        self.entries.assign(tf.where(has_gradient, entry, _NO_GRADIENT), read_value=False)
        self.pending.assign_add(1, read_value=False)

    def start_with(self, micro_batches: int) -> None:
        """Counts this many micro-batches of equal weight, with gradients for all weights."""
        entry = _EQUAL_WEIGHTS if micro_batches else _NO_GRADIENT
        self.entries.assign(tf.fill(self.entries.shape, entry))
        self.pending.assign(micro_batches)
