"""Communication between replicas."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from keras_syncbn import _arguments, _replicas
from keras_syncbn._compat import one_device, replica_threads, tf_internals
from keras_syncbn._turns.turns import keep_apart

_UNSUPPORTED = ("TPUStrategy", "ParameterServerStrategy", "CentralStorageStrategy")
# Collectives run in these wider types. 16 bits would round the sum, and GPUs refuse int32.
_WIDER = {tf.float16: tf.float32, tf.bfloat16: tf.float32, tf.int32: tf.int64}


def check_strategy() -> None:
    kind = type(tf.distribute.get_strategy())
    if any(base.__name__.startswith(_UNSUPPORTED) for base in kind.__mro__):
        raise ValueError(
            f"keras_syncbn cannot keep exact statistics under {kind.__name__}: it needs "
            "synchronous replicas that each hold the variables and compute in float64. Use "
            "MirroredStrategy or MultiWorkerMirroredStrategy, or `revert` the model."
        )


def replica_count() -> int:
    """Returns how many replicas run the calling code, which is 1 outside `strategy.run`."""
    context = tf.distribute.get_replica_context()
    return one_device.replica_count(context.strategy) if context else 1


def can_communicate() -> bool:
    """Returns False in a replica's own branch, loop or inner function, where TensorFlow cannot."""
    return replica_count() == 1 or not replica_threads.is_inner(tf.compat.v1.get_default_graph())


def replica_id() -> tf.Tensor:
    return tf.distribute.get_replica_context().replica_id_in_sync_group


def resolve_group_size(group_size: int | None) -> int:
    """Returns the number of replicas in the calling replica's group."""
    replicas, total = replica_count(), tf.distribute.get_strategy().num_replicas_in_sync
    if group_size is None or not tf.distribute.has_strategy() or one_device.is_pretended():
        return replicas
    if total % group_size:
        raise ValueError(
            f"`group_size` must divide the number of replicas, which is {total}. "
            f"Received: group_size={group_size}. Choose a divisor, or None for all replicas."
        )
    return min(group_size, replicas)


@tf.autograph.experimental.do_not_convert
def all_reduce(tensor: tf.Tensor, *, group_size: int | None = None) -> tf.Tensor:
    """Sums a tensor over the replicas, differentiably. Without a strategy, it is the identity.

    Every replica must call it, in the same order and with the same shape. It costs one
    collective, and its gradient one more.

    Args:
        tensor: This replica's term.
        group_size: Sum only within each run of this many consecutive replicas.

    Example:
        >>> float(all_reduce(tf.constant(3.0)))
        3.0
    """
    size = resolve_group_size(_arguments.optional_count("group_size", group_size))
    if tf.distribute.in_cross_replica_context():
        raise ValueError(
            "`all_reduce` must be called by each replica, but was called in the strategy's "
            "scope. Call it inside `strategy.run`, or use `strategy.reduce` here."
        )
    tensor = tf.convert_to_tensor(tensor)
    if size == 1:
        return tensor
    if size == replica_count():
        return sum_all([tensor])[0]
    group = replica_id() // size
    return tf.gather(_sum_in_rows(tensor, group, replica_count() // size), group)


def gather(tensor: tf.Tensor) -> tf.Tensor:
    """Stacks every replica's tensor. TensorFlow's `all_gather` takes two collectives for that."""
    if replica_count() == 1:
        return tensor[None]
    return _sum_in_rows(tensor, replica_id(), replica_count())


def exchange(own: tf.Tensor) -> tf.Tensor:
    """Stacks every replica's small tensor, as `gather` does, but without a gradient."""
    if not share_memory():
        return gather(own)
    return on_each_device(lambda every, _: tf.stack(every), tf.stop_gradient(own))


def sum_in_group(own: tf.Tensor, size: int) -> tf.Tensor:
    """Sums a small tensor, as `all_reduce` does, but without a gradient."""
    if not share_memory():
        return all_reduce(own, group_size=size)
    return on_each_device(
        lambda every, place: tf.add_n(every[place - place % size :][:size]), tf.stop_gradient(own)
    )


def share_memory() -> bool:
    """Whether all replicas are CPUs of one process. A collective would only make those wait."""
    device = tf.distribute.get_strategy().extended.worker_devices[0]
    return is_one_worker() and tf.DeviceSpec.from_string(device).device_type == "CPU"


def is_one_worker() -> bool:
    """Within one worker, plain ops can read the other replicas' tensors."""
    devices = tf.distribute.get_strategy().extended.worker_devices
    return len(devices) == replica_count() and tf_internals.can_merge_replicas()


def on_each_device(combine: Callable[[list, int], tf.Tensor], own: object) -> tf.Tensor:
    """Returns what `combine` makes of all replicas' values, and of the calling replica's place."""

    def merge(strategy: tf.distribute.Strategy, values: object) -> list[tf.Tensor]:
        every, results = list(strategy.experimental_local_results(values)), []
        for place, device in enumerate(strategy.extended.worker_devices):
            with tf.device(device):
                results.append(combine(every, place))
        return results

    keep_apart()
    return tf.distribute.get_replica_context().merge_call(merge, (own,))[_replicas.local_replica()]


def sum_all(values: Sequence[tf.Tensor | tf.IndexedSlices | None]) -> list[tf.Tensor]:
    """Sums each value over the replicas, by default in one collective per dtype.

    Sparse values are gathered, as Keras does it, and None stays None.
    """
    results = list(values)
    if replica_count() == 1:
        return results
    keep_apart()
    by_dtype = defaultdict(list)
    for index, value in enumerate(values):
        if isinstance(value, tf.IndexedSlices):
            results[index] = _sum_sparse(value)
        elif value is not None:
            by_dtype[_WIDER.get(value.dtype, value.dtype)].append((index, value))
    for dtype, members in by_dtype.items():
        totals = _sum_dense([tf.cast(value, dtype) for _, value in members])
        for (index, value), total in zip(members, totals):
            total.set_shape(value.shape)
            results[index] = tf.cast(total, value.dtype)
    return results


def _sum_sparse(own: tf.IndexedSlices) -> tf.IndexedSlices:
    """TensorFlow crashes if no replica has a row. So each sends one more, with the index -1."""
    row = tf.zeros(tf.concat([[1], tf.shape(own.values)[1:]], 0), own.dtype)
    values = tf.concat([own.values, row], 0)
    padded = tf.IndexedSlices(values, tf.concat([own.indices, [-1]], 0), own.dense_shape)
    total = tf.distribute.get_replica_context().all_reduce("SUM", padded)
    real = tf.where(total.indices >= 0)[:, 0]
    values, indices = (tf.gather(part, real) for part in (total.values, total.indices))
    return tf.IndexedSlices(values, indices, total.dense_shape)


def sum_on_host(value: tf.Tensor) -> tf.Tensor:
    """Sums a few numbers. Within one worker that takes a copy to the host, not a collective."""
    if replica_count() == 1 or not tf_internals.can_merge_replicas():
        return sum_all([value])[0]
    keep_apart()
    return tf.distribute.get_replica_context().merge_call(
        lambda strategy, values: strategy.reduce("SUM", values, axis=None), (value,)
    )


def _sum_dense(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """In a graph the strategy packs the tensors, by its `bytes_per_pack`. Eagerly it packs none."""
    if tf.executing_eagerly() and len(tensors) > 1:
        flat = [tf.reshape(tensor, [-1]) for tensor in tensors]
        parts = tf.split(_sum_dense([tf.concat(flat, 0)])[0], [len(part) for part in flat])
        return [tf.reshape(part, tensor.shape) for part, tensor in zip(parts, tensors)]
    # A worker takes the destination from a tensor's device, which a variable's value lacks.
    placed = list(map(tf.identity, tensors))
    totals = tf.distribute.get_replica_context().all_reduce("SUM", placed)
    return tf_internals.free_gradient_with_graph(totals)


def _sum_in_rows(tensor: tf.Tensor, row: tf.Tensor, rows: int) -> tf.Tensor:
    # With padding, a NaN stays in its own row. A product with a one-hot vector would spread it.
    paddings = [[row, rows - 1 - row]] + [[0, 0]] * tensor.shape.rank
    (total,) = sum_all([tf.pad(tensor[None], paddings)])
    return tf.ensure_shape(total, [rows, *tensor.shape])


def has_other_workers(strategy: tf.distribute.Strategy) -> bool:
    replicas = strategy.num_replicas_in_sync
    return replicas > 1 and replicas > len(strategy.extended.worker_devices)


def sum_over_workers(strategy: tf.distribute.Strategy, own: np.ndarray) -> np.ndarray:
    """Adds up one array from each worker. It is called eagerly, outside `strategy.run`."""
    if not has_other_workers(strategy):
        return own
    local = len(strategy.extended.worker_devices)
    values = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(own * (context.replica_id_in_sync_group % local == 0))
    )
    return strategy.reduce("SUM", values, axis=None).numpy()


def on_any_worker(strategy: tf.distribute.Strategy, holds: bool) -> bool:
    return bool(sum_over_workers(strategy, np.array(holds, np.int64)))


def of_all_workers(strategy: tf.distribute.Strategy, own: list[int]) -> np.ndarray:
    """Returns a number for every replica, given those of this worker's."""
    if not has_other_workers(strategy):
        return np.array(own)
    places = strategy.experimental_distribute_values_from_function(
        lambda c: c.replica_id_in_sync_group
    )
    every = np.zeros(strategy.num_replicas_in_sync, np.int64)
    every[list(strategy.experimental_local_results(places))] = own
    return sum_over_workers(strategy, every)
