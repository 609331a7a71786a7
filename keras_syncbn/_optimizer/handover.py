"""Carries an unfinished update over when a model is converted or its optimizer is wrapped."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._optimizer.sums import Sums


def from_sums(new: Sums, old: Sums) -> None:
    """Gives the new sums what the old ones hold, for the weights and layers that both have."""
    places, channels = old.places(new.weights), new.layers.places_in(old.layers)

    def by_channel(value: np.ndarray) -> np.ndarray:
        # A layer that is new here takes the zeros at the end.
        return np.pad(value, [(0, 0)] * (value.ndim - 1) + [(0, 1)])[..., channels]

    for gradient, place in zip(new.gradients, places):
        _copy(gradient, old.gradients[place])
    _copy(new.pending, old.pending)
    _copy(new.tally.entries, old.tally.entries, lambda value: value[places])
    _copy(new.origin, old.origin, by_channel)
    _copy(new.moments, old.moments, by_channel)


def from_stock(new: Sums, pending: int, held: _compat.Pairs) -> None:
    """Gives the sums just the gradients that Keras's own accumulation held."""
    with tf.init_scope(), _compat.scope_of(new.strategy):
        for (total, _), place in zip(held, new.places(v for _, v in held)):
            new.gradients[place].assign(tf.cast(total, new.gradients[place].dtype))
        new.moments.assign(tf.zeros(new.moments.shape, new.moments.dtype))
        new.tally.start_with(pending)


def _copy(
    target: tf.Variable, source: tf.Variable, arrange: Callable[[np.ndarray], np.ndarray] = np.array
) -> None:
    """Gives each replica's copy of a variable the values of its copy of another."""
    for mine, theirs in zip(_compat.components(target), _compat.components(source)):
        mine.assign(arrange(theirs.numpy()))
