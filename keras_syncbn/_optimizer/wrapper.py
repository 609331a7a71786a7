"""`wrap_optimizer`, and the part of a wrapped optimizer that users see."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat, _subclassing
from keras_syncbn._compat import Config, Optimizer, keras
from keras_syncbn._optimizer.alarm import assert_on_host
from keras_syncbn._optimizer.options import NAMES, OptimizerOptions
from keras_syncbn._optimizer.updater import Updater
from keras_syncbn._sizes import Weight

_NOTES = "notes"


def wrap_optimizer(optimizer_class: Any, *, bn_momentum: float | None = None) -> Any:
    """Makes a Keras optimizer keep the statistics of `BatchNormReplica` layers, and accumulate.

    One update sums the gradients over the replicas, reduces them over the micro-batches, and takes
    the base optimizer's own step, clipping included. The statistics take one momentum step, and
    get no slot, clipping, decay, EMA or loss scale.

    The subclass takes its base's arguments, and:

    - `gradient_accumulation_steps=None`: the number of micro-batches per update.
    - `accumulation_reduction="mean"`, or `"sum"`: how their gradients are reduced.
    - `sync_after_accumulate=True`: communicate once per update, not for every micro-batch.

    Its `apply_gradients(pairs, weight=n)` makes a micro-batch count n times in the mean, where n
    is its number of rows or of unmasked positions. Under `wrap_model`, `fit` does that itself.

    With accumulation, each replica holds one more copy of the weights. It is saved with the
    optimizer, and cleared by an update or by `flush()`.

    Args:
        optimizer_class: An optimizer class, or an instance, which is wrapped in place.
        bn_momentum: Overrides every layer's `momentum`.

    Returns:
        The subclass, or the instance. Wrapping twice changes nothing.

    Example:
        >>> AdamW = wrap_optimizer(_compat.keras.optimizers.AdamW)
        >>> AdamW(1e-3, gradient_accumulation_steps=4).get_config()["accumulation_reduction"]
        'mean'
    """
    bn_momentum = OptimizerOptions(bn_momentum=bn_momentum).bn_momentum
    optimizers = _compat.optimizers.OPTIMIZERS
    if isinstance(optimizer_class, optimizers):
        changes = {} if bn_momentum is None else {"bn_momentum": bn_momentum}
        return _wrap_instance(optimizer_class, **changes)
    if isinstance(optimizer_class, type) and issubclass(optimizer_class, optimizers):
        return _wrap_class(optimizer_class, bn_momentum)
    raise TypeError(
        f"`wrap_optimizer` takes an optimizer class or instance of `{_compat.keras.__name__}`, "
        f"such as `keras.optimizers.Adam`. Received: {optimizer_class!r}. For a name, use "
        "`keras.optimizers.get`. For `tf_keras`, set TF_USE_LEGACY_KERAS=1 before any import."
    )


def _option(name: str) -> property:
    def get(self: Any) -> Any:
        if name == "gradient_accumulation_steps" and self._syncbn.in_base_view():
            return None
        return getattr(self._syncbn.options, name)

    return property(get, lambda self, value: self._syncbn.configure(**{name: value}))


def _pop_options(arguments: Config) -> Config:
    given = {name: arguments.pop(name) for name in NAMES if name in arguments}
    OptimizerOptions(**given)
    # None means "not given", and must not undo what a loss scaler's inner optimizer has.
    unset = ("gradient_accumulation_steps", "bn_momentum")
    return {name: value for name, value in given.items() if value is not None or name not in unset}


class _OptimizerMixin(_compat.Mixin):
    """The arguments and methods that every wrapped optimizer has."""

    _syncbn: Updater
    _syncbn_base: type
    _syncbn_momentum: float | None = None

    gradient_accumulation_steps = _option("gradient_accumulation_steps")
    accumulation_reduction = _option("accumulation_reduction")
    sync_after_accumulate = _option("sync_after_accumulate")
    bn_momentum = _option("bn_momentum")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("bn_momentum", self._syncbn_momentum)
        options = _pop_options(kwargs)
        self.__dict__["_syncbn"] = Updater(self)
        super().__init__(*args, **kwargs)
        _share_with_inner(self)
        self._syncbn.notes.checkpointed.attach_to(self)
        self._syncbn.configure(**options)

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self, grads_and_vars: Any, *args: Any, weight: Any = None, **kwargs: Any
    ) -> Any:
        """Takes one micro-batch, which counts `weight` times in the mean of an accumulation.

        The weight is the number that the loss averages over. If replicas pass different ones,
        their mean is used.
        """
        if weight is None:
            return super().apply_gradients(grads_and_vars, *args, **kwargs)
        if self.accumulation_reduction != "mean":
            raise ValueError(
                '`weight` and `accumulation_reduction="sum"` exclude each other, as only a mean '
                "has weights. Drop `weight`, and multiply the loss by it if you need to."
            )
        with self._syncbn.given_weight.using(
            functools.partial(_mean_weight, _checked_weight(weight))
        ):
            return super().apply_gradients(grads_and_vars, *args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def flush(self) -> None:
        """Applies an unfinished accumulation now, reduced over the micro-batches that it holds.

        Call it outside `strategy.run`, on every worker. If nothing is held, nothing changes.
        """
        self._syncbn.flush()

    def get_config(self) -> Config:
        # The older `.h5` files have no other place for the notes.
        notes = {name: value.tolist() for name, value in self._syncbn.notes.values().items()}
        return {
            **super().get_config(),
            **({_NOTES: notes} if notes else {}),
            **dataclasses.asdict(self._syncbn.options),
            **_subclassing.describe(self._syncbn_base),
        }

    @classmethod
    def from_config(cls, config: Config, *args: Any, **kwargs: Any) -> Any:
        config = {key: value for key, value in config.items() if key != _subclassing.BASE_KEY}
        make = super().from_config
        return _from_config(config, lambda rest: make(rest, *args, **kwargs))


def _checked_weight(weight: Any) -> tf.Tensor:
    message = "`weight` must be one finite number that is not negative, such as a number of rows."
    if not tf.is_tensor(weight):
        weight = np.asarray(weight)
        if weight.dtype.kind not in "iuf":
            raise TypeError(f"{message} Received: weight={weight.tolist()!r}")
    weight = tf.cast(weight, tf.float32)
    known = tf.get_static_value(weight)
    if weight.shape.rank or (known is not None and not 0 <= known < np.inf):
        raise ValueError(f"{message} Received: weight={weight}")
    if known is not None or _compat.tf_internals.in_xla():
        return weight
    valid = (weight >= 0) & (weight < np.inf)
    with tf.control_dependencies([assert_on_host(valid, message, weight)]):
        return tf.ensure_shape(weight, ())


def _mean_weight(weight: tf.Tensor) -> Weight:
    mean = _collectives.sum_on_host(weight) / _collectives.replica_count()
    return Weight(mean)


class WrappedOptimizer(_subclassing.Loader):
    """Loads a saved wrapped optimizer."""

    @classmethod
    def from_config(cls, config: Config) -> Any:
        return _from_config(dict(config), _subclassing.load_base)


def _from_config(config: Config, make_base: Callable[[Config], Optimizer]) -> Any:
    options, notes = _pop_options(config), config.pop(_NOTES, {})
    # Keras 2's reader of `.h5` files would make a loss scaler's inner optimizer by its stock name.
    name, inner = keras.utils.get_registered_name(WrappedOptimizer), config.get("inner_optimizer")
    if isinstance(inner, dict) and inner.get("registered_name") == name:
        config["inner_optimizer"] = {**inner, "class_name": name}
    optimizer = _wrap_instance(make_base(config), **options)
    optimizer._syncbn.notes.load(notes)
    return optimizer


@functools.cache
def _wrap_class(base: type, bn_momentum: float | None) -> type:
    attributes: Config = {"_syncbn_momentum": bn_momentum}
    recipe = _wrap_class, (base, bn_momentum)
    if issubclass(base, _OptimizerMixin):
        if bn_momentum in (None, base._syncbn_momentum):
            return base
        return WrappedOptimizer.derive(base, (), recipe, **attributes)
    if _compat.optimizers.is_factory(base):

        def make(cls: Any, *args: Any, **kwargs: Any) -> Any:
            kwargs.setdefault("bn_momentum", cls._syncbn_momentum)
            options = _pop_options(kwargs)
            return _wrap_instance(base(*args, **kwargs), **options)

        attributes["__new__"] = make
    mixins = (_OptimizerMixin, _compat.optimizers.hooks_for(base))
    return WrappedOptimizer.derive(base, mixins, recipe, _syncbn_base=base, **attributes)


def _wrap_instance(optimizer: Optimizer, **options: Any) -> Any:
    if not isinstance(optimizer, _OptimizerMixin):
        variables, pending, held = _compat.optimizers.take_over(optimizer)
        updater = Updater(optimizer)
        steps = vars(optimizer).pop("gradient_accumulation_steps", None)
        vars(optimizer)["_syncbn"] = updater
        _compat.set_class(optimizer, _wrap_class(optimizer.__class__, None))
        updater.configure(gradient_accumulation_steps=steps or None)
        updater.build(variables)
        updater.resume(pending, held)
        _share_with_inner(optimizer)
        optimizer._syncbn.notes.checkpointed.attach_to(optimizer)
    optimizer._syncbn.configure(**options)
    return optimizer


def _share_with_inner(optimizer: Optimizer) -> None:
    """A loss scaler only unscales or drops gradients, so its inner optimizer does the updating."""
    if isinstance(optimizer, _compat.optimizers.LossScaler):
        vars(optimizer)["_syncbn"] = _wrap_instance(optimizer.inner_optimizer)._syncbn
        optimizer._syncbn.loss_scaling.meet_scaler(optimizer)


def _wrap_scaler(scaler: Optimizer) -> bool:
    """Wraps a stock loss scaler that holds a wrapped optimizer. Returns whether it has done so.

    The stock one would look for an overflow on the first replica only, and would drop `weight`.
    """
    holds_ours = isinstance(scaler.inner_optimizer, _OptimizerMixin)
    if is_due := holds_ours and not isinstance(scaler, _OptimizerMixin):
        _wrap_instance(scaler)
    return is_due


_compat.optimizers.meet_each_scaler(_wrap_scaler)
