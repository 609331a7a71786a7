"""Runs the base optimizer's own step, on gradients that are summed over the replicas already."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import Pairs


class _Active(threading.local):
    """The updaters whose base step this replica is in, outermost first."""

    updaters: tuple[Any, ...] = ()


_active = _Active()


def active_updaters() -> tuple[Any, ...]:
    return _active.updaters


@contextlib.contextmanager
def running(updater: Any) -> Iterator[None]:
    """Within this, neither the optimizer nor one that it delegates to sums gradients again."""
    if _collectives.replica_count() > 1:
        for optimizer in _with_delegates(updater.optimizer, set()):
            name, is_plain = _compat.optimizers.summing_method(optimizer)
            if name not in vars(optimizer):
                method = functools.partial(_sum_once, getattr(optimizer, name), is_plain)
                vars(optimizer)[name] = method
    outer, _active.updaters = _active.updaters, (*_active.updaters, updater)
    try:
        yield
    finally:
        _active.updaters = outer


def _sum_once(method: Callable[[Pairs], Pairs], is_plain: bool, grads_and_vars: Pairs) -> Pairs:
    if not _active.updaters:
        return method(grads_and_vars)
    if is_plain:
        return list(grads_and_vars)
    # A user's own method may do more than sum. It gets equal shares, which add up to the total.
    share = 1 / _collectives.replica_count()
    return method([(g if g is None else tf.scalar_mul(share, g), v) for g, v in grads_and_vars])


def _with_delegates(value: Any, seen: set[int]) -> Iterator[Any]:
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
