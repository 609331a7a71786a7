"""Keeps several workers on the same rows and the same decisions, so that none waits for ever."""

import numpy as np
import tensorflow as tf

from keras_syncbn._compat import Nest


def on_any(strategy: tf.distribute.Strategy, holds: bool) -> bool:
    """Whether a condition holds on any worker."""
    return bool(_sum(strategy, np.int64(holds))) if _has_others(strategy) else holds


def of_the_first(strategy: tf.distribute.Strategy, batch: Nest) -> Nest:
    """Returns the first worker's batch, as each may have shuffled or read its own."""
    if not _has_others(strategy):
        return batch

    def sent(part: object) -> object:
        if not isinstance(part, tf.Tensor):
            return part
        own = tf.io.serialize_tensor(part).numpy() if strategy.extended.should_checkpoint else b""
        size = int(_sum(strategy, np.int64(len(own))))
        words = np.frombuffer(own.ljust(size + -size % 8, b"\0"), np.int64)
        return tf.io.parse_tensor(_sum(strategy, words).tobytes()[:size], part.dtype)

    return tf.nest.map_structure(sent, batch, expand_composites=True)


def _has_others(strategy: tf.distribute.Strategy) -> bool:
    return strategy.num_replicas_in_sync > 1 and strategy.num_replicas_in_sync > len(
        strategy.extended.worker_devices
    )


def _sum(strategy: tf.distribute.Strategy, own: np.ndarray | np.int64) -> np.ndarray:
    """Adds up one array from each worker."""
    local = len(strategy.extended.worker_devices)
    values = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(own * (context.replica_id_in_sync_group % local == 0))
    )
    return strategy.reduce("SUM", values, axis=None).numpy()
