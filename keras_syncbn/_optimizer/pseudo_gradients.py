"""Picks the pseudo-gradients out of what an optimizer is given, and reports what is amiss."""

from typing import NamedTuple

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._statistics import ownership
from keras_syncbn._statistics.delivery import Receiver, warn_of_stale
from keras_syncbn._statistics.ownership import Owner


class Received(NamedTuple):
    """One layer's pseudo-gradients, and the number of backward passes that led up to them."""

    moving_mean: tf.Tensor
    moving_variance: tf.Tensor
    carrier: tf.Tensor
    passes: int


def collect(pairs: _compat.Pairs, optimizer: Receiver) -> dict[Owner, Received]:
    """Returns the pseudo-gradients among these pairs, by layer."""
    given = {id(_compat.layers.raw(variable)): gradient for gradient, variable in pairs}
    received, without_gradient = {}, []
    for layer in ownership.owners(variable for _, variable in pairs):
        found = [
            [given[id(part)] for part in _compat.with_components(v) if id(part) in given][:1]
            for v in ownership.statistics_of(layer)
        ]
        gradients = [gradient for match in found for gradient in match if gradient is not None]
        if not all(found) or (found[-1][0] is not None and len(gradients) < len(found)):
            raise ValueError(
                f"The optimizer received only some of the statistics of layer '{layer.name}'. "
                "Pass `moving_mean`, `moving_variance`, `carrier` and any others together, with "
                "their gradients, or none of them: `is_statistic` tells which they are."
            )
        if found[-1][0] is not None:
            mean, variance, *_, carrier = map(tf.convert_to_tensor, gradients)
            received[layer] = Received(mean, variance, carrier, layer.delivery.deliver(optimizer))
        elif layer.delivery.last_call_trained:
            without_gradient.append(layer)
    warn_of_stale(without_gradient, "no gradient flows through them")
    return received


def warn_of_parameters_alone(pairs: _compat.Pairs) -> None:
    """Warns of the layers whose gamma or beta is trained here, and whose statistics are not."""
    offered = ownership.owners(variable for _, variable in pairs)
    trained = dict.fromkeys(ownership.layer_of_parameter(v) for g, v in pairs if g is not None)
    warn_of_stale(
        (
            layer
            for layer in trained
            if layer and hasattr(layer, "carrier") and layer not in offered
            if layer.delivery.last_call_trained and layer.delivery.undelivered
        ),
        "the optimizer received their `gamma` or `beta` without their statistics",
    )
