"""Takes part in Keras's walk over a model, by which it writes and reads `.keras` and weight files.

Keras offers an object only its own entry, and only after it has named that entry. So the functions
that write and read are wrapped when the package is imported.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_syncbn._compat import selection, variables
from keras_syncbn._compat.selection import KERAS_3, Model
from keras_syncbn._patching import wrap_for_good

_WALK = {
    ("save", "object"): "_save_state",
    ("load", "object"): "_load_state",
    ("save", "container"): "_save_container_state",
    ("load", "container"): "_load_container_state",
}
_H5 = selection.internal(
    "legacy.saving.legacy_h5_format" if KERAS_3 else "saving.legacy.hdf5_format"
)


class Entry(NamedTuple):
    """A place in an open weight file, which may be sharded."""

    store: Any
    path: str

    def child(self, name: str) -> "Entry":
        return Entry(self.store, f"{self.path}/{name}".lstrip("/"))

    def names(self) -> set[str]:
        """Returns the names of the entries directly below this one."""
        if (paths := self._sharded_paths()) is None:
            return set(self.store.h5_file.get(self.path, ()))
        prefix = f"/{self.path}/"
        return {p.removeprefix(prefix).partition("/")[0] for p in paths if p.startswith(prefix)}

    def is_same_as(self, other: "Entry") -> bool:
        """Whether these are two names for one entry."""
        if self._sharded_paths() is not None:
            return False
        return self.store.h5_file.get(self.path) == self.store.h5_file.get(other.path)

    def file_mentions(self, word: str) -> bool:
        """Whether the path of any entry in the file has this word in it."""
        if (paths := self._sharded_paths()) is not None:
            return any(word in path for path in paths)
        return bool(self.store.h5_file.visit(lambda path: word in path or None))

    def size(self) -> int:
        return len(self.store.get(self.path).keys())

    def read(self) -> dict[str, np.ndarray]:
        values = self.store.get(self.path)
        return {name: np.asarray(values[name]) for name in list(values.keys())}

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        written = self.store.make(self.path)
        for name, value in values.items():
            written[name] = value

    def _sharded_paths(self) -> Mapping[str, object] | None:
        return getattr(self.store, "sharding_config", {}).get("weight_map")


def around(
    direction: str, kind: str, hook: Callable[[Any, Entry], contextlib.AbstractContextManager[None]]
) -> None:
    """From now on, Keras saves or loads each object or container within `hook` for it."""
    library, name = selection.internal("saving.saving_lib"), _WALK[direction, kind]
    signature = inspect.signature(getattr(library, name))

    def hooked(visit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        subject, store = next(iter(given.values())), given["weights_store"]
        visited = given.get("visited_saveables") or given.get("visited_trackables") or ()
        if not hasattr(store, "h5_file") or id(subject) in visited:
            return visit(*args, **kwargs)
        with hook(subject, Entry(store, given["inner_path"].replace("\\", "/"))):
            return visit(*args, **kwargs)

    wrap_for_good(library, name, hooked)


def around_h5(hook: Callable[[Model], contextlib.AbstractContextManager[None]]) -> None:
    """From now on, Keras writes each model to an `.h5` file within `hook` for it."""

    def hooked(save: Callable[..., Any], model: Model, *args: Any, **kwargs: Any) -> Any:
        with hook(model):
            return save(model, *args, **kwargs)

    wrap_for_good(_H5, "save_model_to_hdf5", hooked)


@contextlib.contextmanager
def in_h5_style(inner_models: Sequence[Model]) -> Iterator[None]:
    """Keras 2 forgets to tell a `Sequential` in a model that its config goes into an `.h5` file."""
    for model in inner_models:
        vars(model)["use_legacy_config"] = True
    try:
        yield
    finally:
        for model in inner_models:
            vars(model).pop("use_legacy_config", None)


def _in_one_order(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with variables.listing_all_as_trainable():
        return function(*args, **kwargs)


# An `.h5` file holds each layer's trainable weights before its others.
wrap_for_good(_H5, "_legacy_weights", _in_one_order)
if not KERAS_3:
    wrap_for_good(_H5, "preprocess_weights_for_loading", _in_one_order)
