"""Cuts each replica's rows of a batch into the same number of pieces."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat, _replicas, _rows
from keras_syncbn._compat import Nest

# These are the ways in which Python and TensorFlow complain of a size that is not known.
_UNKNOWN_SIZE = re.compile(r"NoneType|None values|None, |\(None\)|[uU]nknown (rank|TensorShape)")


class Cut:
    """The pieces of one batch, whose tensors are eager.

    Each replica takes runs of `size` rows, and gets empty pieces once it has run out. Some ops
    fail without rows. So if `may_shift`, such a replica keeps one back for each later piece.

    Attributes:
        count: The number of pieces.
        own_rows: For each of this worker's replicas, the rows in each of its pieces.
        rows: The rows in each piece, over all replicas.
    """

    def __init__(
        self, strategy: tf.distribute.Strategy, batch: Nest, size: int, may_shift: bool
    ) -> None:
        self._strategy = strategy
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

        def starts(rows: int) -> np.ndarray:
            numbers = np.arange(self.count + 1)
            kept_back = self.count - numbers if may_shift and rows >= self.count else 0
            return np.minimum(size * numbers, rows - kept_back)

        self._starts = [starts(rows).tolist() for rows in own]
        self.own_rows = np.diff(self._starts).tolist()
        self.rows = np.diff([starts(rows) for rows in every]).sum(0).tolist()

    def piece(self, number: int) -> Nest:
        def of_replica(place: int) -> Nest:
            return _rows.between(self._shards[place], *self._starts[place][number : number + 2])

        return on_each_device(self._strategy, of_replica)

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Adds the likely cause to an error, if a piece is empty or its rows were not known."""
        try:
            yield
        except (TypeError, ValueError) as error:
            if not _UNKNOWN_SIZE.search(str(error)):
                raise
            raise ValueError(
                f"{error}\n\nWith `micro_batch_size`, the number of rows is unknown while the "
                "step is traced for replicas or for pieces of unequal size. If that is the cause, "
                "write `tf.shape(x)[0]` for `x.shape[0]`, and give `tf.squeeze` an axis."
            ) from error
        except tf.errors.InvalidArgumentError as error:
            if all(map(all, self.own_rows)):
                raise
            raise tf.errors.InvalidArgumentError(
                error.node_def,
                error.op,
                f"{error.message}\n\nWith `micro_batch_size`, this batch gives a replica a piece "
                "without rows. Some ops cannot take that, such as a reshape to a size of -1. If "
                "so, give all replicas equally many rows, and drop a short last batch.",
            ) from error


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
