"""What the hooks of both Keras generations expect from the rest of the package."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import tensorflow as tf

from keras_syncbn._compat.selection import Layer, Nest, Variable
from keras_syncbn._patching import patched
from keras_syncbn._replicas import ReplicaLocal

# This is a gradient with its variable.
Pair = tuple[tf.Tensor | tf.IndexedSlices | None, Variable]
Pairs = list[Pair]
# The step of the optimizer class that was wrapped.
BaseStep = Callable[[Pairs], object]
# This is given an optimizer, what that will apply, and whether the replicas have summed it already.
GradientListener = Callable[[Any, Pairs, bool], None]

# The base of a class that is only ever combined with one of Keras's, and uses its attributes.
if TYPE_CHECKING:
    Mixin = Any
else:
    Mixin = object


class Aggregation(NamedTuple):
    """What happened to some gradients before they were applied."""

    summed: bool = False  # whether those of the weights are totals over the replicas
    loss_scale: tf.Tensor | None = None  # the scale that they had in the backward pass


class Batches(NamedTuple):
    """The batches of one execution, if they are read before the graph runs."""

    values: Iterable[Nest]
    spec: Nest = None  # if given, one trace for this spec serves all of them


class LossScaleListener(Protocol):
    """Hears what a loss scaler does around the optimizer."""

    def claim_early(self, pairs: Pairs) -> Pairs: ...

    def scale(self) -> tf.Tensor | None: ...

    def all_finite(self, finite_here: tf.Tensor) -> tf.Tensor: ...


class Interceptor(Protocol):
    """Does the work of the optimizer hooks. A wrapped optimizer holds one as `_syncbn`."""

    variables: list[Variable]
    aggregation: ReplicaLocal[Aggregation]

    @property
    def accumulates(self) -> bool: ...

    @property
    def loss_scaling(self) -> LossScaleListener: ...

    def build(self, variables: Sequence[Variable]) -> None: ...

    def apply(self, pairs: Pairs, step: BaseStep, earlier: Aggregation | None = None) -> None: ...

    def resume(self, pending: int, held: Pairs) -> None: ...

    def schedule_step(self, updates: tf.Tensor) -> tf.Tensor: ...

    def in_base_step(self) -> bool: ...

    def is_in_piece(self) -> bool: ...

    def base_view(self) -> contextlib.AbstractContextManager[None]: ...

    def in_base_view(self) -> bool: ...


class LossHooks(Protocol):
    """Sees the losses of a compiled model."""

    def output_loss(self, loss: Any) -> Callable[..., tf.Tensor]: ...

    def total_loss(
        self, compute: Callable[[], tf.Tensor], targets: Nest, outputs: Nest
    ) -> tf.Tensor: ...

    def tracker_weight(self) -> tf.Tensor | None: ...


def before_method(name: str, hook: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    """Within this, `hook` is given the positional arguments of each layer's method of this name."""

    def hooked(method: Callable[..., Any]) -> Callable[..., Any]:
        def after_hook(layer: Layer, *args: Any, **kwargs: Any) -> Any:
            hook(layer, *args)
            return method(layer, *args, **kwargs)

        return after_hook

    return patched(Layer, name, hooked)
