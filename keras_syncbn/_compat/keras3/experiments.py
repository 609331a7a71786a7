"""What an experiment on a user's model needs from Keras 3."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_syncbn._compat import selection
from keras_syncbn._compat.hooks import GradientListener
from keras_syncbn._compat.keras3 import optimizers
from keras_syncbn._compat.selection import Layer, Model, Optimizer, Variable
from keras_syncbn._patching import patched

_state = selection.internal("backend.common.global_state")
# Instances of these classes hold the state of a stream of random numbers.
RANDOM_STATES = keras.random.SeedGenerator, tf.random.Generator
VARIABLES = keras.Variable, tf.Variable


@contextlib.contextmanager
def own_seeds_and_names(seed: int) -> Iterator[None]:
    """Within this, Keras draws from this seed. Afterwards it draws and names as if it had not."""
    names = "global_seed_generator", "object_name_uids"
    before = {name: _state.get_global_attribute(name) for name in names}
    _state.set_global_attribute(names[1], copy.copy(before[names[1]]))
    _state.set_global_attribute(names[0], keras.random.SeedGenerator(seed))
    try:
        yield
    finally:
        for name, value in before.items():
            _state.set_global_attribute(name, value)


def draws_random_numbers(layer: Layer) -> bool:
    return any(isinstance(value, keras.random.SeedGenerator) for value in vars(layer).values())


def can_repeat(layer: Layer) -> bool:
    """Returns True, as Keras 3's layers draw their random numbers from variables."""
    return True


def is_unbiased(layer: Layer) -> bool:
    """Returns False, as the stock layer's moving variance never has the factor N / (N - 1)."""
    return False


def set_policy(layer: Layer, policy: object) -> None:
    layer.dtype_policy = policy


def is_compiled(model: Model) -> bool:
    return model.compiled


def counters(model: Model) -> list[Variable]:
    """Returns no variables, as Keras 3 counts its batches in Python."""
    return []


def name_of(variable: Variable) -> str:
    return variable.path if isinstance(variable, keras.Variable) else variable.name


def state_of(optimizer: Optimizer) -> list[Variable]:
    return optimizer.variables


def stop_accumulating(optimizer: Optimizer) -> int:
    """Makes each batch an update. Returns how many batches an update had."""
    steps, optimizer.gradient_accumulation_steps = optimizer.gradient_accumulation_steps, None
    return steps or 1


@contextlib.contextmanager
def listening(listener: GradientListener) -> Iterator[None]:
    """Within this, each optimizer shows the listener its gradients, after any loss scaler."""

    def hooked(apply: Callable[..., Any]) -> Callable[..., Any]:
        def shown(
            optimizer: Optimizer, grads: Sequence[Any], trainable_variables: Any = None
        ) -> Any:
            given = trainable_variables
            variables = list(optimizer._trainable_variables if given is None else given)
            # Slots that are made in a graph have no value yet, and cost a second trace.
            optimizers.build_once(optimizer, variables)
            if not isinstance(optimizer, optimizers.LossScaler):
                listener(optimizer, list(zip(grads, variables)), False)
            return apply(optimizer, grads, None if given is None else variables)

        return shown

    base = selection.internal("optimizers.base_optimizer").BaseOptimizer
    with patched(base, "apply", hooked), patched(optimizers.LossScaler, "apply", hooked):
        yield


@contextlib.contextmanager
def without_updates() -> Iterator[None]:
    """Within this, no optimizer does anything."""
    base = selection.internal("optimizers.base_optimizer").BaseOptimizer
    with contextlib.ExitStack() as stack:
        for cls in (base, optimizers.LossScaler):
            stack.enter_context(patched(cls, "apply", lambda _: lambda *_, **__: None))
        yield


def constant_rate(optimizer: Optimizer) -> Variable | None:
    """Returns the variable of the learning rate, unless that follows a schedule."""
    rate = getattr(optimizer, "inner_optimizer", optimizer)._learning_rate
    return rate if isinstance(rate, VARIABLES) else None
