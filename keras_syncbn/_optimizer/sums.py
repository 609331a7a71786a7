"""The sums of one update, to which each of its micro-batches adds."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import Variable
from keras_syncbn._optimizer.tally import Tally
from keras_syncbn._sizes import Weight
from keras_syncbn._statistics import ownership
from keras_syncbn._statistics.joined_layers import JoinedLayers
from keras_syncbn._statistics.moments import work_dtype


class MicroBatch(NamedTuple):
    """One replica's part of a micro-batch."""

    gradients: _compat.Pairs  # of the weights, some of which may have None
    sums: tf.Tensor | None  # the layers' moments, as `Moments.to_sums` gives them
    weight: Weight | None = None  # None means 1


class Sums:
    """Holds what an unfinished update has had so far, in these variables and in this order.

    These are the same on every replica:
        pending, touched: What `Tally` describes.
        origin: For each channel, the point that `sums` are taken about.

    These are shares, of which each replica has its own. Only their sum has a meaning, so a file
    holds the sum and can be restored on any number of replicas:
        sums: `Moments.to_sums` for all channels, in float64.
        gradient_i: The weighted sum of a weight's gradients, in float32 at least. For a variable
            marked `overwrite_with_gradient` it is their maximum, as in Keras, and no share.

    An update returns all but `origin` to zero.
    """

    def __init__(self, variables: Sequence[Variable], new: Callable[..., tf.Variable]) -> None:
        """`new` makes each variable, and takes the arguments of `SavedState.new`."""
        self.weights = [v for v in variables if not ownership.is_statistic(v)]
        self.layers = JoinedLayers(ownership.owners(variables))
        self.strategy = _compat.strategy_of(_compat.layers.raw(variables[0]))
        raws = [_compat.layers.raw(weight) for weight in self.weights]
        parts = _compat.with_components
        self._places = {id(part): place for place, raw in enumerate(raws) for part in parts(raw)}
        self._known = {id(part) for v in variables for part in parts(_compat.layers.raw(v))}
        self._overwritten = list(map(_compat.optimizers.is_overwritten, self.weights))
        self._sparse: set[int] = set()

        channels = sum(self.layers.channels.sizes)
        with tf.init_scope(), _compat.scope_of(self.strategy):
            # This is the number of micro-batches in an update. It is a variable so that a traced
            # step follows a new value, and only the optimizer's config saves it.
            self.steps = tf.Variable(1, trainable=False, dtype=tf.int64, name="accumulation_steps")
            self.pending = new("pending", (), tf.int64)
            self.tally = Tally(new("touched", (len(raws),), tf.float32), self.pending)
            self.origin = new("origin", (channels,), tf.float64)
            self.moments = new("sums", (3, channels), tf.float64, additive=True)
            self.gradients = [
                new(f"gradient_{place}", raw.shape, work_dtype(raw.dtype), additive=not overwritten)
                for place, (raw, overwritten) in enumerate(zip(raws, self._overwritten))
            ]

    def is_empty(self) -> bool:
        return not int(_compat.components(self.pending)[0].numpy())

    def places(self, variables: Iterable[Variable]) -> list[int]:
        """Returns where these weights are in `weights`."""
        return [self._places[id(_compat.layers.raw(variable))] for variable in variables]

    def knows(self, variable: Variable) -> bool:
        return id(_compat.layers.raw(variable)) in self._known

    def check_known(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            if not self.knows(variable):
                raise ValueError(
                    f"This optimizer accumulates for the variables that it was built on, and "
                    f"'{variable.name}' is not among them. Build it on all of them, or make a "
                    "new optimizer after thawing or converting layers."
                )

    def add(self, batch: MicroBatch, gradient_share: float, sums_share: float) -> None:
        """Takes these shares of one micro-batch. Each replica calls it."""
        count, factor = 1.0, gradient_share
        if batch.weight is not None:
            count = batch.weight.count
            factor *= tf.where(self.tally.counts_equally(), 1.0, batch.weight.factor)
        present = [(g, v) for g, v in batch.gradients if g is not None]
        places = self.places(v for _, v in present)
        for (gradient, _), place in zip(present, places):
            self._add_gradient(place, gradient, factor, batch.weight)
        if batch.sums is not None:
            self.moments.assign_add(batch.sums * sums_share, read_value=False)
        self.tally.add(places, count)

    def _add_gradient(
        self, place: int, gradient: tf.Tensor, factor: tf.Tensor, weight: Weight | None
    ) -> None:
        held, sparse = self.gradients[place], isinstance(gradient, tf.IndexedSlices)
        values = tf.cast(gradient.values if sparse else gradient, held.dtype)
        if self._overwritten[place]:
            held.assign(tf.maximum(held, values), read_value=False)
            return
        if weight is not None:
            # A micro-batch that is masked throughout has no weight, and may have a NaN loss.
            if weight.keeps_empty:
                values = tf.where((weight.count > 0) | tf.math.is_finite(values), values, 0)
            values = tf.math.multiply_no_nan(values, tf.cast(factor, held.dtype))
        elif factor != 1:
            values *= factor
        if sparse:
            self._sparse.add(place)
            # A per-replica variable has no `scatter_add`.
            tf.raw_ops.ResourceScatterAdd(
                resource=held.handle, indices=gradient.indices, updates=values
            )
        else:
            held.assign_add(values, read_value=False)

    def totals(
        self, places: Sequence[int], mean: bool, equal_shares: bool
    ) -> tuple[dict[int, Any], tf.Tensor | None]:
        """Returns the whole update's gradients by place, and its `sums`.

        `equal_shares` says that all replicas hold the same, so that they need not communicate.
        """

        def pool(shares: list[tf.Tensor | None]) -> list[Any]:
            if not equal_shares:
                return _collectives.sum_all(shares)
            replicas = _collectives.replica_count()
            return [None if share is None else share * replicas for share in shares]

        return self._read(places, mean, pool)

    def own_means(self, places: Sequence[int]) -> tuple[dict[int, Any], tf.Tensor | None]:
        """Returns the calling replica's shares of what `totals` returns for a mean."""
        return self._read(places, True, list)

    def _read(
        self, places: Sequence[int], mean: bool, pool: Callable[[list[Any]], list[Any]]
    ) -> tuple[dict[int, Any], tf.Tensor | None]:
        summed = [place for place in places if not self._overwritten[place]]
        shares = [tf.convert_to_tensor(self.gradients[place]) for place in summed]
        shares.append(tf.convert_to_tensor(self.moments) if self.layers.layers else None)
        *totals, sums = pool(shares)
        if mean:
            weight = self.tally.total_weight()
            totals = [tf.math.divide_no_nan(t, tf.cast(weight, t.dtype)) for t in totals]
        found = {place: self.gradients[place] for place in places} | dict(zip(summed, totals))
        return {place: self._as_gradient(place, total) for place, total in found.items()}, sums

    def _as_gradient(self, place: int, total: tf.Tensor) -> tf.Tensor | tf.IndexedSlices:
        """Gives a total the form of its micro-batches, as lazy optimizers skip unseen rows."""
        total = tf.cast(tf.convert_to_tensor(total), _compat.layers.raw(self.weights[place]).dtype)
        if place not in self._sparse or _compat.tf_internals.in_xla():
            return total
        seen = tf.reduce_any(tf.not_equal(total, 0), list(range(1, total.shape.rank)))
        rows = tf.where(seen)[:, 0]
        return tf.IndexedSlices(tf.gather(total, rows), rows, tf.shape(total, tf.int64))

    def reset(self, places: Iterable[int]) -> None:
        if self.layers.layers:
            self.origin.assign(self.layers.joined("moving_mean"), read_value=False)
        gradients = (self.gradients[place] for place in places)
        for variable in (self.pending, self.tally.entries, self.moments, *gradients):
            variable.assign(tf.zeros(variable.shape, variable.dtype), read_value=False)
