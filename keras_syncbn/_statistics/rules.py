"""Update rules: how pooled moments move a layer's statistics.

A rule names the variables that it keeps and computes their new values. It works per channel, so
the optimizer applies it to many layers at once, and a layer with `updates="call"` to itself.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_syncbn._compat import Layer, Variable
from keras_syncbn._statistics.channels import Channels
from keras_syncbn._statistics.moments import Moments


class Settings(NamedTuple):
    """What rules need from a layer. Each is a number, or an array over the channels."""

    # The momenta are tensors, so that a new value or a variable needs no new trace of a kernel.
    momentum: tf.Tensor
    renorm_momentum: tf.Tensor
    epsilon: Any
    unbiased: Any
    largest: Any  # the largest value that the statistics' type can hold

    @classmethod
    def of(cls, layer: Layer) -> "Settings":
        largest = float(tf.as_dtype(layer.moving_mean.dtype).max)
        return cls(
            layer.momentum, layer.renorm_momentum, float(layer.epsilon), layer.unbiased, largest
        )


def as_momenta(values: Sequence[float | Variable]) -> tf.Tensor:
    """Stacks numbers and variables in float64."""
    if all(isinstance(value, numbers.Real) for value in values):
        return tf.constant(values, tf.float64)
    return tf.stack(
        [tf.cast(tf.convert_to_tensor(v, dtype_hint=tf.float64), tf.float64) for v in values]
    )


def warmed_up(momentum: tf.Tensor, finished_updates: tf.Tensor) -> tf.Tensor:
    """Lowers a momentum so that the statistics follow about the last tenth of the run."""
    updates = tf.cast(finished_updates, tf.float64)
    return tf.minimum(momentum, updates / (updates + 9))


class Rule(NamedTuple):
    """`step` takes the batch's mean and variance, the settings and the old values by name."""

    names: tuple[str, ...]  # in the order of the stock layer's weights
    step: Callable[..., list[tf.Tensor]]

    def update(
        self, old: tf.Tensor, pooled: Moments, settings: Settings, channels: Channels
    ) -> tf.Tensor:
        """Returns the new stacked values. A layer without finite moments keeps the old ones."""
        mean, variance = pooled.mean, pooled.variance(settings.unbiased)
        finite = (tf.abs(mean) <= settings.largest) & (variance <= settings.largest)
        new = self.step(mean, variance, settings, *tf.unstack(old))
        return tf.where(channels.all_in_layer(finite & (pooled.count > 0)), tf.stack(new), old)


def _blend(old: tf.Tensor, new: tf.Tensor, momentum: tf.Tensor) -> tf.Tensor:
    return old * momentum + new * (1 - momentum)


def _moving_average(
    mean: tf.Tensor,
    variance: tf.Tensor,
    settings: Settings,
    moving_mean: tf.Tensor,
    moving_variance: tf.Tensor,
) -> list[tf.Tensor]:
    momentum = settings.momentum
    return [_blend(moving_mean, mean, momentum), _blend(moving_variance, variance, momentum)]


def _renormalization(
    mean: tf.Tensor,
    variance: tf.Tensor,
    settings: Settings,
    moving_mean: tf.Tensor,
    moving_variance: tf.Tensor,
    moving_stddev: tf.Tensor,
    renorm_mean: tf.Tensor,
    renorm_stddev: tf.Tensor,
) -> list[tf.Tensor]:
    """Averages standard deviations, as Keras does, and derives the variance from them."""
    stddev = tf.sqrt(variance + settings.epsilon)
    moving_stddev = _blend(moving_stddev, stddev, settings.momentum)
    return [
        _blend(moving_mean, mean, settings.momentum),
        tf.nn.relu(tf.square(moving_stddev) - settings.epsilon),
        moving_stddev,
        _blend(renorm_mean, mean, settings.renorm_momentum),
        _blend(renorm_stddev, stddev, settings.renorm_momentum),
    ]


MOVING_AVERAGE = Rule(("moving_mean", "moving_variance"), _moving_average)
RENORMALIZATION = Rule(
    (*MOVING_AVERAGE.names, "moving_stddev", "renorm_mean", "renorm_stddev"), _renormalization
)


def rule_of(layer: Layer) -> Rule:
    """Returns the rule of a layer, stock or not, or of its options."""
    return RENORMALIZATION if getattr(layer, "renorm", False) else MOVING_AVERAGE
