"""Where a Keras 2 optimizer, current or legacy, is intercepted."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn._compat import tf_internals
from keras_syncbn._compat.hooks import Interceptor, Mixin, Pairs
from keras_syncbn._compat.selection import keras
from keras_syncbn._compat.variables import weights_among

_Legacy = keras.optimizers.legacy.Optimizer
LossScaler = keras.mixed_precision.LossScaleOptimizer
OPTIMIZERS = (keras.optimizers.Optimizer, _Legacy, LossScaler)


class _Hooks(Mixin):
    """Keras 2 may sum the gradients in one call and apply them in another, as its scaler does."""

    _syncbn: Interceptor

    def _aggregate(self, pairs: Iterable[tuple[Any, Any]], base: Callable[..., Any]) -> Any:
        if self._syncbn.in_base_step():
            return base(pairs)
        return self._syncbn.aggregate(list(pairs), base)

    def _intercept(self, pairs: Pairs, skip_sum: bool, base_step: Callable[..., Any]) -> Any:
        if self._syncbn.in_base_step():
            return base_step(pairs)
        with tf.init_scope():
            self._build_on([variable for _, variable in pairs])
        self._syncbn.apply(pairs, base_step, skip_sum)
        return self.iterations


class _CurrentHooks(_Hooks):
    def build(self, var_list: Sequence[Any]) -> None:
        super().build(weights_among(var_list))
        self._syncbn.build(var_list)

    def _build_on(self, variables: Sequence[Any]) -> None:
        self.build(variables)

    @tf.autograph.experimental.do_not_convert
    def aggregate_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        return self._aggregate(grads_and_vars, super().aggregate_gradients)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        skip_gradients_aggregation: bool = False,
        experimental_aggregate_gradients: bool = True,
        **kwargs: Any,
    ) -> Any:
        base = super().apply_gradients
        kwargs.update({"name": name} if name else {})
        skip_sum = skip_gradients_aggregation or not experimental_aggregate_gradients
        return self._intercept(list(grads_and_vars), skip_sum, lambda pairs: base(pairs, **kwargs))

    def load_own_variables(self, store: Any) -> None:
        # An additive variable divides what it is assigned, which an HDF5 data set cannot be.
        super().load_own_variables({key: np.asarray(value) for key, value in store.items()})

    def finalize_variable_values(self, var_list: Sequence[Any]) -> None:
        super().finalize_variable_values(weights_among(var_list))


class _LegacyHooks(_Hooks):
    def _create_all_weights(self, var_list: Sequence[Any]) -> None:
        super()._create_all_weights(weights_among(var_list))
        self._syncbn.build(var_list)

    def _build_on(self, variables: Sequence[Any]) -> None:
        self._create_all_weights(variables)

    @tf.autograph.experimental.do_not_convert
    def _aggregate_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        return self._aggregate(grads_and_vars, super()._aggregate_gradients)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
        **kwargs: Any,
    ) -> Any:
        base = super().apply_gradients
        kwargs.update({"name": name} if name else {})
        skip_sum = not experimental_aggregate_gradients
        result = self._intercept(list(grads_and_vars), skip_sum, lambda p: base(p, **kwargs))
        if tf.executing_eagerly():
            return result
        # The legacy loss scaler branches between this and one op, which a graph turns into True.
        if not tf_internals.can_merge_replicas():
            return tf.constant(True)
        return tf.distribute.get_replica_context().merge_call(lambda _: tf.constant(True))


class _ScalerHooks(Mixin):
    """Keras 2's loss scaler needs none. Its inner optimizer is wrapped too, and does the work."""


def hooks_for(cls: type) -> type:
    if issubclass(cls, LossScaler):
        return _ScalerHooks
    return _LegacyHooks if issubclass(cls, _Legacy) else _CurrentHooks


def is_factory(cls: type) -> bool:
    """Whether calling the class makes an instance of another."""
    return cls is LossScaler


def may_intercept(optimizer: Any) -> bool:
    """Returns False if the optimizer would surely take the statistics for weights."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    delegates = [spec["optimizer"] for spec in getattr(inner, "optimizer_specs", ())]
    return not isinstance(inner, OPTIMIZERS) or any(
        isinstance(candidate, _Hooks) for candidate in (inner, *delegates)
    )


def summing_method(optimizer: Any) -> tuple[str, bool]:
    """Names the method that sums gradients over replicas, and says whether it is Keras's own."""
    cls = getattr(optimizer, "_syncbn_base", type(optimizer))
    if not isinstance(optimizer, _Legacy):
        stock = keras.optimizers.Optimizer.aggregate_gradients
        return "aggregate_gradients", cls.aggregate_gradients is stock
    # A legacy optimizer also takes its way to sum as an argument.
    aggregator = getattr(optimizer, "gradient_aggregator", None)
    plain = aggregator is None or aggregator.__module__.startswith(keras.__name__ + ".")
    return (
        "_aggregate_gradients",
        plain and cls._aggregate_gradients is _Legacy._aggregate_gradients,
    )


def loss_scale(optimizer: Any, scaler: Any) -> Any:
    """Returns the factor on the loss of the current step, or None if it is not known."""
    if scaler is not None:
        return scaler.loss_scale
    if not is_inside_scaler(optimizer):
        return None
    # A dynamic scaler saves its state with its inner optimizer.
    state = tf.train.TrackableView.children(optimizer).get("loss_scale")
    return None if state is None else state.current_loss_scale


def is_inside_scaler(optimizer: Any) -> bool:
    """Whether a scaler has this optimizer sum the gradients first, to look for an overflow."""
    return getattr(optimizer, "_is_wrapped_by_loss_scale_optimizer", False)


def new_state(optimizer: Any, name: str, shape: Any, dtype: tf.DType, additive: bool) -> Any:
    """Makes a variable of zeros. An additive one is saved as the sum of the replicas' copies."""
    local = {
        "synchronization": tf.VariableSynchronization.ON_READ,
        "aggregation": tf.VariableAggregation.SUM,
    }
    return tf.Variable(
        lambda: tf.zeros(shape, dtype), trainable=False, name=name, **(local if additive else {})
    )


def save_with(optimizer: Any, name: str, variable: Any) -> None:
    """Adds a variable to the end of the optimizer's saved state."""
    if isinstance(optimizer, _Legacy):
        optimizer._weights.append(variable)
        optimizer._track_trackable(variable, name)
    else:
        optimizer._variables.append(variable)


def take_over(optimizer: Any) -> tuple[list[Any], int, Pairs]:
    """Readies an optimizer that may have been in use for being wrapped.

    Keras 2 keeps no list of its variables and does not accumulate, so there is nothing to return.
    """
    built = not isinstance(optimizer, LossScaler) and getattr(optimizer, "_built", False)
    if built and not int(optimizer.iterations.numpy()):
        # A refused first step has made slots for the statistics, which would spoil saved files.
        optimizer._variables = [optimizer.iterations]
        optimizer._built = False
    return [], 0, []


def is_overwritten(variable: Any) -> bool:
    """Whether the variable's gradient is its new value, which Keras 2 does not have."""
    return False
