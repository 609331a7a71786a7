"""Decides for each layer whether its statistics warm up, and counts their updates."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import Optimizer
from keras_syncbn._optimizer.notes import Notes
from keras_syncbn._statistics.channels import Channels
from keras_syncbn._statistics.joined_layers import JoinedLayers, UpdatesOf
from keras_syncbn._statistics.ownership import Owner
from keras_syncbn._tracing import run_shared

_NAME = "warm_up"
# No checksum is a fraction, so a layer with this pair is decided at its next update.
_UNDECIDED = 0.0, 0.5
# A layer with this one comes from a file of format 3, where all warmed up from the first update.
_FROM_FORMAT_3 = -1.0, 0.5
# After this many updates, t / (t + 9) is 1. Trained statistics count as that old.
_OLD = 2.0**60


class WarmUp:
    """Notes two numbers for each layer: its updates so far, and a checksum of its statistics.

    The checksum is of the values that the optimizer has left. So it tells when someone else has
    loaded or set them, in whatever way, and then the layer is decided anew.
    """

    def __init__(self, optimizer: Optimizer, notes: Notes) -> None:
        self._optimizer, self._notes, self._layers = optimizer, notes, JoinedLayers([])
        self._variable: tf.Variable | None = None
        self._initial = np.zeros((2, 0))  # the layers' initial means and variances, side by side
        self._outdated_restore = -1  # the latest checkpoint over which a file has been loaded

    def __reduce__(self) -> tuple[object, ...]:
        return WarmUp, (self._optimizer, self._notes)

    def follow(self, layers: Sequence[Owner]) -> None:
        """Takes these layers in this order, and keeps what is noted for them."""
        if list(layers) == self._layers.layers:
            return
        if not layers:
            self._notes.remove(_NAME)
            self._layers, self._variable = JoinedLayers([]), None
            return
        known = self._layers.layers
        noted = dict(zip(known, self._notes.get(_NAME))) if known else {}
        strategy = _compat.strategy_of(_compat.layers.raw(layers[0].moving_mean))
        self._layers = JoinedLayers(list(layers))
        self._initial = np.concatenate(list(map(_initial_values, layers)), -1)
        self._variable = self._notes.add(_NAME, np.array([_UNDECIDED] * len(layers)), strategy)
        if noted:
            self._notes.set(_NAME, [noted.get(layer, _UNDECIDED) for layer in layers])

    def include(self, layers: Sequence[Owner]) -> None:
        """Readies a step for these layers, on some of which the optimizer may not be built."""
        self.follow(list(dict.fromkeys([*self._layers.layers, *layers])))
        # A checkpoint tells nobody that it has been restored, so the next step looks.
        if self._has_checkpoint_of_format_3() and not self._notes.has_changed(_NAME):
            self.go_on_from_format_3()

    def note_file_loaded(self) -> None:
        """Forgets any checkpoint that was restored before."""
        self._outdated_restore = _compat.latest_restore(self._optimizer)

    def go_on_from_format_3(self) -> None:
        """Has the layers with `momentum_warmup` count on from the optimizer's `iterations`."""
        if layers := self._layers.layers:
            self._notes.set(
                _NAME, [_FROM_FORMAT_3 if o.momentum_warmup else _UNDECIDED for o in layers]
            )

    def _has_checkpoint_of_format_3(self) -> bool:
        """Such a one has the optimizer but no notes. Unlike a stock one, it has the carriers."""
        restore = _compat.latest_restore(self._optimizer)
        carriers = (_compat.latest_restore(layer.carrier) for layer in self._layers.layers)
        with_notes = _compat.latest_restore(self._notes.checkpointed)
        return restore > max(with_notes, self._outdated_restore) and restore in carriers

    @contextlib.contextmanager
    def updating(self, iterations: tf.Tensor | None) -> Iterator[UpdatesOf | None]:
        """Surrounds an update of the statistics, and tells it how many each layer has had.

        `iterations` counts the optimizer's earlier updates. It is None unless `is_asked_for`.
        """
        if self._variable is None or iterations is None:
            yield None
            return
        channels, initial = self._layers.channels, tf.constant(self._initial)
        noted = tf.convert_to_tensor(self._variable)
        counts = run_shared(_counts, channels, noted, self._statistics(), initial, iterations)
        places = {layer: place for place, layer in enumerate(self._layers.layers)}
        yield lambda layers: tf.gather(counts, [places[layer] for layer in layers])
        noted = run_shared(_noted, channels, counts, self._statistics(), initial)
        self._variable.assign(noted, read_value=False)

    @property
    def is_asked_for(self) -> bool:
        return any(layer.momentum_warmup for layer in self._layers.layers)

    def _statistics(self) -> tf.Tensor:
        return tf.stack(
            [self._layers.joined("moving_mean"), self._layers.joined("moving_variance")]
        )


def _initial_values(layer: Owner) -> np.ndarray:
    shape, dtype = tuple(layer.moving_mean.shape), tf.as_dtype(layer.moving_mean.dtype).name
    initializers = layer.moving_mean_initializer, layer.moving_variance_initializer
    with tf.init_scope():
        return np.array([initializer(shape, dtype=dtype) for initializer in initializers], float)


def _counts(
    channels: Channels,
    noted: tf.Tensor,
    statistics: tf.Tensor,
    initial: tf.Tensor,
    iterations: tf.Tensor,
) -> tf.Tensor:
    counts, checksums = tf.unstack(noted, axis=1)
    finished = tf.cast(iterations, tf.float64)
    is_older = tf.equal(counts, _FROM_FORMAT_3[0])
    has_moved, now = _summary(channels, statistics, initial)
    goes_on = (finished > 0) & (is_older | tf.equal(checksums, now))
    return tf.where(goes_on, tf.where(is_older, finished, counts), _OLD) * has_moved


def _noted(
    channels: Channels, counts: tf.Tensor, statistics: tf.Tensor, initial: tf.Tensor
) -> tf.Tensor:
    has_moved, checksums = _summary(channels, statistics, initial)
    return tf.stack([counts + has_moved, checksums], 1)


def _summary(
    channels: Channels, statistics: tf.Tensor, initial: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns for each layer 1 if its statistics have left their initial values, and a checksum.

    The checksum adds up the values' bits as whole numbers, which is exact in any order.
    """
    differs = tf.cast(tf.not_equal(statistics, initial), tf.float64)
    bits = tf.cast(tf.bitcast(tf.cast(statistics, tf.float32), tf.int32), tf.float64)
    sums = channels.sum_by_layer(tf.stack([differs, bits], -1))
    differing, checksums = tf.unstack(sums, axis=-1)
    return tf.sign(differing), checksums
