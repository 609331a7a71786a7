"""The package's warning."""

import contextlib
import warnings
from collections.abc import Iterator

# While this holds a list, the warnings of all threads go there.
_collecting: list[list[str]] = []


class SyncBNWarning(UserWarning):
    """Training goes on, but perhaps not as the user means it to."""


def warn(message: str) -> None:
    if _collecting:
        _collecting[-1].append(message)
    else:
        warnings.warn(message, SyncBNWarning, stacklevel=2)


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """Within this, the package's warnings fill a list, as they are about a trial's own model."""
    messages: list[str] = []
    _collecting.append(messages)
    try:
        yield messages
    finally:
        _collecting.pop()
