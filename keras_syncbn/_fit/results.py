"""Joins what the replicas have returned for the pieces of a batch."""

from collections.abc import Sequence

import tensorflow as tf

from keras_syncbn import _compat, _replicas
from keras_syncbn._compat import Model, Nest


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
    # The model's metrics have seen every replica and every piece already.
    metrics = model.get_metrics_result()
    if isinstance(last, dict) and set(last) == set(metrics):
        return metrics
    means = _mean_by_rows(strategy, of_pieces, pieces)
    # A metric's value after an earlier piece is only part of the way, and must not enter a mean.
    has_metrics = len(pieces) > 1 and isinstance(last, dict) and set(last) > set(metrics)
    return means | metrics if has_metrics else means


def _mean_by_rows(
    strategy: tf.distribute.Strategy, of_pieces: Sequence[Nest], pieces: Sequence[Nest]
) -> Nest:
    def weigh(logs: Nest, data: Nest) -> list[tf.Tensor]:
        rows = _compat.tensors.rows_of_batch(data)
        values = [tf.cast(value, tf.float32) for value in tf.nest.flatten(logs)]
        return [rows, *(tf.math.multiply_no_nan(value, rows) for value in values)]

    weighted = [strategy.run(weigh, arguments) for arguments in zip(of_pieces, pieces)]
    rows, *sums = (
        tf.add_n([strategy.reduce("SUM", term, None) for term in terms]) for terms in zip(*weighted)
    )
    return tf.nest.pack_sequence_as(of_pieces[0], [total / rows for total in sums])


@tf.autograph.experimental.do_not_convert
def with_any_rows(structure: Nest) -> Nest:
    """Returns the shapes of these tensors, with the length of the first axis left open."""

    def opened(shape: tf.TensorShape) -> tf.TensorShape:
        return tf.TensorShape([None]).concatenate(shape[1:]) if shape.rank else shape

    return tf.nest.map_structure(
        lambda part: opened(tf.type_spec_from_value(part).shape), structure
    )
