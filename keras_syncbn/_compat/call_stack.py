"""Reads the call stack, for the few facts that Keras and TensorFlow tell in no other way."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import tensorflow as tf


def frames() -> Iterator[FrameType]:
    """Yields the frame of the caller, then that of its caller, and so on."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def calling_instance(kind: type | tuple[type, ...], method: str | None = None) -> Any:
    """Returns the innermost object of this kind that has a method on the stack, or None."""
    return next((frame.f_locals["self"] for frame in _methods_of(kind, method)), None)


def gradient_sources() -> list[object] | None:
    """Returns what the tape that is calling a gradient function was asked to differentiate by."""
    asked = (frame.f_locals["sources"] for frame in _methods_of(tf.GradientTape, "gradient"))
    return next(map(tf.nest.flatten, asked), None)


def _methods_of(kind: type | tuple[type, ...], name: str | None) -> Iterator[FrameType]:
    named = (frame for frame in frames() if name in (None, frame.f_code.co_name))
    methods = (frame for frame in named if "self" in frame.f_code.co_varnames)
    return (frame for frame in methods if isinstance(frame.f_locals.get("self"), kind))


def in_vectorized_map() -> bool:
    """Whether `tf.vectorized_map` is tracing the calling code.

    It traces its function like any other, and rewrites the ops only afterwards. So neither the
    graph nor a tensor shows it, apart from a name scope that a user's layer could have too.
    """
    return not tf.executing_eagerly() and any(f.f_code.co_name == "_pfor_impl" for f in frames())
