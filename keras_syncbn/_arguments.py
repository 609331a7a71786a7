"""Checks of users' arguments."""

import numbers
from collections.abc import Collection

import numpy as np


def count(name: str, value: object, alternative: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(
            f"`{name}` must be a positive integer{alternative}. Received: {name}={value!r}"
        )
    return int(value)


def optional_count(name: str, value: object) -> int | None:
    return None if value is None else count(name, value, " or None")


def number(name: str, value: object, highest: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number. Received: {name}={value!r}")
    if not 0 <= float(value) <= highest:
        raise ValueError(f"`{name}` must be from 0 to {highest:g}. Received: {name}={value!r}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def choice(name: str, value: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        listed = " or ".join(map(repr, allowed))
        raise ValueError(f"`{name}` must be {listed}. Received: {name}={value!r}")
    return value
