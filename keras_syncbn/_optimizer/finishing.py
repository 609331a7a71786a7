"""Applies what an accumulator holds, once enough micro-batches have come."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._optimizer.accumulator import Accumulator


@dataclasses.dataclass(frozen=True)
class Finish:
    """Weights are named by their places in the accumulator."""

    held: Accumulator
    update: Callable[[_compat.Pairs, tf.Tensor | None], None]  # takes the gradients and the sums
    mean: bool  # whether to average over the micro-batches, or to sum
    offered: Sequence[int]  # the weights that the base optimizer is told of
    certain: Sequence[int] = ()  # those that surely have a gradient
    equal: bool = False  # whether all replicas hold the same shares

    def when_due(self, due: int) -> None:
        """Updates if `due` micro-batches are held."""
        context = tf.distribute.get_replica_context()
        if context and _compat.tf_internals.can_merge_replicas():
            # A branch that holds a collective must be taken for all replicas at once.
            context.merge_call(lambda _: self.when_due(due))
        else:
            tf.cond(tf.convert_to_tensor(self.held.pending) >= due, self._choose, lambda: None)

    def _choose(self) -> None:
        """Chooses the weights to update.

        Whether a weight that is not `certain` has a gradient from an earlier micro-batch is not
        known while tracing, so that case gets a branch of its own.
        """
        touched = tf.convert_to_tensor(self.held.touched)
        certain = list(self.certain)
        others = sorted(set(range(len(self.held.weights))) - set(certain))
        if tf.executing_eagerly():
            self._on_replicas(np.flatnonzero(touched).tolist())
        elif not others:
            self._on_replicas(certain)
        elif not certain:
            self._on_replicas(others, others)
        else:
            tf.cond(
                tf.reduce_any(tf.not_equal(tf.gather(touched, others), 0)),
                lambda: self._on_replicas(sorted(certain + others), others),
                lambda: self._on_replicas(certain),
            )

    def _on_replicas(self, places: list[int], doubtful: Sequence[int] = ()) -> None:
        if tf.distribute.in_cross_replica_context():
            extended = tf.distribute.get_strategy().extended
            extended.call_for_each_replica(lambda: self._drain(places, doubtful))
        else:
            self._drain(places, doubtful)

    @tf.autograph.experimental.do_not_convert
    def _drain(self, places: list[int], doubtful: Sequence[int]) -> None:
        """Applies and clears what is held. A `doubtful` weight without a gradient is put back."""
        held = self.held
        gradients, sums = held.totals(places, self.mean, self.equal)
        raws = {place: _compat.layers.raw(held.weights[place]) for place in doubtful}
        before = {place: tf.convert_to_tensor(raw) for place, raw in raws.items()}
        named = sorted({*self.offered, *places})
        self.update([(gradients.get(place), held.weights[place]) for place in named], sums)
        for place, raw in raws.items():
            raw.assign(tf.where(tf.not_equal(held.touched[place], 0), raw, before[place]))
        held.reset(places)
