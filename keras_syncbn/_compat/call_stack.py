"""Reads the call stack, for the one fact that Keras tells in no other way."""

import inspect
from collections.abc import Iterator
from typing import Any

from keras_syncbn._compat.selection import KERAS_3, keras

_OPTIMIZERS = keras.optimizers.Optimizer, *(() if KERAS_3 else [keras.optimizers.legacy.Optimizer])


def calling_optimizers() -> Iterator[Any]:
    """Yields the optimizers whose methods have led to this call, the innermost first.

    An optimizer knows its variables, but they are not told who assigns them.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if "self" in frame.f_code.co_varnames and isinstance(
            frame.f_locals.get("self"), _OPTIMIZERS
        ):
            yield frame.f_locals["self"]
