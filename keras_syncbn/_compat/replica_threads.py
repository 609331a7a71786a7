"""The threads in which a mirrored strategy runs its replicas."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import mirrored_run

from keras_syncbn._patching import wrap_for_good


def around_each(hook: Callable[[Callable[[], Any]], Any]) -> None:
    """From now on, each replica of a `strategy.run` calls `hook` with the work that it has to do."""

    def run_all(run: Callable[..., Any], strategy: Any, work: Any, args: Any, kwargs: Any) -> Any:
        return run(strategy, lambda *a, **k: hook(functools.partial(work, *a, **k)), args, kwargs)

    wrap_for_good(mirrored_run, "_call_for_each_replica", run_all)


def is_in_inner_graph() -> bool:
    """Whether the calling replica traces a branch, a loop or a function that it has begun itself."""
    graph = tf.compat.v1.get_default_graph()
    return getattr(threading.current_thread(), "graph", graph) is not graph


def run_is_eager() -> bool:
    """Whether the `strategy.run` around the calling replica was called outside any graph."""
    return getattr(threading.current_thread(), "in_eager", False)
