"""What the hooks of both Keras generations expect from the rest of the package."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import tensorflow as tf

from keras_syncbn._compat.call_stack import calling_instance
from keras_syncbn._compat.selection import Layer, Model, Nest, Optimizer, Variable
from keras_syncbn._patching import patched
from keras_syncbn._step import Aggregation

# This is a gradient with its variable.
Pair = tuple[tf.Tensor | tf.IndexedSlices | None, Variable]
Pairs = list[Pair]
# The step of the optimizer class that was wrapped.
BaseStep = Callable[[Pairs], object]

# The base of a class that is only ever combined with one of Keras's, and uses its attributes.
if TYPE_CHECKING:
    Mixin = Any
else:
    Mixin = object


class LossScaleListener(Protocol):
    """Hears what a loss scaler does around the optimizer."""

    def meet_scaler(self, scaler: Optimizer, wrapped: bool) -> None: ...

    def note_passed(self, pairs: Pairs) -> None: ...

    def scale(self) -> tf.Tensor | None: ...

    def all_finite(self, finite_here: tf.Tensor) -> tf.Tensor: ...


class Interceptor(Protocol):
    """Does the work of the optimizer hooks. A wrapped optimizer holds one as `_syncbn`."""

    variables: list[Variable]

    @property
    def accumulates(self) -> bool: ...

    @property
    def loss_scaling(self) -> LossScaleListener: ...

    def build(self, variables: Sequence[Variable]) -> None: ...

    def apply(self, pairs: Pairs, step: BaseStep, earlier: Aggregation | None = None) -> None: ...

    def resume(self, pending: int, held: Pairs) -> None: ...

    def schedule_step(self, updates: tf.Tensor) -> tf.Tensor: ...

    def in_base_step(self) -> bool: ...

    def base_view(self) -> contextlib.AbstractContextManager[None]: ...

    def in_base_view(self) -> bool: ...


class LossHooks(Protocol):
    """Sees the losses of a compiled model."""

    def output_loss(self, loss: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]: ...

    def total_loss(
        self, compute: Callable[[], tf.Tensor], targets: Nest, outputs: Nest
    ) -> tf.Tensor: ...

    def tracker_weight(self) -> tf.Tensor | None: ...


def before_method(
    name: str, hook: Callable[[Layer], None]
) -> contextlib.AbstractContextManager[None]:
    """Within this, `hook` is given each layer whose method of this name is about to run."""

    def hooked(method: Callable[..., Any]) -> Callable[..., Any]:
        def after_hook(layer: Layer, *args: Any, **kwargs: Any) -> Any:
            hook(layer)
            return method(layer, *args, **kwargs)

        return after_hook

    return patched(Layer, name, hooked)


class FitListener(Mixin):
    """Is the base of a layer that hears of each `fit` of a model that holds it.

    Keras links a model to its layers, but not the other way. It does ask every layer for its
    metrics when an epoch starts and when it ends, and then the model is on the call stack.
    """

    on_fit: ClassVar[Callable[[Layer, Model], None]]

    def _note_metrics_read(self) -> None:
        if tf.executing_eagerly() and (model := calling_instance(Model, "fit")):
            type(self).on_fit(self, model)
