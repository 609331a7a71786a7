"""Where a Keras 2 optimizer, current or legacy, is intercepted."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _warnings
from keras_syncbn._compat import selection, tf_internals
from keras_syncbn._compat.hooks import (
    Aggregation,
    BaseStep,
    Interceptor,
    LossScaleListener,
    Mixin,
    Pair,
    Pairs,
)
from keras_syncbn._compat.selection import Optimizer, Variable, keras
from keras_syncbn._compat.variables import owner_of, setting_up, weights_among
from keras_syncbn._patching import wrap_for_good

_Legacy = keras.optimizers.legacy.Optimizer
LossScaler = keras.mixed_precision.LossScaleOptimizer
OPTIMIZERS = (keras.optimizers.Optimizer, _Legacy, LossScaler)


class _Hooks(Mixin):
    """Keras 2 may sum the gradients in one call and apply them in another, as its scaler does."""

    _syncbn: Interceptor

    def _aggregate(self, given: Iterable[Pair], base_sum: Callable[[Pairs], Pairs]) -> Pairs:
        """Sums the gradients, and notes for `_intercept` what it did.

        It never sums pseudo-gradients, which would round them. For a loss scaler it sums nothing,
        so that an accumulated update still communicates only once.
        """
        pairs, scaling = list(given), self._syncbn.loss_scaling
        if self._syncbn.in_base_step():
            return base_sum(pairs)
        scale = scaling.scale() if _is_inside_scaler(self) else None
        if scale is not None:
            pairs = _with_payload_restored(pairs, scale)
        if _is_inside_scaler(self):
            pairs = scaling.claim_early(pairs)
        dense = [i for i, (gradient, _) in enumerate(pairs) if isinstance(gradient, tf.Tensor)]
        deferred = bool(_is_inside_scaler(self) and dense)
        self._syncbn.aggregation.set(Aggregation(not deferred, scale))
        if deferred:
            return _with_shared_overflow(pairs, dense[0], scaling)
        places = [i for i, (g, v) in enumerate(pairs) if g is not None and not owner_of(v)]
        totals = dict(zip(places, base_sum([pairs[place] for place in places])))
        return [totals.get(place, pair) for place, pair in enumerate(pairs)]

    def _intercept(self, pairs: Pairs, skip_sum: bool, base_step: BaseStep) -> object:
        if self._syncbn.in_base_step():
            return base_step(pairs)
        with setting_up():
            self._build_on([variable for _, variable in pairs])
        self._syncbn.apply(pairs, base_step, self._earlier_sum(pairs) if skip_sum else None)
        return self.iterations

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes the data sets of an `.h5` file too, which an additive variable cannot divide."""
        super().set_weights(list(map(np.asarray, weights)))

    def _earlier_sum(self, pairs: Pairs) -> Aggregation:
        noted = self._syncbn.aggregation.get()
        self._syncbn.aggregation.set(None)
        several = tf.distribute.get_strategy().num_replicas_in_sync > 1
        if not noted and several and any(owner_of(variable) for _, variable in pairs):
            _warnings.warn(
                "Aggregation is skipped (`skip_gradients_aggregation` or "
                "`experimental_aggregate_gradients`), but the statistics are pooled over the "
                "replicas all the same. If you summed their gradients too, values are counted "
                "more than once. Leave out those for which `is_statistic` holds."
            )
        return noted or Aggregation(summed=True)


def _with_payload_restored(pairs: Pairs, scale: tf.Tensor) -> Pairs:
    """Undoes the division by the loss scale, which Keras 2 applies to pseudo-gradients too."""
    return [
        (g * tf.cast(scale, g.dtype) if g is not None and owner_of(v) else g, v) for g, v in pairs
    ]


def _with_shared_overflow(pairs: Pairs, place: int, scaling: LossScaleListener) -> Pairs:
    """Puts NaN in the gradient at `place` if any replica has overflowed.

    The scaler would learn of an overflow from the sum, which is not taken until later.
    """
    values = [getattr(gradient, "values", gradient) for gradient, _ in pairs]
    finite = [tf.reduce_all(tf.math.is_finite(value)) for value in values if value is not None]
    gradient, variable = pairs[place]
    marked = tf.where(scaling.all_finite(tf.reduce_all(finite)), gradient, float("nan"))
    return [*pairs[:place], (marked, variable), *pairs[place + 1 :]]


class _CurrentHooks(_Hooks):
    def build(self, var_list: Sequence[Variable]) -> None:
        super().build(weights_among(var_list))
        self._syncbn.build(var_list)

    def _build_on(self, variables: Sequence[Variable]) -> None:
        self.build(variables)

    @tf.autograph.experimental.do_not_convert
    def aggregate_gradients(self, grads_and_vars: Iterable[Pair]) -> Any:
        return self._aggregate(grads_and_vars, super().aggregate_gradients)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[Pair],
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
        # Keras skips a file that has another number of variables.
        for variable in self.variables:
            variable.syncbn_just_loaded = len(store.keys()) == len(self.variables)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        super().finalize_variable_values(weights_among(var_list))


class _LegacyHooks(_Hooks):
    def _create_all_weights(self, var_list: Sequence[Variable]) -> None:
        super()._create_all_weights(weights_among(var_list))
        self._syncbn.build(var_list)

    def _build_on(self, variables: Sequence[Variable]) -> None:
        self._create_all_weights(variables)

    @tf.autograph.experimental.do_not_convert
    def _aggregate_gradients(self, grads_and_vars: Iterable[Pair]) -> Any:
        return self._aggregate(grads_and_vars, super()._aggregate_gradients)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self,
        grads_and_vars: Iterable[Pair],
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
    """The scaler's inner optimizer is wrapped too, and does the work."""

    _syncbn: Interceptor

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Iterable[Pair], *args: Any, **kwargs: Any) -> Any:
        if not self._syncbn.is_in_piece():
            return super().apply_gradients(grads_and_vars, *args, **kwargs)
        # The scaler sees only the sum of the pieces.
        pairs = _with_payload_restored(list(grads_and_vars), self.loss_scale)
        return self.inner_optimizer.apply_gradients(pairs, *args, **kwargs)


def meet_each_scaler(hook: Callable[[Optimizer], bool]) -> None:
    """From now on, `hook` is given each of Keras's own loss scalers once it is made."""
    module = selection.internal("mixed_precision.loss_scale_optimizer")
    classes = module.LossScaleOptimizer, module.LossScaleOptimizerV3

    def made(make: Callable[..., None], scaler: Optimizer, *args: Any, **kwargs: Any) -> None:
        make(scaler, *args, **kwargs)
        if type(scaler) in classes:  # A subclass may not have finished making itself.
            hook(scaler)

    for cls in classes:
        wrap_for_good(cls, "__init__", made)


def hooks_for(cls: type) -> type:
    if issubclass(cls, LossScaler):
        return _ScalerHooks
    return _LegacyHooks if issubclass(cls, _Legacy) else _CurrentHooks


def is_factory(cls: type) -> bool:
    """Whether calling the class makes an instance of another."""
    return cls is LossScaler


def may_intercept(optimizer: Optimizer) -> bool:
    """Returns False if the optimizer would surely take the statistics for weights."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    delegates = [spec["optimizer"] for spec in getattr(inner, "optimizer_specs", ())]
    return not isinstance(inner, OPTIMIZERS) or any(
        isinstance(candidate, _Hooks) for candidate in (inner, *delegates)
    )


def summing_method(optimizer: Optimizer) -> tuple[str, bool]:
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


def loss_scale(optimizer: Optimizer, scaler: Optimizer) -> Any:
    """Returns the factor on the loss of the current step, or None if it is not known."""
    if scaler is not None:
        return scaler.loss_scale
    if not _is_inside_scaler(optimizer):
        return None
    # A dynamic scaler saves its state with its inner optimizer.
    state = tf.train.TrackableView.children(optimizer).get("loss_scale")
    return None if state is None else state.current_loss_scale


def _is_inside_scaler(optimizer: Optimizer) -> bool:
    """Whether a scaler has this optimizer sum the gradients first, to look for an overflow."""
    return getattr(optimizer, "_is_wrapped_by_loss_scale_optimizer", False)


def new_state(optimizer: Optimizer, name: str, shape: Any, dtype: tf.DType, additive: bool) -> Any:
    """Makes a variable of zeros. An additive one is saved as the sum of the replicas' copies."""
    local = {
        "synchronization": tf.VariableSynchronization.ON_READ,
        "aggregation": tf.VariableAggregation.SUM,
    }
    return tf.Variable(
        lambda: tf.zeros(shape, dtype), trainable=False, name=name, **(local if additive else {})
    )


def save_with(optimizer: Optimizer, name: str, variable: Variable) -> None:
    """Adds a variable to the end of the optimizer's saved state."""
    if isinstance(optimizer, _Legacy):
        optimizer._weights.append(variable)
        optimizer._track_trackable(variable, name)
    else:
        optimizer._variables.append(variable)


def was_just_loaded(variable: Variable) -> bool:
    """Tells a layer, once, that its optimizer has loaded the variable from the same file."""
    return vars(variable).pop("syncbn_just_loaded", False)


def stop_saving(optimizer: Optimizer, name: str, variable: Variable) -> None:
    """Undoes `save_with`."""
    saved = optimizer._weights if isinstance(optimizer, _Legacy) else optimizer._variables
    kept = [other for other in saved if other is not variable]
    if isinstance(optimizer, _Legacy):
        optimizer._weights = kept
        tf.__internal__.tracking.AutoTrackable._delete_tracking(optimizer, name)
    else:
        optimizer._variables = kept


def take_over(optimizer: Optimizer) -> tuple[list[Any], int, Pairs]:
    """Readies an optimizer that may have been in use for being wrapped.

    Keras 2 keeps no list of its variables and does not accumulate, so there is nothing to return.
    """
    built = not isinstance(optimizer, LossScaler) and getattr(optimizer, "_built", False)
    if built and not int(optimizer.iterations.numpy()):
        # A refused first step has made slots for the statistics, which would spoil saved files.
        optimizer._variables = [optimizer.iterations]
        optimizer._built = False
    return [], 0, []


def is_overwritten(variable: Variable) -> bool:
    """Whether the variable's gradient is its new value, which Keras 2 does not have."""
    return False
