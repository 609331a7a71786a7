"""Update rules: how pooled moments move a layer's statistics.

A rule names the variables that it keeps and computes their new values. It works per channel, so
the optimizer applies it to many layers at once, and a layer with `updates="call"` to itself.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_syncbn._statistics.channels import Channels
from keras_syncbn._statistics.moments import Moments


class Settings(NamedTuple):
    """What rules need from a layer. Each is a number, or an array over the channels."""

    momentum: Any
    renorm_momentum: Any
    epsilon: Any
    unbiased: Any
    largest: Any  # the largest value that the statistics' type can hold

    @classmethod
    def of(cls, layer: Any) -> "Settings":
        return cls(
            float(layer.momentum),
            float(getattr(layer, "renorm_momentum", 0)),
            float(layer.epsilon),
            getattr(layer, "unbiased", False),
            float(tf.as_dtype(layer.moving_mean.dtype).max),
        )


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


def _blend(old: tf.Tensor, new: tf.Tensor, momentum: Any) -> tf.Tensor:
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


def rule_of(layer: Any) -> Rule:
    """Returns the rule of a layer, stock or not, or of its options."""
    return RENORMALIZATION if getattr(layer, "renorm", False) else MOVING_AVERAGE
