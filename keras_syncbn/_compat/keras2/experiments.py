"""What an experiment on a user's model needs from Keras 2."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from keras_syncbn._compat import selection
from keras_syncbn._compat.hooks import GradientListener, Pair
from keras_syncbn._compat.selection import Layer, Model, Optimizer, Variable, keras
from keras_syncbn._patching import patched

_backend = selection.internal("backend")
_Legacy = keras.optimizers.legacy.Optimizer
# Instances of these classes hold the state of a stream of random numbers.
RANDOM_STATES = (tf.random.Generator,)
VARIABLES = (tf.Variable,)


@contextlib.contextmanager
def own_seeds_and_names(seed: int) -> Iterator[None]:
    """Within this, Keras draws from this seed. Afterwards it draws and names as if it had not."""
    seeds, names = _backend._SEED_GENERATOR, _backend.get_default_graph_uid_map()
    before, used = getattr(seeds, "generator", None), dict(names)
    seeds.generator = random.Random(seed)
    try:
        yield
    finally:
        seeds.generator = before
        names.clear()
        names.update(used)


def draws_random_numbers(layer: Layer) -> bool:
    return isinstance(layer, keras.__internal__.layers.BaseRandomLayer)


def can_repeat(layer: Layer) -> bool:
    """Returns False for a layer that draws random numbers from ops with a state of their own."""
    rates = (getattr(layer, name, 0) for name in ("rate", "stddev", "dropout", "recurrent_dropout"))
    has_generator = keras.backend.experimental.is_tf_random_generator_enabled()
    return has_generator or not (draws_random_numbers(layer) and any(rates))


def is_unbiased(layer: Layer) -> bool:
    """Whether a stock layer's moving variance has the factor N / (N - 1)."""
    return bool(layer.fused)


def set_policy(layer: Layer, policy: object) -> None:
    layer._set_dtype_policy(policy)


def is_compiled(model: Model) -> bool:
    return model._is_compiled


def counters(model: Model) -> list[Variable]:
    """Returns the variables in which Keras counts a model's batches."""
    calls = model._train_counter, model._test_counter, model._predict_counter
    return [*calls, model._steps_per_execution]


def name_of(variable: Variable) -> str:
    return variable.name.removesuffix(":0")


def state_of(optimizer: Optimizer) -> list[Variable]:
    return list(optimizer.variables())


def stop_accumulating(optimizer: Optimizer) -> int:
    """Makes each batch an update. Returns how many batches an update had."""
    if steps := getattr(optimizer, "gradient_accumulation_steps", None):
        optimizer.gradient_accumulation_steps = None  # Only a wrapped optimizer has any.
    return steps or 1


@contextlib.contextmanager
def listening(listener: GradientListener) -> Iterator[None]:
    """Within this, each optimizer shows the listener its gradients, after any loss scaler."""

    def hooked(apply: Callable[..., Any]) -> Callable[..., Any]:
        def shown(
            optimizer: Optimizer, grads_and_vars: Iterable[Pair], *args: Any, **kwargs: Any
        ) -> Any:
            pairs = list(grads_and_vars)
            build = (
                optimizer._create_all_weights if isinstance(optimizer, _Legacy) else optimizer.build
            )
            with tf.init_scope():
                build([variable for _, variable in pairs])
            is_summed = kwargs.get("skip_gradients_aggregation") or not kwargs.get(
                "experimental_aggregate_gradients", True
            )
            listener(optimizer, pairs, is_summed)
            return apply(optimizer, pairs, *args, **kwargs)

        return tf.autograph.experimental.do_not_convert(shown)

    current = keras.optimizers.Optimizer
    with patched(current, "apply_gradients", hooked), patched(_Legacy, "apply_gradients", hooked):
        yield


@contextlib.contextmanager
def without_updates() -> Iterator[None]:
    """Within this, no optimizer does anything."""
    with contextlib.ExitStack() as stack:
        for cls in (keras.optimizers.Optimizer, _Legacy):
            stack.enter_context(patched(cls, "apply_gradients", lambda _: lambda *_, **__: None))
        yield


def constant_rate(optimizer: Optimizer) -> Variable | None:
    """Returns the variable of the learning rate, unless that follows a schedule or is made late."""
    rate = vars(getattr(optimizer, "inner_optimizer", optimizer)).get("_learning_rate")
    return rate if isinstance(rate, VARIABLES) else None
