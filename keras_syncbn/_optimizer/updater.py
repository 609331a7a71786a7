"""One update: sum over replicas, reduce over micro-batches, the base step, then the statistics."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step, _warnings
from keras_syncbn._compat import Aggregation, BaseStep, Model, Optimizer, Pairs, Variable
from keras_syncbn._optimizer import base_step, handover, loss_scaling, memories, pseudo_gradients
from keras_syncbn._optimizer.alarm import Alarm
from keras_syncbn._optimizer.finishing import Finish
from keras_syncbn._optimizer.notes import Notes
from keras_syncbn._optimizer.options import OptimizerOptions
from keras_syncbn._optimizer.piece_sums import PieceSums
from keras_syncbn._optimizer.saved_state import SavedState
from keras_syncbn._optimizer.sums import MicroBatch, Sums
from keras_syncbn._optimizer.terms import Terms
from keras_syncbn._optimizer.warm_up import WarmUp
from keras_syncbn._replicas import ReplicaLocal
from keras_syncbn._sizes import Weight
from keras_syncbn._statistics import ownership
from keras_syncbn._statistics.joined_layers import Arrival, JoinedLayers
from keras_syncbn._statistics.memory import GradientUnits
from keras_syncbn._statistics.payload import is_untouched

_STRIDE, _PIECES = "schedule_stride", "pieces"


class Updater:
    """All that a wrapped optimizer does differently, whichever Keras it comes from."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.options = OptimizerOptions()
        self.variables: list[Variable] = []
        self.loss_scaling = loss_scaling.LossScaling(optimizer)
        self.alarm: Alarm | None = None
        self.notes = Notes()
        self.warm_up = WarmUp(optimizer, self.notes)
        # This is raised by each change of the options that a traced step cannot follow.
        self.version = 0
        # This gives the `weight` that was passed to `apply_gradients`.
        self.given_weight: ReplicaLocal[Callable[[], Weight]] = ReplicaLocal()
        # Keras 2 may sum the gradients in one call, and apply them in another.
        self.aggregation: ReplicaLocal[Aggregation] = ReplicaLocal()
        # While a batch's pieces are applied together, this has their moments.
        self.from_pieces: ReplicaLocal[Arrival] = ReplicaLocal()
        # If its model splits its batches, this has the number of pieces in the latest one.
        self._pieces: tf.Variable | None = None
        self._state: dict[str, Variable] = {}
        self._sums: Sums | None = None
        self._terms: Terms | None = None
        # A schedule counts this many steps for each update.
        self._stride: tf.Variable | None = None
        self._base_step: BaseStep | None = None
        self._base_views = 0
        self._warned_of_memory = False
        self._in_users_function = False

    def __reduce__(self) -> tuple[object, ...]:
        """A copy keeps the options and the saved state, and meets its variables anew."""
        kept = "options", "notes", "warm_up", "_state"
        return Updater, (self.optimizer,), {name: getattr(self, name) for name in kept}

    @property
    def accumulates(self) -> bool:
        return self.options.steps > 1

    @property
    def finished_updates(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.optimizer.iterations)

    @property
    def saved_state(self) -> SavedState:
        return SavedState(self.optimizer, self._state)

    def configure(self, **changes: Any) -> None:
        """Changes some options, and keeps the slots."""
        old, held = self.options, self._sums
        new = dataclasses.replace(old, **changes)
        if held and new.steps != old.steps and not held.is_empty():
            raise ValueError(
                "`gradient_accumulation_steps` cannot change in the middle of an update. "
                f"Received: {new.gradient_accumulation_steps}. Call `flush()` first."
            )
        self.options = new
        if held and new.steps != old.steps:
            _compat.assign_each_copy(held.steps, new.steps)
        if not self.accumulates:
            self._drop_sums()
        self.build(self.variables)
        # A step that was traced with accumulation reads the number of micro-batches as it runs.
        follows = held is not None and set(changes) == {"gradient_accumulation_steps"}
        if new != old and not (follows and self.accumulates):
            self.version += 1
        if new != old and not follows and self._in_users_function:
            self._in_users_function = False
            _warnings.warn(
                "A `tf.function` has been traced with this optimizer, and goes on with its old "
                "options. Make that function anew."
            )

    def build(self, variables: Sequence[Variable]) -> None:
        self.variables = self.variables or list(variables)
        if self.variables and not self.alarm:
            self.alarm = Alarm(_compat.strategy_of(_compat.layers.raw(self.variables[0])))
            self.take_up(ownership.owners(self.variables))
            self.warm_up.follow(ownership.owners(self.variables))
            self.notes.checkpointed.attach_to(self.optimizer)
        if self.variables and self.accumulates and not self._sums:
            self._sums = Sums(self.variables, self.saved_state.new)
            _compat.assign_each_copy(self._sums.steps, self.options.steps)
            self._terms = self._terms or Terms(self.notes, self._sums.strategy)
            if self._stride is None:
                self._stride = self.notes.add(_STRIDE, np.array(1), self._sums.strategy)
        if self.variables and (self.accumulates or self._pieces is not None):
            memories.save_in(self.saved_state, ownership.owners(self.variables))

    def expect_pieces(self, strategy: tf.distribute.Strategy, expects: bool) -> None:
        """Says whether batches come in pieces. If so, the layers' memories are saved too."""
        if expects != (self._pieces is not None):
            self._pieces = self.notes.add(_PIECES, np.array(0), strategy) if expects else None
            if not expects:
                self.notes.remove(_PIECES)
            self.configure()

    def pieces_to_remember(self, pieces: int) -> int:
        """Notes a batch's number of pieces. A short last batch must not shorten the memories."""
        if self._pieces is None or pieces == (before := int(self.notes.get(_PIECES))):
            return pieces
        self.notes.set(_PIECES, pieces)
        return max(pieces, before)

    def follow_conversion(self, model: Model) -> None:
        """Keeps the slots and what is held, and takes up the new statistics of the model."""
        if not self.variables:
            return
        known = {id(variable) for variable in _compat.weights_among(self.variables)}

        def is_ours(variable: Variable) -> bool:
            # Of a model's optimizers, a layer goes with the one that has its parameters.
            if (layer := _compat.owner_of(variable)) is None:
                return id(variable) in known
            parameters = [each for each in (layer.gamma, layer.beta) if each is not None]
            return known >= set(map(id, parameters)) if parameters else layer.trainable

        ours = list(filter(is_ours, model.trainable_weights))
        if known - set(map(id, ours)):
            # Some have been frozen since, as a discriminator is inside its GAN.
            ours = list(filter(is_ours, filter(_compat.may_be_trainable, model.weights)))
        if list(map(id, ours)) == list(map(id, self.variables)):
            return
        held, self.variables = self._sums, ours
        self._drop_sums()
        self.build(ours)
        if held and self._sums:
            handover.from_sums(self._sums, held)
        self.take_up(ownership.owners(ours))
        self.warm_up.follow(ownership.owners(ours))

    def _drop_sums(self) -> None:
        self._sums = None
        self.saved_state.drop()

    def take_up(self, layers: Sequence[ownership.Owner]) -> None:
        """Becomes the layers' optimizer. A memory that another has written is no longer of use."""
        for layer in layers:
            layer.delivery.receiver = self
        if not self._state:
            memories.clear(layers)

    def resume(self, pending: int, held: Pairs) -> None:
        """Goes on from a stock optimizer that may have run, with the gradients that it held."""
        if held and self._sums:
            handover.from_stock(self._sums, pending, held)
            has_run = pending or self.finished_updates.numpy()
            self.notes.set(_STRIDE, self.options.steps if has_run else 1)

    def schedule_step(self, updates: tf.Tensor) -> tf.Tensor:
        """Returns the step for a schedule. A stock optimizer's counts each micro-batch."""
        if self._stride is None:
            return updates
        stride = tf.convert_to_tensor(self._stride)
        pending = tf.convert_to_tensor(self._sums.pending) if self._sums else 0
        step = tf.cast(updates, tf.int64) * stride + tf.minimum(stride - 1, pending)
        return tf.cast(step, updates.dtype)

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
        return self in base_step.active()

    def is_in_piece(self) -> bool:
        return _step.current().piece is not None

    def _weight(self) -> Weight | None:
        """Returns how much the current micro-batch counts among the accumulated. None means 1."""
        weight = self._counted()
        if weight and weight.terms and self._terms and self._sums:
            return self._terms.weigh(weight, self._sums.tally)
        return weight

    def _counted(self) -> Weight | None:
        if not self.accumulates or self.options.accumulation_reduction != "mean":
            return None
        step = _step.current()
        # An optimizer that another delegates to sees the other's micro-batches.
        outer = [u for u in base_step.active() if isinstance(u, Updater) and not u.accumulates]
        for updater in (self, *outer):
            if given := updater.given_weight.get():
                return given()
            if step.size and updater in step.updaters:
                return step.size.weight()
        return None

    def _weight_in_batch(self, piece: _step.Piece) -> Weight:
        """A piece counts by its rows. The user may know better, unless a loss relies on rows."""
        given = self.given_weight.get()
        return given() if given and not any(piece.records.values()) else Weight(piece.rows)

    def gradient_units(self) -> GradientUnits:
        """Tells a backward pass the loss scale and the weight of its micro-batch, where known."""
        piece = _step.current().piece
        weight = self._weight_in_batch(piece) if piece else self._weight()
        return GradientUnits(self.loss_scaling.scale(), weight and weight.factor)

    def apply(self, pairs: Pairs, step: BaseStep, earlier: Aggregation | None = None) -> None:
        """Takes one micro-batch. `earlier` says what Keras 2 has done to its gradients."""
        self._check(pairs)
        self._note_trace()
        pairs = self.loss_scaling.claim_unless_done(pairs)
        self._base_step, earlier = step, earlier or Aggregation()
        if base_step.active():
            earlier = earlier._replace(summed=True)
        weights = [(g, v) for g, v in pairs if not ownership.is_statistic(v)]
        if piece := _step.current().piece:
            self._hold(piece, pairs, weights, earlier)
            return
        arrival, checks = self._receive(pairs, self._sums)
        batch = MicroBatch(weights, arrival.sums, self._weight())
        # The sum does not wait for the checks, which on a GPU need a copy to the host.
        if self._sums_each_micro_batch():
            batch = _sum_over_replicas(batch, earlier.summed)
        with tf.control_dependencies(checks):
            if self._sums:
                self._accumulate(self._sums, batch, arrival, earlier)
            else:
                self._update(arrival.layers, arrival.origin, batch.gradients, batch.sums)
                memories.clear_in_step(arrival)

    def _hold(self, piece: _step.Piece, pairs: Pairs, weights: Pairs, earlier: Aggregation) -> None:
        """Adds a piece to its batch's sums, which the driver has applied after the last one."""
        variables = [variable for _, variable in pairs]
        if self not in piece.kept.sums:
            piece.kept.sums[self] = PieceSums(self, variables)
        held, weight = piece.kept.sums[self], self._weight_in_batch(piece)
        held.check_same(variables)
        arrival, checks = self._receive(pairs, held.sums)
        steps = piece.remembered * (tf.cast(self._sums.steps, tf.float32) if self._sums else 1)
        with tf.control_dependencies(checks):
            memories.write(arrival, GradientUnits(self.loss_scaling.scale(), weight.count), steps)
            held.add(MicroBatch(weights, arrival.sums, weight), earlier.summed, self._counted())

    def _sums_each_micro_batch(self) -> bool:
        return not self._sums or not self.options.sync_after_accumulate

    def _receive(self, pairs: Pairs, held: Sums | None) -> tuple[Arrival, list[tf.Operation]]:
        """Reads the pseudo-gradients. Also returns the checks that must precede any update."""
        if pooled := self.from_pieces.get():
            return held.layers.taking_over(pooled, held.origin) if held else pooled, []
        received = pseudo_gradients.collect(pairs, self)
        self._warn(list(received))
        self.warm_up.include(list(received))
        if held:
            arrival = held.layers.read(received, held.origin)
        else:
            arrival = JoinedLayers(list(received)).read(received, None)
        # Most steps change no gradient. Without a check, each weight moves as soon as it can.
        untouched = all(is_untouched(each.carrier) for each in received.values())
        if untouched or arrival.decoded is None or self.alarm is None:
            return arrival, []
        return arrival, self.alarm.check_intact(arrival.decoded)

    def _accumulate(
        self, held: Sums, batch: MicroBatch, arrival: Arrival, earlier: Aggregation
    ) -> None:
        """Holds the micro-batch, and updates if it is the last."""
        scale = self.loss_scaling.scale() if earlier.loss_scale is None else earlier.loss_scale
        memories.write(
            arrival, GradientUnits(scale, batch.weight and batch.weight.factor), held.steps
        )
        if batch.weight and batch.weight.terms and self._terms and self.alarm:
            self.alarm.note_unequal_terms(self._terms.add(batch.weight, held.tally))
        totals, share = self._sums_each_micro_batch(), 1 / _collectives.replica_count()
        held.add(batch, share if totals or earlier.summed else 1, share if totals else 1)
        passed = held.places(v for _, v in batch.gradients)
        with_gradient = held.places(v for g, v in batch.gradients if g is not None)
        self._finish(held, passed, with_gradient, totals).when_due(held.steps)

    def flush(self) -> None:
        if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
            raise ValueError(
                "`flush()` updates all replicas at once, but was called by one of them. Call it "
                "outside `strategy.run`, and outside `train_step`."
            )
        if held := self._sums:
            with _compat.scope_of(held.strategy):
                self._finish(held, range(len(held.weights))).when_due(1)

    def _check(self, pairs: Pairs) -> None:
        _collectives.check_strategy()
        if tf.distribute.in_cross_replica_context():
            raise ValueError(
                "Gradients must be applied by each replica, but were applied in the strategy's "
                "scope. Apply them inside `strategy.run`."
            )
        if self._sums:
            self._sums.check_known(variable for _, variable in pairs)
        if pairs and all(gradient is None for gradient, _ in pairs):
            raise ValueError(
                "No gradients provided for any variable. Compute the loss inside the tape, from "
                "the model's outputs."
            )

    def _note_trace(self) -> None:
        """A model traces its step anew when the options change, but a user must be told to."""
        if (traced_with := _step.current().traced_with) is not None:
            traced_with[self] = self.version
        elif not tf.executing_eagerly():
            self._in_users_function = True

    def _warn(self, received: list[ownership.Owner]) -> None:
        step = _step.current()
        if self.accumulates and step.warn_if_accumulated:
            step.warn_if_accumulated()
        step.warn_if_accumulated = None
        remembering = [layer.name for layer in received if layer.accumulated]
        if remembering and not (self.accumulates or step.piece or self._warned_of_memory):
            self._warned_of_memory = True
            _warnings.warn(
                f"The layers {remembering} have `accumulated=True`, but the optimizer does not "
                "accumulate, so they are merely synchronized. Pass `micro_batch_size` to "
                "`prepare`, or give the optimizer `gradient_accumulation_steps`, or give the "
                "layers `synchronized=True` instead."
            )

    def _finish(self, held: Sums, *arguments: Any) -> Finish:
        update = functools.partial(self._update, held.layers, held.origin)
        return Finish(held, update, self.options.accumulation_reduction == "mean", *arguments)

    def _update(
        self, layers: JoinedLayers, origin: tf.Tensor, gradients: Pairs, sums: tf.Tensor | None
    ) -> None:
        finished = self.finished_updates if self.warm_up.is_asked_for else None
        if any(gradient is not None for gradient, _ in gradients):
            with base_step.running(self.optimizer, self), self.base_view():
                (self._base_step or self.optimizer.apply_gradients)(gradients)
        with self.warm_up.updating(finished) as updates:
            if sums is not None:
                layers.update(tf.convert_to_tensor(origin), sums, self.options.bn_momentum, updates)


def _sum_over_replicas(batch: MicroBatch, summed: bool) -> MicroBatch:
    kept = [summed or _compat.optimizers.is_overwritten(v) for _, v in batch.gradients]
    local = [None if keep else gradient for keep, (gradient, _) in zip(kept, batch.gradients)]
    *totals, sums = _collectives.sum_all([*local, batch.sums])
    gradients = [(g if keep else t, v) for keep, t, (g, v) in zip(kept, totals, batch.gradients)]
    return batch._replace(gradients=gradients, sums=sums)
