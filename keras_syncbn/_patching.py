"""The one way in which this package changes an attribute of someone else's object for a while."""

import collections
import contextlib
from collections.abc import Callable, Iterator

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
        replacement = replace(getattr(target, name))
        _before[key] = {name: attributes[name]} if name in attributes else {}
        attributes[name] = replacement
    _users[key] += 1
    try:
        yield
    finally:
        _users[key] -= 1
        if not _users[key]:
            del _users[key], attributes[name]
            attributes.update(_before.pop(key))
