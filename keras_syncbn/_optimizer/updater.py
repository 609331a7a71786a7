"""One update: sum over replicas, reduce over micro-batches, the base step, then the statistics."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _carrier, _collectives, _compat
from keras_syncbn._compat import BaseStep, Pairs
from keras_syncbn._moments import Moments
from keras_syncbn._optimizer import statistics
from keras_syncbn._optimizer.accumulator import Accumulator
from keras_syncbn._optimizer.options import Options


class _Stepping(threading.local):
    """The wrappers whose base step this replica is in, outermost first."""

    updaters: tuple["Updater", ...] = ()


_stepping = _Stepping()


class Updater:
    """All that a wrapped optimizer does differently, whichever Keras it comes from."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.options = Options()
        self.variables: list[Any] = []
        self.accumulation_hidden = 0
        self._accumulator: Accumulator | None = None
        self._base_step: BaseStep | None = None

    def configure(self, **changes: Any) -> None:
        options = dataclasses.replace(self.options, **changes)
        steps = options.gradient_accumulation_steps
        if self._accumulator and options.steps != self.options.steps:
            raise ValueError(
                "`gradient_accumulation_steps` cannot change once the optimizer accumulates. "
                f"Received: {steps}. Call `flush()`, then make a new optimizer."
            )
        self.options = options
        self.build(self.variables)

    def build(self, variables: Sequence[Any]) -> None:
        self.variables = self.variables or list(variables)
        if self.variables and self.options.steps > 1 and not self._accumulator:
            self._accumulator = Accumulator(self.optimizer, self.variables)

    def resume(self, pending: int, held: Pairs) -> None:
        """Takes over the gradients that Keras's own accumulation held."""
        if pending and (accumulator := self._accumulator):
            for (total, _), place in zip(held, accumulator.places(v for _, v in held)):
                accumulator.gradients[place].assign(
                    tf.cast(total, accumulator.gradients[place].dtype)
                )
            accumulator.touched.assign(tf.ones_like(accumulator.touched))
            accumulator.pending.assign(pending)

    @contextlib.contextmanager
    def hiding_accumulation(self) -> Iterator[None]:
        """Keras 3 would accumulate too, if it saw `gradient_accumulation_steps`."""
        self.accumulation_hidden += 1
        try:
            yield
        finally:
            self.accumulation_hidden -= 1

    def in_base_step(self) -> bool:
        return self in _stepping.updaters

    def apply(self, pairs: Pairs, base_step: BaseStep, summed: bool = False) -> None:
        """Takes one micro-batch. `summed` says that the weights' gradients are totals already."""
        _collectives.check_strategy()
        if tf.distribute.in_cross_replica_context():
            raise ValueError(
                "Gradients must be applied by each replica, but were applied in the strategy's "
                "scope. Apply them inside `strategy.run`."
            )
        self._base_step = base_step
        summed = summed or bool(_stepping.updaters)
        accumulator = self._accumulator
        pseudo_gradients = statistics.collect(pairs)
        weights = [(g, v) for g, v in pairs if not _carrier.is_statistic(v)]
        if accumulator:
            accumulator.check_known(variable for _, variable in pairs)
        if pairs and all(gradient is None for gradient, _ in pairs):
            raise ValueError(
                "No gradients provided for any variable. Compute the loss inside the tape, from "
                "the model's outputs."
            )

        table = accumulator.table if accumulator else statistics.Table(list(pseudo_gradients))
        checks: list[tf.Operation] = []
        sums = origin = None
        if pseudo_gradients:
            moments, checks = table.read(pseudo_gradients)
            origin = (
                tf.convert_to_tensor(accumulator.origin) if accumulator else table.moving_means()
            )
            sums = moments.to_sums(origin)

        with tf.control_dependencies(checks):
            sum_now = not accumulator or not self.options.sync_after_accumulate
            if sum_now:
                weights, sums = _sum_over_replicas(weights, sums, summed)
            if not accumulator:
                self._update(weights, table, origin, sums)
                return
            share = 1 / _collectives.replica_count()
            present = [(g, v) for g, v in weights if g is not None]
            sums = sums * share if sum_now and sums is not None else sums
            accumulator.add(present, sums, share if sum_now or summed else 1)
            offered = accumulator.places(v for _, v in weights)
            certain = accumulator.places(v for _, v in present)
            # A branch that holds a collective must be taken for all replicas at once.
            tf.distribute.get_replica_context().merge_call(
                lambda _: self._finish(accumulator, self.options.steps, offered, certain, sum_now)
            )

    def flush(self) -> None:
        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            raise ValueError(
                "`flush()` updates all replicas at once, but was called by one of them. Call it "
                "outside `strategy.run`, and outside `train_step`."
            )
        if accumulator := self._accumulator:
            with accumulator.strategy.scope():
                self._finish(accumulator, 1, range(len(accumulator.weights)), [], False)

    def _finish(
        self, held: Accumulator, due: int, offered: Sequence[int], certain: list[int], equal: bool
    ) -> None:
        """Updates if `due` micro-batches are held. Runs in cross-replica context.

        The `certain` weights have a gradient. Whether the others have one from an earlier
        micro-batch is not known while tracing, so that case gets a branch of its own.
        """
        strategy = tf.distribute.get_strategy()

        def update(places: list[int], doubtful: Sequence[int] = ()) -> None:
            strategy.extended.call_for_each_replica(
                lambda: self._drain(held, offered, places, doubtful, equal)
            )

        others = sorted(set(range(len(held.weights))) - set(certain))

        def choose() -> None:
            if tf.executing_eagerly():
                update(np.flatnonzero(held.touched.numpy()).tolist())
            elif not others:
                update(certain)
            elif not certain:
                update(others, others)
            else:
                tf.cond(
                    tf.reduce_max(tf.gather(tf.convert_to_tensor(held.touched), others)) > 0,
                    lambda: update(sorted(certain + others), others),
                    lambda: update(certain),
                )

        tf.cond(tf.convert_to_tensor(held.pending) >= due, choose, lambda: None)

    def _drain(
        self,
        held: Accumulator,
        offered: Sequence[int],
        places: list[int],
        doubtful: Sequence[int],
        equal: bool,
    ) -> None:
        """Applies and clears what is held. `equal` says that all replicas hold the same shares."""
        shares = [tf.convert_to_tensor(held.gradients[place]) for place in places]
        shares.append(tf.convert_to_tensor(held.sums) if held.table.layers else None)
        if equal:
            replicas = _collectives.replica_count()
            shares = [None if share is None else share * replicas for share in shares]
        *totals, sums = shares if equal else _collectives.sum_all(shares)
        if self.options.accumulation_reduction == "mean":
            pending = tf.convert_to_tensor(held.pending)
            totals = [total / tf.cast(pending, total.dtype) for total in totals]
        gradients = {place: held.as_gradient(place, total) for place, total in zip(places, totals)}
        pairs = [(gradients.get(p), held.weights[p]) for p in sorted({*offered, *places})]

        raws = {place: _compat.layers.raw(held.weights[place]) for place in doubtful}
        before = {place: tf.convert_to_tensor(raw) for place, raw in raws.items()}
        means = self._update(pairs, held.table, tf.convert_to_tensor(held.origin), sums)
        for place, raw in raws.items():
            raw.assign(tf.where(held.touched[place] > 0, raw, before[place]))
        if means is not None:
            held.origin.assign(means, read_value=False)
        held.reset(places)

    def _update(
        self, weights: Pairs, table: statistics.Table, origin: tf.Tensor, sums: tf.Tensor | None
    ) -> tf.Tensor | None:
        if any(gradient is not None for gradient, _ in weights):
            outer, _stepping.updaters = _stepping.updaters, (*_stepping.updaters, self)
            try:
                with self.hiding_accumulation(), _compat.already_summed():
                    (self._base_step or self.optimizer.apply_gradients)(weights)
            finally:
                _stepping.updaters = outer
        if sums is None:
            return None
        return table.update(Moments.from_sums(origin, *tf.unstack(sums)), self.options.bn_momentum)


def _sum_over_replicas(
    weights: Pairs, sums: tf.Tensor | None, summed: bool
) -> tuple[Pairs, tf.Tensor | None]:
    kept = [summed or _compat.optimizers.passes_through(variable) for _, variable in weights]
    local = [None if keep else gradient for keep, (gradient, _) in zip(kept, weights)]
    *totals, sums = _collectives.sum_all([*local, sums])
    return [(g if keep else total, v) for keep, total, (g, v) in zip(kept, totals, weights)], sums
