"""Gives each replica random numbers of its own for its rows. Keras 3 gives all of them the same."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_syncbn._compat import selection
from keras_syncbn._patching import wrap_for_good

_FUNCTIONS = "beta binomial categorical dropout gamma normal randint truncated_normal uniform"
# The seeds of two replicas are this far apart, so that neither meets that of another layer.
_STRIDE = 1_000_003


def draw_apart(replica_for: Callable[[object], int]) -> None:
    """From now on, `replica_for` is given the first axis of each draw, and says whose it is.

    That axis is None if it is sure to be the rows. Replica 0 draws what Keras would.
    """

    def draw(
        signature: inspect.Signature, function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        bound = signature.bind(*args, **kwargs)
        shape = bound.arguments.get("shape", bound.arguments.get("noise_shape"))
        is_scalar = shape is not None and not (
            shape.shape[0] if tf.is_tensor(shape) else len(shape)
        )
        if not is_scalar and (replica := replica_for(None if shape is None else shape[0])):
            bound.arguments["seed"] = _Shifted(bound.arguments.get("seed"), replica)
        return function(*bound.args, **bound.kwargs)

    module = selection.internal("backend.tensorflow.random")
    for name in _FUNCTIONS.split():
        signature = inspect.signature(getattr(module, name))
        wrap_for_good(module, name, functools.partial(draw, signature))


class _Shifted(keras.random.SeedGenerator):
    """Draws from another seed, and shifts the result. It has no state of its own."""

    def __init__(self, seed: object, replica: int) -> None:
        self.seed, self.replica = seed, replica

    def next(self, ordered: bool = True) -> tf.Tensor:
        drawn = selection.internal("random.seed_generator").draw_seed(self.seed)
        return drawn + tf.constant([self.replica * _STRIDE, 0], drawn.dtype)
