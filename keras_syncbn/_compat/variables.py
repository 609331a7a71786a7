"""Variables under a strategy, and the mark that ties a statistic to its layer."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from keras_syncbn._compat.selection import Layer, Variable
from keras_syncbn._patching import holding

_OWNER = "syncbn_layer"
_listing_all = contextvars.ContextVar("listing_all_as_trainable", default=False)
_setting_up = contextvars.ContextVar("setting_up", default=False)


def mark_statistic(variable: Variable, layer: Layer) -> None:
    for part in with_components(variable):
        setattr(part, _OWNER, layer)


def owner_of(variable: object) -> Any:
    """Returns the layer whose statistic this variable is, or None."""
    return getattr(variable, _OWNER, None)


def may_be_trainable(variable: Variable) -> bool:
    """Returns False for a statistic that leaves its pseudo-gradient to its layer's carrier."""
    return getattr(variable, "syncbn_takes_gradient", True) or _listing_all.get()


@contextlib.contextmanager
def listing_all_as_trainable() -> Iterator[None]:
    """Within this, layers list their weights as they do with `trainable_statistics=True`.

    Keras orders some lists and files by what is trainable, and they must fit either setting.
    """
    with holding(_listing_all, True):
        yield


def weights_among(variables: Iterable[Variable]) -> list[Any]:
    """Returns the variables that are not statistics."""
    return [variable for variable in variables if owner_of(variable) is None]


def components(variable: Variable) -> tuple[Any, ...]:
    """Returns a variable's copies on this worker's devices."""
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else (variable,)


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    """Within this, variables are made and assigned at once and for good, as no part of a step."""
    with holding(_setting_up, True), tf.init_scope():
        yield


def is_setting_up() -> bool:
    return _setting_up.get()


def assign_each_copy(variable: tf.Variable, value: Any) -> None:
    """Gives all of a variable's copies this value at once, even while a graph is being traced."""
    with setting_up():
        for copy in components(variable):
            copy.assign(value)


def with_components(variable: Variable) -> tuple[Any, ...]:
    """Returns a variable and its copies. `strategy.run` may hand a function any one of them."""
    return variable, *components(variable)


def strategy_of(variable: tf.Variable) -> tf.distribute.Strategy:
    """Returns the strategy that a variable was made under, or else the current one."""
    return getattr(variable, "_distribute_strategy", None) or tf.distribute.get_strategy()


def scope_of(strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[Any]:
    """Returns the strategy's scope, unless the caller is in it or in one of its replicas."""
    if strategy is tf.distribute.get_strategy():
        return contextlib.nullcontext()
    return strategy.scope()


def share_storage(new: tf.Variable, old: tf.Variable) -> None:
    """Makes a new variable hold its value where an old one does, so that older traces see it."""
    for copy, original in zip(components(new), components(old)):
        copy._handle = original.handle


def before_assign(variable: Variable, hook: Callable[[], None]) -> None:
    """Makes one of this package's own variables call the hook whenever it is assigned."""
    vars(variable)["assign"] = functools.partial(_assign, hook, variable.assign)


def assign_quietly(variable: Variable, value: Any, **options: Any) -> None:
    """Assigns a variable without calling the hook that `before_assign` has given it."""
    type(variable).assign(variable, value, **options)


def _assign(
    hook: Callable[[], None], assign: Callable[..., object], *args: Any, **kwargs: Any
) -> object:
    hook()
    return assign(*args, **kwargs)


def latest_restore(tracked: object) -> int:
    """Returns the number of the latest `tf.train.Checkpoint` that has restored this, or -1."""
    return getattr(tracked, "_self_update_uid", -1)


class Checkpointed(tf.__internal__.tracking.Trackable):
    """Lets a checkpoint restore any of some variables, but hold and expect only those `listed`."""

    def __init__(self, listed: Callable[[], dict[str, tf.Variable]]) -> None:
        self._syncbn_listed = listed

    def track(self, name: str, variable: tf.Variable) -> None:
        self._track_trackable(variable, name, overwrite=True)

    def attach_to(self, owner: Any) -> None:
        owner._track_trackable(self, "keras_syncbn", overwrite=True)

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, tf.Variable]:
        return self._syncbn_listed()

    def _lookup_dependency(self, name: str, *_: Any) -> Any:
        return super()._lookup_dependency(name)
