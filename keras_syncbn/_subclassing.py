"""Subclasses that are made at run time, and that load again in a process that never made them.

Keras saves an object under its class's registered name. Every subclass of one family takes the
name of that family's loader, and its config says which class it was derived from.
"""

import types
from typing import Any

from keras_syncbn import _compat
from keras_syncbn._compat import keras

BASE_KEY = "base_class"


class Loader:
    """The base of a family's loader, which has only `from_config`. Files hold its name."""

    get_config = None  # Keras registers nothing that lacks the attribute.

    def __init_subclass__(cls) -> None:
        cls.register(cls)

    @classmethod
    def register(cls, target: type) -> None:
        keras.utils.register_keras_serializable("keras_syncbn", cls.__name__)(target)

    @classmethod
    def derive(cls, base: type, mixins: tuple[type, ...], **attributes: Any) -> Any:
        """A subclass with its base's name, since Keras keys weight files by class names."""
        namespace = {"__module__": cls.__module__, "__doc__": base.__doc__, **attributes}
        derived = types.new_class(base.__name__, (*mixins, base), {}, lambda n: n.update(namespace))
        # This gives it the name. Registering the loader again takes back what the name resolves to.
        cls.register(derived)
        cls.register(cls)
        return derived


def describe(base: type) -> dict[str, Any]:
    return {BASE_KEY: _compat.class_reference(base)}


def load_base(config: dict[str, Any]) -> Any:
    """An instance of the class that `describe` put in this config."""
    reference = config.pop(BASE_KEY)
    return keras.utils.deserialize_keras_object({**reference, "config": config})
