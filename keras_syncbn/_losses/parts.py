"""Takes one replica's part of a loss, from its own rows or from those of all replicas."""

import functools
import weakref
from typing import NamedTuple

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step, _warnings
from keras_syncbn._compat import one_device, tf_internals
from keras_syncbn._layer.gradients import with_gradient
from keras_syncbn._losses import across_pieces, imagined_replicas, stacked_views, trial
from keras_syncbn._losses.calls import Loss, LossCall, Result, name_of
from keras_syncbn._losses.gathering import Gathering
from keras_syncbn._sizes import Size

_warned: weakref.WeakSet[Loss] = weakref.WeakSet()

_PAIRED_ROWS = (
    "one of its arguments pairs each row with each, and so lacks the pairs across replicas or "
    "pieces. Give the loss the rows' own vectors, and compare them inside it"
)
_OWN_COUNT = (
    "it reads the number of one replica's rows, which the step has computed. Take "
    "`tf.shape(x)[0]` of an argument inside the loss"
)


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
    if result.needs_all_rows and is_split():
        return of_all_rows(call)
    return Part(across_pieces.corrected(call, result), False)


def is_split() -> bool:
    """Whether the calling code has only some of the batch's rows."""
    replicas = max(_collectives.replica_count(), imagined_replicas.count())
    return replicas > 1 or _step.current().piece is not None


def of_all_rows(call: LossCall, rows: tf.Tensor | None = None, way_out: str = "") -> Part:
    """Gathers the arguments, which must have `rows`. Errors end with the `way_out`.

    A loss that is not reduced returns the replica's own rows, as if it had seen no others.
    """
    refuse = functools.partial(refusal, call, way_out)
    if is_split():
        if _is_shared(call):
            return Part(call.run_as_on_one_device(), True)
        if any(map(_compat.row_axes.pairs_rows, tf.nest.flatten(call.arguments))):
            raise ValueError(refuse(_PAIRED_ROWS))
        if rows is None:
            call = stacked_views.in_order(call, refuse)
    if piece := _step.current().piece:
        take = functools.partial(_equal_part, way_out)
        return Part(across_pieces.stand_in(piece, call, take, refuse, rows is not None), True)
    if _collectives.replica_count() == 1:
        return Part(imagined_replicas.run_on_all_rows(call), True)
    if not tf.executing_eagerly() and trial.of(call).reads_own_count:
        raise ValueError(refuse(_OWN_COUNT))
    gathering = Gathering(call.arguments, refuse, rows)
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


def _is_shared(call: LossCall) -> bool:
    """Whether each replica and piece has all that the loss reads, as with a layer's prototypes."""
    if _step.current().size is None or _compat.graphs.may_have_rows(call.arguments):
        return False
    return not trial.of(call).other_tensor


def _equal_part(way_out: str, call: LossCall) -> Result:
    whole, replicas = of_all_rows(call, way_out=way_out).result, _collectives.replica_count()
    terms = [term and [*term, tf.constant(1 / replicas)] for term in whole.terms]
    return whole._replace(value=whole.value / replicas, terms=terms)


def as_written(call: LossCall) -> Part:
    """Takes a compiled loss that knows of the replicas, on all of each replica's own rows."""
    replicas = _collectives.replica_count()
    if piece := _step.current().piece:
        refuse = functools.partial(refusal, call, "")
        return Part(across_pieces.stand_in(piece, call, _written_part, refuse, True), True)
    # Its mean is one replica's part already, so a later division must leave it as it is.
    result = call.run()
    factor = replicas if call.averages and not _compat.losses.is_divided_later(call.loss) else 1
    return Part(result._replace(value=result.value * factor), has_all_rows=False)


def _written_part(call: LossCall) -> Result:
    result = as_written(call).result
    if not call.averages:
        return result
    if (share := Size(call.arguments.y_pred, has_memory=False).share_of_batch()) is None:
        return result
    return result._replace(value=weighted(result.value, share / _collectives.replica_count()))


def refusal(call: LossCall, way_out: str, cause: str) -> str:
    name = name_of(call.loss)
    return f"The loss '{name}' cannot be taken on all the batch's rows: {cause}.{way_out}"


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


def _is_in_split_step() -> bool:
    step = _step.current()
    return step.piece is not None or (step.size is not None and step.size.share is not None)


_compat.losses.spare_empty_masks(_is_in_split_step)
