"""All that a call computes between two collectives, each piece to be run as one launch.

Every mode goes the same way: sums, then a source of moments, then the affine map, then
perhaps an activation. On a CPU a launch costs as much as a pass over 200,000 values, so a layer
makes two. It makes one more if it fuses, and two more if it communicates.
"""

from typing import NamedTuple, Protocol, TypeAlias

import tensorflow as tf

from keras_syncbn._kernels import passes, sources
from keras_syncbn._kernels.coefficients import Renorm, Scaling, StackedScaling
from keras_syncbn._kernels.passes import SumMethod
from keras_syncbn._kernels.reports import Report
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


class Affine(NamedTuple):
    """How a call maps its input to its output."""

    scaling: Scaling | StackedScaling
    gamma: tf.Tensor
    beta: tf.Tensor


class Activation(Protocol):
    """Maps each value on its own. It is hashable, as it is a constant of a trace."""

    def __call__(self, values: tf.Tensor) -> tf.Tensor: ...

    def gradient(self, values: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor: ...


class Tail(NamedTuple):
    """What is fused behind a call: activation(output + residual)."""

    activation: Activation
    residual: tf.Tensor | None


class ThroughTail(NamedTuple):
    """Stands for the gradient of a call's output, where that of its tail's result is known."""

    dz: tf.Tensor
    affine: Affine
    tail: Tail


Upstream: TypeAlias = tf.Tensor | ThroughTail


class Kept(NamedTuple):
    """What the backward pass keeps of a call, besides its input and gamma."""

    mask: tf.Tensor | None
    scaling: Scaling | StackedScaling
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
    method: SumMethod,
    x: tf.Tensor,
    mask: tf.Tensor | None,
    by: Normalizer,
    with_output: bool,
    report: Report,
) -> tuple[tf.Tensor | None, Scaling | StackedScaling, tf.Tensor]:
    """Returns the output if it is wanted now, how it is scaled, and the report of the moments."""
    if by.group is None:
        sums = passes.moment_sums(method, x, mask)
        estimate, parts = sources.own(sums), sums.moments()
    else:
        estimate, parts = by.group.estimate(), by.group.moments(report.of_all)
    if by.memory is not None:
        estimate = sources.with_memory(estimate, by.memory)
    scaling = Scaling.of(estimate, by.epsilon, by.renorm, remembers=by.memory is not None)
    y = _outputs(x, scaling, by.gamma, by.beta) if with_output else None
    return y, scaling.stack() if method.xla or method.stacks else scaling, report(parts.merged())


def outputs(method: SumMethod, x: tf.Tensor, affine: Affine, tail: Tail | None) -> tf.Tensor:
    """Returns the call's output, or the result of its tail."""
    y = _before_activation(x, affine, tail)
    return y if tail is None else tail.activation(y)


def output_gradient(method: SumMethod, x: tf.Tensor, upstream: Upstream) -> tf.Tensor:
    """Returns dy. The activation's input is computed again, which saves keeping it."""
    if not isinstance(upstream, ThroughTail):
        return upstream
    dz, affine, tail = upstream
    return tail.activation.gradient(_before_activation(x, affine, tail), dz)


def gradient_sums(method: SumMethod, x: tf.Tensor, upstream: Upstream, kept: Kept) -> tf.Tensor:
    """Returns this replica's stacked `GradientSums`."""
    dy = output_gradient(method, x, upstream)
    return tf.stack(_own_sums(method, x, dy, kept.mask, kept.scaling.unstack()))


def backward(
    method: SumMethod,
    x: tf.Tensor,
    upstream: Upstream,
    gamma: tf.Tensor,
    kept: Kept,
    units: GradientUnits,
    exchanged: tuple[tf.Tensor, tf.Tensor] | None = None,
) -> Gradients:
    """A call in a group passes its own `gradient_sums` and the group's total as `exchanged`."""
    dy, scaling = output_gradient(method, x, upstream), kept.scaling.unstack()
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


def _outputs(x: tf.Tensor, scaling: Scaling, gamma: tf.Tensor, beta: tf.Tensor) -> tf.Tensor:
    return passes.outputs(x, scaling.center, *scaling.forward(gamma, beta))


def _before_activation(x: tf.Tensor, affine: Affine, tail: Tail | None) -> tf.Tensor:
    y = _outputs(x, affine.scaling.unstack(), affine.gamma, affine.beta)
    return y if tail is None or tail.residual is None else y + tail.residual


def _own_sums(
    method: SumMethod, x: tf.Tensor, dy: tf.Tensor, mask: tf.Tensor | None, scaling: Scaling
) -> GradientSums:
    return scaling.normalized_sums(*passes.gradient_sums(method, x, dy, scaling.center, mask))
