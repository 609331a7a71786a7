"""Reports the whole batch's loss where a step logs or tracks one replica's part of it.

A step must get the part, because the optimizer sums the replicas' gradients of whatever it makes
of that. So each part is marked, and so are sums and multiples of parts.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _step
from keras_syncbn._compat import Nest, keras, tf_internals
from keras_syncbn._patching import wrap_for_good

# For each op that keeps a part a part, this says which of its inputs are the terms.
_TERMS = (
    dict.fromkeys(["Add", "AddN", "AddV2", "Pack", "Sub"], slice(None))
    | dict.fromkeys(["Cast", "CheckNumerics", "EnsureShape", "Identity", "Neg"], slice(1))
    | dict.fromkeys(["ExpandDims", "Mean", "Reshape", "Squeeze", "StopGradient", "Sum"], slice(1))
    | dict.fromkeys(["Select", "SelectV2"], slice(1, None))
)


class _Mark(NamedTuple):
    """The whole value is the sum over the replicas of the tensor, times `share` over `divisor`."""

    share: tf.Tensor | None
    divisor: int = 1
    # The loss sums over its rows. Divided by the replica's own rows, it is no longer a part.
    is_sum: bool = False


def as_part(tensor: tf.Tensor, share: tf.Tensor | None = None, is_sum: bool = False) -> tf.Tensor:
    """Marks a tensor whose sum over the replicas, each times its `share`, is the whole loss."""
    if _collectives.replica_count() > 1 and tensor.shape.rank == 0:
        context = tf.distribute.get_replica_context()
        if not hasattr(context, "_syncbn_follows_parts"):
            context._syncbn_follows_parts = True
            tf_internals.watch_ops_of_thread(_pass_mark_on)
        tensor._syncbn_part = _Mark(share, is_sum=is_sum)
    return tensor


def whole(value: Nest) -> Nest:
    """Returns the whole loss for a part, and anything else as it is."""
    mark = _mark_of(value)
    if mark is None or _collectives.replica_count() == 1 or not _collectives.can_communicate():
        return value
    own = tf.cast(tf.stop_gradient(value), tf.float64)
    if mark.share is not None:
        own = tf.math.multiply_no_nan(own, tf.cast(mark.share, tf.float64))
    return tf.cast(_collectives.sum_on_host(own) / mark.divisor, value.dtype)


def _mark_of(value: object) -> _Mark | None:
    return getattr(value, "_syncbn_part", None)


def _pass_mark_on(kind: str, inputs: Sequence[Any], outputs: Sequence[tf.Tensor]) -> None:
    if kind in _TERMS:
        terms = tf.nest.flatten(inputs[_TERMS[kind]])
        # Python's `sum` begins with a 0.
        marks = [_mark_of(term) for term in terms if _mark_of(term) or not _is_constant(term, 0)]
        found = list(filter(None, marks))
        if found and len(found) == len(marks) and all(m.share is found[0].share for m in found):
            # Beside a plain part, a factor equal to the number of replicas is just a weight.
            outputs[0]._syncbn_part = min(found, key=lambda mark: mark.divisor)
    elif kind in ("Mul", "RealDiv"):
        part, factor = inputs if kind == "RealDiv" or _mark_of(inputs[0]) else inputs[::-1]
        if (mark := _mark_of(part)) and not _mark_of(factor) and outputs[0].shape == part.shape:
            if mark.is_sum and _may_be_own_rows(factor):
                return
            # A step that multiplies by the number of replicas means to undo the division.
            replicas = _collectives.replica_count()
            undoes = kind == "Mul" and mark.divisor == 1 and _is_constant(factor, replicas)
            outputs[0]._syncbn_part = mark._replace(divisor=replicas) if undoes else mark


def _may_be_own_rows(factor: Any) -> bool:
    rows = _step.current().known_rows
    return tf.get_static_value(factor) is None or (rows is not None and _is_constant(factor, rows))


def _is_constant(value: Any, number: int) -> bool:
    if tf.is_tensor(value) and value.shape.rank != 0:
        return False
    known = tf.get_static_value(value)
    return known is not None and np.array_equal(known, number)


def _tracking(
    update: Callable[..., Any], metric: Any, values: Nest, sample_weight: Nest = None
) -> Any:
    """Gives a `Mean` the whole of a part, and leaves out the NaN of a replica without rows."""
    size = _step.current().size if _collectives.replica_count() > 1 else None
    values = tf.nest.map_structure(whole, values) if size else whole(values)
    is_number = (
        isinstance(values, tf.Tensor) and values.shape.rank == 0 and values.dtype.is_floating
    )
    if is_number and sample_weight is None:
        # A batch counts once, and its pieces and replicas by their rows.
        sample_weight = piece.share if (piece := _step.current().piece) else None
        if size and _collectives.can_communicate():
            sample_weight = size.share_of_batch() * (1.0 if piece is None else piece.share)
    if size and is_number and _collectives.can_communicate():
        counts = (size.rows > 0) | ~tf.math.is_nan(values)
        weight = tf.cast(1 if sample_weight is None else sample_weight, tf.float64)
        values, sample_weight = tf.where(counts, values, 0), tf.where(counts, weight, 0)
    return update(metric, values, sample_weight)


wrap_for_good(keras.metrics.Mean, "update_state", tf_internals.unconverted(_tracking))
