"""Models in Keras 2, whose `fit` already runs on several workers."""

import functools
from typing import Any

import tensorflow as tf

from keras_syncbn._compat import common, rows
from keras_syncbn._compat.selection import keras

# Their configs list their layers.
TRANSPARENT = (keras.Sequential, common.internal("engine.functional").Functional)
_Losses: Any = common.internal("engine.compile_utils").LossesContainer

TrainingHooks = rows.RowWeighted


class _WeightedLosses(_Losses):
    """A custom `train_step` often calls `compiled_loss` and not `compute_loss`."""

    def build(self, y_pred: Any) -> None:
        super().build(y_pred)
        self.weight_by_rows()

    def weight_by_rows(self) -> None:
        self._losses: list[Any] = [loss and rows.CompiledLoss(loss) for loss in self._losses]

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> tf.Tensor:
        return rows.weighted(functools.partial(super().__call__, *args, **kwargs))


def after_compile(model: Any) -> None:
    if model.distribute_reduction_method == "auto":
        # Metrics cover all replicas already, and "auto" would add up the workers' logs.
        model.distribute_reduction_method = "first"
    if type(model.compiled_loss) is _Losses:
        model.compiled_loss.__class__ = _WeightedLosses
        if model.compiled_loss._built:
            model.compiled_loss.weight_by_rows()


def compile_from_config(model: Any, config: dict[str, Any]) -> None:
    """As Keras's, which declines to run for a class that overrides `compile`."""
    model.compile(**keras.utils.deserialize_keras_object(config))
    if isinstance(model.optimizer, keras.optimizers.Optimizer) and model.built:
        model.optimizer.build(model.trainable_variables)


def resolve_optimizer(optimizer: Any) -> Any:
    return tf.nest.map_structure(keras.optimizers.get, optimizer)


def forget_traces(model: Any) -> None:
    model._reset_compile_cache()


def uncompile(model: Any) -> None:
    forget_traces(model)
    for name in ("_compile_config", "loss"):
        if name in vars(model):
            delattr(model, name)
    model._is_compiled = False
    model.optimizer = model.compiled_loss = model.compiled_metrics = None
