"""Subclasses that are made at run time, and that load again in a process that never made them.

Keras saves an object under its class's registered name. Every subclass of one family takes the
name of that family's loader, and its config says which class it was derived from.
"""

import copyreg
import functools
from collections.abc import Callable
from typing import Any

from keras_syncbn import _compat
from keras_syncbn._compat import Config, keras

BASE_KEY = "base_class"
# A function and its arguments, which return the same subclass in any process.
Recipe = tuple[Callable[..., type], tuple[Any, ...]]


class Loader:
    """The base of a family's loader, which has only `from_config`. Files hold its name."""

    get_config = None  # Keras registers nothing that lacks this attribute.

    def __init_subclass__(cls) -> None:
        cls.register(cls)

    @classmethod
    def register(cls, target: type) -> None:
        keras.utils.register_keras_serializable("keras_syncbn", cls.__name__)(target)

    @classmethod
    def derive(cls, base: type, mixins: tuple[type, ...], recipe: Recipe, **attributes: Any) -> Any:
        """Makes a subclass with its base's name, since Keras keys weight files by class names."""
        namespace = {"__module__": cls.__module__, "__doc__": base.__doc__, **attributes}
        metaclass = _picklable_metaclass(type(base))
        derived = metaclass(base.__name__, (*mixins, base), {**namespace, "_syncbn_recipe": recipe})
        # This gives it the name. Registering the loader again takes back what the name resolves to.
        cls.register(derived)
        cls.register(cls)
        return derived


@functools.cache
def _picklable_metaclass(metaclass: type) -> type:
    """Pickle finds a class by its name, unless the class's own type says how to make it."""

    def reduce(cls: Any) -> Any:
        # A user's subclass of a derived class has no recipe, and is found by its name.
        return vars(cls).get("_syncbn_recipe", cls.__qualname__)

    if metaclass in copyreg.dispatch_table:
        return metaclass
    picklable = type(metaclass.__name__, (metaclass,), {})
    copyreg.pickle(picklable, reduce)
    return picklable


def describe(base: type) -> Config:
    """Returns the config entry that names the base class.

    The readers of SavedModel and `.h5` files would make an object of a dict with a "class_name".
    """
    reference = _compat.class_reference(base)
    reference["name"] = reference.pop("class_name")
    return {BASE_KEY: reference}


def load_base(config: Config) -> Any:
    """Makes an instance of the class that `describe` put in this config."""
    reference = dict(config.pop(BASE_KEY))
    if "name" in reference:  # Up to format 3, it is "class_name" already.
        reference["class_name"] = reference.pop("name")
    return _compat.instance_of(reference, config)
