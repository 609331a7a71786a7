"""Lets training calls wait for an optimizer, and has those that get none move their own layers.

A call waits until the innermost of these ends: a wrapped model's step, a `strategy.run`, or the
function, branch or loop that is being traced. An eager loop of the user's own has no such end.
There a call waits only if an optimizer has taken the one before it, and only until the next.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _replicas, _step
from keras_syncbn._compat import graphs, tf_internals
from keras_syncbn._statistics import held_moments, own_moves
from keras_syncbn._statistics.ownership import Owner


@dataclasses.dataclass
class Call:
    """One training call of one replica."""

    payload: tf.Tensor
    moving_mean: tf.Tensor  # as the call has read it
    # An optimizer may come for it even after it has stopped waiting.
    may_be_taken: bool
    # These are the pseudo-gradients that its latest backward pass has returned.
    gradients: list[tf.Tensor] | None = None


@dataclasses.dataclass
class _Scope:
    """The calls that wait for the same end."""

    has_end: bool = True
    calls: weakref.WeakKeyDictionary[Owner, list[Call]] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    # An optimizer has updated these layers here, so their later calls count for nothing.
    taken: weakref.WeakSet[Owner] = dataclasses.field(default_factory=weakref.WeakSet)


_eager: _replicas.ReplicaLocal[_Scope] = _replicas.ReplicaLocal()


def can_wait() -> bool:
    """Returns False if it is sure that no optimizer can come for a call that is made now."""
    return not _in_eager_loop() or tf_internals.tape_exists()


def add(layer: Owner, call: Call) -> None:
    """Lets a call wait."""
    if (scope := _current()) is None:
        _set(scope := _Scope())
        graphs.add_when_traced(lambda: _end(scope))
    if layer in scope.taken:
        return
    scope.calls.setdefault(layer, []).append(call)
    if not scope.has_end:
        is_expected, layer.delivery.expects_optimizer = layer.delivery.expects_optimizer, False
        if not is_expected:
            _finish(scope, [layer])
    elif not call.may_be_taken and not layer.delivery.has_trainer:
        # No tape has seen it. The code that follows may read or assign the statistics.
        _finish(scope, [layer], provisional=layer.delivery.receiver is not None)


def take(layers: Iterable[Owner]) -> dict[Owner, list[Call]]:
    """Hands these layers' calls to an optimizer. Returns those of the function that it is in."""
    found: dict[Owner, list[Call]] = {}
    for scope, in_same_function in _enclosing():
        for layer in layers:
            if (calls := scope.calls.pop(layer, None)) and in_same_function:
                found.setdefault(layer, []).extend(calls)
            if scope.has_end:
                scope.taken.add(layer)
            else:
                layer.delivery.expects_optimizer = True
    return found


def finish_without_optimizer() -> None:
    """Lets the layers move that no optimizer is known to come for, such as a teacher's.

    An update does this, because what follows it often reads or assigns a teacher's statistics.
    """
    if scope := _current():
        _finish(scope, [o for o in scope.calls if not (scope.has_end and o.delivery.has_trainer)])


def finish_before_reading(layer: Owner) -> None:
    """Is called before a layer reads its statistics for inference."""
    if (scope := _current()) and layer in scope.calls:
        _finish(scope, list(scope.calls), provisional=scope.has_end)


@contextlib.contextmanager
def until_end() -> Iterator[None]:
    """Calls wait until this ends, unless they have a later end to wait for in the same graph."""
    if _has_end():
        yield
        return
    with _new_scope() as scope:
        yield
        _finish(scope, list(scope.calls))


@contextlib.contextmanager
def collected() -> Iterator[list[tuple[Owner, Call]]]:
    """Fills a list with the calls that are made within this, for the caller to `add` elsewhere."""
    found: list[tuple[Owner, Call]] = []
    with _new_scope() as scope:
        yield found
    found += [(layer, call) for layer, calls in scope.calls.items() for call in calls]


def _around_replica(run: Callable[[], Any]) -> Any:
    """Surrounds what one replica does in a `strategy.run`, which may be inside another."""
    if _has_end():
        return run()
    with held_moments.pooled_at_end(), until_end():
        return run()


def _finish(scope: _Scope, layers: list[Owner], provisional: bool = False) -> None:
    calls = {layer: scope.calls.pop(layer) for layer in layers}
    if not scope.has_end:
        # Weights may have been loaded while a call waited, and it must not change those.
        calls = {layer: each for layer, each in calls.items() if _is_current(layer, each[-1])}
    if calls:
        provisional |= any(call.may_be_taken for each in calls.values() for call in each)
        payloads = {layer: [call.payload for call in each] for layer, each in calls.items()}
        with tf_internals.without_tapes():
            if _collectives.can_communicate() and _step.current().piece is None:
                own_moves.move(payloads, provisional)
            else:
                held_moments.hold(payloads)


def _is_current(layer: Owner, call: Call) -> bool:
    same = tf.equal(call.moving_mean, _compat.layers.value_of(layer.moving_mean))
    return bool(getattr(layer, "own_moves", None) and tf.reduce_all(same))


def _end(scope: _Scope) -> None:
    _set(None)
    _finish(scope, list(scope.calls))


def _in_eager_loop() -> bool:
    return tf.executing_eagerly() and not _has_end()


def _has_end() -> bool:
    return (scope := _current()) is not None and scope.has_end


@contextlib.contextmanager
def _new_scope() -> Iterator[_Scope]:
    before = _current()
    _set(scope := _Scope())
    try:
        yield scope
    finally:
        _set(before)


def _current() -> _Scope | None:
    if not tf.executing_eagerly():
        return _scopes_of(tf.compat.v1.get_default_graph()).get(_replicas.local_replica())
    if _eager.get() is None:
        _eager.set(_Scope(has_end=False))
    return _eager.get()


def _set(scope: _Scope | None) -> None:
    if tf.executing_eagerly():
        _eager.set(scope)
    else:
        _scopes_of(tf.compat.v1.get_default_graph())[_replicas.local_replica()] = scope


def _enclosing() -> Iterator[tuple[_Scope, bool]]:
    """Yields the scopes around the calling code, and whether each is in the same function."""
    if tf.executing_eagerly():
        yield from ((scope, True) for scope in [_current()] if scope)
        return
    in_same_function, function = True, tf_internals.enclosing_function()
    for graph in graphs.being_traced():
        if scope := _scopes_of(graph).get(_replicas.local_replica()):
            yield scope, in_same_function
        in_same_function &= graph is not function


def _scopes_of(graph: tf.Graph) -> dict[int, _Scope | None]:
    if not hasattr(graph, "syncbn_waiting"):
        graph.syncbn_waiting = {}
    return graph.syncbn_waiting


_compat.replica_threads.around_each(_around_replica)
