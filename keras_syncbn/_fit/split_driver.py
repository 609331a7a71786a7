"""The driver of a model with `micro_batch_size`. This is what happens to a batch.

    Cut                 Each replica's rows are cut into pieces.
    FirstPass           If any loss needs the whole batch, it is taken on that.
    SplitDriver._piece  The model's own step runs on each piece. The optimizers only hold their
                        gradients, and the layers that no optimizer takes hold their moments.
    SplitDriver._end    Each optimizer updates once, and those layers move.

The pieces are a loop in Python over one trace. A loop inside a replica could not communicate.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat, _rows, _step
from keras_syncbn._compat import Batches, Model, Nest, graphs, pruning, tf_internals
from keras_syncbn._fit import cutting, pieces, results
from keras_syncbn._fit.driver import Driver, Kind, traced
from keras_syncbn._fit.first_pass import FirstPass
from keras_syncbn._fit.upkeep import our_layers, updaters_of
from keras_syncbn._losses import across_pieces
from keras_syncbn._statistics import held_moments


class SplitDriver(Driver):
    """Runs each batch in pieces of `size` rows on each replica."""

    def __init__(self, model: Model, kind: Kind, size: int) -> None:
        self._size = size
        self._structure: Nest = None
        # These are the handles of the variables that a user's own step assigns for each piece.
        self.assigned: list[tf.Tensor] = []
        super().__init__(model, kind)

    def _forget_traces(self) -> None:
        model, self._kept = self._model, _step.Kept()
        self.traced_execution = traced(model, self._piece, jit_compile=self._is_compiled)
        self._first_pass = FirstPass(model, self._kept, self._is_compiled)
        self._by_spec: dict[object, Any] = {}
        # For each logged value, this says whether it covers the earlier pieces, as a metric's does.
        self._is_running: list[bool] = []
        self._has_run = False
        layers = our_layers(model) if self._kind == "train" else []
        # Without a layer that uses a piece's moments, it does not matter where the cuts lie.
        self._normalizes = any(layer.trainable for layer in layers)
        held = (layer.held_memory for layer in layers)
        raws = (_compat.layers.raw(each.variable) for each in held if each)
        self._memories = [copy.handle for raw in raws for copy in _compat.components(raw)]

    @tf.autograph.experimental.do_not_convert
    def __call__(self, source: Any) -> Nest:
        with self.upkeep.around_execution() as self._start:
            source = _compat.models.batches_or_iterator(self._model, source)
            if not isinstance(source, Batches):
                more = (
                    int(tf.convert_to_tensor(self._batches_per_execution)) - 1
                    if self._batches_per_execution is not None
                    else 0
                )
                batches = itertools.chain([next(source)], itertools.islice(source, more))
                source = Batches(batches, source.element_spec)
            run = functools.partial(self._split_batch, source.spec)
            return functools.reduce(self._followed_by, map(run, source.values))

    @property
    def takes_whole_loss(self) -> bool:
        """Whether any loss in the steps so far has needed more than a count of the whole batch."""
        return any(map(across_pieces.is_for_whole_loss, self._kept.needs))

    def retrace_whole_loss(self) -> None:
        """After batches of other sizes, the loss has a trace for any size, with another peak."""
        self._first_pass.retrace_loss(self._model)

    def _split_batch(self, spec: Nest, batch: Nest) -> Nest:
        """Runs one batch, and returns its logs or its predictions."""
        batch = _compat.tensors.with_nones(batch)
        structure = tf.nest.map_structure(lambda part: part is None, batch)
        if self._structure not in (None, structure):
            self._forget_traces()  # With sample weights, say, a loss may have other needs.
        self._structure = structure
        self._kept.first_serial = tf_internals.next_serial()
        cut = cutting.Cut(self._strategy, batch, self._size, may_shift=not self._normalizes)
        returned = []
        with self._all_or_nothing() as memories, cut.explaining_errors():
            piece = self._pieces_of(cut, spec)
            if self._kept.needs or not self._has_run:
                self._first_pass.run(cut, piece)
            for number in range(cut.count):
                function, arguments = piece(number)
                self._first_pass.tell(number)
                with self._watching(function) if not self._has_run else contextlib.nullcontext():
                    own, records = function(*arguments)
                returned.append(own)
                self._first_pass.check_repeated(records)
                self._has_run = True
            due = tuple(sums.due(cut.count) for sums in self._kept.sums.values())
            if self._kept.layers or any(places is not None for places in due):
                is_dropped = self._end_for(due)()
                if self._memories and is_dropped:
                    memories.restore()
        with _compat.scope_of(self._strategy):
            _compat.models.count_batch(self._model, self._kind)
        if self._kind == "predict":
            return self._joined_predictions(cut, returned)
        return self._joined_logs(cut, returned)

    def _pieces_of(
        self, cut: cutting.Cut, spec: Nest
    ) -> Callable[[int], tuple[Any, tuple[Nest, ...]]]:
        """Returns a function that gives, for a piece's number, what runs it and its arguments."""
        updaters = updaters_of(self._model) if self._memories else []
        remembered = max([cut.count, *(each.pieces_to_remember(cut.count) for each in updaters)])
        total = max(1, sum(cut.rows))
        spec = _rows.with_any_rows(spec) if self._is_distributed and spec is not None else None
        of_spec = None if spec is None else self._trace_for(spec)

        def piece(number: int) -> tuple[Any, tuple[Nest, ...]]:
            rows, data = max(1, cut.rows[number]), cut.piece(number)
            sizes = tf.constant([rows, rows / total, remembered], tf.float32)
            return of_spec or self._trace_for(tf_internals.specs_of(data)), (data, sizes)

        return piece

    def _trace_for(self, spec: Nest) -> Any:
        """Looking up a trace takes as long as a small step, so it is done once for each spec."""
        if self._model.run_eagerly or tf.config.functions_run_eagerly():
            return self._piece
        if (key := str(spec)) not in self._by_spec:
            self._by_spec[key] = self.traced_execution.get_concrete_function(
                spec, tf.TensorSpec([3])
            )
        return self._by_spec[key]

    @tf.autograph.experimental.do_not_convert
    def _piece(self, data: Nest, sizes: tf.Tensor) -> tuple[Nest, Nest]:
        """Runs one piece on all replicas. Returns its results, and the records of its losses."""
        rows, share, remembered = tf.unstack(sizes)
        piece = _step.Piece(rows, share, remembered, tf.compat.v1.get_default_graph(), self._kept)
        is_scaled = self._kind == "train" and isinstance(
            self._model.optimizer, _compat.optimizers.LossScaler
        )
        if is_scaled and _compat.has_keras_training(self._model._syncbn_base):
            piece.on_loss_scale = share
        with (
            self._as_the_model_asks(),
            # A function of the user's must not keep what it has traced for another piece.
            graphs.separate_traces(),
            _compat.experiments.listening(pieces.refuse_stock_optimizer),
            _step.running_on_all(self._strategy, dataclasses.replace(self._start, piece=piece)),
        ):
            returned = self._run(data)
        held_moments.end_piece(self._kept.layers, self._strategy)
        records = cutting.on_each_device(self._strategy, lambda own: piece.records.get(own, []))
        if self._kind == "predict":
            return returned, records
        first = cutting.shards(self._strategy, returned)[0]
        with _compat.scope_of(self._strategy):
            self._is_running = self._are_running(tf.nest.flatten(first))
            is_alone = self._strategy.num_replicas_in_sync == 1
            return first if is_alone else results.logs(self._model, returned, data), records

    def _are_running(self, logged: list[Any]) -> list[bool]:
        """A value covers the earlier pieces if it comes from variables, and not from the data."""
        if _compat.has_keras_steps(self._model._syncbn_base):
            return [True] * len(logged)
        if not tf.executing_eagerly():
            return [not tf.is_tensor(v) or not graphs.may_read_data(v, []) for v in logged]
        of_metrics = tf.nest.flatten(self._model.get_metrics_result())
        return [any(np.array_equal(value, each) for each in of_metrics) for value in logged]

    def _end_for(self, due: tuple[tuple[int, ...] | None, ...]) -> Callable[[], tf.Tensor]:
        if self._model.run_eagerly or tf.config.functions_run_eagerly():
            return functools.partial(self._end, due)
        if (key := (due, len(self._kept.layers))) not in self._by_spec:
            self._by_spec[key] = tf.function(
                lambda: self._end(due), autograph=False
            ).get_concrete_function()
        return self._by_spec[key]

    @tf.autograph.experimental.do_not_convert
    def _end(self, due: tuple[tuple[int, ...] | None, ...]) -> tf.Tensor:
        """Updates with each optimizer's weights at these places. Returns whether any overflowed."""

        @tf.autograph.experimental.do_not_convert
        def on_replica() -> tf.Tensor:
            held = zip(self._kept.sums.values(), due)
            dropped = [sums.apply(places) for sums, places in held if places is not None]
            held_moments.end_batch(self._kept.layers)
            return tf.reduce_any([False, *dropped])

        return cutting.shards(self._strategy, self._strategy.run(on_replica))[0]

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[pruning.Snapshot]:
        """A batch that ends in an error or an interrupt leaves nothing for the next one."""
        memories = pruning.Snapshot(self._memories)
        try:
            yield memories
        except BaseException:
            memories.restore()
            held_moments.forget(self._kept.layers, self._strategy)
            for sums in self._kept.sums.values():
                sums.clear()
            raise
        finally:
            self._first_pass.forget()

    @contextlib.contextmanager
    def _watching(self, function: Any) -> Iterator[None]:
        """Surrounds the very first piece, and warns of what splitting does to a user's own step."""
        if self._kind != "train" or _compat.has_keras_training(self._model._syncbn_base):
            yield
            return
        snapshot, is_traced = pruning.Snapshot(), hasattr(function, "graph")
        with contextlib.nullcontext() if is_traced else snapshot.of_all_that_are_used():
            yield
        for sums in self._kept.sums.values():
            sums.due(1)
        operations = function.graph.get_operations() if is_traced else []
        self.assigned = (
            pruning.written_by(function, operations) if is_traced else snapshot.changed()
        )
        optimizers = [each.optimizer for each in self._kept.sums]
        pieces.warn_of_own_step(self._model, optimizers, self.assigned)

    def _joined_logs(self, cut: cutting.Cut, of_pieces: list[Nest]) -> Nest:
        def joined(is_running: bool, values: tuple[Any, ...]) -> Any:
            last = values[-1]
            if (
                is_running
                or not isinstance(last, tf.Tensor)
                or last.shape.rank
                or not last.dtype.is_floating
            ):
                return last
            shares = np.divide(cut.rows, max(1, sum(cut.rows)))
            return tf.reduce_sum(tf.stack(values) * tf.constant(shares, last.dtype))

        each = zip(self._is_running, zip(*map(tf.nest.flatten, of_pieces)))
        return tf.nest.pack_sequence_as(of_pieces[-1], list(itertools.starmap(joined, each)))

    def _joined_predictions(self, cut: cutting.Cut, of_pieces: list[Nest]) -> Nest:
        by_replica = list(zip(*(cutting.shards(self._strategy, each) for each in of_pieces)))

        def join(replica: int) -> Nest:
            # A piece without rows may have any shape.
            own = by_replica[replica]
            return results.concatenated(
                list(itertools.compress(own, cut.own_rows[replica])) or own[:1]
            )

        with _compat.scope_of(self._strategy):
            return results.predictions(self._strategy, cutting.on_each_device(self._strategy, join))
