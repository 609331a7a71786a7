"""Picks the pseudo-gradients out of what an optimizer is given, and claims their calls."""

import tensorflow as tf

from keras_syncbn import _compat, _replicas
from keras_syncbn._compat import Pairs
from keras_syncbn._statistics import held_moments, own_moves, ownership, waiting
from keras_syncbn._statistics.delivery import Receiver
from keras_syncbn._statistics.joined_layers import Received
from keras_syncbn._statistics.ownership import Owner
from keras_syncbn._statistics.payload import is_untouched


def claim(pairs: Pairs) -> Pairs:
    """Keeps the calls whose pseudo-gradients are among these pairs from moving their own layers.

    Returns the pairs, with any pseudo-gradients restored that have been turned into zeros.
    """
    places, pairs = _places(pairs), list(pairs)
    calls = waiting.take(places)
    own_moves.take_back(
        {
            layer: tf.convert_to_tensor(pairs[own[-1]][0])
            for layer, own in places.items()
            if _may_have_moved(layer, has_waited=layer in calls)
        }
    )
    held_moments.drop({layer: pairs[own[-1]][0] for layer, own in places.items()})
    for layer, own_calls in calls.items():
        given, variables = zip(*(pairs[place] for place in places[layer]))
        if not is_untouched(given[-1]):
            restored = _unless_zeroed(list(given), _as_sent(layer, own_calls))
            for place, pair in zip(places[layer], zip(restored, variables)):
                pairs[place] = pair
    waiting.finish_without_optimizer()
    return pairs


def _may_have_moved(layer: Owner, has_waited: bool) -> bool:
    """In most steps every call has waited, and no op is needed to take a move back."""
    moves = layer.own_moves
    if not tf.executing_eagerly():
        return moves.is_traced or not has_waited
    has_moved = _replicas.local_replica() in moves.moved_eagerly
    moves.moved_eagerly.discard(_replicas.local_replica())
    return has_moved or moves.is_traced


def _as_sent(layer: Owner, calls: list[waiting.Call]) -> list[tf.Tensor]:
    """Returns the pseudo-gradients of these calls as they have left the layer."""
    each = [call.gradients for call in calls if call.gradients]
    each = each or [ownership.pseudo_gradients(layer, call.payload, None) for call in calls]
    return list(map(tf.add_n, zip(*each)))


def _unless_zeroed(given: list[tf.Tensor], sent: list[tf.Tensor]) -> list[tf.Tensor]:
    """A cast to float16 or a threshold leaves nothing of a pseudo-gradient, not even its marker."""
    given = [tf.cast(tf.convert_to_tensor(g), s.dtype) for g, s in zip(given, sent)]
    is_zeroed = tf.reduce_all(tf.equal(given[-1], 0))
    return [tf.where(is_zeroed, *pair) for pair in zip(sent, given)]


def collect(pairs: Pairs, optimizer: Receiver) -> dict[Owner, Received]:
    """Returns the pseudo-gradients among these pairs, by layer."""
    received = {}
    for layer, places in _places(pairs).items():
        *others, carrier = (tf.convert_to_tensor(pairs[place][0]) for place in places)
        received[layer] = Received(carrier, layer.delivery.deliver(optimizer), tuple(others[:2]))
    return received


def _places(pairs: Pairs) -> dict[Owner, list[int]]:
    """Returns where each layer's pseudo-gradients are among the pairs, the carrier's last."""
    given = {id(_compat.layers.raw(variable)): place for place, (_, variable) in enumerate(pairs)}
    places = {}
    for layer in ownership.owners(variable for _, variable in pairs):
        found = [
            next((given[id(part)] for part in _compat.with_components(v) if id(part) in given), -1)
            for v in ownership.statistics_of(layer)
        ]
        has_gradient = [pairs[place][0] is not None for place in found]
        if -1 in found or (has_gradient[-1] and not all(has_gradient)):
            raise ValueError(
                f"The optimizer received only some of the statistics of layer '{layer.name}'. "
                f"Pass {list(ownership.names_of(layer))} together, with their gradients, or none "
                "of them: `is_statistic` tells which they are."
            )
        if has_gradient[-1]:
            places[layer] = found
    return places
