"""Where a Keras 2 optimizer, current or legacy, is intercepted."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _checks
from keras_syncbn._compat import common
from keras_syncbn._compat.common import Mixin
from keras_syncbn._compat.interception import Interceptor, Pairs, weights_among
from keras_syncbn._compat.selection import keras

_Legacy = keras.optimizers.legacy.Optimizer
LossScaler = keras.mixed_precision.LossScaleOptimizer
OPTIMIZERS = (keras.optimizers.Optimizer, _Legacy, LossScaler)


class _Hooks(Mixin):
    """Keras 2 may sum the gradients in one call and apply them in another, as its loss scaler does.

    The first call then leaves a note per replica that says whether it really summed the weights'
    gradients. It never sums the statistics', which would round them.
    """

    _syncbn: Interceptor

    def _notes(self) -> dict[int, bool]:
        return self.__dict__.setdefault("_syncbn_notes", {})

    def _aggregate(
        self, grads_and_vars: Iterable[tuple[Any, Any]], base: Callable[..., Any]
    ) -> Any:
        if self._syncbn.in_base_step():
            return base(grads_and_vars)
        pairs = list(grads_and_vars)
        scaler = common.calling_instance(LossScaler)
        if scaler and scaler._gradients_have_been_unscaled:
            pairs = [(_rescaled(g, v, scaler.loss_scale), v) for g, v in pairs]
        dense = [i for i, (gradient, _) in enumerate(pairs) if isinstance(gradient, tf.Tensor)]
        deferred = bool(scaler and dense)
        self._notes()[_replica()] = not deferred
        if deferred:
            return _spread_overflow(pairs, dense[0])
        weights = [i for i, (g, v) in enumerate(pairs) if g is not None and not common.owner_of(v)]
        for index, pair in zip(weights, base([pairs[i] for i in weights])):
            pairs[index] = pair
        return pairs

    def _intercept(self, pairs: Pairs, skipped: bool, base_step: Callable[..., Any]) -> Any:
        if self._syncbn.in_base_step():
            return base_step(pairs)
        with tf.init_scope():
            self._build_on([variable for _, variable in pairs])
        summed = self._notes().pop(_replica(), None) if skipped else False
        if summed is None:
            summed = True
            replicas = tf.distribute.get_strategy().num_replicas_in_sync
            if replicas > 1 and any(common.owner_of(v) for _, v in pairs):
                _checks.warn(
                    "Aggregation is skipped (`skip_gradients_aggregation` or "
                    "`experimental_aggregate_gradients`), but the statistics are pooled over the "
                    "replicas all the same. If you summed their gradients too, values are counted "
                    "more than once. Leave out those for which `is_statistic` holds."
                )
        self._syncbn.apply(pairs, base_step, summed)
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
        skipped = skip_gradients_aggregation or not experimental_aggregate_gradients
        return self._intercept(list(grads_and_vars), skipped, lambda pairs: base(pairs, **kwargs))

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
        skipped = not experimental_aggregate_gradients
        result = self._intercept(list(grads_and_vars), skipped, lambda pairs: base(pairs, **kwargs))
        if tf.executing_eagerly():
            return result
        # The legacy loss scaler branches between this and one op, which a graph turns into True.
        return tf.distribute.get_replica_context().merge_call(lambda _: tf.constant(True))


class _ScalerHooks(Mixin):
    """Keras 2's loss scaler needs none: its inner optimizer is wrapped too, and sees it call."""


def _replica() -> int:
    context = tf.distribute.get_replica_context()
    return int(tf.get_static_value(context.replica_id_in_sync_group)) if context else 0


def _rescaled(gradient: Any, variable: Any, loss_scale: tf.Tensor) -> Any:
    """Pseudo-gradients were never scaled, but the scaler has divided them like the rest."""
    if gradient is None or not common.owner_of(variable):
        return gradient
    return gradient * tf.cast(loss_scale, gradient.dtype)


def _spread_overflow(pairs: Pairs, index: int) -> Pairs:
    """Shows the scaler any replica's overflow, which it would otherwise learn from the sum."""
    is_finite = common.internal("mixed_precision.loss_scale_optimizer")._is_all_finite
    finite = common.on_all_replicas(is_finite([gradient for gradient, _ in pairs]))
    gradient, variable = pairs[index]
    pairs[index] = tf.where(finite, gradient, tf.constant(float("nan"), gradient.dtype)), variable
    return pairs


def hooks_for(cls: type) -> type:
    if issubclass(cls, LossScaler):
        return _ScalerHooks
    return _LegacyHooks if issubclass(cls, _Legacy) else _CurrentHooks


def is_factory(cls: type) -> bool:
    """Whether calling the class makes an instance of another."""
    return cls is LossScaler


def may_intercept(optimizer: Any) -> bool:
    """False if the statistics would surely be taken for weights."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    delegates = [spec["optimizer"] for spec in getattr(inner, "optimizer_specs", ())]
    return not isinstance(inner, OPTIMIZERS) or any(
        isinstance(candidate, _Hooks) for candidate in (inner, *delegates)
    )


def add_state(optimizer: Any, name: str, shape: Any, dtype: tf.DType, additive: bool) -> Any:
    """A variable of zeros that is saved with the optimizer; as its sum if it is additive."""
    local = {
        "synchronization": tf.VariableSynchronization.ON_READ,
        "aggregation": tf.VariableAggregation.SUM,
    }
    variable = tf.Variable(
        lambda: tf.zeros(shape, dtype), trainable=False, name=name, **(local if additive else {})
    )
    if isinstance(optimizer, _Legacy):
        optimizer._weights.append(variable)
        optimizer._track_trackable(variable, name)
        optimizer._handle_deferred_dependencies(name, variable)
    else:
        optimizer._variables.append(variable)
    return variable


def take_over(optimizer: Any) -> tuple[list[Any], int, Pairs]:
    """Readies an optimizer that may have been in use for being wrapped.

    Keras 2 keeps no list of its variables and does not accumulate, so there is nothing to return.
    """
    if getattr(optimizer, "_built", False) and not int(optimizer.iterations.numpy()):
        # A refused first step has made slots for the statistics, which would spoil saved files.
        optimizer._variables = [optimizer.iterations]
        optimizer._built = False
    return [], 0, []


def passes_through(variable: Any) -> bool:
    """Whether the gradient is a new value, which Keras 2 does not have."""
    return False
