"""Lets a trial on one device take the memory that a gathered loss will take on several replicas."""

import contextlib
import contextvars

from keras_syncbn import _rows
from keras_syncbn._losses import across_pieces
from keras_syncbn._losses.calls import LossCall, Result
from keras_syncbn._patching import holding

_count: contextvars.ContextVar[int] = contextvars.ContextVar("imagined_replicas", default=1)


def count() -> int:
    return _count.get()


def being_one_of(replicas: int) -> contextlib.AbstractContextManager[None]:
    """Within this, a loss that would be gathered gets the device's rows this many times."""
    return holding(_count, replicas)


def run_on_all_rows(call: LossCall) -> Result:
    """Takes the loss on the only device, whose rows stand in for those of any imagined ones."""
    if count() == 1:
        return call.run_as_on_one_device()
    tensors, pack = across_pieces.taken_apart(call.arguments)
    result = call.on(pack(_rows.joined([tensors] * count()))).run_as_on_one_device()
    if not result.value.shape.rank:
        return result
    return result._replace(value=result.value[:: count()])
