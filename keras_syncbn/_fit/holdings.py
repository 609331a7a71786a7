"""Finds what a model holds in its attributes, which is more than Keras tracks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import Model, Optimizer, experiments, keras
from keras_syncbn._fit.upkeep import is_optimizer
from keras_syncbn._layer import layer_search


def variables_of(model: Model) -> list[tuple[str, tf.Variable]]:
    """Returns the numeric variables that a model holds in any way, each with a name.

    Those of metrics and random generators are left out, and of an optimizer all but its rate.
    """
    models = (part for part in layer_search.all_layers(model) if isinstance(part, keras.Model))
    seen = {id(counter) for each in models for counter in experiments.counters(each)}
    found = []
    for name, part in parts_of(model):
        if is_optimizer(part):
            name, part = f"{name}/learning_rate", experiments.constant_rate(part)
        if (
            isinstance(part, experiments.VARIABLES)
            and id(raw := _compat.layers.raw(part)) not in seen
        ):
            seen.add(id(raw))
            found += [(name, raw)] if raw.dtype != tf.string else []
    return found


def is_among(variable: tf.Variable, handles: Iterable[tf.Tensor]) -> bool:
    own = {id(copy.handle) for copy in _compat.components(variable)}
    return not own.isdisjoint(map(id, handles))


def optimizers_in(model: Model) -> list[Optimizer]:
    return [part for _, part in parts_of(model) if is_optimizer(part)]


def inner_optimizers_in(model: Model) -> list[Optimizer]:
    """Returns the same, with the optimizer inside each loss scaler in its place."""
    return [getattr(each, "inner_optimizer", each) for each in optimizers_in(model)]


def parts_of(model: Model) -> Iterator[tuple[str, Any]]:
    """Yields what a model holds in its attributes, to any depth, with a name for each."""
    seen: set[int] = set()
    weights = {
        id(weight): experiments.name_of(weight)
        for weight in model.weights
        if isinstance(weight, experiments.VARIABLES)
    }

    def walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if id(value) in seen or isinstance(
            value, (keras.metrics.Metric, *experiments.RANDOM_STATES)
        ):
            return
        seen.add(id(value))
        if isinstance(value, experiments.VARIABLES) or is_optimizer(value):
            yield weights.get(id(value), name), value
        elif isinstance(value, Mapping | list | tuple):
            for each in list(value.values() if isinstance(value, Mapping) else value):
                yield from walk(name, each)
        elif isinstance(value, keras.layers.Layer | keras.losses.Loss | tf.Module):
            yield value.name, value
            # A public attribute gives a better name than one of Keras's lists of the same thing.
            for key in sorted(vars(value), key=lambda key: (key.startswith("_"), key)):
                yield from walk(f"{value.name}/{key}", vars(value)[key])

    return walk(model.name, model)
