"""Changes attributes of other libraries' objects, where no subclass of ours can reach them."""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

# These have an entry for each attribute that is patched now.
_users: collections.Counter[tuple[int, str]] = collections.Counter()
_before: dict[tuple[int, str], dict[str, object]] = {}


@contextlib.contextmanager
def patched(target: object, name: str, replace: Callable[..., object]) -> Iterator[None]:
    """Within this, the attribute is what `replace` makes of its old value.

    Replicas take turns, so they leave in the order in which they came. The first one therefore
    sets the attribute for all of them, and the last one puts it back.
    """
    key, attributes = (id(target), name), vars(target)
    if not _users[key]:
        _before[key] = {name: attributes[name]} if name in attributes else {}
        _set(target, name, replace(getattr(target, name)))
    _users[key] += 1
    try:
        yield
    finally:
        _users[key] -= 1
        if not _users[key]:
            del _users[key]
            if before := _before.pop(key):
                _set(target, name, before[name])
            else:
                del attributes[name]


def _set(target: object, name: str, value: object) -> None:
    """Goes around the `__setattr__` of an instance, in which Keras would track the value."""
    if isinstance(target, type):
        setattr(target, name, value)
    else:
        vars(target)[name] = value


def wrap_for_good(owner: object, name: str, hook: Callable[..., Any]) -> None:
    """From now on, a function or a property's getter calls `hook(original, *its_arguments)`."""
    found = getattr(owner, name)
    original: Any = found.fget if isinstance(found, property) else found

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(owner, name, found.getter(hooked) if isinstance(found, property) else hooked)


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar, value: object) -> Iterator[None]:
    """Within this, the context variable has this value."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
