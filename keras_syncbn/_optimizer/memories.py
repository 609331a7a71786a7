"""What an optimizer does with the memories of the layers that have `accumulated=True`."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._optimizer.saved_state import SavedState
from keras_syncbn._statistics import memory, payload
from keras_syncbn._statistics.joined_layers import Arrival
from keras_syncbn._statistics.memory import GradientUnits
from keras_syncbn._statistics.ownership import Owner
from keras_syncbn._tracing import run_shared


def save_in(state: SavedState, layers: Sequence[Owner]) -> None:
    """Makes the layers' memories part of an optimizer's state, named by their layers' places."""
    for place, layer in enumerate(layers):
        if held := layer.held_memory:
            held.variable = state.adopt(f"memory_{place}", held.variable)


def write(arrival: Arrival, units: GradientUnits, steps: tf.Tensor) -> None:
    """Adds a micro-batch to the memories, whose decay suits updates of `steps` micro-batches."""
    if variables := _reached_by(arrival):
        group, decoded = arrival.layers.select(list(variables), arrival.decoded)
        carried = group.channels.join([arrival.received[layer].carrier for layer in variables])
        old, count = group.channels.join(list(variables.values())), tf.cast(steps, tf.float64)
        new = run_shared(memory.update, old, decoded, carried[payload.CARRIER_ROWS :], units, count)
        group.channels.assign(list(variables.values()), new)


def clear_in_step(arrival: Arrival) -> None:
    """Empties the memories in each step of an optimizer that does not accumulate."""
    for variable in _reached_by(arrival).values():
        variable.assign(tf.zeros(variable.shape, variable.dtype), read_value=False)


def clear(layers: Iterable[Owner]) -> None:
    """Empties the memories at once."""
    for layer in layers:
        if layer.held_memory:
            layer.held_memory.clear()


def _reached_by(arrival: Arrival) -> dict[Owner, tf.Variable]:
    layers = (layer for layer in arrival.layers.layers if layer in arrival.received)
    return {o: _compat.layers.raw(o.held_memory.variable) for o in layers if o.held_memory}
