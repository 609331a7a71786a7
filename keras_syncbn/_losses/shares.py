"""Tells a replica's own branches and functions its share of the batch, which they cannot ask for.

A `tf.function` keeps its trace for later steps, so it cannot capture a tensor of this one. It reads
a variable on the replica's device, which each step sets once any function has needed it.
"""

import contextlib
import weakref
from collections.abc import Iterator

import tensorflow as tf

from keras_syncbn import _compat, _replicas
from keras_syncbn._sizes import Size

# For each strategy, this has a variable for each of the worker's replicas.
_variables: weakref.WeakKeyDictionary[tf.distribute.Strategy, dict[int, tf.Variable]] = (
    weakref.WeakKeyDictionary()
)


def in_inner_graph(size: Size) -> tf.Tensor:
    """Returns the calling replica's share."""
    if (variable := _own()) is None:
        variable = _compat.replica_threads.own_variable(1.0, "share_of_batch")
        _variables.setdefault(tf.distribute.get_strategy(), {})[_replicas.local_replica()] = (
            variable
        )
        with _compat.replica_threads.outside_inner_graphs():
            variable.assign(size.share_of_batch())
    return tf.stop_gradient(variable)


@contextlib.contextmanager
def told(size: Size) -> Iterator[None]:
    """Surrounds a step of the user's own. Outside any step, all replicas count equally."""
    if (variable := _own()) is not None:
        variable.assign(size.share_of_batch())
    yield
    if (variable := _own()) is not None:
        variable.assign(1.0)


def _own() -> tf.Variable | None:
    return _variables.get(tf.distribute.get_strategy(), {}).get(_replicas.local_replica())
