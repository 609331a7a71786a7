"""Lets code on a replica run as on one device, and tells whether code asks how many there are.

The replica's context stays, as a mirrored variable cannot be read without it. So the strategies'
`num_replicas_in_sync` is wrapped when the package is imported.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib, values

from keras_syncbn._compat import graphs
from keras_syncbn._patching import holding, patched

_is_alone = contextvars.ContextVar("is_alone", default=False)
_on_question: contextvars.ContextVar[Callable[[], None] | None] = contextvars.ContextVar(
    "on_question", default=None
)
_true_count = distribute_lib.StrategyBase.num_replicas_in_sync.fget


@contextlib.contextmanager
def pretended() -> Iterator[None]:
    """Within this, the calling replica is told that there is no other."""
    with holding(_is_alone, True), graphs.separate_traces(key="as on one device"):
        yield


@contextlib.contextmanager
def counting_once() -> Iterator[None]:
    """Within this, only the first replica changes the variables that are summed, as metrics' are.

    It is for code that every replica runs on the same rows, and that does not communicate.
    """

    def unless_summed(assign: Callable[..., object]) -> Callable[..., object]:
        def maybe(variable: tf.Variable, *args: object, **kwargs: object) -> object:
            is_summed = variable.aggregation == tf.VariableAggregation.SUM
            return variable if is_summed else assign(variable, *args, **kwargs)

        return maybe

    with contextlib.ExitStack() as stack:
        if tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group):
            for name in ("assign", "assign_add", "assign_sub"):
                stack.enter_context(patched(values.SyncOnReadVariable, name, unless_summed))
        yield


def is_pretended() -> bool:
    return _is_alone.get()


def is_pretended_or_watched() -> bool:
    return _is_alone.get() or _on_question.get() is not None


@contextlib.contextmanager
def noting_questions(note: Callable[[], None] | None) -> Iterator[None]:
    """Within this, `note` is called whenever the calling thread asks for the number of replicas."""
    with holding(_on_question, note):
        yield


def replica_count(strategy: tf.distribute.Strategy) -> int:
    """Returns what `num_replicas_in_sync` does, without counting as a question."""
    return 1 if _is_alone.get() else _true_count(strategy)


def _answer(strategy: tf.distribute.Strategy) -> int:
    if note := _on_question.get():
        note()
    return replica_count(strategy)


distribute_lib.StrategyBase.num_replicas_in_sync = property(
    _answer, doc=distribute_lib.StrategyBase.num_replicas_in_sync.__doc__
)
