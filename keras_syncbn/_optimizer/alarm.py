"""Reports what a graph learns only as it runs, such as that pseudo-gradients were spoiled."""

import tensorflow as tf

from keras_syncbn import _compat, _warnings
from keras_syncbn._statistics.payload import Decoded

_ALTERED = (
    "The gradients of a BatchNormReplica's statistics were changed by more than a common factor, "
    "for example by noise, centralization or their sign. They carry batch moments, which are now "
    "lost, so the statistics stay as they were. Change only the gradients of variables for which "
    '`keras_syncbn.is_statistic` is False, or give the layers `updates="call"`.'
)
_UNEQUAL_TERMS = (
    "The loss has several terms, whose counts of rows or of unmasked positions vary in different "
    "ways between the accumulated batches. Their one gradient cannot be weighted rightly for all "
    "of them, so the update is not quite that of the whole batch. For that, stop accumulating, and "
    "make the batch fit with `prepare(model, recompute=True)` or with `micro_batch_size`, which "
    "knows the counts beforehand."
)


class Alarm:
    """Raises an error at once where it can. XLA cannot assert, and no graph can warn.

    What is found there is kept in a variable for `report`.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        with tf.init_scope(), _compat.scope_of(strategy):
            self._altered = tf.Variable(0.0, trainable=False, name="altered_pseudo_gradients")
            self._unequal = tf.Variable(0.0, trainable=False, name="unequal_terms")
        self._compiled = self._has_terms = self._has_warned = False

    def note_unequal_terms(self, are_unequal: tf.Tensor) -> None:
        self._has_terms = True
        _set(self._unequal, are_unequal)

    def check_intact(self, decoded: Decoded) -> list[tf.Operation]:
        """Returns the ops that must precede any change of the weights."""
        intact = tf.reduce_all(decoded.intact)
        if _compat.tf_internals.in_xla():
            self._compiled = True
            _set(self._altered, ~intact)
        elif not tf.executing_eagerly():
            return [assert_on_host(intact, _ALTERED)]
        elif not intact:
            raise ValueError(_ALTERED)
        return []

    def report(self) -> None:
        """Reports what the steps have found since the last call."""
        if self._has_terms and not self._has_warned and _take(self._unequal):
            self._has_warned = True
            _warnings.warn(_UNEQUAL_TERMS)
        if self._compiled and _take(self._altered):
            raise ValueError(_ALTERED)


def assert_on_host(condition: tf.Tensor, *message: object) -> tf.Operation:
    """A GPU cannot hold a string."""
    with tf.device("CPU:0"):
        return tf.raw_ops.Assert(condition=condition, data=list(message))


def _set(flag: tf.Variable, condition: tf.Tensor) -> None:
    flag.assign(tf.where(condition, 1.0, flag), read_value=False)


def _take(flag: tf.Variable) -> bool:
    """Clears a flag, and returns whether any replica had set it."""
    raised = [copy for copy in _compat.components(flag) if copy.numpy()]
    for copy in raised:
        copy.assign(0.0)
    return bool(raised)
