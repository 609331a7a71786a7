"""Lets code on a replica run as on one device, and tells whether code asks how many there are.

The replica's context stays, as a mirrored variable cannot be read without it. So the strategies'
`num_replicas_in_sync` is wrapped when the package is imported.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib

from keras_syncbn._compat import graphs

_is_alone = contextvars.ContextVar("is_alone", default=False)
_on_question: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar(
    "on_question", default=None
)
_true_count = distribute_lib.StrategyBase.num_replicas_in_sync.fget


@contextlib.contextmanager
def pretended() -> Iterator[None]:
    """Within this, the calling replica is told that there is no other."""
    with _set(_is_alone, True), graphs.separate_traces(key="as on one device"):
        yield


def is_pretended() -> bool:
    return _is_alone.get()


def is_pretended_or_watched() -> bool:
    return _is_alone.get() or _on_question.get() is not None


@contextlib.contextmanager
def noting_questions(note: Callable[[], None] | None) -> Iterator[None]:
    """Within this, `note` is called whenever the calling thread asks for the number of replicas."""
    with _set(_on_question, note):
        yield


def replica_count(strategy: tf.distribute.Strategy) -> int:
    """Returns what `num_replicas_in_sync` does, without counting as a question."""
    return 1 if _is_alone.get() else _true_count(strategy)


def _answer(strategy: tf.distribute.Strategy) -> int:
    if note := _on_question.get():
        note()
    return replica_count(strategy)


@contextlib.contextmanager
def _set(variable: contextvars.ContextVar, value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


distribute_lib.StrategyBase.num_replicas_in_sync = property(
    _answer, doc=distribute_lib.StrategyBase.num_replicas_in_sync.__doc__
)
