"""What `wrap_model` changes in a model's `compile`, `fit` and `set_weights`."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step
from keras_syncbn._compat import Config, Model, Nest, Optimizer, keras
from keras_syncbn._fit import loss_weights
from keras_syncbn._fit.compiled_calls import CompiledCalls
from keras_syncbn._fit.loss_weights import LossHooks
from keras_syncbn._layer import layer_search
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._optimizer.updater import Updater
from keras_syncbn._optimizer.wrapper import wrap_optimizer
from keras_syncbn._statistics import delivery
from keras_syncbn._turns.turns import checked_results, keep_apart


class WrappedModelMixin(_compat.models.TrainingHooks):
    """A user's own `train_step`, `test_step` and `compute_loss` run inside the methods here."""

    _syncbn_base: type[Model]
    _syncbn_wrapped = True

    def compile(self, *args: Any, **kwargs: Any) -> None:
        def wrapped(value: object) -> object:
            return wrap_optimizer(value) if _is_optimizer(value) else value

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

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Nest) -> Nest:
        keep_apart(self)
        with contextlib.ExitStack() as stack:
            if not vars(self).get("_syncbn_watched") or not tf.executing_eagerly():
                self.__dict__["_syncbn_watched"] = True
                stack.enter_context(delivery.watching_step())
            stack.enter_context(_step.setting(warn_if_accumulated=None))
            stack.enter_context(_compiling(self))
            sizes = stack.enter_context(loss_weights.in_step(self, data))
            for updater in updaters_of(self):
                stack.enter_context(
                    updater.weighted(functools.partial(loss_weights.weight_of, sizes))
                )
            return checked_results(super().train_step(data))

    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Nest) -> Nest:
        keep_apart(self)
        with _compiling(self), loss_weights.in_step(self, data):
            return checked_results(super().test_step(data))

    @tf.autograph.experimental.do_not_convert
    def predict_step(self, data: Nest) -> Nest:
        keep_apart(self)
        with _compiling(self):
            return checked_results(_compat.tf_internals.with_autograph(super().predict_step)(data))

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


def wrap_compiled(model: Model) -> None:
    """Wraps the optimizers that a model holds, with the loss scaler that `compile` may add."""
    for optimizer in optimizers_of(model):
        wrap_optimizer(optimizer)
    _compat.models.hook_losses(model, LossHooks(functools.partial(_is_split, model)))
    for layer in layer_search.all_layers(model):
        if isinstance(layer, BatchNormReplica):
            layer._wraps_model = True
    _compat.models.log_first_replica(model)
    _compat.models.forget_traces(model)
    vars(model).pop("_syncbn_watched", None)
    vars(model).pop("_syncbn_calls", None)


def _compiling(model: Model) -> contextlib.AbstractContextManager[None]:
    """With one replica, Keras compiles the whole step."""
    if _collectives.replica_count() > 1 and _compat.models.wants_jit(model):
        return vars(model).setdefault("_syncbn_calls", CompiledCalls(model)).in_step()
    return contextlib.nullcontext()


def _is_split(model: Model) -> bool:
    return _collectives.replica_count() > 1 or any(
        updater.accumulates for updater in updaters_of(model)
    )


def _is_optimizer(value: object) -> bool:
    return isinstance(value, _compat.optimizers.OPTIMIZERS)


def optimizers_of(model: Model) -> list[Optimizer]:
    return list(filter(_is_optimizer, vars(model).values()))


def updaters_of(model: Model) -> list[Updater]:
    outer = optimizers_of(model)
    inner = [o.inner_optimizer for o in outer if isinstance(o, _compat.optimizers.LossScaler)]
    updaters = (vars(optimizer).get("_syncbn") for optimizer in outer + inner)
    return list(dict.fromkeys(filter(None, updaters)))
