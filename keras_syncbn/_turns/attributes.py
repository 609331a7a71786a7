"""Finds the tensors that a user's code keeps in the attributes of a layer, and puts them back."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from keras_syncbn._compat import Layer, keras, tf_internals


class Kept(NamedTuple):
    """The value that one attribute had at one moment."""

    layer: Layer
    name: str
    value: Any
    contents: list[Any] | dict[Any, Any] | None  # a copy, if the value can change in place
    tensors: frozenset[int]  # the serial numbers of the tensors in it

    def __str__(self) -> str:
        return f"the attribute `{self.name}` of '{self.layer.name}'"

    def current_tensors(self) -> frozenset[int]:
        """Returns the serial numbers of the tensors that the attribute holds now."""
        return _serials(vars(self.layer).get(self.name)) or frozenset()

    def is_current(self) -> bool:
        is_same = vars(self.layer).get(self.name) is self.value
        return is_same and self.current_tensors() == self.tensors

    def take_out(self) -> None:
        """Removes the contents from the list."""
        gone = set(map(id, self.contents or ()))
        rest = [entry for entry in self.value if id(entry) not in gone]
        del self.value[:]
        self.value.extend(rest)

    def put_back(self) -> None:
        vars(self.layer)[self.name] = self.value
        if self.tensors and self.current_tensors() != self.tensors:
            if isinstance(self.contents, list):
                # Assigning a slice of Keras 2's list would compare the tensors.
                del self.value[:]
                self.value.extend(self.contents)
            elif isinstance(self.contents, dict):
                self.value.clear()
                self.value.update(self.contents)


# An attribute is named by the identity of its layer and by its own name.
Attributes = dict[tuple[int, str], Kept]


def runs_users_code(layer: Layer) -> bool:
    """Whether this is a model, or a layer whose class comes neither from Keras nor from here."""
    package = getattr(layer, "_syncbn_base", type(layer)).__module__.partition(".")[0]
    return isinstance(layer, keras.Model) or package not in (keras.__name__, "keras_syncbn")


def kept_on(layers: Iterable[Layer]) -> Attributes:
    """Returns the attributes that hold tensors, and the empty lists and dicts that may get some."""
    found = {}
    for layer in layers:
        for name in vars(layer).keys() - _keras_attributes():
            value = vars(layer)[name]
            tensors, is_container = _serials(value), isinstance(value, list | dict)
            if tensors or (is_container and not value):
                copy = list if isinstance(value, list) else dict
                contents = copy(value) if is_container else None
                found[id(layer), name] = Kept(layer, name, value, contents, tensors or frozenset())
    return found


def appended(at_start: Attributes, earlier: Attributes) -> Attributes:
    """Returns the tensors that lists have got at their ends, in this turn or an earlier one."""
    found = {}
    for key, kept in at_start.items():
        if not isinstance(kept.contents, list) or vars(kept.layer).get(kept.name) is not kept.value:
            continue
        old, now = list(map(id, kept.contents)), list(kept.value)
        own = set(map(id, earlier[key].contents or ())) if key in earlier else set()
        if old and list(map(id, now[: len(old)])) == old:
            own.update(id(entry) for entry in now[len(old) :] if _serials(entry))
        if contents := [entry for entry in now if id(entry) in own]:
            found[key] = kept._replace(contents=contents)
    return found


@functools.cache
def _keras_attributes() -> frozenset[str]:
    with tf.init_scope():
        return frozenset(vars(keras.layers.Layer(name="plain")))


def _serials(value: object) -> frozenset[int] | None:
    """Returns the serial numbers of a value's tensors, or None if it holds layers or variables."""
    serials: set[int] = set()
    for part in _parts(value):
        if isinstance(part, keras.layers.Layer | tf.Variable):
            return None
        serials.update(map(tf_internals.serial_of, tf_internals.tensors_among(part)))
    return frozenset(serials)


def _parts(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(part)
    else:
        yield value.flow if isinstance(value, tf.TensorArray) else value
