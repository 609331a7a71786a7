"""Where a Keras 3 optimizer is intercepted."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_syncbn._compat.hooks import Interceptor, Mixin, Pair, Pairs
from keras_syncbn._compat.selection import Optimizer, Variable
from keras_syncbn._compat.variables import owner_of, scope_of, setting_up, weights_among
from keras_syncbn._patching import wrap_for_good

OPTIMIZERS = (keras.optimizers.Optimizer,)
LossScaler = keras.optimizers.LossScaleOptimizer
_AVERAGES = "_model_variables_moving_average"
_VERSION = tuple(map(int, keras.version().split(".")[:2]))


class _Hooks(Mixin):
    _syncbn: Interceptor
    built: bool

    def build(self, *args: Any, **kwargs: Any) -> None:
        # The name of the one argument differs from class to class.
        (variables,) = map(list, (*args, *kwargs.values()))
        if not self.built:
            with self._syncbn.base_view():
                super().build(weights_among(variables))
            self.built = True
        self._syncbn.build(variables)

    @property
    def iterations(self) -> Any:
        with self._syncbn.base_view():
            return super().iterations

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self, grads_and_vars: Iterable[Pair], **kwargs: Any) -> Any:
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
        self._intercept(list(zip(grads, variables)), lambda pairs: base(*map(list, zip(*pairs))))
        return None

    def _intercept(self, pairs: Pairs, base_step: Any) -> None:
        if pairs:
            build_once(self, [variable for _, variable in pairs])
            self._syncbn.apply(pairs, base_step)

    def _get_current_learning_rate(self) -> Any:
        if isinstance(self._learning_rate, keras.optimizers.schedules.LearningRateSchedule):
            return self._learning_rate(self._syncbn.schedule_step(self._iterations.value))
        return super()._get_current_learning_rate()

    def load_own_variables(self, store: Any) -> None:
        """Also takes the state of a stock optimizer that accumulates, in its other layout."""
        if not _is_stock_accumulation(self, len(store.keys())):
            return super().load_own_variables(store)
        with self._syncbn.base_view():
            config = self._syncbn_base.get_config(self)
        config["gradient_accumulation_steps"] = self.gradient_accumulation_steps
        with scope_of(self._distribution_strategy):
            stock = self._syncbn_base.from_config(config)
            stock.build(weights_among(self._syncbn.variables))
            stock.load_own_variables(store)
            _, pending, held = take_over(stock)
            for mine, theirs in zip(self.variables, stock.variables):
                mine.assign(theirs.value)
        return self._syncbn.resume(pending, held)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        with self._syncbn.base_view():
            super().finalize_variable_values(weights_among(var_list))


class _ScalerHooks(Mixin):
    """The scaler's inner optimizer is wrapped too, and does the rest."""

    _syncbn: Interceptor

    def build(self, var_list: Sequence[Variable]) -> None:
        with self._syncbn.base_view():
            super().build(var_list)

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if trainable_variables is not None:
            build_once(self, list(trainable_variables))
        if self._syncbn.is_in_piece():  # The scaler sees only the sum of the pieces.
            self.inner_optimizer.apply(grads, trainable_variables)
            return
        variables = self._syncbn.variables if trainable_variables is None else trainable_variables
        if len(grads) == len(variables):  # The inner optimizer refuses anything else.
            grads = [
                g for g, _ in self._syncbn.loss_scaling.claim_early(list(zip(grads, variables)))
            ]
        super().apply(grads, trainable_variables)

    def load_own_variables(self, store: Any) -> None:
        """The scaler's entry repeats that of its inner optimizer, which loads its own."""
        if not _is_stock_accumulation(
            self.inner_optimizer, len(store.keys()) - len(self._variables)
        ):
            return super().load_own_variables(store)
        for place, variable in enumerate(self._variables):
            variable.assign(store[str(place)])
        return None

    def _trackable_children(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """A checkpoint pairs this list by position, and a stock scaler's lacks the statistics."""
        children = super()._trackable_children(*args, **kwargs)
        return {name: child for name, child in children.items() if name != "_trainable_variables"}

    def check_finite(self, grads: Sequence[Any]) -> tf.Tensor:
        return self._syncbn.loss_scaling.all_finite(super().check_finite(grads))


class _PaddedAverages(_Hooks):
    """Before Keras 3.15, `SwapEMAWeights` pairs the averages with all the model's variables.

    So all but the base optimizer see a copy of each statistic as its average, and a swap leaves
    the statistics as they are.
    """

    @property
    def _model_variables_moving_average(self) -> list[Any]:
        if _AVERAGES not in vars(self):
            raise AttributeError(_AVERAGES)
        if self._syncbn.in_base_view():
            return vars(self)[_AVERAGES]
        averages = iter(vars(self)[_AVERAGES])
        with tf.init_scope(), scope_of(self._distribution_strategy):
            return [
                tf.Variable(variable.numpy()) if owner_of(variable) else next(averages)
                for variable in self._syncbn.variables
            ]

    @_model_variables_moving_average.setter
    def _model_variables_moving_average(self, averages: list[Any]) -> None:
        self.__dict__[_AVERAGES] = averages


def _is_stock_accumulation(optimizer: Optimizer, saved: int) -> bool:
    """Whether a stock twin of this wrapped optimizer accumulates, and has this many variables."""
    updater = optimizer._syncbn
    if not (optimizer.built and updater.accumulates):
        return False
    base = len(optimizer.variables) - len(updater.saved_state)
    return saved == base + len(weights_among(updater.variables))


def build_once(optimizer: Optimizer, variables: list[Variable]) -> None:
    """Builds outside the graph and for all replicas, as some optimizers assign their new slots."""

    def build(_: tf.distribute.Strategy) -> None:
        with setting_up(), keras.name_scope(optimizer.name):
            optimizer.build(variables)

    if not optimizer.built and (context := tf.distribute.get_replica_context()):
        context.merge_call(build)


def meet_each_scaler(hook: Callable[[Optimizer], bool]) -> None:
    """From now on, `hook` is given each loss scaler once it is made, and before each of its steps.

    If `hook` returns True, it has given the scaler another class.
    """

    def made(make: Callable[..., None], scaler: Optimizer, *args: Any, **kwargs: Any) -> None:
        make(scaler, *args, **kwargs)
        if type(scaler) is LossScaler:  # A subclass may not have finished making itself.
            hook(scaler)

    def stepping(apply: Callable[..., Any], scaler: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return scaler.apply(*args, **kwargs) if hook(scaler) else apply(scaler, *args, **kwargs)

    wrap_for_good(LossScaler, "__init__", made)
    wrap_for_good(LossScaler, "apply", stepping)


def hooks_for(cls: type) -> type:
    if issubclass(cls, LossScaler):
        return _ScalerHooks
    return _PaddedAverages if _VERSION < (3, 15) else _Hooks


def is_factory(cls: type) -> bool:
    """Whether calling the class makes an instance of another."""
    return False


def may_intercept(optimizer: Optimizer) -> bool:
    """Returns False if the optimizer would surely take the statistics for weights."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return any(isinstance(each, _Hooks) for each in (inner, *getattr(inner, "optimizers", ())))


def summing_method(optimizer: Optimizer) -> tuple[str, bool]:
    """Names the method that sums gradients over replicas, and says whether it is Keras's own."""
    name = "_all_reduce_sum_gradients"
    return name, getattr(type(optimizer), name) is getattr(keras.optimizers.Optimizer, name)


def loss_scale(optimizer: Optimizer, scaler: Optimizer) -> Any:
    """Returns the factor on the loss of the current step, or None if it has none."""
    if scaler is None:
        return optimizer.loss_scale_factor
    return scaler.dynamic_scale.value if scaler.built else scaler.initial_scale


def new_state(optimizer: Optimizer, name: str, shape: Any, dtype: tf.DType, additive: bool) -> Any:
    """Makes a variable of zeros. An additive one is saved as the sum of the replicas' copies."""
    local = {"synchronization": "on_read", "aggregation": "sum"} if additive else {}
    with keras.name_scope(optimizer.name):
        return keras.Variable(
            "zeros", tuple(shape), dtype.name, trainable=False, autocast=False, name=name, **local
        )


def save_with(optimizer: Optimizer, name: str, variable: Variable) -> None:
    """Adds a variable to the end of the optimizer's saved state."""
    optimizer._track_variable(variable)


def was_just_loaded(variable: Variable) -> bool:
    """Returns False, as Keras 3 loads a file's optimizer only after its layers."""
    return False


def stop_saving(optimizer: Optimizer, name: str, variable: Variable) -> None:
    """Undoes `save_with`."""
    _untrack(optimizer, [variable])


def _untrack(optimizer: Optimizer, variables: Iterable[Variable]) -> None:
    """Gives the optimizer a new list, as a checkpoint refuses one that has lost an element."""
    dropped, tracker = set(map(id, variables)), optimizer._tracker
    kept = tf.__internal__.tracking.wrap([v for v in optimizer._variables if id(v) not in dropped])
    vars(optimizer)["_variables"] = optimizer._track_trackable(kept, "_variables", overwrite=True)
    tracker.config["variables"] = tracker.config["variables"][0], kept
    tracker.stored_ids["variables"] -= dropped


def take_over(optimizer: Optimizer) -> tuple[list[Any], int, Pairs]:
    """Readies an optimizer that may have been in use for being wrapped.

    Returns the variables that it was built on, and the number of micro-batches and the gradients
    that Keras's own accumulation holds.
    """
    if optimizer.built and _was_refused(optimizer):
        # A trace that was given up leaves the variables that it made uninitialized.
        own = id(optimizer._iterations), id(optimizer._learning_rate)
        _untrack(optimizer, [slot for slot in optimizer._variables if id(slot) not in own])
        optimizer._trainable_variables_indices, optimizer.built = {}, False
    if not optimizer.built or isinstance(optimizer, LossScaler):
        return [], 0, []
    variables = list(optimizer._trainable_variables)
    if optimizer.use_ema and any(map(owner_of, variables)):
        # Keras pairs these two lists by position, and has no average for a statistic.
        averages = zip(variables, optimizer._model_variables_moving_average)
        # Assigning the attributes would add the model's weights to the optimizer's saved state.
        vars(optimizer)[_AVERAGES] = [a for variable, a in averages if owner_of(variable) is None]
        vars(optimizer)["_trainable_variables"] = weights_among(variables)
    if not optimizer.gradient_accumulation_steps:
        return variables, 0, []
    updates, pending = divmod(
        int(optimizer._iterations.numpy()), optimizer.gradient_accumulation_steps
    )
    optimizer._iterations.assign(updates)
    held = list(zip(optimizer._accumulated_gradients, variables))
    _untrack(optimizer, optimizer._accumulated_gradients)
    del optimizer._accumulated_gradients
    # Keras divides by this factor before it accumulates, and a wrapped optimizer afterwards.
    factor = optimizer.loss_scale_factor or 1
    return variables, pending, [(a.value * factor, v) for a, v in held if owner_of(v) is None]


def _was_refused(optimizer: Optimizer) -> bool:
    """Whether a stock optimizer was built on statistics, and has never finished a step."""
    inner = optimizer.inner_optimizer if isinstance(optimizer, LossScaler) else optimizer
    on_statistics = inner.built and any(map(owner_of, inner._trainable_variables))
    return on_statistics and not int(inner._iterations.numpy())


def is_overwritten(variable: Variable) -> bool:
    """Whether the variable's gradient is its new value, as for the scales of float8 training."""
    return getattr(variable, "overwrite_with_gradient", False)
