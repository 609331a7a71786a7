"""All that a call computes between two collectives, each piece to be run as one launch.

Every mode goes the same way: sums, then a source of moments, then the affine map. On a CPU a
launch costs as much as a pass over 200,000 values, so a layer makes two, or four if it
communicates.
"""

from typing import NamedTuple

import tensorflow as tf

from keras_syncbn._layer import passes, sources
from keras_syncbn._layer.coefficients import Renorm, Scaling, StackedScaling
from keras_syncbn._layer.passes import SumMethod
from keras_syncbn._layer.reports import Report
from keras_syncbn._statistics.memory import GradientUnits
from keras_syncbn._statistics.payload import GradientSums


class Normalizer(NamedTuple):
    """What normalizes a call, besides its own input."""

    epsilon: float
    gamma: tf.Tensor
    beta: tf.Tensor
    group: sources.Group | None = None
    memory: tf.Tensor | None = None
    renorm: Renorm | None = None


class Kept(NamedTuple):
    """What the backward pass keeps of a call, besides its input and gamma."""

    mask: tf.Tensor | None
    scaling: StackedScaling
    memory: tf.Tensor | None


class Gradients(NamedTuple):
    x: tf.Tensor
    gamma: tf.Tensor
    beta: tf.Tensor
    # Only a call with a memory reports the stacked `GradientSums` of all replicas.
    sums: tf.Tensor | None = None


def moments(method: SumMethod, x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Returns the stacked moments of the input."""
    return tf.stack(passes.moment_sums(method, x, mask).moments().merged())


def packed_sums(method: SumMethod, x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Returns this replica's part of a `Group`."""
    return sources.pack(passes.moment_sums(method, x, mask))


def forward(
    method: SumMethod, x: tf.Tensor, mask: tf.Tensor | None, by: Normalizer, report: Report
) -> tuple[tf.Tensor, StackedScaling, tf.Tensor]:
    """Returns the output, how it was scaled, and the report of the moments."""
    if by.group is None:
        sums = passes.moment_sums(method, x, mask)
        estimate, parts = sources.own(sums), sums.moments()
    else:
        estimate, parts = by.group.estimate(), by.group.moments(report.of_all)
    if by.memory is not None:
        estimate = sources.with_memory(estimate, by.memory)
    scaling = Scaling.of(estimate, by.epsilon, by.renorm, remembers=by.memory is not None)
    y = passes.outputs(x, scaling.center, *scaling.forward(by.gamma, by.beta))
    return y, scaling.stack(), report(parts.merged())


def gradient_sums(method: SumMethod, x: tf.Tensor, dy: tf.Tensor, kept: Kept) -> tf.Tensor:
    """Returns this replica's stacked `GradientSums`."""
    return tf.stack(_own_sums(method, x, dy, kept.mask, kept.scaling.unstack()))


def backward(
    method: SumMethod,
    x: tf.Tensor,
    dy: tf.Tensor,
    gamma: tf.Tensor,
    kept: Kept,
    units: GradientUnits,
    exchanged: tuple[tf.Tensor, tf.Tensor] | None = None,
) -> Gradients:
    """A call in a group passes its own `gradient_sums` and the group's total as `exchanged`."""
    scaling = kept.scaling.unstack()
    if exchanged is None:
        own = pooled = _own_sums(method, x, dy, kept.mask, scaling)
    else:
        own, pooled = (GradientSums(*tf.unstack(sums)) for sums in exchanged)
    return gradients_from_sums(x, dy, gamma, kept, units, scaling, own, pooled)


def gradients_from_sums(
    x: tf.Tensor,
    dy: tf.Tensor,
    gamma: tf.Tensor,
    kept: Kept,
    units: GradientUnits,
    scaling: Scaling,
    own: GradientSums,
    pooled: GradientSums,
) -> Gradients:
    line = scaling.backward(gamma, pooled, kept.memory, units)
    dx = passes.input_gradient(x, dy, scaling.center, *line, kept.mask)
    sums = None if kept.memory is None else tf.reshape(tf.stack(pooled), [len(pooled), -1])
    dgamma, dbeta = scaling.parameter_gradients(own, gamma.dtype)
    return Gradients(dx, dgamma, dbeta, sums)


def _own_sums(
    method: SumMethod, x: tf.Tensor, dy: tf.Tensor, mask: tf.Tensor | None, scaling: Scaling
) -> GradientSums:
    return scaling.normalized_sums(*passes.gradient_sums(method, x, dy, scaling.center, mask))
