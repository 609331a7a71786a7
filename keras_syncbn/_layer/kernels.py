"""All that a call computes between two collectives, each piece to be run as one launch.

On a CPU a launch costs as much as a pass over 200,000 values, so a layer makes two, or four if it
is synchronized.
"""

import tensorflow as tf

from keras_syncbn._layer import coefficients, sweeps
from keras_syncbn._layer.coefficients import Pooling, Scaling
from keras_syncbn._layer.sweeps import Engine
from keras_syncbn._moments import Moments

# The output, the stacked scaling, and the pseudo-gradients. Each result costs XLA a program.
Forward = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


def moments(engine: Engine, x: tf.Tensor, mask: tf.Tensor | None) -> Moments:
    return coefficients.moments(sweeps.moment_sums(engine, x, mask))


def forward(
    engine: Engine,
    x: tf.Tensor,
    mask: tf.Tensor | None,
    epsilon: float,
    gamma: tf.Tensor,
    beta: tf.Tensor,
    moving_mean: tf.Tensor,
) -> Forward:
    sums = sweeps.moment_sums(engine, x, mask)
    scaling = coefficients.local(sums, epsilon)
    return _finish(x, scaling, coefficients.moments(sums), gamma, beta, moving_mean)


def packed_sums(engine: Engine, x: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return coefficients.pack(sweeps.moment_sums(engine, x, mask))


def synchronized_forward(
    _: Engine,
    x: tf.Tensor,
    gathered: tf.Tensor,
    replica: tf.Tensor,
    pooling: Pooling,
    epsilon: float,
    *weights: tf.Tensor,
) -> Forward:
    """`gathered` has every replica's `packed_sums`. The weights are those of `forward`."""
    return _finish(x, *coefficients.synchronized(gathered, replica, pooling, epsilon), *weights)


def backward(
    engine: Engine,
    x: tf.Tensor,
    dy: tf.Tensor,
    mask: tf.Tensor | None,
    gamma: tf.Tensor,
    stacked: tf.Tensor,
) -> tuple[tf.Tensor, ...]:
    """The gradients of x, gamma and beta."""
    scaling = Scaling.unstack(stacked)
    sums = sweeps.gradient_sums(engine, x, dy, scaling.center, mask)
    return _gradients(x, dy, mask, gamma, scaling, sums, sums)


def gradient_sums(
    engine: Engine, x: tf.Tensor, dy: tf.Tensor, mask: tf.Tensor | None, stacked: tf.Tensor
) -> tf.Tensor:
    return tf.stack(sweeps.gradient_sums(engine, x, dy, Scaling.unstack(stacked).center, mask))


def synchronized_backward(
    _: Engine,
    x: tf.Tensor,
    dy: tf.Tensor,
    mask: tf.Tensor | None,
    gamma: tf.Tensor,
    own: tf.Tensor,
    pooled: tf.Tensor,
    stacked: tf.Tensor,
) -> tuple[tf.Tensor, ...]:
    """`backward`, from the replica's own `gradient_sums` and their total over its group."""
    scaling = Scaling.unstack(stacked)
    return _gradients(x, dy, mask, gamma, scaling, tf.unstack(own), tf.unstack(pooled))


def _finish(
    x: tf.Tensor,
    scaling: Scaling,
    own: Moments,
    gamma: tf.Tensor,
    beta: tf.Tensor,
    moving_mean: tf.Tensor,
) -> Forward:
    y = sweeps.outputs(x, scaling.center, *coefficients.forward(scaling, gamma, beta))
    return y, scaling.stack(), coefficients.pseudo_gradients(own, moving_mean)


def _gradients(
    x: tf.Tensor,
    dy: tf.Tensor,
    mask: tf.Tensor | None,
    gamma: tf.Tensor,
    scaling: Scaling,
    own: tuple[tf.Tensor, tf.Tensor],
    pooled: tuple[tf.Tensor, tf.Tensor],
) -> tuple[tf.Tensor, ...]:
    line = coefficients.backward(scaling, gamma, *pooled)
    dx = sweeps.input_gradient(x, dy, scaling.center, *line, mask)
    return dx, *coefficients.parameter_gradients(scaling, gamma.dtype, *own)
