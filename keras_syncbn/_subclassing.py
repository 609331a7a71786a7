"""Subclasses that are made at run time, and that load again in a process that never made them.

Keras saves an object under its class's registered name. Every subclass of one family takes the
name of that family's loader, and its config says which class it was derived from.
"""

import contextlib
import copyreg
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from keras_syncbn import _compat
from keras_syncbn._compat import Config, Layer, keras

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
    def derive(
        cls,
        base: type,
        mixins: tuple[type, ...],
        recipe: Recipe,
        below: type | None = None,
        **attributes: Any,
    ) -> Any:
        """Makes a subclass with its base's name, since Keras keys weight files by class names.

        The methods of the mixins come before the base's own, and those of `below` come after them.
        """
        bases = (base,) if below is None else (below,) if issubclass(below, base) else (base, below)
        namespace = {"__module__": cls.__module__, "__doc__": base.__doc__, **attributes}
        metaclass = _picklable_metaclass(type(base))
        derived = metaclass(
            base.__name__, (*mixins, *bases), {**namespace, "_syncbn_recipe": recipe}
        )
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


@contextlib.contextmanager
def with_classes(classes: Iterable[tuple[Layer, type]]) -> Iterator[None]:
    """Within this, each of these layers or models has the class that it is paired with."""
    with contextlib.ExitStack() as stack:
        for layer, cls in classes:
            stack.callback(_compat.set_class, layer, type(layer))
            _compat.set_class(layer, cls)
        yield


def extended(layers: Iterable[Layer], mixin: type) -> contextlib.AbstractContextManager[None]:
    """Within this, the methods of the mixin come before each layer's own."""
    return with_classes([(layer, _with_mixin(layer.__class__, mixin)) for layer in layers])


@functools.lru_cache(maxsize=64)
def _with_mixin(cls: type, mixin: type) -> type:
    if issubclass(cls, mixin):
        return cls
    metaclass: Any = type(cls)
    return metaclass(cls.__name__, (mixin, cls), {"__module__": cls.__module__})
