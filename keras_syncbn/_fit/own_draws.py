"""Has the replicas of a wrapped model's step draw other random numbers for their rows.

On one device, no two rows share a dropout mask or a sample of noise. A draw that is not for the
rows, such as one number that chooses a branch, stays the same on all replicas.
"""

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step


def _replica_for(length: object) -> int:
    if _collectives.replica_count() == 1 or (step := _step.current()).model is None:
        return 0
    known = None if length is None else tf.get_static_value(length)
    is_for_rows = known is None or known == step.known_rows
    return int(tf.get_static_value(_collectives.replica_id())) if is_for_rows else 0


_compat.layers.draw_apart(_replica_for)
