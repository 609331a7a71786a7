"""Makes a metric's `result` cover all replicas when a step reads it, as it does in Keras 2.

Keras 3 gives each replica the result for the rows that it has seen since the epoch began. No mean
of such results is the right one, and a step may well compute something else from it.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step
from keras_syncbn._compat import Model, Nest


def connect() -> None:
    """Takes effect for the metric classes that exist by now, in the steps of wrapped models."""
    _compat.models.around_each_result(_whole_result)


def is_whole(value: object) -> bool:
    """Whether a value that a step has returned covers all replicas."""
    return hasattr(value, "_syncbn_is_whole")


def were_read_in_part(model: Model) -> bool:
    """Whether the model's step reads a metric where the replicas cannot communicate."""
    return "_syncbn_reads_parts" in vars(model)


@tf.autograph.experimental.do_not_convert
def _whole_result(result: Callable[..., Nest], *args: Any, **kwargs: Any) -> Nest:
    model = _step.current().model if _collectives.replica_count() > 1 else None
    if model is not None and _collectives.can_communicate():
        return tf.distribute.get_replica_context().merge_call(
            lambda _: tf.nest.map_structure(_marked, result(*args, **kwargs))
        )
    if model is not None:
        vars(model)["_syncbn_reads_parts"] = True
    return result(*args, **kwargs)


def _marked(value: Any) -> Any:
    if tf.is_tensor(value) or isinstance(value, _compat.Variable):
        value = tf.identity(value)
        value._syncbn_is_whole = True
    return value
