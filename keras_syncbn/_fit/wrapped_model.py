"""What `wrap_model` changes in a model's `compile`, its steps and `set_weights`."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat, _step
from keras_syncbn._compat import Config, Model, Nest, keras, tf_internals
from keras_syncbn._fit import compiled_calls, frozen_layers, pieces
from keras_syncbn._fit.driver import Driver, Kind, run_step
from keras_syncbn._fit.split_driver import SplitDriver
from keras_syncbn._fit.upkeep import is_optimizer, optimizers_of, our_layers, updaters_of
from keras_syncbn._losses.hooks import LossHooks
from keras_syncbn._optimizer.wrapper import wrap_optimizer


class DrivenModel(_compat.models.Connector):
    """Puts a `Driver` in place of each of Keras's own step functions.

    It comes after the user's class, so a class that overrides one of these methods still can.
    """

    train_function: Any
    test_function: Any
    predict_function: Any

    def make_train_function(self, force: bool = False) -> Any:
        if force or self.train_function is None:
            frozen_layers.note(self)
            self.train_function = _driver(self, "train")
        if isinstance(driver := self.train_function, Driver):
            driver.upkeep.before_run()
            _compat.models.show_graph(self, driver.traced_execution)
        return self.train_function

    def make_test_function(self, force: bool = False) -> Any:
        if force or self.test_function is None:
            self.test_function = _driver(self, "test")
        return self.test_function

    def make_predict_function(self, force: bool = False) -> Any:
        if force or self.predict_function is None:
            self.predict_function = _driver(self, "predict")
        return self.predict_function


class WrappedModelMixin(_compat.Mixin):
    """A user's own `train_step`, `test_step` and `compute_loss` run inside the methods here."""

    _syncbn_base: type[Model]
    _syncbn_wrapped = True

    def compile(self, *args: Any, **kwargs: Any) -> None:
        def wrapped(value: object) -> object:
            return wrap_optimizer(value) if is_optimizer(value) else value

        with _compat.scope_of(self.distribute_strategy):
            # A custom `compile` may take several optimizers, under any names.
            bound = inspect.signature(super().compile).bind(*args, **kwargs)
            if "optimizer" in bound.signature.parameters:
                bound.apply_defaults()
                optimizer = _compat.models.resolve_optimizer(bound.arguments["optimizer"])
                bound.arguments["optimizer"] = optimizer
            super().compile(
                *map(wrapped, bound.args), **{k: wrapped(v) for k, v in bound.kwargs.items()}
            )
            frozen_layers.forget(self)
            wrap_compiled(self)

    def compile_from_config(self, config: Config) -> None:
        base = self._syncbn_base
        if (base.compile, base.compile_from_config) == (
            keras.Model.compile,
            keras.Model.compile_from_config,
        ):
            with _compat.scope_of(self.distribute_strategy):
                _compat.models.compile_from_config(self, config)
        else:
            super().compile_from_config(config)

    @tf_internals.unconverted
    def __call__(self, *args: Nest, **kwargs: Nest) -> Nest:
        if pieces.size_of(self):
            pieces.warn_if_trained_whole(self, kwargs.get("training"))
        return super().__call__(*args, **kwargs)

    @tf_internals.unconverted
    def train_step(self, data: Nest) -> Nest:
        if pieces.size_of(self) and not _step.current().piece:
            pieces.warn_of_whole_batch(self)
        return run_step(self, "train", super().train_step, data)

    @tf_internals.unconverted
    def test_step(self, data: Nest) -> Nest:
        return run_step(self, "test", super().test_step, data)

    @tf_internals.unconverted
    def predict_step(self, data: Nest) -> Nest:
        return run_step(self, "predict", super().predict_step, data)

    def compute_loss(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        targets = args[1] if len(args) > 1 else kwargs.get("y")
        outputs = args[2] if len(args) > 2 else kwargs.get("y_pred")
        return LossHooks.total_loss(
            functools.partial(super().compute_loss, *args, **kwargs), targets, outputs
        )

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Takes this model's list of weights, or its stock twin's, which lacks the carriers."""
        own, stock = self.weights, _compat.layers.stock_weights(self)
        if len(weights) == len(stock) != len(own):
            given = dict(zip(map(id, stock), weights))
            weights = [given[id(w)] if id(w) in given else w.numpy() for w in own]
        super().set_weights(weights)


def _driver(model: Model, kind: Kind) -> Driver:
    size = pieces.size_of(model)
    return Driver(model, kind) if size is None else SplitDriver(model, kind, size)


def wrap_compiled(model: Model) -> None:
    """Wraps the optimizers that a model holds, with the loss scaler that `compile` may add."""
    for optimizer in optimizers_of(model):
        wrap_optimizer(optimizer)
    remembers = any(layer.accumulated for layer in our_layers(model))
    for updater in updaters_of(model):
        updater.expect_pieces(model.distribute_strategy, remembers and bool(pieces.size_of(model)))
    _compat.losses.hook(model, LossHooks())
    for layer in our_layers(model):
        layer._wraps_model = True
    frozen_layers.keep(model)
    _compat.models.forget_traces(model)
    compiled_calls.forget_warning(model)
