"""Communication between replicas."""

from collections import defaultdict
from collections.abc import Sequence

import tensorflow as tf

from keras_syncbn import _checks
from keras_syncbn._moments import work_dtype

_UNSUPPORTED = ("TPUStrategy", "ParameterServerStrategy", "CentralStorageStrategy")


def check_strategy() -> None:
    kind = type(tf.distribute.get_strategy())
    if any(base.__name__.startswith(_UNSUPPORTED) for base in kind.__mro__):
        raise ValueError(
            f"keras_syncbn cannot keep exact statistics under {kind.__name__}: it needs "
            "synchronous replicas that each hold the variables and compute in float64. Use "
            "MirroredStrategy or MultiWorkerMirroredStrategy, or `revert` the model."
        )


def replica_count() -> int:
    """How many replicas run the calling code: 1 outside `strategy.run`."""
    context = tf.distribute.get_replica_context()
    return context.num_replicas_in_sync if context else 1


def replica_id() -> tf.Tensor:
    return tf.distribute.get_replica_context().replica_id_in_sync_group


def resolve_group_size(group_size: int | None) -> int:
    """The number of replicas in the calling replica's group."""
    replicas = replica_count()
    if group_size is None or not tf.distribute.has_strategy():
        return replicas
    total = tf.distribute.get_strategy().num_replicas_in_sync
    if total % group_size:
        raise ValueError(
            f"`group_size` must divide the number of replicas, which is {total}. "
            f"Received: group_size={group_size}. Choose a divisor, or None for all replicas."
        )
    return min(group_size, replicas)


@tf.autograph.experimental.do_not_convert
def all_reduce(tensor: tf.Tensor, *, group_size: int | None = None) -> tf.Tensor:
    """Sums a tensor over the replicas, differentiably. Without a strategy, the identity.

    Every replica must call it, in the same order and with the same shape. It costs one
    collective, and its gradient one more.

    Args:
        tensor: This replica's term.
        group_size: Sum only within each run of this many consecutive replicas.

    Example:
        >>> float(all_reduce(tf.constant(3.0)))
        3.0
    """
    size = resolve_group_size(_checks.optional_count("group_size", group_size))
    if tf.distribute.in_cross_replica_context():
        raise ValueError(
            "`all_reduce` must be called by each replica, but was called in the strategy's "
            "scope. Call it inside `strategy.run`, or use `strategy.reduce` here."
        )
    tensor = tf.convert_to_tensor(tensor)
    if size == 1:
        return tensor
    if size == replica_count():
        return _sum(tensor)
    group = replica_id() // size
    return tf.gather(_sum_in_rows(tensor, group, replica_count() // size), group)


def gather(tensor: tf.Tensor) -> tf.Tensor:
    """Stacks every replica's tensor. TensorFlow's `all_gather` takes two collectives for it."""
    return _sum_in_rows(tensor, replica_id(), replica_count())


def sum_all(values: Sequence[tf.Tensor | tf.IndexedSlices | None]) -> list[tf.Tensor]:
    """Sums each value over the replicas, in one collective per dtype.

    Sparse values are gathered, as Keras does it, and None stays None.
    """
    results = list(values)
    if replica_count() == 1:
        return results
    packs = defaultdict(list)
    for index, value in enumerate(values):
        if isinstance(value, tf.IndexedSlices):
            results[index] = tf.distribute.get_replica_context().all_reduce("SUM", value)
        elif value is not None:
            packs[work_dtype(value.dtype)].append((index, value))
    for dtype, pack in packs.items():
        flat = [tf.reshape(tf.cast(value, dtype), [-1]) for _, value in pack]
        parts = tf.split(_sum(tf.concat(flat, 0)), [tf.size(part) for part in flat])
        for (index, value), part in zip(pack, parts):
            results[index] = tf.cast(tf.reshape(part, tf.shape(value)), value.dtype)
    return results


def _sum(tensor: tf.Tensor) -> tf.Tensor:
    if replica_count() == 1:
        return tensor
    wide = tf.cast(tensor, work_dtype(tensor.dtype)) if tensor.dtype.is_floating else tensor
    return tf.cast(tf.distribute.get_replica_context().all_reduce("SUM", wide), tensor.dtype)


def _sum_in_rows(tensor: tf.Tensor, row: tf.Tensor, rows: int) -> tf.Tensor:
    # Padding, not a one-hot product, so that a NaN stays in its own row.
    paddings = [[row, rows - 1 - row]] + [[0, 0]] * tensor.shape.rank
    return tf.ensure_shape(_sum(tf.pad(tensor[None], paddings)), [rows, *tensor.shape])
