"""Joins what the replicas have returned."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from keras_syncbn import _compat, _replicas
from keras_syncbn._compat import Model, Nest
from keras_syncbn._fit import whole_metrics


def predictions(strategy: tf.distribute.Strategy, returned: Nest) -> Nest:
    """Returns the predictions for all rows, replica by replica."""
    return _compat.models.reduce_per_replica(returned, strategy, "concat")


def concatenated(parts: Sequence[Nest]) -> Nest:
    if len(parts) == 1:
        return parts[0]
    return tf.nest.map_structure(lambda *each: _compat.models.concat(list(each)), *parts)


def logs(model: Model, returned: Nest, data: Nest) -> Nest:
    """Returns the logs for all replicas' rows of this data."""
    strategy = model.distribute_strategy
    if _replicas.is_default(strategy):
        return returned
    if reduction := _compat.models.reduction_of_logs(model):
        return _compat.models.reduce_per_replica(returned, strategy, reduction)
    joined = tf.nest.map_structure(_RowMeans(strategy, data).of, returned)
    if isinstance(returned, dict) and whole_metrics.were_read_in_part(model):
        joined |= {n: whole for n, whole in model.get_metrics_result().items() if n in returned}
    return joined


class _RowMeans:
    """Averages logged values over the replicas, by their numbers of rows."""

    def __init__(self, strategy: tf.distribute.Strategy, data: Nest) -> None:
        self._strategy, self._data = strategy, data

    def of(self, values: Nest) -> tf.Tensor:
        """Returns the mean of one value, or the value itself if it is the whole batch's already."""
        first = self._strategy.experimental_local_results(values)[0]
        return first if whole_metrics.is_whole(first) else self._sum(values) / self._rows

    @functools.cached_property
    def _rows(self) -> tf.Tensor:
        return self._sum(1.0)

    def _sum(self, values: Nest) -> tf.Tensor:
        def weigh(value: tf.Tensor, data: Nest) -> tf.Tensor:
            rows = _compat.tensors.rows_of_batch(data)
            return tf.math.multiply_no_nan(tf.cast(value, tf.float32), rows)

        return self._strategy.reduce("SUM", self._strategy.run(weigh, (values, self._data)), None)


@tf.autograph.experimental.do_not_convert
def with_any_rows(structure: Nest) -> Nest:
    """Returns the shapes of these tensors, with the length of the first axis left open."""

    def opened(shape: tf.TensorShape) -> tf.TensorShape:
        return tf.TensorShape([None]).concatenate(shape[1:]) if shape.rank else shape

    return tf.nest.map_structure(
        lambda part: opened(tf.type_spec_from_value(part).shape), structure
    )
