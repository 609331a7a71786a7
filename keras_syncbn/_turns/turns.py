"""Gives each replica back its own added losses and tensors when its turn comes again.

The replicas of a worker are threads that share the model's Python objects. One of them runs until
it communicates, and then waits while the others catch up. Those overwrite what it has left on the
layers. So a replica notes what is its own before it waits, and puts that back afterwards. Where a
tensor cannot be put back, reading it in another replica raises an error.
"""

import bisect
import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_syncbn import _compat, _replicas
from keras_syncbn._compat import Layer, Nest, tf_internals
from keras_syncbn._turns import attributes
from keras_syncbn._turns.attributes import Attributes

# For each strategy, this has the run in which a replica is waiting for the others.
_waiting: dict[tf.distribute.Strategy, "_Run"] = {}


def keep_apart(*layers: Layer) -> None:
    """Guards the calling replica wherever it communicates, until its `strategy.run` ends.

    The given layers, and those inside them, are guarded even if no replica calls them.
    """
    context = tf.distribute.get_replica_context()
    if context is None or _replicas.is_default(context.strategy):
        return
    if len(context.strategy.extended.worker_devices) == 1:
        return
    place = _replicas.local_replica()
    if "_syncbn_run" not in vars(context):
        run = vars(context)["_syncbn_run"] = _waiting.get(context.strategy) or _Run(
            context.strategy
        )
        # Both the context and the thread end with the run, so nothing here needs undoing.
        tf_internals.guard_merges(context, functools.partial(run.communicate, place))
        # TensorFlow never frees a thread's watchers, so this one must not keep the layers alive.
        tf_internals.watch_ops_of_thread(functools.partial(_check_reads, weakref.ref(run), place))
    for layer in layers:
        vars(context)["_syncbn_run"].meet(place, layer)


def checked_results(results: Nest) -> Nest:
    """Returns a step's results, or raises if any of them is another replica's tensor."""
    if run := getattr(tf.distribute.get_replica_context(), "_syncbn_run", None):
        run.check_reads(_replicas.local_replica(), tf_internals.tensors_among(results))
    return results


def own_operations() -> Callable[[tf.Operation], bool]:
    """Returns a test of whether an op, if it is traced from now on, is the calling replica's."""
    keep_apart()
    if (run := getattr(tf.distribute.get_replica_context(), "_syncbn_run", None)) is None:
        return lambda _: True
    place, device = _replicas.local_replica(), tf.no_op().device
    run.start_turn(place)

    def is_own(operation: tf.Operation) -> bool:
        # What is traced between the turns, such as a collective, belongs to its device's replica.
        maker = run.maker(tf_internals.serial_of(operation.outputs[0])) if operation.outputs else -1
        return maker == place or (maker == -1 and operation.device == device)

    return is_own


def _ending_turn(work: Callable[[], Any]) -> Any:
    """Surrounds what one replica does in a `strategy.run`. Later ops are not in its turn."""
    results = work()
    if run := getattr(tf.distribute.get_replica_context(), "_syncbn_run", None):
        run.start_turn(-1)
    return results


_compat.replica_threads.around_each(_ending_turn)


@dataclasses.dataclass
class _Replica:
    """What one replica has left on the layers."""

    losses: dict[int, list[tf.Tensor]] = dataclasses.field(default_factory=dict)  # by layer
    own: Attributes = dataclasses.field(default_factory=dict)
    # These attributes hold a tensor of an earlier replica that this one has left in place.
    borrowed: Attributes = dataclasses.field(default_factory=dict)
    # It has given these attributes a value without tensors, such as None, while another waited.
    cleared: Attributes = dataclasses.field(default_factory=dict)
    # It has appended these contents to lists. An earlier replica does not see them in its turn.
    appended: Attributes = dataclasses.field(default_factory=dict)
    is_waiting: bool = False


class _Run:
    """One `strategy.run`. A replica is named by its place among those of the worker."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self._replicas = [_Replica() for _ in strategy.extended.worker_devices]
        self._layers: dict[int, Layer] = {}
        self._users_layers: list[Layer] = []
        self._roots: list[Layer] = []  # those that have been met since the latest pause
        self._at_start_of_turn: Attributes = {}
        # Tensors are numbered as they are made, so a number tells in whose turn that was.
        self._turn_starts, self._turn_owners = [0], [-1]
        # A tensor that was made before the run belongs to the first replica that keeps it.
        self._keepers: dict[int, int] = {}
        self._read_by_others: set[int] = set()
        self._exchanged: set[int] = set()

    def meet(self, place: int, root: Layer) -> None:
        """Notes layers before the running replica changes them."""
        if id(root) in self._layers:
            return
        self._roots.append(root)
        new = self._add(root)
        found = attributes.kept_on(filter(attributes.runs_users_code, new))
        self._at_start_of_turn |= found
        for other, replica in enumerate(self._replicas):
            if replica.is_waiting:
                replica.losses |= _losses_of(new)
                if other == place - 1:  # It has run this far already, without being watched.
                    self._give(other, found)

    def _add(self, root: Layer) -> list[Layer]:
        every = root, *_compat.sublayers(root)
        new = [layer for layer in every if id(layer) not in self._layers]
        self._layers.update({id(layer): layer for layer in new})
        self._users_layers += filter(attributes.runs_users_code, new)
        return new

    def communicate(
        self, place: int, merge: Callable[..., Any], merge_fn: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Runs around a replica's `merge_call`, through which all communication goes."""

        def merging(*args: Any, **kwargs: Any) -> Any:
            self.start_turn(-1)
            # The function may start a run of its own.
            del _waiting[self._strategy]
            try:
                return merge_fn(*args, **kwargs)
            finally:
                _waiting[self._strategy] = self

        self._pause(place)
        with self._waiting(place):
            results = merge(merging, *arguments)
        self._exchanged.update(map(tf_internals.serial_of, tf_internals.tensors_among(results)))
        self._resume(place)
        return results

    @contextlib.contextmanager
    def _waiting(self, place: int) -> Iterator[None]:
        _waiting[self._strategy], self._replicas[place].is_waiting = self, True
        try:
            with (
                _compat.layers.before_each_call(keep_apart),
                _compat.before_method("__setattr__", self._note_assignment),
            ):
                yield
        finally:
            self._replicas[place].is_waiting = False
            self.start_turn(place)  # This holds too if the merge is refused, and Keras goes on.
            if not any(replica.is_waiting for replica in self._replicas):
                _waiting.pop(self._strategy, None)

    def _note_assignment(self, layer: Layer, name: str, value: object) -> None:
        if tf.distribute.in_cross_replica_context() or not attributes.runs_users_code(layer):
            return
        cleared = self._replicas[_replicas.local_replica()].cleared
        if value is None or isinstance(value, int | float):
            cleared[id(layer), name] = attributes.Kept(layer, name, value, None, frozenset())
        else:
            cleared.pop((id(layer), name), None)

    def _pause(self, place: int) -> None:
        while self._roots:
            self._add(self._roots.pop())  # It may have made more layers in its first call.
        replica, before = self._replicas[place], self._at_start_of_turn
        replica.losses = _losses_of(self._layers.values())
        now = self._at_start_of_turn = attributes.kept_on(self._users_layers)
        changed = {
            k: kept for k, kept in now.items() if k not in before or not before[k].is_current()
        }
        if place:
            replica.appended = attributes.appended(before, replica.appended)
        replica.own = {key: kept for key, kept in replica.own.items() if key in now}
        self._give(place, changed)
        replica.borrowed = {
            key: kept
            for key, kept in now.items()
            if key not in replica.own and any(0 <= self._owner(t) < place for t in kept.tensors)
        }
        self.start_turn(place + 1)

    def _give(self, place: int, kept: Attributes) -> None:
        self._replicas[place].own |= kept
        for each in kept.values():
            for serial in each.tensors:
                self._keepers.setdefault(serial, place)

    def _resume(self, place: int) -> None:
        replica = self._replicas[place]
        for key, layer in self._layers.items():
            _compat.layers.shared_losses(layer)[:] = replica.losses.get(key, ())
        for later in self._replicas[place:]:
            for kept in later.appended.values():
                kept.take_out()
        for kept in replica.appended.values():
            kept.value.extend(kept.contents)
        for name, kept in list(replica.own.items()):
            # An attribute that another replica has built on, such as a total, is shared by intent.
            shared = kept.tensors & self._read_by_others or kept.tensors & kept.current_tensors()
            if not shared:
                kept.put_back()
            elif not kept.is_current():
                del replica.own[name]
        # An earlier replica may have filled in an attribute that this one has yet to fill.
        for kept in replica.cleared.values():
            if kept.current_tensors():
                kept.put_back()
        # A cache stays as it is. Whatever the earlier replica has reset by now was its own.
        for kept in replica.borrowed.values():
            if not kept.tensors <= kept.current_tensors():
                raise _mixed_up(place, f"the tensor in {kept}")
        self._at_start_of_turn = attributes.kept_on(self._users_layers)

    def start_turn(self, place: int) -> None:
        self._turn_starts.append(tf_internals.next_serial())
        self._turn_owners.append(place if place < len(self._replicas) else -1)

    def maker(self, serial: int) -> int:
        """Returns the replica in whose turn a tensor was made, or -1 if it was in none's."""
        return self._turn_owners[bisect.bisect(self._turn_starts, serial) - 1]

    def _owner(self, serial: int) -> int:
        """Returns the replica that made or first kept a tensor, or -1 if it belongs to all."""
        owner = self.maker(serial)
        return self._keepers.get(serial, -1) if owner < 0 else owner

    def check_reads(self, place: int, tensors: Sequence[tf.Tensor]) -> None:
        """Raises if an op of this replica reads a tensor that it cannot have meant."""
        for tensor in tensors:
            owner = self._owner(serial := tf_internals.serial_of(tensor))
            if owner in (-1, place) or serial in self._exchanged or tensor.dtype == tf.resource:
                continue
            if owner < place and serial not in self._keepers:
                continue  # TensorFlow shares what the first replica has made, such as constants.
            if tf_internals.is_cached_constant(tensor):
                continue
            everything = attributes.kept_on(self._users_layers).values()
            holders = [kept for kept in everything if serial in kept.tensors]
            beside_own = any(place in map(self._owner, kept.tensors) for kept in holders)
            if (owner > place or beside_own) and not _is_optimizers_own(tensor):
                where = "".join(f" in {kept}" for kept in holders[:1])
                raise _mixed_up(place, f"the tensor {_describe(tensor)}{where}")
            self._read_by_others.add(serial)


def _check_reads(
    run: weakref.ref[_Run], place: int, kind: str, inputs: Nest, outputs: Nest
) -> None:
    if alive := run():
        alive.check_reads(place, tf_internals.tensors_among(list(inputs)))


def _is_optimizers_own(tensor: tf.Tensor) -> bool:
    """Keras 2's legacy Nadam keeps a value on itself across a turn, the same for all replicas."""
    optimizer = next(_compat.call_stack.calling_optimizers(), None)
    return optimizer is not None and any(value is tensor for value in vars(optimizer).values())


def _losses_of(layers: Iterable[Layer]) -> dict[int, list[tf.Tensor]]:
    lists = ((id(layer), _compat.layers.shared_losses(layer)) for layer in layers)
    return {key: list(losses) for key, losses in lists if losses}


def _describe(tensor: tf.Tensor) -> str:
    return f"'{tensor.name}'" if tf.is_symbolic_tensor(tensor) else f"of shape {tensor.shape}"


def _mixed_up(place: int, tensor: str) -> ValueError:
    return ValueError(
        f"Replica {place} would read {tensor}, which belongs to another replica. The replicas "
        "share the model's Python objects, and take turns wherever a layer, a loss or the "
        "optimizer communicates. Return the tensor from `call`, or pass it to `add_loss`, or keep "
        "it in an attribute of a layer or model of your own class. Each call must first give that "
        "attribute a new value, list or dict. If losses share it and treat each row alone, pass "
        "`loss_splits=True` to `prepare`."
    )
