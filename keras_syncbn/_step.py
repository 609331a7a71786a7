"""What the driver hands to the layers, the losses and the optimizers of one replica.

Keras and the user's `train_step` stand between them, and pass no argument of ours on. So each
replica has a current `Step`. In a loop of the user's own, that is one which knows nothing, and
which an optimizer's update finishes.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

from keras_syncbn._compat import Model
from keras_syncbn._replicas import ReplicaLocal
from keras_syncbn._sizes import Size


@dataclasses.dataclass
class Kept:
    """What the pieces of a driver's batches leave for each other, for as long as its traces."""

    # These are the places in the step where a loss needs the whole batch, in their order.
    needs: list[Any] = dataclasses.field(default_factory=list)
    # Each updater has its `PieceSums` here.
    sums: dict[Any, Any] = dataclasses.field(default_factory=dict)
    # These layers hold the moments of calls that no optimizer has taken.
    layers: dict[Any, None] = dataclasses.field(default_factory=dict)
    # The tensors that the current batch's pieces make have higher serial numbers than this.
    first_serial: int = 0


@dataclasses.dataclass
class Piece:
    """Describes one piece of a batch that `micro_batch_size` has split, on all replicas."""

    rows: tf.Tensor
    # This is its part of the batch's rows.
    share: tf.Tensor
    # The memories of `accumulated=True` take the batch to have this many pieces.
    remembered: tf.Tensor
    graph: tf.Graph
    kept: Kept
    # The loss scale suits a mean over the whole batch. A piece's own mean would give each row a
    # larger gradient, which may overflow. So the scale is multiplied by this, which is its share.
    on_loss_scale: tf.Tensor | None = None
    # For each of the worker's replicas, this has a record for each of the needs that it has met.
    records: dict[int, list[Any]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Step:
    """Describes what one replica is running."""

    # This is the wrapped model whose step it is.
    model: Model | None = None
    # The losses count the piece here. Replicas and micro-batches are weighted by the result.
    size: Size | None = None
    # These are the rows of the replica's data, if they are known while tracing.
    known_rows: int | None = None
    # This is None unless the batch is split. If it is, no optimizer updates within the step.
    piece: Piece | None = None
    # These are the updaters of the model's optimizers, which take their weight from `size`.
    updaters: Collection[Any] = ()
    # If the model has Keras's own `train_step`, this is its graph. An optimizer is sure to come.
    graph_of_keras_step: tf.Graph | None = None
    # Each updater that is traced enters itself here, with the version of its options.
    traced_with: dict[object, int] | None = None
    # A loss that mixes rows leaves its warning here, for an optimizer that accumulates to give.
    warn_if_accumulated: Callable[[], None] | None = None


_current: ReplicaLocal[Step] = ReplicaLocal()


def current() -> Step:
    """Returns the calling replica's step."""
    if (step := _current.get()) is None:
        _current.set(step := Step())
    return step


def running(step: Step) -> contextlib.AbstractContextManager[None]:
    """Within this, the calling replica has this step."""
    return _current.using(step)


def running_on_all(
    strategy: tf.distribute.Strategy, step: Step
) -> contextlib.AbstractContextManager[None]:
    """Within this, all of the strategy's replicas start from this step."""
    return _current.using_on_all(strategy, step)
