"""Applies the sums of an update, once enough micro-batches have come."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._optimizer.sums import Sums


@dataclasses.dataclass(frozen=True)
class Finish:
    """Finishes one update. Weights are named by their places in `held`."""

    held: Sums
    update: Callable[[_compat.Pairs, tf.Tensor | None], None]  # takes the gradients and the sums
    mean: bool  # whether to average over the micro-batches, or to sum
    passed: Sequence[int]  # the weights that the base optimizer is told of
    with_gradient: Sequence[int] = ()  # those that have a gradient in the latest micro-batch
    equal_shares: bool = False  # whether all replicas hold the same

    def when_due(self, due: int | tf.Variable) -> None:
        """Updates if `due` micro-batches are held."""
        context = tf.distribute.get_replica_context()
        if context and _compat.tf_internals.can_merge_replicas():
            # A branch that holds a collective must be taken for all replicas at once.
            context.merge_call(lambda _: self.when_due(due))
        else:
            tf.cond(tf.convert_to_tensor(self.held.pending) >= due, self._choose, lambda: None)

    def _choose(self) -> None:
        """Chooses the weights to update.

        Whether the other weights have a gradient from an earlier micro-batch is not known while
        tracing, so that case gets a branch of its own.
        """
        has_gradient, latest = self.held.tally.has_gradient(), list(self.with_gradient)
        others = sorted(set(range(len(self.held.weights))) - set(latest))
        if tf.executing_eagerly():
            self._on_replicas(np.flatnonzero(has_gradient).tolist())
        elif not others:
            self._on_replicas(latest)
        elif not latest:
            self._on_replicas(others, others)
        else:
            tf.cond(
                tf.reduce_any(tf.gather(has_gradient, others)),
                lambda: self._on_replicas(sorted(latest + others), others),
                lambda: self._on_replicas(latest),
            )

    def _on_replicas(self, places: list[int], maybe_without: Sequence[int] = ()) -> None:
        if tf.distribute.in_cross_replica_context():
            extended = tf.distribute.get_strategy().extended
            extended.call_for_each_replica(lambda: self._drain(places, maybe_without))
        else:
            self._drain(places, maybe_without)

    @tf.autograph.experimental.do_not_convert
    def _drain(self, places: list[int], maybe_without: Sequence[int]) -> None:
        """Applies and clears what is held. A weight that had no gradient is put back."""
        held = self.held
        gradients, sums = held.totals(places, self.mean, self.equal_shares)
        raws = {place: _compat.layers.raw(held.weights[place]) for place in maybe_without}
        before = {place: tf.convert_to_tensor(raw) for place, raw in raws.items()}
        named = sorted({*self.passed, *places})
        self.update([(gradients.get(place), held.weights[place]) for place in named], sums)
        for place, raw in raws.items():
            raw.assign(tf.where(held.tally.has_gradient()[place], raw, before[place]))
        held.reset(places)
