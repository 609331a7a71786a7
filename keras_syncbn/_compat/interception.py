"""What the optimizer hooks of both Keras generations share."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from keras_syncbn._compat import common

Pairs = list[tuple[Any, Any]]
BaseStep = Callable[[Pairs], object]


class Interceptor(Protocol):
    """What the hooks hand their work to. A wrapped optimizer holds one as `_syncbn`."""

    variables: list[Any]

    def build(self, variables: Sequence[Any]) -> None: ...

    def apply(self, pairs: Pairs, base_step: BaseStep, summed: bool = False) -> None: ...

    def in_base_step(self) -> bool: ...

    def hiding_accumulation(self) -> contextlib.AbstractContextManager[None]: ...


def weights_among(variables: Sequence[Any]) -> list[Any]:
    return [variable for variable in variables if common.owner_of(variable) is None]


@contextlib.contextmanager
def already_summed() -> Iterator[None]:
    """Makes this replica's sums return their input, which is the total already.

    The base optimizer would sum the gradients again, and so would any that it delegates to,
    which no override of ours can reach. A replica context belongs to one thread and one `run`.
    """
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1 or "all_reduce" in vars(context):
        yield
        return

    def all_reduce(reduce_op: Any, value: Any, options: Any = None) -> Any:
        if str(reduce_op).upper().endswith("SUM"):
            return value
        return tf.nest.map_structure(lambda total: total / context.num_replicas_in_sync, value)

    def merge_call(merge_fn: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(merge_fn, "__name__", None) == "_all_reduce_sum_fn":  # Keras 2's way to sum
            return [gradient for gradient, _ in args[0]]
        return type(context).merge_call(context, merge_fn, args, kwargs)

    context.all_reduce, context.merge_call = all_reduce, merge_call
    try:
        yield
    finally:
        del context.all_reduce, context.merge_call
