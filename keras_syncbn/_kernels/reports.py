"""The forms in which the forward kernel reports a call's moments for the moving statistics.

`of_all` asks for the moments of all replicas, where the kernel has them, and not only its own.
"""

from typing import NamedTuple

import tensorflow as tf

from keras_syncbn._statistics import payload
from keras_syncbn._statistics.channels import Channels
from keras_syncbn._statistics.moments import Moments
from keras_syncbn._statistics.rules import Rule, Settings


class AsPayload(NamedTuple):
    """Reports the stacked rows of the pseudo-gradients."""

    moving_mean: tf.Tensor
    with_remainders: bool
    of_all: bool

    def __call__(self, moments: Moments) -> tf.Tensor:
        return payload.encode(moments, self.moving_mean, self.with_remainders)


class AsStatistics(NamedTuple):
    """Reports the stacked new values of the statistics."""

    rule: Rule
    settings: Settings
    old: tuple[tf.Tensor, ...]
    of_all: bool = True

    def __call__(self, moments: Moments) -> tf.Tensor:
        old = tf.stack(self.old)
        channels = Channels((old.shape[1],))
        new = self.rule.update(tf.cast(old, tf.float64), moments, self.settings, channels)
        return tf.cast(new, old.dtype)


class AsMoments(NamedTuple):
    """Reports the stacked moments themselves."""

    of_all: bool = False

    def __call__(self, moments: Moments) -> tf.Tensor:
        return tf.stack(moments)


Report = AsPayload | AsStatistics | AsMoments
