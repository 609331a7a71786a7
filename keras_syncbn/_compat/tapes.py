"""Tells what a tape has been asked to differentiate by, and passes on what it has found.

A tape calls every gradient function on the way, whether its result is asked for or not, and tells
none of them. So `GradientTape.gradient` is wrapped when the package is imported.
"""

import contextlib
import contextvars
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn._patching import holding, wrap_for_good

Hook = Callable[[Any, list[Any]], contextlib.AbstractContextManager[None]]
_sources: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("sources", default=None)


def sources() -> list[Any] | None:
    """Returns the sources of the gradient that is being taken, or None if no tape is taking one."""
    return _sources.get()


def around_gradient(hook: Hook) -> None:
    """From now on, each tape takes its gradient within `hook` for the target and the sources."""

    def gradient(
        take: Callable[..., Any], tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        flat = tf.nest.flatten(sources)
        with holding(_sources, flat), hook(target, flat):
            return take(tape, target, sources, *args, **kwargs)

    wrap_for_good(tf.GradientTape, "gradient", gradient)


def after_gradient(change: Callable[[Any, Any], Any]) -> None:
    """From now on, each tape returns what `change` makes of its gradients and their sources."""

    def gradient(
        take: Callable[..., Any], tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return change(take(tape, target, sources, *args, **kwargs), sources)

    wrap_for_good(tf.GradientTape, "gradient", gradient)
