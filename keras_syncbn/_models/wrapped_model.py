"""What `wrap_model` changes in a model's `compile`, `fit` and `set_weights`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import keras
from keras_syncbn._models import loss_weights
from keras_syncbn._models.compiled_calls import CompiledCalls
from keras_syncbn._models.distributed_fit import DistributedSteps
from keras_syncbn._models.loss_weights import LossHooks
from keras_syncbn._optimizer.wrapper import wrap_optimizer
from keras_syncbn._statistics import delivery


class WrappedModelMixin(_compat.models.TrainingHooks):
    """A user's own `train_step`, `test_step` and `compute_loss` run inside the methods here."""

    _syncbn_base: Any
    _syncbn_wrapped = True

    def compile(self, *args: Any, **kwargs: Any) -> None:
        def wrapped(value: Any) -> Any:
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

    def compile_from_config(self, config: dict[str, Any]) -> None:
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
    def train_step(self, data: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if not vars(self).get("_syncbn_watched") or not tf.executing_eagerly():
                self.__dict__["_syncbn_watched"] = True
                stack.enter_context(delivery.watching_step())
            stack.enter_context(_compiling(self))
            step = stack.enter_context(loss_weights.in_step(self, data))
            for updater in _updaters(self):
                stack.enter_context(updater.weighted(step.weight))
            return super().train_step(data)

    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Any) -> Any:
        with _compiling(self), loss_weights.in_step(self, data):
            return super().test_step(data)

    @tf.autograph.experimental.do_not_convert
    def predict_step(self, data: Any) -> Any:
        with _compiling(self):
            return _compat.tf_internals.with_autograph(super().predict_step)(data)

    def compute_loss(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        return LossHooks.total_loss(functools.partial(super().compute_loss, *args, **kwargs))

    def _syncbn_distribute(self, replica_step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return DistributedSteps(self, replica_step)

    def _syncbn_end_epoch(self) -> None:
        """Reports what a step under XLA could not, before any callback saves the model."""
        for updater in _updaters(self):
            if updater.alarm:
                updater.alarm.report()

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes this model's list of weights, or its stock twin's, which lacks the carriers."""
        own, stock = self.weights, _compat.layers.stock_weights(self)
        if len(weights) == len(stock) != len(own):
            given = dict(zip(map(id, stock), weights))
            weights = [given[id(w)] if id(w) in given else w.numpy() for w in own]
        super().set_weights(weights)


def wrap_compiled(model: Any) -> None:
    """Wraps the optimizers that a model holds, with the loss scaler that `compile` may add."""
    for optimizer in _optimizers(model):
        wrap_optimizer(optimizer)
    _compat.models.hook_losses(model, LossHooks)
    _compat.models.log_first_replica(model)
    _compat.models.forget_traces(model)
    vars(model).pop("_syncbn_watched", None)
    vars(model).pop("_syncbn_calls", None)


def _compiling(model: Any) -> contextlib.AbstractContextManager[None]:
    """With one replica, Keras compiles the whole step."""
    if _collectives.replica_count() > 1 and _compat.models.wants_jit(model):
        return vars(model).setdefault("_syncbn_calls", CompiledCalls(model)).in_step()
    return contextlib.nullcontext()


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, _compat.optimizers.OPTIMIZERS)


def _optimizers(model: Any) -> list[Any]:
    return list(filter(_is_optimizer, vars(model).values()))


def _updaters(model: Any) -> list[Any]:
    updaters = (vars(optimizer).get("_syncbn") for optimizer in _optimizers(model))
    return list(dict.fromkeys(filter(None, updaters)))
