"""Reads the payloads of many layers and updates their statistics, all at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._optimizer.pseudo_gradients import Received
from keras_syncbn._statistics import memory, payload
from keras_syncbn._statistics.channels import Channels
from keras_syncbn._statistics.memory import GradientUnits
from keras_syncbn._statistics.moments import Moments
from keras_syncbn._statistics.ownership import Owner
from keras_syncbn._statistics.rules import Rule, Settings, rule_of
from keras_syncbn._tracing import run_shared


class JoinedLayers:
    """Some layers, with their channels side by side."""

    def __init__(self, layers: Sequence[Owner]) -> None:
        self.layers = layers
        self.channels = Channels(tuple(layer.moving_mean.shape[0] for layer in layers))

    def moving_means(self) -> tf.Tensor:
        return self.channels.join(self._variables("moving_mean"))

    def read(self, received: Mapping[Owner, Received]) -> payload.Decoded:
        """Decodes the payloads. A layer without one has no values."""
        every = [received.get(layer) or _nothing(layer) for layer in self.layers]
        means, variances, carriers, passes = zip(*every)
        carriers = tuple(map(_moment_rows, carriers))
        remainders = tf.stack([self.channels.join(means), self.channels.join(variances)])
        rows = tf.concat([self.channels.join(carriers), remainders], 0)
        narrow = tuple(carrier.dtype != tf.float64 for carrier in carriers)
        return run_shared(payload.decode, rows, self.channels, passes, narrow)

    def own_sums(self, moments: Moments, origin: tf.Tensor) -> tf.Tensor:
        """Returns this replica's part of what was read. A layer with a memory reports for all."""
        sums, replicas = run_shared(Moments.to_sums, moments, origin), _collectives.replica_count()
        shares = self.channels.repeat(1 / replicas if o.accumulated else 1.0 for o in self.layers)
        return sums if (shares == 1).all() else sums * shares

    def update(self, origin: tf.Tensor, sums: tf.Tensor, bn_momentum: float | None) -> None:
        """Applies each layer's rule once to the pooled sums, on this replica's copies."""
        for rule in dict.fromkeys(map(rule_of, self.layers)):
            layers = [layer for layer in self.layers if rule_of(layer) == rule]
            group, pooled = self._select(layers, (origin, sums))
            settings = tuple(map(Settings.of, layers))
            if bn_momentum is not None:
                settings = tuple(each._replace(momentum=bn_momentum) for each in settings)
            variables = [group._variables(name) for name in rule.names]
            old = tuple(map(group.channels.join, variables))
            new = run_shared(_apply_rule, rule, settings, group.channels, old, *pooled)
            for each, values in zip(variables, new):
                group.channels.assign(each, values)

    def remember(
        self,
        received: Mapping[Owner, Received],
        decoded: payload.Decoded,
        units: GradientUnits,
        steps: int,
    ) -> None:
        """Adds a micro-batch to the memories of the layers that have one."""
        if layers := [layer for layer in self.layers if layer.accumulated and layer in received]:
            group, decoded = self._select(layers, decoded)
            sums = group.channels.join([received[o].carrier for o in layers])[
                payload.CARRIER_ROWS :
            ]
            variables = [_compat.layers.raw(layer.held_memory.variable) for layer in layers]
            old = group.channels.join(variables)
            new = run_shared(memory.update, old, decoded, sums, units, steps)
            group.channels.assign(variables, new)

    def _variables(self, name: str) -> list[tf.Variable]:
        return [_compat.layers.raw(getattr(layer, name)) for layer in self.layers]

    def _select(self, layers: Sequence[Owner], joined: Any) -> tuple[JoinedLayers, Any]:
        """Returns some of the layers, and their channels of the tensors in `joined`."""
        if len(layers) == len(self.layers):
            return self, joined
        places = np.flatnonzero(self.channels.repeat(layer in layers for layer in self.layers))
        return JoinedLayers(layers), tf.nest.map_structure(
            lambda t: tf.gather(t, places, axis=-1), joined
        )


def _apply_rule(
    rule: Rule,
    settings: Sequence[Settings],
    channels: Channels,
    old: Sequence[tf.Tensor],
    origin: tf.Tensor,
    sums: tf.Tensor,
) -> list[tf.Tensor]:
    per_channel = Settings(*map(channels.repeat, zip(*settings)))
    pooled = Moments.from_sums(origin, *tf.unstack(sums))
    return tf.unstack(rule.update(tf.stack(old), pooled, per_channel, channels))


def _moment_rows(carrier: tf.Tensor) -> tf.Tensor:
    return carrier if carrier.shape[0] == payload.CARRIER_ROWS else carrier[: payload.CARRIER_ROWS]


def _nothing(layer: Owner) -> Received:
    dtype, channels = _compat.layers.raw(layer.carrier).dtype, layer.moving_mean.shape[0]
    row = tf.zeros(channels, dtype)
    return Received(row, row, tf.zeros((payload.CARRIER_ROWS, channels), dtype), 0)
