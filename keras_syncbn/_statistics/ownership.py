"""Which variables are a layer's statistics, and what the optimizer knows of that layer."""

from collections.abc import Iterable
from typing import Any, Protocol

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._statistics.delivery import Delivery
from keras_syncbn._statistics.rules import rule_of


class Owner(Protocol):
    """A layer that hands its statistics to the optimizer."""

    name: str
    accumulated: bool
    moving_mean: Any
    carrier: Any
    held_memory: Any

    @property
    def delivery(self) -> Delivery: ...


def is_statistic(variable: object) -> bool:
    """Whether a variable is a statistic that a `BatchNormReplica` hands to the optimizer.

    Such variables are trainable, but their gradients carry moments. Norms, clipping, scaling and
    penalties do them no harm. Leave them out of any other change to gradients, such as noise, and
    out of code that overwrites all trainable variables.

    Example:
        >>> from keras_syncbn import BatchNormReplica
        >>> layer = BatchNormReplica()
        >>> layer.build((None, 3))
        >>> [is_statistic(variable) for variable in layer.trainable_weights]
        [False, False, True, True, True]
    """
    return _compat.owner_of(variable) is not None


def statistics_of(layer: Owner) -> list[tf.Variable]:
    """Returns the variables of the layer's rule, and then its carrier."""
    names = (*rule_of(layer).names, "carrier")
    return [_compat.layers.raw(getattr(layer, name)) for name in names]


def owners(variables: Iterable[Any]) -> list[Owner]:
    """Returns the layers that these variables are statistics of, in order."""
    return list(dict.fromkeys(filter(None, map(_compat.owner_of, variables))))


def mark_parameter(variable: Any, layer: Owner) -> None:
    """Ties a layer's gamma or beta to the layer, whichever copy of it an optimizer is given."""
    for part in _compat.with_components(_compat.layers.raw(variable)):
        part.syncbn_parameter_of = layer


def layer_of_parameter(variable: Any) -> Owner | None:
    return getattr(_compat.layers.raw(variable), "syncbn_parameter_of", None)


def refuse_stock_optimizer(layer_name: str, _value: object = None) -> None:
    raise ValueError(
        f"Layer '{layer_name}' hands its batch moments to the optimizer, but this optimizer would "
        "take them for gradients. Train with `keras_syncbn.wrap_optimizer(optimizer)`, or call "
        '`keras_syncbn.wrap_model(model)` before `compile`, or give the layer `updates="call"`.'
    )
