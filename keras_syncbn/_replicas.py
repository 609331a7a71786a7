"""Tells the replicas of a worker apart, and holds a value for each of them."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

import tensorflow as tf

Value = TypeVar("Value")


def local_replica() -> int:
    """Returns the calling replica's place among those of its worker, as a Python number."""
    context = tf.distribute.get_replica_context()
    if context is None or is_default(context.strategy):
        return 0
    if len(devices := context.strategy.extended.worker_devices) == 1:
        return 0
    return int(tf.get_static_value(context.replica_id_in_sync_group)) % len(devices)


class ReplicaLocal(Generic[Value]):
    """Holds a value for each replica, or for each thread where there is no strategy.

    A thread-local variable would not do, because a loss scaler goes on with a replica's step in
    a new thread.
    """

    def __init__(self) -> None:
        self._values: weakref.WeakKeyDictionary[object, dict[int, Value | None]] = (
            weakref.WeakKeyDictionary()
        )

    def get(self) -> Value | None:
        """Returns the calling replica's value, or None if it has none."""
        return self._of(tf.distribute.get_strategy()).get(local_replica())

    def set(self, value: Value | None) -> None:
        self._of(tf.distribute.get_strategy())[local_replica()] = value

    @contextlib.contextmanager
    def using(self, value: Value | None) -> Iterator[None]:
        """Within this, the calling replica has this value."""
        before = self.get()
        self.set(value)
        try:
            yield
        finally:
            self.set(before)

    @contextlib.contextmanager
    def using_on_all(self, strategy: tf.distribute.Strategy, value: Value) -> Iterator[None]:
        """Within this, all of the strategy's replicas have this value."""
        values = self._of(strategy)
        before = dict(values)
        values.update(dict.fromkeys(range(strategy.num_replicas_in_sync), value))
        try:
            yield
        finally:
            values.clear()
            values.update(before)

    def _of(self, strategy: tf.distribute.Strategy) -> dict[int, Value | None]:
        owner = threading.current_thread() if is_default(strategy) else strategy
        return self._values.setdefault(owner, {})


def is_default(strategy: tf.distribute.Strategy) -> bool:
    """Whether this is the strategy that TensorFlow uses when the program has entered none."""
    return strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy()
