"""Takes one replica's part of a loss, from its own rows or from those of all replicas."""

import functools
import weakref
from typing import NamedTuple

import tensorflow as tf

from keras_syncbn import _collectives, _step, _warnings
from keras_syncbn._compat import one_device, tf_internals
from keras_syncbn._layer.gradients import with_gradient
from keras_syncbn._losses.calls import Loss, LossCall, Result, name_of
from keras_syncbn._losses.gathering import Gathering
from keras_syncbn._sizes import Size

_warned: weakref.WeakSet[Loss] = weakref.WeakSet()


class Part(NamedTuple):
    """The loss as one device would compute it, from the rows that this replica has seen."""

    result: Result
    has_all_rows: bool

    @property
    def value(self) -> tf.Tensor:
        return self.result.value


def of_own_rows(call: LossCall) -> Part:
    """Gathers after all if the loss turns out to hold a `WholeBatchLoss`."""
    result = call.run_as_on_one_device()
    is_split = _collectives.replica_count() > 1
    return of_all_rows(call) if result.needs_all_rows and is_split else Part(result, False)


def of_all_rows(call: LossCall, rows: tf.Tensor | None = None, way_out: str = "") -> Part:
    """Gathers the arguments, which must have `rows`. Errors end with the `way_out`.

    A loss that is not reduced returns the replica's own rows, as if it had seen no others.
    """
    if _collectives.replica_count() == 1:
        return Part(call.run_as_on_one_device(), True)
    gathering = Gathering(call.arguments, functools.partial(refusal, call, way_out), rows)
    with one_device.counting_once():
        result = call.on(gathering.whole).run_as_on_one_device()
    value = result.value
    if result.rank and result.shape[0]:
        value = gathering.unless_for_one_replica(value, result.shape[0])
    if result.rank is not None and result.rank < gathering.masked_axes > 1:
        # The loss has mixed the positions, so it would take the padding for data.
        value = gathering.unless_padded(value)
    if value.shape.rank and call.loss.reduction in ("none", None):
        return Part(result._replace(value=gathering.own_rows(value)), False)
    return Part(result._replace(value=value), True)


def refusal(call: LossCall, way_out: str, cause: str) -> str:
    return (
        f"The loss '{name_of(call.loss)}' cannot be taken on all replicas' rows: {cause}.{way_out}"
    )


def as_term_of_total(call: LossCall, part: Part, size: Size) -> tf.Tensor:
    """Notes what a loss divides by. Returns a value whose mean by rows is the whole batch's."""
    wanted: tf.Tensor | float | None = float(_collectives.replica_count())
    if call.averages:
        first, *others = (size.note_mean(term, part.has_all_rows) for term in part.result.terms)
        wanted = size.share if others else first
    else:
        size.note_sum()
    value = part.value
    # Where every replica has the whole loss, any shares that add up will do.
    if size.share is not None and not part.has_all_rows:
        value = zero_without_rows(value, size.share)
        if wanted is not size.share:
            value = weighted(value, tf.math.divide_no_nan(wanted, size.share))
    size.values.append(value)
    return value


def zero_without_rows(loss: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    """Returns 0 for a replica that has no rows, whose mean is NaN."""
    return tf.where(share > 0, loss, tf.zeros_like(loss))


def weighted(loss: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    return tf.math.multiply_no_nan(loss, tf.cast(factor, loss.dtype))


def scale_gradient(loss: tf.Tensor, factor: tf.Tensor | float) -> tf.Tensor:
    return with_gradient(loss, [loss], lambda dy: dy * tf.cast(factor, dy.dtype))


def summed_over_replicas(part: tf.Tensor) -> tf.Tensor:
    """Returns the value of all replicas' parts together, with the gradient of this one."""
    whole = _collectives.sum_on_host(tf.cast(tf.stop_gradient(part), tf.float64))
    whole = tf.ensure_shape(tf.cast(whole, part.dtype), part.shape)
    return with_gradient(whole, [part], lambda dy: dy)


def warn_if_accumulated(loss: Loss) -> None:
    """Has an optimizer that accumulates say that this loss, which mixes rows, is then another."""
    if not tf_internals.tape_is_recording():
        return
    graph = weakref.ref(tf_internals.enclosing_function())

    def warn() -> None:
        # An optimizer in another graph belongs to another step.
        if loss not in _warned and graph() is tf_internals.enclosing_function():
            _warned.add(loss)
            _warnings.warn(
                f"The loss '{name_of(loss)}' mixes the rows of a batch, but "
                "`gradient_accumulation_steps` joins separate batches, so it is taken on each of "
                "them alone. For the whole batch's loss, stop accumulating, and make the batch "
                "fit with `prepare(model, recompute=True)` or `micro_batch_size`."
            )

    _step.current().warn_if_accumulated = warn
