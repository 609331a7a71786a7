"""Keeps a model's traced steps in line with its layers and its optimizers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from keras_syncbn import _compat, _step
from keras_syncbn._compat import Model, Optimizer
from keras_syncbn._layer import layer_search
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._optimizer.updater import Updater
from keras_syncbn._statistics import ownership


class Upkeep:
    """Notes what one of a model's step functions was traced with, and calls `retrace` if need be.

    A trace is outdated once a layer is converted again, or an optimizer gets other options.
    """

    def __init__(self, model: Model, retrace: Callable[[], None]) -> None:
        self._model, self._retrace = model, retrace
        self._conversions = [layer.conversion for layer in our_layers(model)]
        self._traced_with: dict[Any, int] = {}

    def before_run(self) -> None:
        """Is called whenever Keras is about to train with the function, as once in each `fit`."""
        layers = our_layers(self._model)
        if (conversions := [layer.conversion for layer in layers]) != self._conversions:
            self._conversions = conversions
            self._renew()
        _claim_memories(self._model, [layer for layer in layers if layer.accumulated])

    @contextlib.contextmanager
    def around_execution(self) -> Iterator[_step.Step]:
        """Surrounds each call of the function. A callback may have changed an option before it."""
        if any(updater.version != version for updater, version in self._traced_with.items()):
            self._renew()
        start = _step.Step(traced_with=self._traced_with)
        with _step.running_on_all(self._model.distribute_strategy, start):
            yield start
        for updater in self._traced_with:
            if updater.alarm:
                updater.alarm.report()  # A graph cannot warn, nor raise under XLA.

    def _renew(self) -> None:
        self._traced_with = {}
        self._retrace()


def our_layers(model: Model) -> list[BatchNormReplica]:
    return [
        layer for layer in layer_search.all_layers(model) if isinstance(layer, BatchNormReplica)
    ]


def _claim_memories(model: Model, layers: list[BatchNormReplica]) -> None:
    """Clears the memories that an earlier optimizer has written, before a step can read them.

    A new optimizer would do so itself, but Keras builds it only after the first forward pass.
    """
    updaters = updaters_of(model)
    for updater in updaters:
        takes_all = not updater.variables and len(updaters) == 1
        own = ownership.owners(updater.variables) if layers else []
        updater.take_up([layer for layer in layers if takes_all or layer in own])


def is_optimizer(value: object) -> bool:
    return isinstance(value, _compat.optimizers.OPTIMIZERS)


def optimizers_of(model: Model) -> list[Optimizer]:
    return list(filter(is_optimizer, vars(model).values()))


def updaters_of(model: Model) -> list[Updater]:
    outer = optimizers_of(model)
    inner = [o.inner_optimizer for o in outer if isinstance(o, _compat.optimizers.LossScaler)]
    updaters = (vars(optimizer).get("_syncbn") for optimizer in outer + inner)
    return list(dict.fromkeys(filter(None, updaters)))
