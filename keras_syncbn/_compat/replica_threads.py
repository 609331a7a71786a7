"""The threads in which a mirrored strategy runs its replicas."""

import threading

import tensorflow as tf


def is_in_inner_graph() -> bool:
    """Whether the calling replica traces a branch, a loop or a function of its own."""
    graph = tf.compat.v1.get_default_graph()
    return getattr(threading.current_thread(), "graph", graph) is not graph
