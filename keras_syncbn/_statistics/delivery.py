"""Follows a layer's pseudo-gradients on their way to a wrapped optimizer."""

import collections
import weakref
from typing import Any, Protocol

import tensorflow as tf

from keras_syncbn import _compat, _replicas, _step
from keras_syncbn._statistics.memory import GradientUnits


class Receiver(Protocol):
    """What a layer may ask of the wrapped optimizer that takes up its statistics."""

    def gradient_units(self) -> GradientUnits: ...


class Delivery:
    """What Python has seen of one layer's calls. In a graph it sees them only while tracing."""

    def __init__(self) -> None:
        # An optimizer in an eager loop has taken the latest call, so it is likely to take the next.
        self.expects_optimizer = False
        # These are the traced functions in which the layer has read its memory.
        self.functions: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
        self._receiver: weakref.ref[Receiver] | None = None
        self._has_delivered = False
        self._passes: collections.Counter[int] = collections.Counter()
        self._last_passes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a layer starts with no history."""
        return Delivery, ()

    @property
    def receiver(self) -> Receiver | None:
        """The wrapped optimizer that last took up the layer's statistics, or None."""
        return self._receiver() if self._receiver else None

    @receiver.setter
    def receiver(self, optimizer: Receiver) -> None:
        self._has_delivered &= optimizer is self.receiver
        self._receiver = weakref.ref(optimizer)

    @property
    def has_trainer(self) -> bool:
        """Whether an optimizer of the running step has updated the layer before.

        Being built on the layer says too little, as Keras builds one on a teacher's variables too.
        """
        updaters, receiver = _step.current().updaters, self.receiver
        return self._has_delivered and bool(receiver) and (not updaters or receiver in updaters)

    def note_backward_pass(self) -> None:
        # The body of a loop is traced once, and may run any number of times.
        passes = 2 if _compat.tf_internals.in_control_flow() else 1
        self._passes[_replicas.local_replica()] += passes

    def deliver(self, optimizer: Receiver) -> int:
        """Notes that a payload is applied, and returns how many backward passes preceded it."""
        self.receiver, self._has_delivered = optimizer, True
        # A function that was traced earlier repeats the passes that it had then.
        self._last_passes = self._passes.pop(_replicas.local_replica(), self._last_passes)
        return self._last_passes
