"""Holds the moments of calls that cannot move their layers yet.

No replica can communicate in its own branches, loops and functions. So each keeps those calls'
moments in turn, and all of them pool those when their `strategy.run` ends. The calls of a batch in
pieces are held until its end. The first call of each piece is merged into one, and so on.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat, _replicas, _step
from keras_syncbn._compat import replica_threads
from keras_syncbn._statistics import own_moves, payload
from keras_syncbn._statistics.joined_layers import JoinedLayers
from keras_syncbn._statistics.moments import Moments
from keras_syncbn._statistics.ownership import Owner
from keras_syncbn._tracing import run_shared

# Any further calls in one run are merged with the last of these, and move the layer together.
MOST_CALLS = 32


class _Held:
    """One replica's calls of one layer."""

    def __init__(self, channels: int) -> None:
        empty = np.zeros((MOST_CALLS, len(Moments._fields), channels))
        self.moments = replica_threads.own_variable(empty, "held_moments")
        self.calls = replica_threads.own_variable(0.0, "held_calls")
        # This many places hold moments. Those beyond `calls` are from earlier pieces.
        self.filled = replica_threads.own_variable(0.0, "held_places")
        self.is_in_eager_run = False  # Whether an eager `strategy.run` may add to it.

    def add(self, moments: Moments) -> None:
        last = tf.minimum(self.calls, MOST_CALLS - 1)
        place = tf.cast(last, tf.int32)
        earlier = tf.where(last < self.filled, tf.gather(self.moments, place), np.float64(0))
        merged = run_shared(Moments.merged_with, Moments(*tf.unstack(earlier)), moments)
        self.moments.scatter_nd_update([[place]], tf.stack(merged)[None])
        self.calls.assign_add(1.0, read_value=False)
        self.filled.assign(tf.maximum(self.filled, last + 1), read_value=False)
        self.is_in_eager_run |= replica_threads.run_is_eager()

    def take(self) -> tf.Tensor:
        """Returns the moments, with zeros for the calls that there have not been."""
        is_held = tf.range(float(MOST_CALLS)) < self.filled
        moments = tf.where(is_held[:, None, None], self.moments, np.float64(0))
        self.keep_only_if(False)
        return moments

    def keep_only_if(self, condition: tf.Tensor | bool) -> None:
        for count in (self.calls, self.filled):
            count.assign(tf.where(condition, count, 0.0), read_value=False)


_held: weakref.WeakKeyDictionary[Owner, dict[tuple[int, int], _Held]] = weakref.WeakKeyDictionary()


def hold(calls: Mapping[Owner, Sequence[tf.Tensor]]) -> None:
    """Keeps the payloads of these layers' calls."""
    for layer, payloads in calls.items():
        for each in payloads:
            add(layer, run_shared(payload.moments_of, tf.cast(each, tf.float64)))


def add(layer: Owner, moments: Moments) -> None:
    """Keeps the calling replica's moments of one call."""
    by_replica = _held.setdefault(layer, {})
    if _replica() not in by_replica:
        by_replica[_replica()] = _Held(layer.moving_mean.shape[0])
    by_replica[_replica()].add(moments)
    if piece := _step.current().piece:
        piece.kept.layers[layer] = None


def end_piece(layers: Iterable[Owner], strategy: tf.distribute.Strategy) -> None:
    """Has the next piece's calls start again at the first place."""
    for held in _of_all_replicas(layers, strategy):
        held.calls.assign(0.0, read_value=False)


def end_batch(layers: Iterable[Owner]) -> None:
    """Is called by each replica after the last piece, and moves these layers."""
    if found := {layer: _held[layer][_replica()] for layer in layers}:
        _pool(found, lambda sums: sums)


def forget(layers: Iterable[Owner], strategy: tf.distribute.Strategy) -> None:
    for held in _of_all_replicas(layers, strategy):
        held.keep_only_if(False)


def _of_all_replicas(layers: Iterable[Owner], strategy: tf.distribute.Strategy) -> list[_Held]:
    return [held for o in layers for (key, _), held in _held[o].items() if key == id(strategy)]


def drop(carried: Mapping[Owner, tf.Tensor]) -> None:
    """Forgets the calls of the layers whose carriers have got a gradient that is not zero."""
    for layer, gradient in carried.items():
        if held := _held.get(layer, {}).get(_replica()):
            held.keep_only_if(tf.reduce_all(tf.equal(gradient, 0)))


@contextlib.contextmanager
def pooled_at_end() -> Iterator[None]:
    """Surrounds one replica's run."""
    was_read = _compat.graphs.readers_from_now_on()
    yield
    if _step.current().piece:
        return
    found = {
        layer: held
        for layer, by_replica in list(_held.items())
        if (held := by_replica.get(_replica())) and getattr(layer, "own_moves", None)
        if (held.is_in_eager_run if tf.executing_eagerly() else was_read(held.calls))
    }
    # An optimizer moves a layer once for all its calls, and may yet come for these.
    if trained := {layer: held for layer, held in found.items() if layer.delivery.has_trainer}:
        with own_moves.recorded(dict.fromkeys(trained, 1)):
            _pool(trained, lambda sums: tf.reduce_sum(sums, 0, keepdims=True))
    if others := {layer: held for layer, held in found.items() if layer not in trained}:
        _pool(others, lambda sums: sums)


def _pool(held: Mapping[Owner, _Held], merge: Callable[[tf.Tensor], tf.Tensor]) -> None:
    """Moves the layers once for each sum that `merge` leaves, up to the last with values."""
    joined = JoinedLayers(list(held))
    origin = joined.joined("moving_mean")
    moments = Moments(
        *tf.unstack(joined.channels.join([each.take() for each in held.values()]), axis=1)
    )
    own = merge(tf.transpose(joined.own_sums(moments, origin), (1, 0, 2)))
    (sums,) = _collectives.sum_all([own])
    has_values = tf.cast(tf.reduce_any(sums[:, 0] > 0, 1), tf.int32)
    calls = tf.reduce_max(has_values * tf.range(1, sums.shape[0] + 1))

    def move(call: tf.Tensor) -> list[tf.Tensor]:
        joined.update(origin, sums[call], None, None)
        return [call + 1]

    tf.while_loop(lambda call: call < calls, move, [0])


def _replica() -> tuple[int, int]:
    return id(tf.distribute.get_strategy()), _replicas.local_replica()
