"""Joins the replicas' rows of one tensor, differentiably, however many each of them has."""

import functools

import tensorflow as tf

from keras_syncbn import _collectives, _step
from keras_syncbn._layer.gradients import with_gradient

_NEEDS_OWN_CALLS = "_syncbn_joins_rows_over_workers"


def joined(own: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Returns all replicas' rows, given how many each has. The other axes must agree."""
    if _collectives.is_one_worker():
        return _concatenated(own, rows)
    if model := _step.current().model:
        vars(model)[_NEEDS_OWN_CALLS] = True
    place = _collectives.replica_id()
    around = [[tf.reduce_sum(rows[:place]), tf.reduce_sum(rows[place + 1 :])]]
    paddings = tf.concat([around, tf.zeros((tf.rank(own) - 1, 2), tf.int32)], 0)
    return _collectives.sum_all([tf.pad(own, paddings)])[0]


def needs_a_call_for_each_batch(model: object) -> bool:
    """Whether a step has joined rows in a collective, whose shape must not change within a call."""
    return _NEEDS_OWN_CALLS in vars(model)


def _concatenated(own: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    whole = _collectives.on_each_device(lambda parts, _: tf.concat(parts, 0), tf.stop_gradient(own))
    return with_gradient(whole, [own], functools.partial(_own_part_of_sum, rows=rows))


def _own_part_of_sum(whole: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """This and `_concatenated` are each other's gradients."""
    whole, devices = tf.convert_to_tensor(whole), _collectives.replica_count()
    parts = tf.split(tf.stop_gradient(whole), rows, num=devices)
    own = _collectives.on_each_device(
        lambda every, place: tf.add_n([each[place] for each in every]), parts
    )
    return with_gradient(own, [whole], lambda dy: _concatenated(tf.convert_to_tensor(dy), rows))
