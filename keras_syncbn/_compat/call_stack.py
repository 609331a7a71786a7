"""Reads the call stack, for the two facts that Keras and TensorFlow tell in no other way."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import tensorflow as tf

from keras_syncbn._compat.selection import KERAS_3, keras

_OPTIMIZERS = keras.optimizers.Optimizer, *(() if KERAS_3 else [keras.optimizers.legacy.Optimizer])


def calling_optimizers() -> Iterator[Any]:
    """Yields the optimizers whose methods have led to this call, the innermost first.

    An optimizer knows its variables and its inner optimizer, but neither is told who uses it.
    """
    return (frame.f_locals["self"] for frame in _methods_of(_OPTIMIZERS))


def gradient_sources() -> list[object] | None:
    """Returns what the tape that is calling a gradient function was asked to differentiate by.

    A tape calls every gradient function on the way, whether its result is asked for or not.
    """
    frames = (f for f in _methods_of(tf.GradientTape) if f.f_code.co_name == "gradient")
    return next((tf.nest.flatten(frame.f_locals["sources"]) for frame in frames), None)


def _methods_of(kind: type | tuple[type, ...]) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if "self" in frame.f_code.co_varnames and isinstance(frame.f_locals.get("self"), kind):
            yield frame
