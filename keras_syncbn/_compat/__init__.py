"""The only code that knows which Keras is running, or that touches a private name.

It holds accessors and hooks, and decides nothing. `layers`, `models` and `optimizers` offer the
same names for Keras 3 and for Keras 2.
"""

from typing import TYPE_CHECKING

from keras_syncbn._compat import tensors, tf_internals
from keras_syncbn._compat.call_stack import in_vectorized_map
from keras_syncbn._compat.hooks import BaseStep, Mixin, Pairs
from keras_syncbn._compat.selection import KERAS_3, class_reference, keras
from keras_syncbn._compat.variables import (
    components,
    owner_of,
    scope_of,
    strategy_of,
    with_components,
)

if TYPE_CHECKING or KERAS_3:
    from keras_syncbn._compat.keras3 import layers, models, optimizers
else:
    from keras_syncbn._compat.keras2 import layers, models, optimizers

__all__ = [
    "BaseStep",
    "Mixin",
    "Pairs",
    "class_reference",
    "components",
    "in_vectorized_map",
    "keras",
    "layers",
    "models",
    "optimizers",
    "owner_of",
    "scope_of",
    "strategy_of",
    "tensors",
    "tf_internals",
    "with_components",
]
