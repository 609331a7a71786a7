"""The only code that knows which Keras is running, or that touches a private name.

`layers`, `models` and `optimizers` offer the same names for Keras 3 and for Keras 2.
"""

from typing import TYPE_CHECKING

from keras_syncbn._compat.common import (
    NO_INLINE,
    Mixin,
    class_reference,
    components,
    in_vectorized_map,
    in_xla,
    owner_of,
    scope_of,
    strategy_of,
    sum_both,
)
from keras_syncbn._compat.interception import BaseStep, Pairs, already_summed
from keras_syncbn._compat.selection import KERAS_3, keras

if TYPE_CHECKING or KERAS_3:
    from keras_syncbn._compat.keras3 import layers, models, optimizers
else:
    from keras_syncbn._compat.keras2 import layers, models, optimizers

__all__ = [
    "NO_INLINE",
    "BaseStep",
    "Mixin",
    "Pairs",
    "already_summed",
    "class_reference",
    "components",
    "in_vectorized_map",
    "in_xla",
    "keras",
    "layers",
    "models",
    "optimizers",
    "owner_of",
    "scope_of",
    "strategy_of",
    "sum_both",
]
