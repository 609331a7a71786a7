"""Counts the collectives that really run. The tests use it too."""

import contextlib
from unittest import mock

import tensorflow as tf
from tensorflow.python.ops import collective_ops

from keras_syncbn import _collectives


class Counter:
    """Functions that are traced or run within `watch` tick it whenever a collective executes."""

    def __init__(self):
        self._ticks = []

    @contextlib.contextmanager
    def watch(self):
        with contextlib.ExitStack() as stack:
            # The count is that on GPUs or workers. CPUs of one process need fewer.
            stack.enter_context(mock.patch.object(_collectives, "share_memory", lambda: False))
            for name in ("all_reduce_v2", "all_gather_v2"):
                counted = self._counted(getattr(collective_ops, name))
                stack.enter_context(mock.patch.object(collective_ops, name, counted))
            yield self

    def _counted(self, collective):
        def counted(*args, **kwargs):
            tf.numpy_function(lambda: self._ticks.append(1), [], [])
            return collective(*args, **kwargs)

        return counted

    def take(self, replicas):
        """The number of collectives since the last call, each of which ran on every replica."""
        ticks, self._ticks = len(self._ticks), []
        return ticks / replicas
