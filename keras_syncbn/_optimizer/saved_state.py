"""The variables that accumulating adds to an optimizer's saved state."""

from typing import Any

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import Optimizer, Variable


class SavedState:
    """Puts named variables at the end of the optimizer's own, in the order in which they come.

    These are the variables of `Sums`, and then the layers' memories.
    """

    def __init__(self, optimizer: Optimizer, variables: dict[str, Variable]) -> None:
        """`variables` is filled here. Only a copy of an optimizer starts with some."""
        self._optimizer, self._by_name = optimizer, variables

    def __len__(self) -> int:
        return len(self._by_name)

    def new(self, name: str, shape: Any, dtype: tf.DType, additive: bool = False) -> tf.Variable:
        """Returns a variable of zeros. An additive one is saved as the sum over the replicas."""
        made = _compat.optimizers.new_state(self._optimizer, _full(name), shape, dtype, additive)
        return _compat.layers.raw(self.adopt(name, made))

    def adopt(self, name: str, variable: Variable) -> Variable:
        """Returns the saved variable of this name, which is the given one if there was none."""
        if name not in self._by_name:
            self._by_name[name] = variable
            _compat.optimizers.save_with(self._optimizer, _full(name), variable)
        return self._by_name[name]

    def clear(self) -> None:
        """Sets all the variables to zero, with which nothing is held or remembered."""
        for variable in map(_compat.layers.raw, self._by_name.values()):
            _compat.assign_each_copy(variable, tf.zeros(variable.shape, variable.dtype))

    def drop(self) -> None:
        """Leaves the optimizer with only its own variables."""
        while self._by_name:
            name, variable = self._by_name.popitem()
            _compat.optimizers.stop_saving(self._optimizer, _full(name), variable)


def _full(name: str) -> str:
    return f"accumulation_{name}"
