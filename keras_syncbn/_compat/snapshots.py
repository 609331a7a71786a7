"""Remembers the Python objects that make up a model, so that a failed change can be undone."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.trackable import data_structures

from keras_syncbn._compat.selection import Layer, keras, set_class

_USERS_KINDS = keras.layers.Layer, keras.optimizers.Optimizer
_PACKAGES = keras.__name__, "keras_syncbn"


def take(root: Layer) -> Callable[[], None]:
    """Returns a function that puts back all that Keras and this package hold for a model.

    That is each object's class, attributes and contents, and each variable that is one whole
    number, such as an optimizer's `iterations`. No conversion changes the value of another.
    """
    steps: list[Callable[[], object]] = []
    seen, waiting = {}, [root]
    while waiting:
        if id(part := waiting.pop()) not in seen:
            seen[id(part)] = part
            waiting += _remember(part, steps.append)

    def restore() -> None:
        for step in steps:
            step()

    return restore


def _remember(part: Any, add: Callable[[Callable[[], object]], None]) -> Iterable[object]:
    """Adds the steps that restore one object, and returns the objects that it holds."""
    kind = type(part)
    held: list[object] = []
    if issubclass(kind, tf.Variable):
        if part.dtype.is_integer and part.shape.rank == 0:
            copies = getattr(part, "values", [part])
            add(functools.partial(_assign, copies, [copy.numpy() for copy in copies]))
        return []
    for container in (list, dict, set):
        # This goes around the methods of Keras's own containers, which would track the contents.
        if issubclass(kind, container) and (kind is container or _is_watched(kind)):
            contents: Any = container.copy(part)
            add(functools.partial(_refill, container, part, contents))
            held += contents.values() if container is dict else contents
    if issubclass(kind, tuple):
        held += part
    elif _is_watched(kind) and not isinstance(part, type):
        add(functools.partial(set_class, part, kind))
        held += [
            getattr(part, name, None) for name in ("__dict__", *getattr(kind, "__slots__", ()))
        ]
    return held


def _is_watched(kind: type) -> bool:
    is_ours = str(kind.__module__).partition(".")[0] in _PACKAGES
    return is_ours or issubclass(kind, (*_USERS_KINDS, data_structures.ListWrapper))


def _assign(copies: Iterable[tf.Variable], values: Iterable[object]) -> None:
    for copy, value in zip(copies, values):
        copy.assign(value)


def _refill(container: Any, target: Any, contents: Any) -> None:
    container.clear(target)
    (container.extend if container is list else container.update)(target, contents)
