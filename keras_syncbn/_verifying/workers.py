"""Gives several workers the same rows, on which each can take stock's update by itself."""

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives
from keras_syncbn._compat import Nest


def of_the_first(strategy: tf.distribute.Strategy, batch: Nest) -> Nest:
    """Returns the first worker's batch, as each may have shuffled or read its own."""
    if not _collectives.has_other_workers(strategy):
        return batch

    def sent(part: object) -> object:
        if not isinstance(part, tf.Tensor):
            return part
        own = tf.io.serialize_tensor(part).numpy() if strategy.extended.should_checkpoint else b""
        size = int(_collectives.sum_over_workers(strategy, np.array(len(own))))
        words = np.frombuffer(own.ljust(size + -size % 8, b"\0"), np.int64)
        return tf.io.parse_tensor(
            _collectives.sum_over_workers(strategy, words).tobytes()[:size], part.dtype
        )

    return tf.nest.map_structure(sent, batch, expand_composites=True)
