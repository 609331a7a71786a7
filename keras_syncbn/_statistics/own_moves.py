"""Moves a layer's statistics by its own calls, for which no optimizer has come.

An optimizer may still come, where a tape has seen the calls. Such moves are provisional. The layer
remembers its statistics from before them, and the optimizer puts those back before it updates.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _replicas
from keras_syncbn._statistics import payload
from keras_syncbn._statistics.channels import Channels
from keras_syncbn._statistics.joined_layers import JoinedLayers
from keras_syncbn._statistics.moments import Moments
from keras_syncbn._statistics.ownership import Owner
from keras_syncbn._statistics.rules import Rule, rule_of
from keras_syncbn._tracing import run_shared

# A longer run of provisional moves is not one update's, but has trained the layer in another way.
# An update with one call's moments may follow a few other passes, as in a GAN. One with the moments
# of several calls may have accumulated them by hand.
MOST_BEFORE_ONE_CALL, MOST_BEFORE_SEVERAL = 4, 100


class OwnMoves:
    """What a layer keeps about its own moves. Keras does not track it, and no file holds it.

    Attributes:
        record: The stacked rows of `_Record`. It is the same on all replicas.
        origin: The moving mean after the latest provisional move, and before the first one.
        is_traced: Whether any graph writes these variables.
        moved_eagerly: The replicas on which an eager call has written them since the latest update.
    """

    def __init__(self, layer: Owner) -> None:
        rows, channels = 2 * len(rule_of(layer).names) + 1, layer.moving_mean.shape[0]
        self.record = _compat.layers.loose_variable("own_moves", (rows, channels), "float64")
        self.origin = _compat.layers.loose_variable(
            "own_origin", (2, channels), layer.moving_mean.dtype
        )
        self.is_traced = False
        self.moved_eagerly: set[int] = set()


class _Record(NamedTuple):
    """A run of provisional moves. It is void once anything else has changed the statistics."""

    before: tf.Tensor  # the stacked statistics before the first move
    after: tf.Tensor  # the same after the last one
    moves: tf.Tensor

    @classmethod
    def read(cls, rows: tf.Tensor, now: tf.Tensor, channels: Channels) -> "_Record":
        """Returns the stored run, or an empty one if that is void."""
        before, after, moves = tf.split(rows, [now.shape[0], now.shape[0], 1])
        holds = channels.all_in_layer(tf.reduce_all(tf.equal(after, now), 0)) & (moves > 0)
        return cls(tf.where(holds, before, now), now, tf.where(holds, moves, tf.zeros_like(moves)))


def origin_of_payload(layer: Owner, moving_mean: tf.Tensor, is_in_keras_step: bool) -> tf.Tensor:
    """Returns the moving mean without any provisional moves.

    A tape adds up the payloads of several calls, which is right only if they share their origin.
    """
    moves = layer.own_moves
    # In these two cases it is sure that no call has moved the layer, which saves a few ops.
    is_unmoved = not moves.moved_eagerly if tf.executing_eagerly() else is_in_keras_step
    if is_unmoved and not moves.is_traced:
        return moving_mean
    return _origin(tf.stop_gradient(_compat.layers.value_of(moves.origin)), moving_mean)


def _origin(stored: tf.Tensor, moving_mean: tf.Tensor) -> tf.Tensor:
    after, before = tf.unstack(stored)
    return tf.where(tf.equal(moving_mean, after), before, moving_mean)


def move(calls: Mapping[Owner, Sequence[tf.Tensor]], provisional: bool) -> None:
    """Moves each layer once for each of its calls' payloads, which all replicas pool."""
    joined = JoinedLayers(list(calls))
    origin = joined.joined("moving_mean")
    rounds = [
        joined.own_sums(_moments(joined, payloads), origin)
        for payloads in itertools.zip_longest(*calls.values())
    ]
    rounds = _collectives.sum_all(rounds)
    moves = {layer: len(payloads) for layer, payloads in calls.items()}
    with recorded(moves) if provisional else contextlib.nullcontext():
        for sums in rounds:
            joined.update(origin, sums, None, None)


def _moments(joined: JoinedLayers, payloads: Sequence[tf.Tensor | None]) -> Moments:
    """Joins one call of each layer. A layer that has none counts no values."""
    every = [
        tf.zeros((len(payload.Payload._fields), size)) if each is None else each
        for each, size in zip(payloads, joined.channels.sizes)
    ]
    return run_shared(payload.moments_of, joined.channels.join(every))


@contextlib.contextmanager
def recorded(calls: Mapping[Owner, int]) -> Iterator[None]:
    """Makes the moves within this provisional, given their number for each layer."""
    groups = JoinedLayers(list(calls)).by_rule()
    before = {rule: _statistics(group, rule) for rule, group in groups.items()}
    yield
    for rule, group in groups.items():
        records, now = _variables(group, "record"), _statistics(group, rule)
        moves = tf.constant(group.channels.repeat(calls[o] for o in group.layers), tf.float64)
        old = group.channels.join(records)
        group.channels.assign(
            records, run_shared(_extended, old, before[rule], now, moves, group.channels)
        )
        origins, place = _variables(group, "origin"), rule.names.index("moving_mean")
        origin = _origin(group.channels.join(origins), before[rule][place])
        group.channels.assign(origins, tf.stack([now[place], origin]))
    for layer in calls:
        if not tf.executing_eagerly():
            layer.own_moves.is_traced = True
        elif _collectives.replica_count() > 1:
            layer.own_moves.moved_eagerly.add(_replicas.local_replica())
        else:
            # Outside `strategy.run`, a move is that of all replicas.
            strategy = _compat.strategy_of(_compat.layers.raw(layer.moving_mean))
            layer.own_moves.moved_eagerly.update(range(strategy.num_replicas_in_sync))


def _extended(
    rows: tf.Tensor, before: tf.Tensor, now: tf.Tensor, moves: tf.Tensor, channels: Channels
) -> tf.Tensor:
    record = _Record.read(rows, before, channels)
    return tf.concat(record._replace(after=now, moves=record.moves + moves), 0)


def take_back(carried: Mapping[Owner, tf.Tensor]) -> None:
    """Undoes what these layers' calls have moved, given the gradients of their carriers.

    A gradient of zeros tells the optimizer nothing, so there the calls keep their effect.
    """
    for rule, group in JoinedLayers(list(carried)).by_rule().items():
        channels, records = group.channels, _variables(group, "record")
        sent = channels.join([carried[layer][: payload.CARRIER_ROWS] for layer in group.layers])
        # The replicas must decide alike, whatever each of them has got.
        (found,) = _collectives.sum_all([run_shared(_what_has_come, sent, channels)])
        arrived, of_several = tf.unstack(found > 0)
        now = _statistics(group, rule)
        statistics, rows = run_shared(
            _undone, channels.join(records), now, arrived, of_several, channels
        )
        for name, values in zip(rule.names, tf.unstack(statistics)):
            channels.assign(group.statistics(name), values)
        channels.assign(records, rows)
        origins = _variables(group, "origin")
        channels.assign(
            origins, tf.where(arrived, tf.zeros((), tf.float64), channels.join(origins))
        )


def _what_has_come(rows: tf.Tensor, channels: Channels) -> tf.Tensor:
    """Returns a row with 1 where a carrier has a gradient, and one where it has several calls'."""
    _, count, _, first, second, _ = tf.unstack(rows)
    # For one call, the two sides are equal up to the rounding of the payload.
    is_one_call = second * count <= first * first * (1 + 2.0**-14)
    found = tf.reduce_any(tf.not_equal(rows, 0), 0), ~channels.all_in_layer(is_one_call)
    return tf.cast(tf.stack([tf.broadcast_to(each, count.shape) for each in found]), tf.float64)


def _undone(
    rows: tf.Tensor, now: tf.Tensor, arrived: tf.Tensor, of_several: tf.Tensor, channels: Channels
) -> tuple[tf.Tensor, tf.Tensor]:
    record = _Record.read(rows, now, channels)
    is_short = record.moves <= MOST_BEFORE_ONE_CALL
    undoes = arrived & (is_short | (of_several & (record.moves <= MOST_BEFORE_SEVERAL)))
    return tf.where(undoes, record.before, now), tf.where(arrived, tf.zeros_like(rows), rows)


def _statistics(group: JoinedLayers, rule: Rule) -> tf.Tensor:
    return tf.stack(list(map(group.joined, rule.names)))


def _variables(group: JoinedLayers, name: str) -> list[tf.Variable]:
    return [_compat.layers.raw(getattr(layer.own_moves, name)) for layer in group.layers]
