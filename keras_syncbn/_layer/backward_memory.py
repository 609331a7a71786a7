"""Tells a backward pass whether to read its layer's memory of the backward sums, and in what units.

That memory belongs to the loss that trains the layer, whose gradient is taken by the layer's
statistics. Any other gradient, such as a generator's through its discriminator, leaves it alone.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import Variable, tf_internals
from keras_syncbn._statistics import ownership
from keras_syncbn._statistics.memory import GradientUnits
from keras_syncbn._statistics.ownership import Owner


def units_for_call(layer: Owner) -> Callable[[], GradientUnits]:
    """Is called in the forward pass. The backward pass calls the result."""
    if layer.held_memory is None or tf_internals.in_saved_model():
        return GradientUnits
    function = tf_internals.enclosing_function()
    if not tf.executing_eagerly():
        layer.delivery.functions.add(function)
    return functools.partial(_units, layer, layer.held_memory, function)


def _units(layer: Owner, memory: ownership.HeldMemory, forward: tf.Graph) -> GradientUnits:
    # The gradient of a branch or a loop cannot read a variable that its forward pass did not.
    function, in_branch = tf_internals.enclosing_function(), tf_internals.in_control_flow()
    with function.as_default() if in_branch else contextlib.nullcontext():
        if function is not forward:
            # The gradient of an inner `tf.function` is kept for later steps and other losses. So
            # it infers the units, and learns only as it runs whose gradient it is.
            return GradientUnits(reads_memory=_compat.layers.value_of(memory.is_wanted) > 0)
        sources = _compat.tapes.sources()
        if sources is not None and not any(_compat.owner_of(each) is layer for each in sources):
            return GradientUnits(reads_memory=False)
        optimizer = layer.delivery.receiver
        return optimizer.gradient_units() if optimizer else GradientUnits()


@contextlib.contextmanager
def _telling_inner_functions(target: object, sources: list[Variable]) -> Iterator[None]:
    """Within this, the memories of the layers whose statistics are among the sources are wanted."""
    here = tf_internals.enclosing_function()
    flags = [
        _compat.layers.raw(layer.held_memory.is_wanted)
        for layer in ownership.owners(sources)
        if layer.held_memory and any(graph is not here for graph in layer.delivery.functions)
    ]
    for flag in flags:
        flag.assign(1.0, read_value=False)
    try:
        yield
    finally:
        for flag in flags:
            flag.assign(0.0, read_value=False)


_compat.tapes.around_gradient(_telling_inner_functions)
