"""Reads the call stack, for the few facts that Keras and TensorFlow tell in no other way.

Each use says why nothing else works. No moving statistic depends on the answer.
"""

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


def calling_instance(kind: type) -> Any:
    """Returns the innermost object of this kind that has a method on the stack, or None."""
    methods = (frame for frame in frames() if "self" in frame.f_code.co_varnames)
    selves = (frame.f_locals.get("self") for frame in methods)
    return next((instance for instance in selves if isinstance(instance, kind)), None)


def in_vectorized_map() -> bool:
    """Whether `tf.vectorized_map` is tracing the calling code.

    It traces its function like any other, and rewrites the ops only afterwards. So neither the
    graph nor a tensor shows it, apart from a name scope that a user's layer could have too.
    """
    return not tf.executing_eagerly() and any(f.f_code.co_name == "_pfor_impl" for f in frames())
