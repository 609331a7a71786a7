"""The threads in which a mirrored strategy runs its replicas."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import mirrored_run
from tensorflow.python.ops import resource_variable_ops

from keras_syncbn._patching import wrap_for_good


def around_each(hook: Callable[[Callable[[], Any]], Any]) -> None:
    """From now on, each replica of a `strategy.run` calls `hook` with its work."""

    def run_all(run: Callable[..., Any], strategy: Any, work: Any, args: Any, kwargs: Any) -> Any:
        return run(strategy, lambda *a, **k: hook(functools.partial(work, *a, **k)), args, kwargs)

    wrap_for_good(mirrored_run, "_call_for_each_replica", run_all)


def is_inner(graph: tf.Graph) -> bool:
    """Whether this is a branch, a loop or a function that the calling replica has begun itself."""
    return getattr(threading.current_thread(), "graph", graph) is not graph


def run_is_eager() -> bool:
    """Whether the `strategy.run` around the calling replica was called outside any graph."""
    return getattr(threading.current_thread(), "in_eager", False)


def outside_inner_graphs() -> contextlib.AbstractContextManager[object]:
    """Within this, the calling replica's ops go where its `strategy.run` was called."""
    thread: Any = threading.current_thread()
    return tf.init_scope() if run_is_eager() else thread.graph.as_default()


def own_variable(value: object, name: str, any_shape: bool = False) -> tf.Variable:
    """Makes a plain variable on the calling replica's device, of which the others know nothing."""
    shape = tf.TensorShape(None) if any_shape else None
    with tf.init_scope():
        return resource_variable_ops.ResourceVariable(
            value, trainable=False, name=name, shape=shape
        )
