"""Reports pseudo-gradients that were spoiled on their way, which a graph learns only as it runs."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from keras_syncbn import _compat, _replicas
from keras_syncbn._optimizer.pseudo_gradients import Received
from keras_syncbn._statistics import delivery, ownership
from keras_syncbn._statistics.ownership import Owner
from keras_syncbn._statistics.payload import Decoded, is_untouched

_ALTERED = (
    "The gradients of a BatchNormReplica's statistics were changed by more than a common factor, "
    "for example by noise, centralization or their sign. They carry batch moments, which are now "
    "lost, so the statistics stay as they were. Change only the gradients of variables for which "
    '`keras_syncbn.is_statistic` is False, or give the layers `updates="call"`.'
)
_ZEROED = (
    "the gradients of their statistics arrived as zeros (a cast to float16 or a threshold does "
    "that, unless it skips the variables for which `keras_syncbn.is_statistic` is True)"
)


class Alarm:
    """Altered pseudo-gradients are an error. Zeros get a warning, since a user may mean them.

    XLA can neither assert nor print, so there the faults are kept in variables for `report`.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        with tf.init_scope(), _compat.scope_of(strategy):
            self._altered = tf.Variable(0.0, trainable=False, name="altered_pseudo_gradients")
            self._zeroed = tf.Variable(0.0, trainable=False, name="zeroed_pseudo_gradients")
        self._watched: Sequence[Owner] = ()
        self._compiled = False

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

    def check_not_zeroed(
        self, decoded: Decoded, received: Mapping[Owner, Received], pairs: _compat.Pairs
    ) -> None:
        """Warns if all the payloads are zero, though their layers' parameters train.

        A branch that was not taken or a step that was skipped has zeros for the parameters too.
        """
        if any(is_untouched(each.carrier) for each in received.values()):
            return
        layers = [layer for layer in received if layer.delivery.last_call_trained]
        gradients = [
            tf.cast(gradient, tf.float32)
            for gradient, variable in pairs
            if gradient is not None and ownership.layer_of_parameter(variable) in layers
        ]
        if not gradients or _replicas.local_replica():
            return
        trained = tf.reduce_any(tf.not_equal(tf.concat(gradients, 0), 0))
        zeroed = trained & tf.reduce_all(tf.equal(decoded.factor, 0))
        if _compat.tf_internals.in_xla():
            self._watched = layers
            _set(self._zeroed, zeroed)
        elif not tf.executing_eagerly():
            _print_once(zeroed, f"SyncBNWarning: {delivery.stale_message(layers, _ZEROED)}")
        elif zeroed:
            delivery.warn_of_stale(layers, _ZEROED)

    def report(self) -> None:
        """Reports what the steps under XLA have found since the last call."""
        if self._compiled and _take(self._zeroed):
            delivery.warn_of_stale(self._watched, _ZEROED)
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


def _print_once(condition: tf.Tensor, message: str) -> None:
    """A call back into Python could warn properly, but a graph that holds one cannot be saved."""
    with tf.device("CPU:0"):
        tf.cond(
            condition,
            lambda: tf.raw_ops.Print(input=condition, data=[], message=message, first_n=1),
            lambda: condition,
        )
