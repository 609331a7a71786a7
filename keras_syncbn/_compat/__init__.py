"""The only code that knows which Keras is running, or that touches a private name.

`experiments`, `layers`, `losses`, `models` and `optimizers` offer the same names for Keras 3 and 2.
Their hooks reach the rest of the package only through the protocols in `hooks`.
"""

from typing import TYPE_CHECKING

from keras_syncbn._compat import (
    branches,
    call_stack,
    cloning,
    files,
    graphs,
    one_device,
    onednn,
    process_state,
    pruning,
    replica_threads,
    row_axes,
    snapshots,
    tapes,
    tensors,
    tf_internals,
)
from keras_syncbn._compat.hooks import Aggregation, BaseStep, Batches, Mixin, Pairs, before_method
from keras_syncbn._compat.selection import (
    KERAS_3,
    Config,
    Initializer,
    Layer,
    Model,
    Nest,
    Optimizer,
    Variable,
    class_reference,
    has_keras_steps,
    has_keras_training,
    instance_of,
    keras,
    set_class,
    sublayers,
)
from keras_syncbn._compat.variables import (
    Checkpointed,
    assign_each_copy,
    assign_quietly,
    before_assign,
    components,
    latest_restore,
    may_be_trainable,
    owner_of,
    scope_of,
    share_storage,
    strategy_of,
    weights_among,
    with_components,
)

if TYPE_CHECKING or KERAS_3:
    from keras_syncbn._compat.keras3 import experiments, layers, losses, models, optimizers
else:
    from keras_syncbn._compat.keras2 import experiments, layers, losses, models, optimizers
