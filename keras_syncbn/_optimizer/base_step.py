"""Runs the base optimizer's own step, on gradients that are summed over the replicas already."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import Optimizer, Pairs
from keras_syncbn._patching import patched
from keras_syncbn._replicas import ReplicaLocal

_running: ReplicaLocal[tuple[object, ...]] = ReplicaLocal()


def active() -> tuple[object, ...]:
    """Returns the updaters in whose base step the calling replica is, the outermost first."""
    return _running.get() or ()


@contextlib.contextmanager
def running(optimizer: Optimizer, updater: object) -> Iterator[None]:
    """Within this, neither the optimizer nor one that it delegates to sums gradients again."""
    with contextlib.ExitStack() as stack:
        # Even for one replica, Keras's sum would make each weight wait for all the gradients.
        if _collectives.replica_count() > 1 or not tf.executing_eagerly():
            for each in _with_delegates(optimizer, set()):
                name, is_plain = _compat.optimizers.summing_method(each)
                stack.enter_context(patched(each, name, functools.partial(_summing_once, is_plain)))
        stack.enter_context(_running.using((*active(), updater)))
        yield


def _summing_once(is_plain: bool, method: Callable[[Pairs], Pairs]) -> Callable[[Pairs], Pairs]:
    def once(grads_and_vars: Pairs) -> Pairs:
        if not active():
            return method(grads_and_vars)
        if is_plain:
            return list(grads_and_vars)
        # A user's own method may do more than sum. It gets equal shares of the total.
        share = 1 / _collectives.replica_count()
        return method([(g if g is None else tf.scalar_mul(share, g), v) for g, v in grads_and_vars])

    return once


def _with_delegates(value: object, seen: set[int]) -> Iterator[Optimizer]:
    """Yields the optimizers in a value, and those that they hold in attributes or containers."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, _compat.optimizers.OPTIMIZERS):
        if not isinstance(value, _compat.optimizers.LossScaler):
            yield value
        value = vars(value)
    if isinstance(value, Mapping | list | tuple | set):
        for part in list(value.values() if isinstance(value, Mapping) else value):
            yield from _with_delegates(part, seen)
