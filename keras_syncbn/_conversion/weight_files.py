"""Makes Keras's files of a model with our layers those of its stock twin.

Keras files each layer in a list under its class's name and a number. While it does, our layer has
the stock one's name. Files up to format 3 have our own name, and the layers take that to load one.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from keras_syncbn import _subclassing
from keras_syncbn._compat import Layer, keras
from keras_syncbn._compat.files import Entry, around
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._optimizer.updater import Updater

_Stock = keras.layers.BatchNormalization
_STOCK, _OURS = "batch_normalization", "batch_norm_replica"
_NOTES = "keras_syncbn"


def _saving_layers(container: Any, _: Entry) -> contextlib.AbstractContextManager[None]:
    return _named(_normalizations_in(container), _Stock)


def _loading_layers(container: Any, entry: Entry) -> contextlib.AbstractContextManager[None]:
    layers = _normalizations_in(container)
    names = entry.names() if layers else set()
    ours, stock = (sorted(n for n in names if _is_numbered(n, name)) for name in (_OURS, _STOCK))
    # The weight files of formats 2 and 3 give each entry both names.
    if not ours or (stock and entry.child(ours[0]).is_same_as(entry.child(stock[0]))):
        return _named(layers, _Stock)
    # An older file of a list with both kinds numbers each kind apart.
    return _named(layers, None if stock else BatchNormReplica)


def _is_numbered(name: str, stem: str) -> bool:
    return name == stem or (name.startswith(f"{stem}_") and name[len(stem) + 1 :].isdigit())


def _normalizations_in(container: Any) -> list[Layer]:
    members = container.values() if isinstance(container, dict) else container
    return [member for member in members if _own_class(member) in (_Stock, BatchNormReplica)]


def _own_class(layer: object) -> type:
    return vars(type(layer)).get("_syncbn_renamed", type(layer))


def _named(layers: list[Layer], namesake: type | None) -> contextlib.AbstractContextManager[None]:
    """Within this, the layers' classes have the name of `namesake`, or else their own."""
    renamed = (_renamed(own, (namesake or own).__name__) for own in map(_own_class, layers))
    return _subclassing.with_classes(zip(layers, renamed))


@functools.cache
def _renamed(cls: type, name: str) -> type:
    return cls if name == cls.__name__ else type(cls)(name, (cls,), {"_syncbn_renamed": cls})


def _updater_of(subject: object) -> Updater | None:
    """A loss scaler shares the updater of its inner optimizer, which has an entry of its own."""
    updater = getattr(subject, "_syncbn", None)
    return updater if isinstance(updater, Updater) and updater.optimizer is subject else None


@contextlib.contextmanager
def _saving_notes(subject: object, entry: Entry) -> Iterator[None]:
    yield
    if (updater := _updater_of(subject)) and (values := updater.notes.values()):
        entry.child(_NOTES).write(values)


@contextlib.contextmanager
def _loading_notes(subject: object, entry: Entry) -> Iterator[None]:
    updater = _updater_of(subject)
    # Keras leaves an optimizer as it is if the file has another number of variables for it.
    if updater and entry.size() == len(updater.optimizer.variables):
        updater.notes.load(values := entry.child(_NOTES).read())
        updater.warm_up.note_file_loaded()
        if updater.warm_up.is_asked_for and not values and entry.file_mentions(_OURS):
            updater.warm_up.go_on_from_format_3()
    yield


around("save", "container", _saving_layers)
around("load", "container", _loading_layers)
around("save", "object", _saving_notes)
around("load", "object", _loading_notes)
