"""`wrap_optimizer`, and the part of a wrapped optimizer that users see."""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from keras_syncbn import _compat, _subclassing
from keras_syncbn._optimizer.options import NAMES, Options
from keras_syncbn._optimizer.updater import Updater


def wrap_optimizer(optimizer_class: Any, *, bn_momentum: float | None = None) -> Any:
    """Makes a Keras optimizer keep the statistics of `BatchNormReplica` layers, and accumulate.

    One update sums the gradients over the replicas, reduces them over the micro-batches, and takes
    the base optimizer's own step, clipping included. The statistics take one momentum step, and
    get no slot, clipping, decay, EMA or loss scale.

    The subclass takes its base's arguments, and:

    - `gradient_accumulation_steps=None`: the number of micro-batches per update.
    - `accumulation_reduction="mean"`, or `"sum"`: how their gradients are reduced.
    - `sync_after_accumulate=True`: communicate once per update, not for every micro-batch.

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
    bn_momentum = Options(bn_momentum=bn_momentum).bn_momentum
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
        if name == "gradient_accumulation_steps" and self._syncbn.accumulation_hidden:
            return None
        return getattr(self._syncbn.options, name)

    return property(get, lambda self, value: self._syncbn.configure(**{name: value}))


def _pop_options(arguments: dict[str, Any]) -> dict[str, Any]:
    given = {name: arguments.pop(name) for name in NAMES if name in arguments}
    Options(**given)
    # None is "not given", and must not undo what a loss scaler's inner optimizer has.
    unset = ("gradient_accumulation_steps", "bn_momentum")
    return {name: value for name, value in given.items() if value is not None or name not in unset}


class _Wrapped(_compat.Mixin):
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
        self._syncbn.configure(**options)

    @tf.autograph.experimental.do_not_convert
    def flush(self) -> None:
        """Applies an unfinished accumulation now, reduced over the micro-batches that it holds.

        Call it outside `strategy.run`, on every worker. If nothing is held, nothing changes.
        """
        self._syncbn.flush()

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **dataclasses.asdict(self._syncbn.options),
            **_subclassing.describe(self._syncbn_base),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        config = {key: value for key, value in config.items() if key != _subclassing.BASE_KEY}
        options = _pop_options(config)
        return _wrap_instance(super().from_config(config, *args, **kwargs), **options)


class WrappedOptimizer(_subclassing.Loader):
    """Loads a saved wrapped optimizer."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        options = _pop_options(config)
        return _wrap_instance(_subclassing.load_base(config), **options)


@functools.cache
def _wrap_class(base: type, bn_momentum: float | None) -> type:
    attributes: dict[str, Any] = {"_syncbn_momentum": bn_momentum}
    if issubclass(base, _Wrapped):
        if bn_momentum in (None, base._syncbn_momentum):
            return base
        return WrappedOptimizer.derive(base, (), **attributes)
    if _compat.optimizers.is_factory(base):

        def make(cls: Any, *args: Any, **kwargs: Any) -> Any:
            kwargs.setdefault("bn_momentum", cls._syncbn_momentum)
            options = _pop_options(kwargs)
            return _wrap_instance(base(*args, **kwargs), **options)

        attributes["__new__"] = make
    mixins = (_Wrapped, _compat.optimizers.hooks_for(base))
    return WrappedOptimizer.derive(base, mixins, _syncbn_base=base, **attributes)


def _wrap_instance(optimizer: Any, **options: Any) -> Any:
    if not isinstance(optimizer, _Wrapped):
        scaler = isinstance(optimizer, _compat.optimizers.LossScaler)
        variables, pending, held = (
            ([], 0, []) if scaler else _compat.optimizers.take_over(optimizer)
        )
        updater = Updater(optimizer)
        steps = vars(optimizer).pop("gradient_accumulation_steps", None)
        vars(optimizer)["_syncbn"] = updater
        object.__setattr__(optimizer, "__class__", _wrap_class(optimizer.__class__, None))
        updater.configure(gradient_accumulation_steps=steps or None)
        updater.build(variables)
        updater.resume(pending, held)
        _share_with_inner(optimizer)
    optimizer._syncbn.configure(**options)
    return optimizer


def _share_with_inner(optimizer: Any) -> None:
    """A loss scaler only unscales and vetoes, so its inner optimizer does its updating."""
    if isinstance(optimizer, _compat.optimizers.LossScaler):
        vars(optimizer)["_syncbn"] = _wrap_instance(optimizer.inner_optimizer)._syncbn
