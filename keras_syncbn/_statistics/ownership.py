"""Which variables are a layer's statistics, and what the optimizer knows of that layer."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import Variable
from keras_syncbn._statistics import payload
from keras_syncbn._statistics.delivery import Delivery
from keras_syncbn._statistics.memory import Memory
from keras_syncbn._statistics.rules import rule_of


class HeldMemory:
    """Holds a layer's memory where Keras does not track it, as the optimizer saves it.

    The layer makes the variable all the same, because it is traced before the optimizer is built.
    """

    def __init__(self, channels: int, dtype: str) -> None:
        shape = len(Memory._fields), channels
        # An `.h5` file needs a name of its own for each of an optimizer's variables.
        name = f"accumulation_memory_{_compat.keras.backend.get_uid('accumulation_memory')}"
        self.variable = _compat.layers.loose_variable(name, shape, dtype)
        # This is 1 while a tape takes the gradient that trains the layer. It serves the traced
        # functions that call the layer, whose backward pass is shared by all losses.
        self.is_wanted = _compat.layers.loose_variable("memory_is_wanted", (), "float32")

    def clear(self) -> None:
        raw = _compat.layers.raw(self.variable)
        _compat.assign_each_copy(raw, np.zeros(raw.shape, raw.dtype.as_numpy_dtype))


class Owner(Protocol):
    """A layer that hands its statistics to the optimizer."""

    name: str
    accumulated: bool
    momentum_warmup: bool
    trainable_statistics: bool
    updates: str
    gamma: Variable | None
    beta: Variable | None
    moving_mean: Variable
    moving_mean_initializer: Callable[..., tf.Tensor]
    moving_variance_initializer: Callable[..., tf.Tensor]
    carrier: Variable
    held_memory: HeldMemory | None
    own_moves: Any  # an `OwnMoves`

    @property
    def delivery(self) -> Delivery: ...


def is_statistic(variable: object) -> bool:
    """Whether a variable is a statistic that a `BatchNormReplica` hands to the optimizer.

    Their gradients carry moments. Norms, clipping, scaling and penalties do them no harm. Leave
    them out of any other change to gradients, such as noise. With `trainable_statistics=True`,
    also leave them out of code that overwrites all trainable variables.

    Example:
        >>> from keras_syncbn import BatchNormReplica
        >>> layer = BatchNormReplica()
        >>> layer.build((None, 3))
        >>> [is_statistic(variable) for variable in layer.trainable_weights]
        [False, False, True, True, True]
    """
    return _compat.owner_of(variable) is not None


def names_of(layer: Owner) -> tuple[str, ...]:
    """Names the variables that take the layer's pseudo-gradients. The carrier is the last."""
    return (*(rule_of(layer).names if layer.trainable_statistics else ()), "carrier")


def pseudo_gradients(layer: Owner, rows: tf.Tensor, sums: tf.Tensor | None) -> list[tf.Tensor]:
    """Deals one call's payload out to those variables. `sums` are for a layer with a memory."""
    carried = rows[: payload.CARRIER_ROWS]
    if layer.accumulated:
        sums = no_gradient_sums(layer) if sums is None else sums
        carried = tf.concat([carried, sums * payload.GRADIENT_SUMS_UNIT], 0)
    payload.mark_untouched(carried)
    if not layer.trainable_statistics:
        return [carried]
    remainders = rows[payload.CARRIER_ROWS], rows[payload.CARRIER_ROWS + 1]
    others = (tf.zeros(rows.shape[1:], rows.dtype) for _ in rule_of(layer).names[2:])
    return [*remainders, *others, carried]


def no_gradient_sums(layer: Owner) -> tf.Tensor:
    shape = len(payload.GradientSums._fields), *layer.moving_mean.shape
    return tf.zeros(shape, layer.moving_mean.dtype)


def statistics_of(layer: Owner) -> list[tf.Variable]:
    return [_compat.layers.raw(getattr(layer, name)) for name in names_of(layer)]


def owners(variables: Iterable[Variable]) -> list[Owner]:
    """Returns the layers that these variables are statistics of, in order."""
    return list(dict.fromkeys(filter(None, map(_compat.owner_of, variables))))


def refuse_stock_optimizer(layer_name: str) -> None:
    raise ValueError(
        f"Layer '{layer_name}' hands its batch moments to the optimizer, but this optimizer would "
        "take them for gradients. Train with `keras_syncbn.wrap_optimizer(optimizer)`, or call "
        '`keras_syncbn.wrap_model(model)` before `compile`, or give the layer `updates="call"`.'
    )
