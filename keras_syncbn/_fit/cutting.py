"""Cuts each replica's rows of a batch into the same number of pieces."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat, _replicas, _rows
from keras_syncbn._compat import Nest


class Cut:
    """The pieces of one batch, whose tensors are eager.

    Attributes:
        count: The number of pieces. A replica that has run out of rows gets empty ones.
        own_rows: For each of this worker's replicas, the rows in each of its pieces.
        rows: The rows in each piece, over all replicas.
    """

    def __init__(self, strategy: tf.distribute.Strategy, batch: Nest, size: int) -> None:
        self._strategy, self._size = strategy, size
        self._shards = [tf.nest.map_structure(_as_tensor, each) for each in shards(strategy, batch)]
        counts = [_rows.known_counts(shard) for shard in self._shards]
        own = [min(each, default=0) if len(each) < 2 else -1 for each in counts]
        every = _collectives.of_all_workers(strategy, own)
        if min(every) < 0:
            raise ValueError(
                "`micro_batch_size` cuts all the tensors of a batch along their first axis, but "
                f"those have different lengths, {sorted(set().union(*counts))}. Give each tensor "
                "one row for each of the batch's, or pass `micro_batch_size=None`."
            )
        self.count = max(1, -(-max(every) // size))
        starts = size * np.arange(self.count)
        self.own_rows = [np.clip(rows - starts, 0, size).tolist() for rows in own]
        self.rows = np.clip(every[:, None] - starts, 0, size).sum(0).tolist()

    def piece(self, number: int) -> Nest:
        start = number * self._size
        return on_each_device(
            self._strategy,
            lambda place: _rows.between(self._shards[place], start, start + self._size),
        )


def shards(strategy: tf.distribute.Strategy, values: Nest) -> Sequence[Nest]:
    """Returns the values of each of this worker's replicas."""
    if _replicas.is_default(strategy):
        return [values]
    return [_compat.tf_internals.of_replica(values, place) for place in _places(strategy)]


def on_each_device(strategy: tf.distribute.Strategy, make: Callable[[int], Nest]) -> Nest:
    """Returns distributed values, which are made for each replica's place among the worker's."""
    if _replicas.is_default(strategy):
        return make(0)
    made = []
    for place, device in enumerate(strategy.extended.worker_devices):
        with tf.device(device):
            made.append(make(place))
    return _compat.tf_internals.distributed(made)


def _places(strategy: tf.distribute.Strategy) -> range:
    return range(len(strategy.extended.worker_devices))


def _as_tensor(part: Any) -> Any:
    """`train_on_batch` passes on whatever it is given, such as arrays and data frames."""
    return (
        tf.convert_to_tensor(np.asarray(part))
        if hasattr(part, "__array__") and not tf.is_tensor(part)
        else part
    )
