"""What an optimizer holds between the micro-batches of one update."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _carrier, _compat
from keras_syncbn._moments import work_dtype
from keras_syncbn._optimizer import statistics


class Accumulator:
    """The state of an unfinished update. It is saved with the optimizer, in this order.

    The same on every replica:
        pending: The number of micro-batches held.
        touched: For each weight, whether one of them had a gradient for it.
        origin: For each channel, the point that `sums` are taken about.

    Shares, of which each replica has its own. Only their sum has a meaning, so a file holds the
    sum and can be restored on any number of replicas:
        sums: `Moments.to_sums` for all channels, in float64.
        gradients: One for each weight, in float32 at least.

    An update returns all but `origin` to zero.
    """

    def __init__(self, optimizer: Any, variables: Sequence[Any]) -> None:
        self.weights = [v for v in variables if not _carrier.is_statistic(v)]
        for weight in filter(_compat.optimizers.passes_through, self.weights):
            raise ValueError(
                f"`gradient_accumulation_steps` cannot accumulate '{weight.name}', which is "
                "marked `overwrite_with_gradient`. Train this model without accumulation."
            )
        self.table = statistics.Table(statistics.owners(variables))
        self.strategy = _compat.strategy_of(_compat.layers.raw(variables[0]))
        raws = [_compat.layers.raw(weight) for weight in self.weights]
        self._places = {
            id(part): place
            for place, raw in enumerate(raws)
            for part in (raw, *_compat.components(raw))
        }
        self._sparse: set[int] = set()

        def add(name: str, shape: Any, dtype: tf.DType, additive: bool = False) -> tf.Variable:
            name = f"accumulation_{name}"
            return _compat.optimizers.add_state(optimizer, name, shape, dtype, additive)

        with tf.init_scope(), _compat.scope_of(self.strategy):
            self.pending = add("pending", (), tf.int64)
            self.touched = add("touched", (len(raws),), tf.float32)
            self.origin = add("origin", (self.table.channels,), tf.float64)
            self.sums = add("sums", (3, self.table.channels), tf.float64, additive=True)
            self.gradients = [
                add(f"gradient_{place}", raw.shape, work_dtype(raw.dtype), additive=True)
                for place, raw in enumerate(raws)
            ]

    def places(self, variables: Iterable[Any]) -> list[int]:
        """Where these weights are in `weights`."""
        return [self._places[id(_compat.layers.raw(variable))] for variable in variables]

    def check_known(self, variables: Iterable[Any]) -> None:
        layers = set(self.table.layers)
        for variable in variables:
            known = id(_compat.layers.raw(variable)) in self._places
            if not known and _compat.owner_of(variable) not in layers:
                raise ValueError(
                    f"This optimizer accumulates for the variables that it was built on, and "
                    f"'{variable.name}' is not among them. Build it on all of them, or make a "
                    "new optimizer after thawing layers."
                )

    def add(self, pairs: _compat.Pairs, sums: tf.Tensor | None, share: float) -> None:
        """Takes one micro-batch, and `share` of each gradient. Called by each replica."""
        touched = np.zeros(len(self.weights), np.float32)
        for (gradient, _), place in zip(pairs, self.places(v for _, v in pairs)):
            held, sparse = self.gradients[place], isinstance(gradient, tf.IndexedSlices)
            values = tf.cast(gradient.values if sparse else gradient, held.dtype)
            values = values if share == 1 else values * share
            if sparse:
                self._sparse.add(place)
                # A per-replica variable has no `scatter_add`.
                tf.raw_ops.ResourceScatterAdd(
                    resource=held.handle, indices=gradient.indices, updates=values
                )
            else:
                held.assign_add(values, read_value=False)
            touched[place] = 1
        if sums is not None:
            self.sums.assign_add(sums, read_value=False)
        self.touched.assign(tf.maximum(self.touched, touched), read_value=False)
        self.pending.assign_add(1, read_value=False)

    def as_gradient(self, place: int, total: tf.Tensor) -> tf.Tensor | tf.IndexedSlices:
        """A total in the form that its micro-batches had: lazy optimizers skip unseen rows."""
        total = tf.cast(total, _compat.layers.raw(self.weights[place]).dtype)
        if place not in self._sparse or _compat.in_xla():
            return total
        seen = tf.reduce_any(tf.not_equal(total, 0), list(range(1, total.shape.rank)))
        rows = tf.where(seen)[:, 0]
        return tf.IndexedSlices(tf.gather(total, rows), rows, tf.shape(total, tf.int64))

    def reset(self, places: Iterable[int]) -> None:
        for variable in (
            self.pending,
            self.touched,
            self.sums,
            *(self.gradients[p] for p in places),
        ):
            variable.assign(tf.zeros(variable.shape, variable.dtype), read_value=False)
