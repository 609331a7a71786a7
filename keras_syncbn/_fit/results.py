"""Joins what the replicas have returned for the pieces of a batch."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from keras_syncbn import _compat, _replicas
from keras_syncbn._compat import Model, Nest
from keras_syncbn._fit import whole_metrics


def predictions(strategy: tf.distribute.Strategy, of_pieces: Sequence[Nest]) -> Nest:
    """Returns the predictions for all rows, piece by piece and replica by replica."""
    gather = _compat.models.reduce_per_replica
    return concatenated([gather(piece, strategy, "concat") for piece in of_pieces])


def concatenated(parts: Sequence[Nest]) -> Nest:
    if len(parts) == 1:
        return parts[0]
    return tf.nest.map_structure(lambda *each: _compat.models.concat(list(each)), *parts)


def logs(model: Model, of_pieces: Sequence[Nest], pieces: Sequence[Nest]) -> Nest:
    """Returns the logs of the whole batch."""
    strategy, last = model.distribute_strategy, of_pieces[-1]
    if _replicas.is_default(strategy) and len(pieces) == 1:
        return last
    if (reduction := _compat.models.reduction_of_logs(model)) and len(pieces) == 1:
        return _compat.models.reduce_per_replica(last, strategy, reduction)
    joined = tf.nest.map_structure(_RowMeans(strategy, pieces).of, *of_pieces)
    if isinstance(last, dict) and (len(pieces) > 1 or whole_metrics.were_read_in_part(model)):
        # What a metric says part of the way must not enter a mean. It has seen all rows by now.
        joined |= {name: all_ for name, all_ in model.get_metrics_result().items() if name in last}
    return joined


class _RowMeans:
    """Averages logged values over the replicas and the pieces, by their numbers of rows."""

    def __init__(self, strategy: tf.distribute.Strategy, pieces: Sequence[Nest]) -> None:
        self._strategy, self._pieces = strategy, pieces

    def of(self, *in_pieces: Nest) -> tf.Tensor:
        """Returns the mean of one value, or the value itself if it is the whole batch's already."""
        latest = self._strategy.experimental_local_results(in_pieces[-1])[0]
        return latest if whole_metrics.is_whole(latest) else self._sum(in_pieces) / self._rows

    @functools.cached_property
    def _rows(self) -> tf.Tensor:
        return self._sum([1.0] * len(self._pieces))

    def _sum(self, in_pieces: Sequence[Nest]) -> tf.Tensor:
        def weigh(value: tf.Tensor, data: Nest) -> tf.Tensor:
            rows = _compat.tensors.rows_of_batch(data)
            return tf.math.multiply_no_nan(tf.cast(value, tf.float32), rows)

        weighted = (self._strategy.run(weigh, each) for each in zip(in_pieces, self._pieces))
        return tf.add_n([self._strategy.reduce("SUM", each, None) for each in weighted])


@tf.autograph.experimental.do_not_convert
def with_any_rows(structure: Nest) -> Nest:
    """Returns the shapes of these tensors, with the length of the first axis left open."""

    def opened(shape: tf.TensorShape) -> tf.TensorShape:
        return tf.TensorShape([None]).concatenate(shape[1:]) if shape.rank else shape

    return tf.nest.map_structure(
        lambda part: opened(tf.type_spec_from_value(part).shape), structure
    )
