"""Keeps an experiment from changing what the rest of the process draws and names."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import stateful_random_ops

from keras_syncbn._patching import patched


@contextlib.contextmanager
def own_random_numbers(seed: int) -> Iterator[None]:
    """Within this, Python, NumPy and TensorFlow draw from this seed. Afterwards they go on."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        # `tf.random.set_seed` would also restart the random ops of the user's traced functions.
        stack.enter_context(patched(context.context(), "_seed", lambda _: seed))
        stack.callback(setattr, context.context(), "_rng", getattr(context.context(), "_rng", None))
        context.context()._rng = random.Random(seed)
        generator = tf.random.Generator.from_seed(seed)
        stack.enter_context(patched(stateful_random_ops, "global_generator", lambda _: generator))
        yield


@contextlib.contextmanager
def without_tensor_float_32() -> Iterator[None]:
    """Within this, a GPU keeps all the digits of float32. By default it keeps three."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)
