"""Where a Keras 3 optimizer is intercepted."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_syncbn import _checks
from keras_syncbn._compat import common
from keras_syncbn._compat.common import Mixin
from keras_syncbn._compat.interception import Interceptor, Pairs, weights_among

OPTIMIZERS = (keras.optimizers.Optimizer,)
LossScaler = keras.optimizers.LossScaleOptimizer
_AVERAGES = "_model_variables_moving_average"


class _Hooks(Mixin):
    _syncbn: Interceptor
    built: bool

    def build(self, *args: Any, **kwargs: Any) -> None:
        (variables,) = map(list, (*args, *kwargs.values()))  # its name differs by class
        if not self.built:
            with self._syncbn.hiding_accumulation():
                super().build(weights_among(variables))
            self.built = True
        self._syncbn.build(variables)

    @property
    def iterations(self) -> Any:
        with self._syncbn.hiding_accumulation():
            return super().iterations

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]], **kwargs: Any) -> Any:
        base = super().apply_gradients
        if self._syncbn.in_base_step():
            return base(grads_and_vars, **kwargs)
        self._intercept(list(grads_and_vars), lambda pairs: base(pairs, **kwargs))
        return self.iterations

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        base = super().apply
        if self._syncbn.in_base_step():
            return base(grads, trainable_variables)
        given = self._syncbn.variables if trainable_variables is None else trainable_variables
        variables = list(given)
        if len(grads) != len(variables):
            raise ValueError(
                f"Received {len(grads)} gradients for {len(variables)} variables. Pass the "
                "variables with them, or `build` the optimizer on all of them first."
            )
        scaler = common.calling_instance(LossScaler)
        if scaler and not isinstance(scaler, _ScalerHooks) and _several_replicas():
            _checks.warn(
                "Keras's LossScaleOptimizer looks for an overflow on the first replica only, so "
                "one on another replica makes the weights NaN. Call `wrap_model(model)` before "
                "`compile`, or pass the LossScaleOptimizer itself to `wrap_optimizer`."
            )
        self._intercept(list(zip(grads, variables)), lambda pairs: base(*map(list, zip(*pairs))))
        return None

    def _intercept(self, pairs: Pairs, base_step: Any) -> None:
        if pairs:
            _build_once(self, [variable for _, variable in pairs])
            self._syncbn.apply(pairs, base_step)

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        super().finalize_variable_values(weights_among(var_list))


class _ScalerHooks(Mixin):
    """The inner optimizer is wrapped too and does the rest."""

    _syncbn: Interceptor

    def build(self, var_list: Sequence[Any]) -> None:
        with self._syncbn.hiding_accumulation():
            super().build(var_list)

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if trainable_variables is not None:
            _build_once(self, list(trainable_variables))
        super().apply(grads, trainable_variables)

    def check_finite(self, grads: Sequence[Any]) -> tf.Tensor:
        return common.on_all_replicas(super().check_finite(grads))


class _PaddedAverages(_Hooks):
    """For a `SwapEMAWeights` that pairs the averages with all the model's variables by position.

    It gets a copy of each statistic as that statistic's average, so its swap changes nothing.
    """

    @property
    def _model_variables_moving_average(self) -> list[Any]:
        if _AVERAGES not in vars(self):
            raise AttributeError(_AVERAGES)
        if not common.calling_instance(keras.callbacks.SwapEMAWeights):
            return vars(self)[_AVERAGES]
        averages = iter(vars(self)[_AVERAGES])
        with common.scope_of(self._distribution_strategy):
            return [
                tf.Variable(variable.numpy()) if common.owner_of(variable) else next(averages)
                for variable in self._syncbn.variables
            ]

    @_model_variables_moving_average.setter
    def _model_variables_moving_average(self, averages: list[Any]) -> None:
        self.__dict__[_AVERAGES] = averages


def _build_once(optimizer: Any, variables: list[Any]) -> None:
    """Outside the graph, for all replicas: some optimizers assign their slots as they build."""

    def build(_: tf.distribute.Strategy) -> None:
        with tf.init_scope(), keras.name_scope(optimizer.name):
            optimizer.build(variables)

    if not optimizer.built and (context := tf.distribute.get_replica_context()):
        context.merge_call(build)


def _several_replicas() -> bool:
    return tf.distribute.get_strategy().num_replicas_in_sync > 1


def hooks_for(cls: type) -> type:
    if issubclass(cls, LossScaler):
        return _ScalerHooks
    swap = keras.callbacks.SwapEMAWeights._tf_swap_variables
    return _PaddedAverages if "trainable_variables" in swap.__code__.co_names else _Hooks


def is_factory(cls: type) -> bool:
    """Whether calling the class makes an instance of another."""
    return False


def add_state(optimizer: Any, name: str, shape: Any, dtype: tf.DType, additive: bool) -> Any:
    """A variable of zeros that is saved with the optimizer; as its sum if it is additive."""
    local = {"synchronization": "on_read", "aggregation": "sum"} if additive else {}
    with keras.name_scope(optimizer.name):
        variable = keras.Variable(
            "zeros", tuple(shape), dtype.name, trainable=False, autocast=False, name=name, **local
        )
    optimizer._track_variable(variable)
    return variable.value


def take_over(optimizer: Any) -> tuple[list[Any], int, Pairs]:
    """Readies an optimizer that may have been in use for being wrapped.

    Returns the variables that it was built on, and the number of micro-batches and the gradients
    that Keras's own accumulation holds.
    """
    if not optimizer.built:
        return [], 0, []
    variables = list(optimizer._trainable_variables)
    if any(map(common.owner_of, variables)) and not int(optimizer._iterations.numpy()):
        # Its first step was refused, which can leave slots that were never initialized.
        for slot in list(optimizer._variables):
            if slot is not optimizer._iterations and slot is not optimizer._learning_rate:
                optimizer._untrack_variable(slot)
        optimizer._trainable_variables_indices, optimizer.built = {}, False
        return [], 0, []
    if optimizer.use_ema:
        # Keras pairs these two lists by position, and has no average for a statistic.
        averages = zip(variables, optimizer._model_variables_moving_average)
        optimizer._model_variables_moving_average = [
            average for variable, average in averages if common.owner_of(variable) is None
        ]
        optimizer._trainable_variables = weights_among(variables)
    if not optimizer.gradient_accumulation_steps:
        return variables, 0, []
    updates, pending = divmod(
        int(optimizer._iterations.numpy()), optimizer.gradient_accumulation_steps
    )
    optimizer._iterations.assign(updates)
    held = list(zip(optimizer._accumulated_gradients, variables))
    for accumulator, _ in held:
        optimizer._untrack_variable(accumulator)
    del optimizer._accumulated_gradients
    return variables, pending, [(a.value, v) for a, v in held if common.owner_of(v) is None]


def passes_through(variable: Any) -> bool:
    """Whether the gradient is a new value, as for float8 scales, which must not be summed."""
    return getattr(variable, "overwrite_with_gradient", False)
