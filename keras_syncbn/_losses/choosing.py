"""Chooses whether a loss in a wrapped model's step gets all replicas' rows, or just its own.

Keras's own losses are known by their functions. Any other is traced in a graph that never runs, to
see whether it communicates or asks for the number of replicas.
"""

import enum

import tensorflow as tf

from keras_syncbn import _collectives, _step
from keras_syncbn._compat import Model
from keras_syncbn._losses import known, parts, trial
from keras_syncbn._losses.calls import LossCall
from keras_syncbn._losses.parts import Part
from keras_syncbn._sizes import Size

_SPLITS = "_syncbn_loss_splits"
_WAY_OUT = (
    " If the loss treats each row alone, or is meant for each replica's own rows, say so with "
    "`prepare(model, loss_splits=True)`. Keras's `Dice` and its like must then be called from a "
    "function of your own."
)


class Way(enum.Enum):
    OWN_ROWS = enum.auto()
    ALL_ROWS = enum.auto()
    # The loss knows of the replicas, and its author has seen to them.
    AS_IT_IS = enum.auto()


def loss_splits(model: Model | None) -> bool:
    return getattr(model, _SPLITS, False)


def set_loss_splits(model: Model, splits: bool) -> None:
    if splits:
        vars(model)[_SPLITS] = True
    else:
        vars(model).pop(_SPLITS, None)


def way_of(call: LossCall, is_compiled: bool) -> Way:
    """Chooses for one call, which is a compiled loss's or one that the step makes itself.

    The latter may have any rows, such as real and generated ones. So it is gathered only where the
    replicas' values could not be put together.
    """
    alone = known.treats_rows_alone(call)
    if alone is False:
        parts.warn_if_accumulated(call.loss)
    if alone or not parts.is_split():
        return Way.OWN_ROWS
    seen = trial.of(call)
    if seen.holds_whole_batch_loss:
        return Way.ALL_ROWS
    if seen.knows_replicas and _collectives.replica_count() > 1:
        return Way.AS_IT_IS
    may_mix = (is_compiled or seen.is_reduced) and not loss_splits(_step.current().model)
    return Way.ALL_ROWS if alone is False or may_mix else Way.OWN_ROWS


def take(call: LossCall, way: Way, size: Size) -> Part:
    """Returns the replica's part of a loss that is not left as it is."""
    if way is Way.OWN_ROWS:
        return parts.of_own_rows(call)
    if (seen := trial.of(call)).holds_whole_batch_loss:
        return parts.of_all_rows(call)
    if seen.other_rows:
        cause = f"it reads the tensor '{seen.other_rows}', which is not among its arguments"
        raise ValueError(parts.refusal(call, _WAY_OUT, cause))
    try:
        return parts.of_all_rows(call, size.rows_of_batch, _WAY_OUT)
    except (TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
        if not seen.has_finished or _WAY_OUT in str(error):
            raise
        cause = f"it takes one replica's, but on all of them it raises {error!r}"
        raise ValueError(parts.refusal(call, _WAY_OUT, cause)) from error
