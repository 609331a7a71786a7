"""Lets a clone take over what Keras does not copy."""

from collections.abc import Callable
from typing import Any

from keras_syncbn._compat.selection import Model, internal
from keras_syncbn._patching import wrap_for_good


def after_each(hook: Callable[[Model, Model], None]) -> None:
    """From now on, `hook` is given each model that is cloned layer by layer, and its clone."""

    def hooked(make: Callable[..., Model], model: Model, *args: Any, **kwargs: Any) -> Model:
        clone = make(model, *args, **kwargs)
        hook(model, clone)
        return clone

    for name in ("_clone_sequential_model", "_clone_functional_model"):
        wrap_for_good(internal("models.cloning"), name, hooked)
