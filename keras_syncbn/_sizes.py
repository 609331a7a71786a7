"""How much one replica's piece of a batch counts, among the replicas and in an accumulation."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import Nest

# A loss divides by the sum of some masks and sample weights, or else by one of these two.
_ROWS, _NOTHING = "rows", "nothing"


class Weight(NamedTuple):
    """How much a micro-batch counts in an accumulated mean. It is the same on all replicas."""

    count: tf.Tensor  # what it adds to the mean's divisor
    # Through a layer's memory, a micro-batch takes part in the losses of the others. So it has a
    # gradient even if all its own positions are masked, and a factor of 0 would drop that.
    keeps_empty: bool = False
    # If the loss has several terms with divisors of their own, these are their counts.
    terms: tuple[tf.Tensor, ...] = ()

    @property
    def factor(self) -> tf.Tensor:
        """What the micro-batch's gradients are multiplied by."""
        return tf.where(self.count > 0, self.count, 1.0) if self.keeps_empty else self.count


class Size:
    """Counts the rows of one replica's piece, and whatever else its losses divide by.

    Attributes:
        rows_of_batch: The number of rows in the data that this replica was given.
        rows: The number of rows that its total loss averages over, which is mostly the same.
        share: That number over the mean of all replicas' numbers. It is None for one replica.
        is_in_loss: Whether the total loss is being computed.
        totals: How often that has been done.
        values: The terms that have been noted for the latest total.
    """

    def __init__(self, data: Nest, has_memory: bool) -> None:
        self.rows = self.rows_of_batch = self._total_rows = _compat.tensors.rows_of_batch(data)
        self._data = tf.nest.flatten(data)
        self.share: tf.Tensor | None = None
        self.is_in_loss, self.totals = False, 0
        self.values: list[tf.Tensor] = []
        self._has_memory = has_memory
        # For each divisor of the latest losses, this has its total over the replicas.
        self._divisors: dict[Hashable, tf.Tensor | None] = {}
        self._counted_targets = _compat.tensors.targets_of(data)
        if self._counted_targets:
            # Summing now spares the replicas a turn between their forward pass and their loss.
            self._sum_rows()

    @contextlib.contextmanager
    def in_loss(self, targets: Nest, outputs: Nest) -> Iterator[None]:
        """Surrounds the total loss. If the step has made its own targets, rows are counted anew."""
        given = list(map(id, filter(tf.is_tensor, tf.nest.flatten(targets))))
        if not given or given != list(map(id, self._counted_targets)):
            # An output of one value may be the model's loss, and says nothing of the rows.
            counted = [
                t for t in tf.nest.flatten(outputs) if given or getattr(t, "shape", None) != (1,)
            ]
            self.rows = self._total_rows = _compat.tensors.count_rows(counted, default=self.rows)
            self._counted_targets = []
            self._sum_rows()
        self.is_in_loss, self._divisors, self.values = True, {}, []
        self.totals += 1
        try:
            yield
        finally:
            self.is_in_loss = False

    def is_among_data(self, tensor: tf.Tensor) -> bool:
        return any(tensor is part for part in self._data)

    def share_of_batch(self) -> tf.Tensor:
        """Returns `share`, also before any total loss has been computed."""
        if self.share is None:
            self._sum_rows()
        return self.share

    def note_sum(self) -> None:
        """Notes a loss that divides by nothing."""
        self._divisors[_NOTHING] = tf.constant(1.0)

    def note_mean(self, counted: list[tf.Tensor], of_all_rows: bool = False) -> tf.Tensor | None:
        """Notes a loss that divides by the sum of these masks and weights, or else by its rows.

        Returns this replica's divisor over the mean of all replicas' divisors.
        """
        if not counted:
            self._divisors[_ROWS] = None
            return self.share
        return self.count(counted, of_all_rows, is_divisor=True)

    def count(
        self, counted: list[tf.Tensor], of_all_rows: bool, is_divisor: bool
    ) -> tf.Tensor | None:
        """Returns this replica's share of the sum of a product, which a loss may divide by."""
        own = sum_of_product(counted)
        share, total = (None, own) if of_all_rows else _share_and_total(own)
        if is_divisor:
            self._divisors[tuple(part.ref() for part in counted)] = total
        return share

    def counts_no_rows(self) -> bool:
        """Whether there are losses, and all of them divide by something else than their rows."""
        return bool(self._divisors) and _ROWS not in self._divisors

    def weight(self) -> Weight | None:
        """Returns how much the piece counts in an accumulation, or None if its losses are sums."""
        if set(self._divisors) == {_NOTHING}:
            return None
        counts = [self._total_rows if each is None else each for each in self._divisors.values()]
        keeps_empty = self._has_memory and self.counts_no_rows()
        if len(counts) > 1:
            return Weight(tf.add_n(counts), keeps_empty, tuple(counts))
        return Weight(counts[0] if counts else self._total_rows, keeps_empty)

    def _sum_rows(self) -> None:
        if _collectives.replica_count() > 1:
            self.share, self._total_rows = _share_and_total(self.rows)


def sum_of_product(parts: list[tf.Tensor]) -> tf.Tensor:
    """Sums the product of masks and sample weights, which Keras aligns on their first axes."""
    return tf.reduce_sum(
        functools.reduce(tf.multiply, (tf.transpose(tf.cast(part, tf.float32)) for part in parts))
    )


def _share_and_total(amount: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns this replica's amount over the mean of all replicas' amounts, and their sum."""
    total = _collectives.sum_on_host(amount)
    return tf.math.divide_no_nan(amount * _collectives.replica_count(), total), total
