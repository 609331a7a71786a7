"""Makes a change to a model happen whole or not at all."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from keras_syncbn._compat import Model, snapshots


@contextlib.contextmanager
def all_or_nothing(model: Model) -> Iterator[None]:
    """An error within this puts the model back as it was. Ctrl-C waits until it is left."""
    with _postponing_interrupts():
        restore = snapshots.take(model)
        try:
            yield
        except BaseException:
            restore()
            raise


@contextlib.contextmanager
def _postponing_interrupts() -> Iterator[None]:
    """An interrupt inside one of TensorFlow's scopes could leave that scope open for good."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received = []
    try:
        signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
