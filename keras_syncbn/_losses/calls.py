"""One call of a loss object, which can be run on a replica's own rows or on others."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import Nest, keras, one_device
from keras_syncbn._patching import holding

Loss: TypeAlias = keras.losses.Loss


@dataclasses.dataclass
class Enclosing:
    """The loss or metric that is running. Loss objects inside it are merely parts of it."""

    is_metric: bool = False
    # The regularizers are running, whose values are the same on every replica.
    is_penalty: bool = False
    # A `WholeBatchLoss` has run inside it, so all of it needs the whole batch.
    needs_all_rows: bool = False
    # These are the results of the loss objects that it has called, and that take a mean.
    inner: list["Result"] = dataclasses.field(default_factory=list)


_enclosing: contextvars.ContextVar[Enclosing | None] = contextvars.ContextVar("loss", default=None)


def enclosing() -> Enclosing | None:
    return _enclosing.get()


def is_inside_metric() -> bool:
    return (outer := _enclosing.get()) is not None and outer.is_metric


def inside(outer: Enclosing) -> contextlib.AbstractContextManager[None]:
    return holding(_enclosing, outer)


class Result(NamedTuple):
    """What a loss has returned, and what was seen of it."""

    value: tf.Tensor
    # Each term of a mean divides by the sum of the product of some masks and weights, or by its
    # rows if it has none. There is one term, unless the loss calls other loss objects.
    terms: list[list[tf.Tensor]]
    # This is the shape of the values before they were weighted and reduced, as far as it is known.
    shape: tf.TensorShape
    needs_all_rows: bool

    @property
    def rank(self) -> int | None:
        return self.shape.rank


class Arguments(NamedTuple):
    y_true: Nest
    y_pred: Nest
    sample_weight: Nest


@dataclasses.dataclass(frozen=True)
class LossCall:
    """`method` takes the loss and the arguments. By default it calls the loss."""

    loss: Loss
    arguments: Arguments
    method: Callable[..., tf.Tensor] = lambda loss, *arguments, **named: loss(*arguments, **named)

    @property
    def averages(self) -> bool:
        return self.loss.reduction not in ("sum", "none", None)

    def on(self, arguments: Arguments) -> "LossCall":
        return dataclasses.replace(self, arguments=arguments)

    def run_as_on_one_device(self) -> Result:
        with one_device.pretended():
            return self.run()

    def run(self) -> Result:
        """Calls the loss, and notes any mask that it makes itself, as for `ignore_class`.

        That mask is on the result of `call`, which the loss shows to nobody. So the caller here is
        a twin that shares all the loss's attributes, and whose `call` notes its result.
        """
        y_true, y_pred, weights = self.arguments
        twin = object.__new__(_noting_values(self.loss.__class__))
        twin.__dict__, twin.syncbn_values = vars(self.loss), None
        with inside(outer := Enclosing()):
            value = self.method(twin, y_true, y_pred, sample_weight=weights)
        if value.shape == (0,) and self.loss.reduction not in ("none", None):
            value = tf.reduce_sum(value)  # Keras 3 leaves an empty loss unreduced.
        values = twin.syncbn_values
        counted = [*map(_compat.tensors.mask_of, (y_pred, values))]
        counted += [weights] if self.loss.reduction == "mean_with_sample_weight" else []
        counted = [tf.convert_to_tensor(part) for part in counted if part is not None]
        shape = values.shape if tf.is_tensor(values) else tf.TensorShape(None)
        ragged = [each for each in tf.nest.flatten(y_pred) if isinstance(each, tf.RaggedTensor)]
        if ragged and not counted:
            # Its rows have any numbers of positions, and it may have a value for each.
            counted = [tf.size(values if shape.rank else ragged[0])]
        terms = _terms_of(values, outer.inner) if shape.rank == 0 and outer.inner else [counted]
        return Result(value, terms, shape, outer.needs_all_rows)


def name_of(loss: Loss) -> str:
    """Keras 2 gives a loss no name unless the user does."""
    return loss.name or type(loss).__name__


def is_twin(loss: Loss) -> bool:
    """Whether `LossCall.run` has made this loss, and is calling it."""
    return hasattr(loss, "syncbn_values")


def _terms_of(total: tf.Tensor, inner: list[Result]) -> list[list[tf.Tensor]]:
    """Whatever a total reads besides these losses is taken to be a mean over the rows."""
    terms = [term for result in inner for term in result.terms]
    if any(terms) and _compat.graphs.may_read_data(total, [result.value for result in inner]):
        terms.append([])
    return terms if any(terms) else [[]]


@functools.cache
def _noting_values(cls: type[Loss]) -> type[Loss]:
    @_compat.tf_internals.unconverted
    def call(self: Loss, y_true: Nest, y_pred: Nest) -> tf.Tensor:
        self.syncbn_values = _compat.models.as_keras_calls(cls.call)(self, y_true, y_pred)
        return self.syncbn_values

    return type(cls.__name__, (cls,), {"call": call, "__slots__": ("syncbn_values",)})
