"""What the layer, the loss and the optimizer tell each other during one replica's step."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

import tensorflow as tf


class Weight(NamedTuple):
    """How much a micro-batch counts in an accumulated mean. It is the same on all replicas."""

    count: tf.Tensor  # what it adds to the mean's divisor
    factor: tf.Tensor  # what its gradients are multiplied by, which differs only if `count` is 0


class Aggregation(NamedTuple):
    """What happened to some gradients before they were applied."""

    summed: bool = False  # whether those of the weights are totals over the replicas
    loss_scale: tf.Tensor | None = None  # the scale that they had in the backward pass


@dataclasses.dataclass
class LossSizes:
    """What the losses of a wrapped model's step average over."""

    rows: tf.Tensor  # this replica's
    silences_empty: bool  # whether the loss of a micro-batch without weight passes on no gradient
    share: tf.Tensor | None = None  # with several replicas, `rows` over the mean of all their rows
    total_rows: tf.Tensor | None = None
    # For each different divisor of the latest losses, this gives its total over the replicas.
    divisors: dict[Hashable, tf.Tensor | None] = dataclasses.field(default_factory=dict)
    in_loss: bool = False
    targets: list[object] = dataclasses.field(default_factory=list)  # what `rows` was counted on


@dataclasses.dataclass
class Recomputation:
    """Stands for one call of a model with `recompute=True`."""

    due: bool  # whether a gradient will be taken, for which nothing has been recomputed so far


@dataclasses.dataclass
class Step:
    """An optimizer is named here by its `Updater`."""

    # These are the optimizers whose base step is running, outermost first.
    base_steps: tuple[object, ...] = ()
    # An optimizer asks here for the weight of its micro-batch. None means 1.
    weights: Mapping[object, Callable[[], Weight | None]] = dataclasses.field(default_factory=dict)
    # Keras 2 may sum the gradients in one call, and apply them in another.
    aggregations: weakref.WeakKeyDictionary[object, Aggregation] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary
    )
    # While a step is watched, this is told of each layer that trains.
    note_training: Callable[..., object] | None = None
    loss_sizes: LossSizes | None = None
    loss_mask: tf.Tensor | None = None  # the mask that the running loss has made
    # Within a call of a model with `recompute=True`, the layers keep their sums apart.
    recomputation: Recomputation | None = None
    # A `WholeBatchLoss` leaves a warning here, for an optimizer that accumulates to give.
    warn_if_accumulated: Callable[[], None] | None = None


_steps: weakref.WeakKeyDictionary[object, dict[int, Step]] = weakref.WeakKeyDictionary()


def local_replica() -> int:
    """Returns the calling replica's place among those of its worker, as a Python number."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return 0
    devices = context.strategy.extended.worker_devices
    return int(tf.get_static_value(context.replica_id_in_sync_group)) % len(devices)


def current() -> Step:
    """Under a strategy the thread does not tell the step, as a loss scaler moves it to another."""
    distributed = tf.distribute.has_strategy()
    owner = tf.distribute.get_strategy() if distributed else threading.current_thread()
    return _steps.setdefault(owner, {}).setdefault(local_replica(), Step())


@contextlib.contextmanager
def setting(**values: object) -> Iterator[None]:
    """Gives some fields of the calling replica's step these values, until it is left."""
    fields = vars(current())
    before = {name: fields[name] for name in values}
    fields.update(values)
    try:
        yield
    finally:
        fields.update(before)
