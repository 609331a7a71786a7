"""Follows a layer's statistics on their way to a wrapped optimizer, and warns if none gets them."""

import collections
import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

import tensorflow as tf

from keras_syncbn import _compat, _replicas, _step, _warnings
from keras_syncbn._compat import Layer
from keras_syncbn._statistics.memory import GradientUnits

# An eager layer is checked after every so many calls, and warns at the second check in a row
# that finds no update.
_CALLS_PER_CHECK = 50


class Receiver(Protocol):
    """What a layer may ask of the wrapped optimizer that takes up its statistics."""

    @property
    def finished_updates(self) -> tf.Tensor: ...

    @property
    def accumulates(self) -> bool: ...

    def gradient_units(self) -> GradientUnits: ...


class Delivery:
    """What Python has seen of one layer's calls. In a graph it sees them only while tracing."""

    def __init__(self) -> None:
        self.last_call_trained = False
        self.undelivered = False  # whether a training call came after the last delivery
        self.deliveries = 0
        self.warned = False
        # These say that a tape took another loss through the layer, and that a warning told so.
        self.saw_other_loss = self.warned_of_other_loss = False
        self._receiver: weakref.ref[Receiver] | None = None
        self._eager_calls = 0
        self._iterations: int | None = None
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
        self._receiver = weakref.ref(optimizer)

    def note_training_call(self, layer: Layer) -> None:
        self.last_call_trained = self.undelivered = True
        if (trained := _step.current().trained) is not None:
            trained.setdefault(layer, self.deliveries)
        if not tf.executing_eagerly() or _replicas.local_replica():
            return
        self._eager_calls += 1
        if self._eager_calls % _CALLS_PER_CHECK == 0:
            # A traced step may be training the layer between these calls, unseen by Python.
            receiver, before = self.receiver, self._iterations
            self._iterations = 0 if receiver is None else int(receiver.finished_updates)
            if self._eager_calls > _CALLS_PER_CHECK and self._iterations == before:
                warn_of_stale([layer], "their statistics reach no wrapped optimizer")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Forgets the calls that are made within this, and gives no warning for them."""
        before, self.warned = dict(vars(self)), True
        try:
            yield
        finally:
            vars(self).update(before)

    def note_backward_pass(self) -> None:
        # The body of a loop is traced once, and may run any number of times.
        passes = 2 if _compat.tf_internals.in_control_flow() else 1
        self._passes[_replicas.local_replica()] += passes

    def note_arrival(self) -> None:
        """Notes that a payload has reached a wrapped optimizer, or the loss scaler before one."""
        self.undelivered = False
        self.deliveries += 1
        self._eager_calls = 0

    def deliver(self, optimizer: Receiver) -> int:
        """Notes that a payload is applied, and returns how many backward passes preceded it."""
        self.receiver = optimizer
        self.note_arrival()
        # A function that was traced earlier repeats the passes that it had then.
        self._last_passes = self._passes.pop(_replicas.local_replica(), self._last_passes)
        return self._last_passes


def warn_of_undelivered(trained: Mapping[Layer, int]) -> None:
    """Warns of the layers that have trained in a step, and have had no delivery since."""
    missed = (layer for layer, before in trained.items() if layer.delivery.deliveries == before)
    warn_of_stale(missed, "their statistics reach no wrapped optimizer in `train_step`")


def warn_of_stale(layers: Iterable[Layer], cause: str) -> None:
    """Warns that these layers' statistics are not updated, once for each layer."""
    new = [layer for layer in layers if not layer.delivery.warned]
    for layer in new:
        layer.delivery.warned = True
    if new:
        _warnings.warn(stale_message(new, cause))


def stale_message(layers: Iterable[Layer], cause: str) -> str:
    return (
        f"The layers {[layer.name for layer in layers]} ran in training mode, but {cause}, so "
        'their moving statistics are not updated. With `updates="call"` a layer updates them '
        "itself, as the stock layer does. Or set them with `keras_syncbn.recalibrate`, or call "
        "the layers with `training=False`."
    )


def warn_of_other_loss(layers: Iterable[Layer]) -> None:
    """Warns once for each layer that the gradients of two losses have read its one memory."""
    new = [layer for layer in layers if not layer.delivery.warned_of_other_loss]
    for layer in new:
        layer.delivery.warned_of_other_loss = True
    if new:
        _warnings.warn(
            f"The layers {[layer.name for layer in new]} have `accumulated=True`, and remember "
            "the gradients of the loss that trains them. Another gradient was taken through them, "
            "as for a GAN's generator or a gradient penalty, and that memory makes it wrong. Give "
            "them `accumulated=False`, or call them with `training=False` for that gradient."
        )
