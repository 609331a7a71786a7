"""Looks after a model that holds our layers or a wrapped optimizer, and is not wrapped itself.

`convert` and `prepare` cannot reach such a model, because Keras does not link a layer to the models
that hold it. So it is met when Keras builds it under a strategy, or makes its training function.
No other model is changed.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import Model, Nest, keras
from keras_syncbn._conversion import serialization
from keras_syncbn._fit import frozen_layers
from keras_syncbn._fit.upkeep import Upkeep, our_layers, updaters_of
from keras_syncbn._patching import wrap_for_good
from keras_syncbn._statistics import ownership


def _make_train_function(make: Callable[..., Any], model: Model, force: bool = False) -> Any:
    if force or model.train_function is None:
        frozen_layers.note(model)
    if _wrap_if_due(model):
        return model.make_train_function()
    if not our_layers(model) and not updaters_of(model):
        return make(model, force or isinstance(model.train_function, _KeptUp))
    if force or not isinstance(model.train_function, _KeptUp):
        model.train_function = _KeptUp(model, functools.partial(make, model, True))
    model.train_function.upkeep.before_run()
    return model.train_function


def _wrap_if_due(model: Model) -> bool:
    """Wraps a model that holds a wrapped one, or is a clone or a SavedModel of one."""
    is_due = _has_stock_step(model) and any(layer._wraps_model for layer in our_layers(model))
    if is_due:
        serialization.wrap(model)
    return is_due


class _KeptUp:
    """Calls Keras's own training function, which it has made anew whenever that is outdated."""

    def __init__(self, model: Model, make: Callable[[], object]) -> None:
        self._model, self._make = model, make
        self.upkeep = Upkeep(model, self._make_anew)
        self._make_anew()

    def _make_anew(self) -> None:
        _refuse_running_stock_optimizer(self._model)
        self._make()
        self.function, self._model.train_function = self._model.train_function, self

    def __call__(self, iterator: Any) -> Nest:
        with self.upkeep.around_execution():
            return self.function(iterator)


def _refuse_running_stock_optimizer(model: Model) -> None:
    """One that has trained before a conversion would only complain of unknown variables."""
    optimizer = model.optimizer
    if (
        not _has_stock_step(model)
        or optimizer is None
        or _compat.optimizers.may_intercept(optimizer)
    ):
        return
    for layer in our_layers(model):
        emits = layer.trainable and layer.updates == "optimizer"
        if emits and model.train_function and tf.convert_to_tensor(optimizer.iterations):
            ownership.refuse_stock_optimizer(layer.name)


def _has_stock_step(model: Model) -> bool:
    return type(model).train_step is keras.Model.train_step


wrap_for_good(keras.Model, "make_train_function", _make_train_function)
_compat.models.before_distributed_build(_wrap_if_due)
