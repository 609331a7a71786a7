"""One update: sum over replicas, reduce over micro-batches, the base step, then the statistics."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_syncbn import _checks, _collectives, _compat
from keras_syncbn._compat import BaseStep, Pairs
from keras_syncbn._optimizer import base_step, loss_scaling, pseudo_gradients
from keras_syncbn._optimizer.accumulator import Accumulator, MicroBatch
from keras_syncbn._optimizer.alarm import Alarm
from keras_syncbn._optimizer.finishing import Finish
from keras_syncbn._optimizer.joined_layers import JoinedLayers
from keras_syncbn._optimizer.options import OptimizerOptions
from keras_syncbn._statistics import ownership
from keras_syncbn._statistics.memory import GradientUnits

# Returns a micro-batch's weight, which is the same on all replicas, or None for 1.
WeightSource = Callable[[], tf.Tensor | None]


class Updater:
    """All that a wrapped optimizer does differently, whichever Keras it comes from."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.options = OptimizerOptions()
        self.variables: list[Any] = []
        self.loss_scaling = loss_scaling.LossScaling(optimizer)
        self.alarm: Alarm | None = None
        self._state: dict[str, Any] = {}
        self._accumulator: Accumulator | None = None
        self._base_step: BaseStep | None = None
        self._base_views = 0
        self._warned_of_memory = False
        # These two are by replica. A loss scaler may move a replica's work to another thread.
        self._weights: dict[int, WeightSource] = {}
        self._aggregated: dict[int, tuple[bool, tf.Tensor | None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy keeps the options and the saved state, and meets its variables anew."""
        return Updater, (self.optimizer,), {"options": self.options, "_state": self._state}

    def configure(self, **changes: Any) -> None:
        options = dataclasses.replace(self.options, **changes)
        steps = options.gradient_accumulation_steps
        if self._state and options.steps != self.options.steps:
            raise ValueError(
                "`gradient_accumulation_steps` cannot change once the optimizer accumulates. "
                f"Received: {steps}. Call `flush()`, then make a new optimizer."
            )
        self.options = options
        self.build(self.variables)

    def build(self, variables: Sequence[Any]) -> None:
        if not self.variables:
            self.variables = list(variables)
            for layer in ownership.owners(self.variables):
                layer.delivery.receiver = self.optimizer
                if layer.held_memory and not self._state:
                    layer.held_memory.clear()
        if self.variables and self.options.steps > 1 and not self._accumulator:
            self._accumulator = Accumulator(self.optimizer, self.variables, self._state)
        if self.variables and not self.alarm:
            strategy = _compat.strategy_of(_compat.layers.raw(self.variables[0]))
            self.alarm = Alarm(strategy)

    def resume(self, pending: int, held: Pairs) -> None:
        """Takes over the gradients that Keras's own accumulation held."""
        if pending and self._accumulator:
            self._accumulator.resume(pending, held)

    @contextlib.contextmanager
    def base_view(self) -> Iterator[None]:
        """Shows the optimizer as its base expects it. Keras 3 must not see K and accumulate too."""
        self._base_views += 1
        try:
            yield
        finally:
            self._base_views -= 1

    def in_base_view(self) -> bool:
        return self._base_views > 0

    def in_base_step(self) -> bool:
        return self in base_step.active_updaters()

    @contextlib.contextmanager
    def weighted(self, source: WeightSource) -> Iterator[None]:
        """Gives a weight to the micro-batches that the calling replica applies within this."""
        replica = _collectives.local_replica()
        outer = self._weights.get(replica)
        self._weights[replica] = source
        try:
            yield
        finally:
            del self._weights[replica]
            if outer:
                self._weights[replica] = outer

    def _weight(self) -> tf.Tensor | None:
        if self.options.steps == 1 or self.options.accumulation_reduction != "mean":
            return None
        # An optimizer that another delegates to sees the other's micro-batches.
        outer = [updater for updater in base_step.active_updaters() if updater.options.steps == 1]
        sources = (updater._weights.get(_collectives.local_replica()) for updater in (self, *outer))
        return next((source() for source in sources if source), None)

    def gradient_units(self) -> GradientUnits:
        """Tells a backward pass the loss scale and the weight of its micro-batch, where known."""
        return GradientUnits(self.loss_scaling.scale(), self._weight())

    def aggregate(self, pairs: Pairs, base_sum: Callable[[Pairs], Pairs]) -> Pairs:
        """Does Keras 2's separate summing of the gradients, and notes for `apply` what it did.

        It never sums pseudo-gradients, which would round them. For a loss scaler it sums nothing,
        so that an accumulated update still communicates only once.
        """
        self.loss_scaling.note_offered(pairs)
        for_scaler = _compat.optimizers.is_inside_scaler(self.optimizer)
        scale = self.loss_scaling.scale() if for_scaler else None
        if scale is not None:
            pairs = loss_scaling.with_payload_restored(pairs, scale)
        dense = [i for i, (gradient, _) in enumerate(pairs) if isinstance(gradient, tf.Tensor)]
        deferred = bool(for_scaler and dense)
        self._aggregated[_collectives.local_replica()] = not deferred, scale
        if deferred:
            return self.loss_scaling.spread_overflow(pairs, dense[0])
        places = [i for i, (g, v) in enumerate(pairs) if g is not None and not _compat.owner_of(v)]
        totals = dict(zip(places, base_sum([pairs[place] for place in places])))
        return [totals.get(place, pair) for place, pair in enumerate(pairs)]

    def apply(self, pairs: Pairs, step: BaseStep, skip_sum: bool = False) -> None:
        """Takes one micro-batch. `skip_sum` is Keras 2's request not to sum the gradients."""
        self._check(pairs)
        self._base_step = step
        summed, scale = self._after_aggregation(pairs) if skip_sum else (False, None)
        summed = summed or bool(base_step.active_updaters())
        received = pseudo_gradients.collect(pairs, self.optimizer)
        self._warn(pairs, received)

        held = self._accumulator
        layers = held.layers if held else JoinedLayers(list(received))
        weights = [(g, v) for g, v in pairs if not ownership.is_statistic(v)]
        batch = MicroBatch(weights, None, self._weight())
        checks, origin = [], None
        if received and self.alarm:
            decoded = layers.read(received)
            checks = self.alarm.check_intact(decoded)
            self.alarm.check_not_zeroed(decoded, received, weights)
            origin = tf.convert_to_tensor(held.origin) if held else layers.moving_means()
            batch = batch._replace(sums=layers.own_sums(decoded.moments, origin))

        # The sum does not wait for the checks, which on a GPU need a copy to the host.
        sum_now = not held or not self.options.sync_after_accumulate
        if sum_now:
            batch = _sum_over_replicas(batch, summed)
        with tf.control_dependencies(checks):
            if not held:
                self._update(layers, origin, batch.gradients, batch.sums)
                return
            if received:
                scale = self.loss_scaling.scale() if scale is None else scale
                units = GradientUnits(scale, batch.weight)
                layers.remember(received, decoded, units, self.options.steps)
            share = 1 / _collectives.replica_count()
            held.add(batch, share if sum_now or summed else 1, share if sum_now else 1)
            offered = held.places(v for _, v in weights)
            certain = held.places(v for g, v in weights if g is not None)
            self._finish(held, offered, certain, sum_now).when_due(self.options.steps)

    def flush(self) -> None:
        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            raise ValueError(
                "`flush()` updates all replicas at once, but was called by one of them. Call it "
                "outside `strategy.run`, and outside `train_step`."
            )
        if held := self._accumulator:
            with _compat.scope_of(held.strategy):
                self._finish(held, range(len(held.weights))).when_due(1)

    def _check(self, pairs: Pairs) -> None:
        _collectives.check_strategy()
        if tf.distribute.in_cross_replica_context():
            raise ValueError(
                "Gradients must be applied by each replica, but were applied in the strategy's "
                "scope. Apply them inside `strategy.run`."
            )
        if self._accumulator:
            self._accumulator.check_known(variable for _, variable in pairs)
        if pairs and all(gradient is None for gradient, _ in pairs):
            raise ValueError(
                "No gradients provided for any variable. Compute the loss inside the tape, from "
                "the model's outputs."
            )

    def _warn(self, pairs: Pairs, received: Any) -> None:
        self.loss_scaling.warn_of_unwrapped_scaler()
        if not base_step.active_updaters():
            pseudo_gradients.warn_of_parameters_alone(pairs)
        remembering = [layer.name for layer in received if layer.accumulated]
        if remembering and self.options.steps == 1 and not self._warned_of_memory:
            self._warned_of_memory = True
            _checks.warn(
                f"The layers {remembering} have `accumulated=True`, but the optimizer does not "
                "accumulate, so they are merely synchronized. Give the optimizer "
                "`gradient_accumulation_steps`, or the layers `synchronized=True` instead."
            )

    def _after_aggregation(self, pairs: Pairs) -> tuple[bool, tf.Tensor | None]:
        """Returns whether the weights' gradients are totals, and the loss scale that they had."""
        noted = self._aggregated.pop(_collectives.local_replica(), None)
        if not noted and _collectives.replica_count() > 1 and ownership.owners(v for _, v in pairs):
            _checks.warn(
                "Aggregation is skipped (`skip_gradients_aggregation` or "
                "`experimental_aggregate_gradients`), but the statistics are pooled over the "
                "replicas all the same. If you summed their gradients too, values are counted "
                "more than once. Leave out those for which `is_statistic` holds."
            )
        return noted or (True, None)

    def _finish(self, held: Accumulator, *arguments: Any) -> Finish:
        update = functools.partial(self._update, held.layers, held.origin)
        return Finish(held, update, self.options.accumulation_reduction == "mean", *arguments)

    def _update(
        self, layers: JoinedLayers, origin: Any, gradients: Pairs, sums: tf.Tensor | None
    ) -> None:
        if any(gradient is not None for gradient, _ in gradients):
            with base_step.running(self), self.base_view():
                (self._base_step or self.optimizer.apply_gradients)(gradients)
        if sums is not None:
            layers.update(tf.convert_to_tensor(origin), sums, self.options.bn_momentum)


def _sum_over_replicas(batch: MicroBatch, summed: bool) -> MicroBatch:
    kept = [summed or _compat.optimizers.is_overwritten(v) for _, v in batch.gradients]
    local = [None if keep else gradient for keep, (gradient, _) in zip(kept, batch.gradients)]
    *totals, sums = _collectives.sum_all([*local, batch.sums])
    gradients = [(g if keep else t, v) for keep, t, (g, v) in zip(kept, totals, batch.gradients)]
    return batch._replace(gradients=gradients, sums=sums)
