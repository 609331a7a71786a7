"""What the hooks of both Keras generations expect from the rest of the package."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import tensorflow as tf

# Gradients, each with its variable.
Pairs = list[tuple[Any, Any]]
# The step of the optimizer class that was wrapped.
BaseStep = Callable[[Pairs], object]

# The base of a class that is only ever combined with one of Keras's, and uses its attributes.
if TYPE_CHECKING:
    Mixin = Any
else:
    Mixin = object


class LossScaleListener(Protocol):
    """Hears what a loss scaler does around the optimizer."""

    def meet_scaler(self, scaler: Any, wrapped: bool) -> None: ...

    def note_offered(self, pairs: Pairs) -> None: ...

    def all_finite(self, finite_here: tf.Tensor) -> tf.Tensor: ...


class Interceptor(Protocol):
    """Does the work of the optimizer hooks. A wrapped optimizer holds one as `_syncbn`."""

    variables: list[Any]

    @property
    def loss_scaling(self) -> LossScaleListener: ...

    def build(self, variables: Sequence[Any]) -> None: ...

    def aggregate(self, pairs: Pairs, base_sum: Callable[[Pairs], Pairs]) -> Pairs: ...

    def apply(self, pairs: Pairs, step: BaseStep, skip_sum: bool = False) -> None: ...

    def in_base_step(self) -> bool: ...

    def base_view(self) -> contextlib.AbstractContextManager[None]: ...

    def in_base_view(self) -> bool: ...
