"""The package's warning."""

import warnings


class SyncBNWarning(UserWarning):
    """Training goes on, but perhaps not as the user means it to."""


def warn(message: str) -> None:
    warnings.warn(message, SyncBNWarning, stacklevel=2)
