"""Reads the payloads of many layers and updates their statistics, all at once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import Nest
from keras_syncbn._statistics import payload
from keras_syncbn._statistics.channels import Channels
from keras_syncbn._statistics.moments import Moments
from keras_syncbn._statistics.ownership import Owner
from keras_syncbn._statistics.rules import Rule, Settings, as_momenta, rule_of, warmed_up
from keras_syncbn._tracing import run_shared

# This returns for each of some layers the number of updates since its warm-up began.
UpdatesOf = Callable[[Sequence[Owner]], tf.Tensor]


class Received(NamedTuple):
    """One layer's pseudo-gradients, and the number of backward passes that led up to them."""

    carrier: tf.Tensor
    passes: int
    # These are the gradients of the moving mean and variance, if those are trainable.
    remainders: tuple[tf.Tensor, ...] = ()


class JoinedLayers:
    """Some layers, with their channels side by side."""

    def __init__(self, layers: Sequence[Owner]) -> None:
        self.layers = layers
        self.channels = Channels(tuple(layer.moving_mean.shape[0] for layer in layers))

    def joined(self, name: str) -> tf.Tensor:
        """Returns the layers' statistics of this name, side by side in float64."""
        return self.channels.join(self.statistics(name))

    def read(self, received: Mapping[Owner, Received], origin: tf.Variable | None) -> Arrival:
        """Decodes the payloads into sums about `origin`, or else about the moving means."""
        if not received:
            return Arrival(self, received)
        every = [received.get(layer) or _nothing(layer) for layer in self.layers]
        carriers, passes, remainders = zip(*every)
        carriers = tuple(map(_moment_rows, carriers))
        rows = tf.concat([self.channels.join(carriers), self._joined_remainders(remainders)], 0)
        narrow = tuple(carrier.dtype != tf.float64 for carrier in carriers)
        sent = tuple(map(bool, remainders))
        decoded = run_shared(payload.decode, rows, self.channels, passes, narrow, sent)
        origin = self.joined("moving_mean") if origin is None else tf.convert_to_tensor(origin)
        return Arrival(self, received, decoded, origin, self.own_sums(decoded.moments, origin))

    def _joined_remainders(self, remainders: Sequence[tuple[tf.Tensor, ...]]) -> tf.Tensor:
        if not any(remainders):
            return tf.zeros((2, sum(self.channels.sizes)), tf.float64)
        pairs = [
            each or [tf.zeros(size)] * 2 for each, size in zip(remainders, self.channels.sizes)
        ]
        return tf.stack(list(map(self.channels.join, zip(*pairs))))

    def own_sums(self, moments: Moments, origin: tf.Tensor) -> tf.Tensor:
        """Returns this replica's part of what was read. A layer with a memory reports for all."""
        sums, replicas = run_shared(Moments.to_sums, moments, origin), _collectives.replica_count()
        shares = self.channels.repeat(1 / replicas if o.accumulated else 1.0 for o in self.layers)
        return sums if (shares == 1).all() else sums * shares

    def update(
        self, origin: tf.Tensor, sums: tf.Tensor, momentum: float | None, updates: UpdatesOf | None
    ) -> None:
        """Applies each layer's rule once to the pooled sums, on this replica's copies.

        `momentum` overrides the layers' own, and `updates` is given if any of them warms up.
        """
        for rule, group in self.by_rule().items():
            layers = group.layers
            _, pooled = self.select(layers, (origin, sums))
            own, renorm, *constants = zip(*map(Settings.of, layers))
            momenta = as_momenta(own if momentum is None else [momentum] * len(layers))
            early = momenta
            if updates is not None:
                warming = [layer.momentum_warmup for layer in layers]
                early = tf.where(warming, warmed_up(momenta, updates(layers)), momenta)
            settings = Settings(momenta, as_momenta(renorm), *constants)
            variables = [group.statistics(name) for name in rule.names]
            old = tuple(map(group.channels.join, variables))
            new = run_shared(_apply_rule, rule, settings, early, group.channels, old, *pooled)
            for each, values in zip(variables, new):
                group.channels.assign(each, values)

    def by_rule(self) -> dict[Rule, JoinedLayers]:
        rules = dict.fromkeys(map(rule_of, self.layers))
        return {
            rule: JoinedLayers([o for o in self.layers if rule_of(o) == rule]) for rule in rules
        }

    def statistics(self, name: str) -> list[tf.Variable]:
        return [_compat.layers.raw(getattr(layer, name)) for layer in self.layers]

    def places_in(self, other: JoinedLayers) -> np.ndarray:
        """Returns where each channel is among the other's, or -1 if its layer is not there."""
        starts = dict(zip(other.layers, np.cumsum([0, *other.channels.sizes])))
        found = [
            starts[layer] + np.arange(size) if layer in starts else np.full(size, -1)
            for layer, size in zip(self.layers, self.channels.sizes)
        ]
        return np.concatenate([np.zeros(0, int), *found])

    def taking_over(self, other: Arrival, origin: tf.Variable) -> Arrival:
        """Returns another group's sums for these layers, about this origin."""
        if other.sums is None:
            return Arrival(self, {})
        sums = Moments.from_sums(other.origin, *tf.unstack(other.sums))
        # A layer that is not among the others takes the zeros at the end.
        padded = tf.pad(tf.stack(sums), [(0, 0), (0, 1)])
        own = tf.gather(padded, self.places_in(other.layers) % padded.shape[1], axis=1)
        origin = tf.convert_to_tensor(origin)
        return Arrival(self, {}, None, origin, Moments(*tf.unstack(own)).to_sums(origin))

    def select(self, layers: Sequence[Owner], joined: Nest) -> tuple[JoinedLayers, Nest]:
        """Returns some of the layers, and their channels of the tensors in `joined`."""
        if len(layers) == len(self.layers):
            return self, joined
        places = np.flatnonzero(self.channels.repeat(layer in layers for layer in self.layers))
        return JoinedLayers(layers), tf.nest.map_structure(
            lambda t: tf.gather(t, places, axis=-1), joined
        )


class Arrival(NamedTuple):
    """What one micro-batch's pseudo-gradients say. The tensors are None if there were none."""

    layers: JoinedLayers
    received: Mapping[Owner, Received]
    decoded: payload.Decoded | None = None
    origin: tf.Tensor | None = None
    sums: tf.Tensor | None = None


def _apply_rule(
    rule: Rule,
    settings: Settings,
    warming_momenta: tf.Tensor,
    channels: Channels,
    old: Sequence[tf.Tensor],
    origin: tf.Tensor,
    sums: tf.Tensor,
) -> list[tf.Tensor]:
    layer = channels.layer_of_each()
    per_channel = Settings(
        *(tf.gather(s, layer) if tf.is_tensor(s) else channels.repeat(s) for s in settings)
    )
    pooled = Moments.from_sums(origin, *tf.unstack(sums))
    # One value has no spread, and a warm-up would take that for the variance.
    warming = tf.gather(warming_momenta, layer)
    momentum = tf.where(pooled.count > 1, warming, per_channel.momentum)
    per_channel = per_channel._replace(momentum=momentum)
    return tf.unstack(rule.update(tf.stack(old), pooled, per_channel, channels))


def _moment_rows(carrier: tf.Tensor) -> tf.Tensor:
    return carrier if carrier.shape[0] == payload.CARRIER_ROWS else carrier[: payload.CARRIER_ROWS]


def _nothing(layer: Owner) -> Received:
    dtype, channels = _compat.layers.raw(layer.carrier).dtype, layer.moving_mean.shape[0]
    return Received(tf.zeros((payload.CARRIER_ROWS, channels), dtype), 0)
