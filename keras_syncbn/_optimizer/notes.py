"""A few numbers that a wrapped optimizer saves beside its list of variables.

Keras drops the whole state of an optimizer whose file has another number of variables. These stay
out of that list, so the state still goes to and from stock optimizers and earlier releases.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat


class Notes:
    """Holds named variables. One that still has its default value is not saved."""

    def __init__(self) -> None:
        self.checkpointed = _compat.Checkpointed(self._changed)
        self._variables: dict[str, tf.Variable] = {}
        self._defaults: dict[str, np.ndarray] = {}
        self._early: dict[str, np.ndarray] = {}  # values that were loaded before their variables

    def __reduce__(self) -> tuple[object, ...]:
        return Notes, (), {"_early": self.values()}

    def add(self, name: str, default: np.ndarray, strategy: tf.distribute.Strategy) -> tf.Variable:
        """Makes a variable on all replicas, in place of any other of that name."""
        value = self._early.pop(name, default)
        with tf.init_scope(), _compat.scope_of(strategy):
            initial = value if value.shape == default.shape else default
            variable = tf.Variable(initial.astype(default.dtype), trainable=False, name=name)
            self.checkpointed.track(name, variable)
        self._variables[name], self._defaults[name] = variable, default
        return variable

    def remove(self, name: str) -> None:
        del self._variables[name], self._defaults[name]

    def get(self, name: str) -> np.ndarray:
        with tf.init_scope():
            return _compat.components(self._variables[name])[0].numpy()

    def set(self, name: str, value: Any) -> None:
        _compat.assign_each_copy(self._variables[name], value)

    def values(self) -> dict[str, np.ndarray]:
        """Returns what is to be saved."""
        return self._early | {name: self.get(name) for name in self._changed()}

    def load(self, values: Mapping[str, Any]) -> None:
        """Takes what `values` has returned. Whatever that lacks gets its default."""
        self._early = {name: np.asarray(value) for name, value in values.items()}
        for name, default in self._defaults.items():
            value = self._early.pop(name, default)
            self.set(name, value if value.shape == default.shape else default)

    def has_changed(self, name: str) -> bool:
        return not np.array_equal(self.get(name), self._defaults[name])

    def _changed(self) -> dict[str, tf.Variable]:
        return {name: self._variables[name] for name in filter(self.has_changed, self._variables)}
