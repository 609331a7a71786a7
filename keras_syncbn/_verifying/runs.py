"""Takes the same update of one model again and again, and records what it does."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat, _replicas
from keras_syncbn._compat import Model, Optimizer, Pairs, experiments
from keras_syncbn._fit import holdings
from keras_syncbn._measuring import probes
from keras_syncbn._optimizer import base_step
from keras_syncbn._verifying import layer_modes

# These are the values of a run's variables, in their order.
Values = list[np.ndarray]
# A loss scaler halves its scale at each overflow, and by default starts at 2 ** 15.
_MOST_OVERFLOWS = 40


class Outcome(NamedTuple):
    """What one update has done. Variables are named by their places in the run's list."""

    start: Values
    # These are the sums of the gradients that have reached any optimizer.
    gradients: dict[int, np.ndarray]
    # These are the new values of all other variables, and of those that the step also assigns.
    # Each has a first axis for the replicas' copies.
    state: dict[int, np.ndarray]


class Run:
    """A model with the data of one update.

    Attributes:
        names: The names of the variables that the user's model has made.
        variables: Those variables. They still hold the statistics once the model is prepared.
        places: Where each is in that list, by its identity.
        assigned: The places of the trained ones whose new values are recorded too.
    """

    def __init__(self, model: Model, dataset: tf.data.Dataset) -> None:
        self.model, self._dataset = model, dataset
        self.names: list[str] = []
        self.variables: list[tf.Variable] = []
        self.places: dict[int, int] = {}
        self.assigned: set[int] = set()
        self.has_sparse_gradient = False
        self._known: dict[int, tf.Variable] = {}
        self._sums: dict[int, _GradientSum] = {}
        self._resets: dict[int, Callable[[], None]] = {}
        self.take_up_new_variables()

    def take_up_new_variables(self) -> bool:
        """Lists those that the model has made since the last look. Returns whether it has."""
        new = self.skip_new_variables()
        self.names += [name for name, _ in new]
        self.variables += [variable for _, variable in new]
        self.places = {id(variable): place for place, variable in enumerate(self.variables)}
        return bool(new)

    def skip_new_variables(self) -> list[tuple[str, tf.Variable]]:
        """Returns the same, and keeps them out of the list."""
        new = [each for each in holdings.variables_of(self.model) if id(each[1]) not in self._known]
        self._known |= {id(variable): variable for _, variable in new}
        return new

    def values(self) -> Values:
        return [np.asarray(variable.numpy()) for variable in self.variables]

    def update(
        self,
        start: Values,
        around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> Outcome:
        """Takes one update from these values. After an overflow, it does so with a lower scale."""
        for _ in range(_MOST_OVERFLOWS):
            self._reset(start)
            scales = self._loss_scales()
            with (
                layer_modes.without_random_layers(self.model),
                experiments.listening(self._note),
                around(),
            ):
                self.model.fit(self._dataset, verbose=0, shuffle=False)
            if not any(np.less(self._loss_scales(), scales)):
                break
        sums = {place: self._sums.get(id(v)) for place, v in enumerate(self.variables)}
        gradients = {place: s.total.numpy() for place, s in sums.items() if s and s.has_come}
        trained = gradients.keys() - self.assigned
        state = {p: _copies(v) for p, v in enumerate(self.variables) if p not in trained}
        return Outcome(start, gradients, state)

    def _reset(self, start: Values) -> None:
        for variable, value in zip(self.variables, start):
            _compat.assign_quietly(variable, value)
        for reset in self._resets.values():
            reset()
        for each in self._sums.values():
            each.clear()
        for optimizer in holdings.optimizers_in(self.model):
            if updater := vars(optimizer).get("_syncbn"):
                updater.saved_state.clear()

    def _loss_scales(self) -> list[float]:
        return [
            float(tf.convert_to_tensor(_compat.optimizers.loss_scale(each.inner_optimizer, each)))
            for each in holdings.optimizers_in(self.model)
            if isinstance(each, _compat.optimizers.LossScaler)
        ]

    def _note(self, optimizer: Optimizer, pairs: Pairs, is_summed: bool) -> None:
        """Is called on each replica, when an optimizer is about to apply these gradients."""
        if id(optimizer) not in self._resets:
            with tf.init_scope():
                self._resets[id(optimizer)] = probes.snapshot(experiments.state_of(optimizer))
        pairs = [(g, v) for g, v in pairs if g is not None and not _compat.owner_of(v)]
        gradients = [gradient for gradient, _ in pairs]
        self.has_sparse_gradient |= any(isinstance(g, tf.IndexedSlices) for g in gradients)
        if not (is_summed or base_step.active()):
            gradients = _collectives.sum_all(gradients)
        if _replicas.local_replica() == 0:
            for gradient, (_, variable) in zip(gradients, pairs):
                self._sum_for(_compat.layers.raw(variable)).add(gradient)

    def _sum_for(self, variable: tf.Variable) -> "_GradientSum":
        variable = tf.distribute.get_strategy().extended.value_container(variable)
        if id(variable) not in self._known and not any(
            variable is held for _, held in holdings.variables_of(self.model)
        ):
            raise ValueError(
                f"The step trains the variable '{variable.name}', which the model does not hold, "
                "so `verify` could not put it back. Make it in `build`, and assign it or its layer "
                "to an attribute of the model."
            )
        if id(variable) not in self._sums:
            self._sums[id(variable)] = _GradientSum(variable)
        return self._sums[id(variable)]


class _GradientSum:
    """Adds up the gradients that are applied to one variable, in a graph too."""

    def __init__(self, variable: tf.Variable) -> None:
        dtype = np.float64 if variable.dtype == tf.float64 else np.float32
        self.total = _compat.replica_threads.own_variable(np.zeros(variable.shape, dtype), "total")
        self._count = _compat.replica_threads.own_variable(0.0, "count")

    @property
    def has_come(self) -> bool:
        return bool(self._count.numpy())

    def add(self, gradient: tf.Tensor | tf.IndexedSlices) -> None:
        dense = tf.cast(tf.convert_to_tensor(gradient), self.total.dtype)
        self.total.assign_add(dense, read_value=False)
        self._count.assign_add(1.0, read_value=False)

    def clear(self) -> None:
        for variable in (self.total, self._count):
            variable.assign(tf.zeros(variable.shape, variable.dtype), read_value=False)


def _copies(variable: tf.Variable) -> np.ndarray:
    """The copies of a variable that is synchronized on reading have a meaning only together."""
    is_pooled = variable.synchronization == tf.VariableSynchronization.ON_READ
    copies = [variable] if is_pooled else _compat.components(variable)
    return np.stack([copy.numpy() for copy in copies])
