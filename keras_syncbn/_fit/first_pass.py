"""Collects what the losses need from all the pieces of a batch, before any of them trains.

A traced piece is pruned to the ops behind its records. For a loss that mixes rows that is the
forward pass, and for a masked one only the masks. An eager piece is run whole. Whatever either has
written to variables is taken back, so the second pass draws the same numbers and counts rows once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat, _replicas, _rows, _step
from keras_syncbn._compat import Model, Nest, pruning, tf_internals
from keras_syncbn._fit import cutting
from keras_syncbn._fit.driver import traced

_WAY_OUT = (
    "With `micro_batch_size`, a loss that needs the whole batch takes two passes over it, which "
    "must draw the same numbers. Draw them from a `keras.random.SeedGenerator` or a "
    "`tf.random.Generator`, or in the data. Keras 2's own layers do so after "
    "`keras.backend.experimental.enable_tf_random_generator()`. If the loss treats each row alone, "
    "pass `loss_splits=True`."
)
_OTHER_LOSSES = "With `micro_batch_size`, the step must call the same losses for every piece."
# The passes may round differently, by up to this part of the values.
_MOST_ROUNDING = 0.02


class FirstPass:
    """Serves one driver, for as long as its traces last."""

    def __init__(self, model: Model, kept: _step.Kept, is_compiled: bool) -> None:
        self._strategy, self._needs = model.distribute_strategy, kept.needs
        self._is_compiled = is_compiled
        self._pruned: dict[Any, pruning.Pruned] = {}
        self.retrace_loss(model)
        self._answers: list[list[Nest]] = []
        # These are the first piece's records, until the second pass has been seen to repeat them.
        self._unchecked: Nest = None
        self._has_checked = False

    def retrace_loss(self, model: Model) -> None:
        """Has the next batch trace the loss for its exact shapes, as a first batch does."""
        self._solve = traced(model, self._solve_on_all)

    def run(self, cut: cutting.Cut, piece: Callable[[int], tuple[Any, tuple[Nest, ...]]]) -> None:
        """`piece` returns the function that runs a piece, and its arguments."""
        snapshot, records = pruning.Snapshot(), []
        try:
            for number in range(cut.count):
                function, arguments = piece(number)
                records.append(self._records_of(function, arguments, snapshot))
                if not self._needs:
                    return
        finally:
            snapshot.restore()
        self._unchecked = None if self._has_checked else records[0]
        by_replica = list(zip(*(cutting.shards(self._strategy, each) for each in records)))
        del records

        def join(replica: int) -> list[Nest]:
            if any(len(each) != len(self._needs) for each in by_replica[replica]):
                raise ValueError(_OTHER_LOSSES)
            return [
                need.join(replica, list(each), cut.own_rows[replica])
                for need, each in zip(self._needs, zip(*by_replica[replica]))
            ]

        joined = cutting.on_each_device(self._strategy, join)
        by_replica.clear()
        self._answers = list(cutting.shards(self._strategy, self._solver_for(function)(joined)))

    def tell(self, number: int) -> None:
        """Readies the second pass over one piece."""
        for replica, answers in enumerate(self._answers):
            for need, answer in zip(self._needs, answers):
                need.tell(replica, answer, number)

    def check_repeated(self, records: Nest) -> None:
        """Is given the records of each piece in the second pass."""
        if self._needs and not self._answers:
            raise ValueError(_OTHER_LOSSES)
        if self._unchecked is None:
            return
        first, self._unchecked = self._unchecked, None
        pairs = zip(*map(_tensors_in, (first, records)))
        differs = not all(_is_repeated(*pair) for pair in pairs)
        if _collectives.on_any_worker(self._strategy, differs):
            raise ValueError(
                "A loss gets other arguments when its piece is run again. The step draws random "
                f"numbers that cannot be repeated, or one loss depends on another. {_WAY_OUT}"
            )
        self._has_checked = True

    def forget(self) -> None:
        self._answers = []
        for need in self._needs:
            need.told.forget()

    def _records_of(
        self, function: Any, arguments: tuple[Nest, ...], snapshot: pruning.Snapshot
    ) -> Nest:
        if not hasattr(function, "graph"):
            with snapshot.of_all_that_are_used():
                return function(*arguments)[1]
        if not self._needs:
            return []
        if function not in self._pruned:
            unknown = [handle for need in self._needs for handle in need.told.handles()]
            pruned = pruning.Pruned(
                function, function.structured_outputs[1], unknown, self._is_compiled
            )
            if pruned.random_op:
                raise ValueError(
                    f"The random op {pruned.random_op} comes before the loss. {_WAY_OUT}"
                )
            self._pruned[function] = pruned
        for handle in self._pruned[function].written:
            snapshot.add(handle)
        return self._pruned[function](*arguments)

    def _solver_for(self, function: Any) -> Callable[[Nest], Nest]:
        """Workers must trace at the same time, so one trace serves any numbers of rows."""
        if _replicas.is_default(self._strategy) or not hasattr(function, "graph"):
            return self._solve
        spec = tf_internals.specs_of(function.structured_outputs[1])
        return self._solve.get_concrete_function(_rows.with_any_rows(spec))

    @tf.autograph.experimental.do_not_convert
    def _solve_on_all(self, joined: Nest) -> Nest:
        @tf.autograph.experimental.do_not_convert
        def solve(records: list[Nest]) -> list[Nest]:
            # A loss's name may begin with an underscore, but an outermost scope's may not.
            with _compat.models.autograph_as_in_fit(), tf.name_scope("whole_batch"):
                return [need.solve(record) for need, record in zip(self._needs, records)]

        return self._strategy.run(solve, (joined,))


def _tensors_in(records: Nest) -> list[tf.Tensor]:
    flat = tf.nest.flatten(records, expand_composites=True)
    return [part for part in flat if isinstance(part, tf.Tensor) and part.dtype != tf.string]


def _is_repeated(first: tf.Tensor, second: tf.Tensor) -> bool:
    if first.shape != second.shape:
        return False
    one, other = (
        np.nan_to_num(each.numpy().astype(float), posinf=0, neginf=0) for each in (first, second)
    )
    return bool(np.linalg.norm(one - other) <= _MOST_ROUNDING * np.linalg.norm(one))
