"""Holds an optimizer's gradients and moments over the pieces of one batch, and then applies them.

To the optimizer, and to any loss scaler around it, the pieces together are one ordinary batch.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step
from keras_syncbn._compat import Variable
from keras_syncbn._optimizer.sums import MicroBatch, Sums
from keras_syncbn._sizes import Weight
from keras_syncbn._statistics.joined_layers import Arrival

if TYPE_CHECKING:
    from keras_syncbn._optimizer.updater import Updater


class PieceSums:
    """No file holds these sums, as they are empty between two batches."""

    def __init__(self, updater: "Updater", variables: Sequence[Variable]) -> None:
        self._updater = updater
        self.sums = Sums(variables, self._new)
        # If the optimizer also accumulates batches, this adds up the batch's `Weight`.
        self._counts: tf.Variable | None = None

    def _new(self, name: str, shape: Any, dtype: tf.DType, additive: bool = False) -> tf.Variable:
        optimizer = self._updater.optimizer
        made = _compat.optimizers.new_state(optimizer, f"pieces_{name}", shape, dtype, additive)
        return _compat.layers.raw(made)

    def check_same(self, variables: Sequence[Variable]) -> None:
        if not all(map(self.sums.knows, variables)):
            raise self._applied_twice()

    def add(self, piece: MicroBatch, is_summed: bool, counted: Weight | None) -> None:
        """Takes one replica's part of a piece, which adds `counted` to the batch's own weight."""
        factor = 1 / _collectives.replica_count() if is_summed else 1
        if (running := _step.current().piece) and running.on_loss_scale is not None:
            factor /= running.on_loss_scale
        self.sums.add(piece, factor, 1)
        if counted is not None:
            counts = tf.stack([counted.count, *counted.terms])
            if self._counts is None:
                with tf.init_scope(), _compat.scope_of(self.sums.strategy):
                    self._counts = self._new("counts", counts.shape, tf.float32)
            self._counts.assign_add(counts, read_value=False)

    def due(self, pieces: int) -> tuple[int, ...] | None:
        """Returns the places of the weights with a gradient, or None if no piece has come."""
        tally = self.sums.tally
        pending = _compat.components(tally.pending)[0].numpy()
        # In an eager step, each replica may have taken another branch.
        entries = np.any([each.numpy() for each in _compat.components(tally.entries)], 0)
        if pending > pieces:
            raise self._applied_twice()
        return tuple(np.flatnonzero(entries).tolist()) if pending else None

    def apply(self, places: tuple[int, ...]) -> tf.Tensor:
        """Is called by each replica. Returns whether a loss scaler has dropped the batch."""
        updater, held = self._updater, self.sums
        gradients, moments = held.own_means(places)
        pairs = [(gradients.get(place), weight) for place, weight in enumerate(held.weights)]
        arrival = Arrival(held.layers, {}, None, tf.convert_to_tensor(held.origin), moments)
        weight = (
            None
            if self._counts is None
            else functools.partial(_weight_of, tf.identity(self._counts))
        )
        scaler = updater.loss_scaling.scaler
        with updater.from_pieces.using(arrival), updater.given_weight.using(weight):
            if places:
                (scaler or updater.optimizer).apply_gradients(pairs)
            else:
                updater.apply([], lambda _: None)
        self._reset(places)
        if scaler is None or not any(layer.accumulated for layer in held.layers.layers):
            return tf.constant(False)
        values = _compat.tf_internals.tensors_among(list(gradients.values()))
        finite = [tf.reduce_all(tf.math.is_finite(v)) for v in values if v.dtype.is_floating]
        return ~updater.loss_scaling.all_finite(tf.reduce_all(finite))

    def clear(self) -> None:
        """Drops what a batch has left that ended in an error."""
        self.sums.strategy.run(self._reset, (range(len(self.sums.weights)),))

    @tf.autograph.experimental.do_not_convert
    def _reset(self, places: Sequence[int]) -> None:
        self.sums.reset(places)
        if self._counts is not None:
            self._counts.assign(tf.zeros(self._counts.shape), read_value=False)

    def _applied_twice(self) -> ValueError:
        optimizer = self._updater.optimizer
        return ValueError(
            f"The step applies the optimizer {type(optimizer).__name__} more than once, or to "
            "other variables in each piece. With `micro_batch_size` it updates once, after the "
            "last piece. Apply all its gradients in one call, with those that are None, or pass "
            "`micro_batch_size=None`."
        )


def _weight_of(counts: tf.Tensor) -> Weight:
    count, *terms = tf.unstack(counts)
    return Weight(count, terms=tuple(terms))
