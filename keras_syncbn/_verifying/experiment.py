"""Sets a stock model and a prepared one side by side, and takes rounds of updates with them."""

import contextlib
import functools
import re
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import Layer, experiments
from keras_syncbn._fit import holdings
from keras_syncbn._layer import layer_search
from keras_syncbn._verifying import layer_modes, stock_calls
from keras_syncbn._verifying.comparison import Comparison, Round
from keras_syncbn._verifying.runs import Outcome, Run, Values

_MOST_ROUNDS = 4
# Later rounds move the weights by this part, which takes each activation off its kink.
_OTHER_POINT = 2.0**-7


class Experiment:
    """Takes a stock run, and a run whose model has been prepared since that run was made.

    Attributes:
        pooled: The stock layers that the step calls several times, and that ours move once.
        unexplained: The places of those layers' statistics that no such move explains.
    """

    def __init__(self, stock: Run, ours: Run) -> None:
        self.stock, self.ours = stock, ours
        self._strategy = ours.model.distribute_strategy
        models = stock.model, ours.model
        self._layers = [
            pair for pair in zip(*map(layer_search.normalizations, models)) if pair[0].built
        ]
        self._calls = [stock_calls.StockCalls(layer) for layer, _ in self._layers]
        self._momenta = {layer: _agree_on_rule(layer, twin) for layer, twin in self._layers}
        for run in (stock, ours):
            run.skip_new_variables()
        self._start = list(map(_off_zero, ours.names, ours.variables, ours.values()))
        if not _compat.has_keras_training(type(stock.model)):
            # A teacher that starts as a copy of its student would not move at all.
            self._start = [
                _nudged([v], _OTHER_POINT, seed)[0] for seed, v in enumerate(self._start)
            ]
        for layer, _ in self._layers:
            # Statistics that have left their initial values take no warm-up.
            place = self._place_of(layer.moving_variance)
            self._start[place] = self._start[place] * (1 + 2**-10) + 2**-100
        types = (
            tf.as_dtype(x.compute_dtype or "float32") for x in layer_search.all_layers(stock.model)
        )
        self._last_bit = max(_last_bit(t) for t in (tf.float32, *types) if t.is_floating)
        self._usual_moves: dict[int, float] = {}
        self.pooled: list[Layer] = []
        self.unexplained: list[int] = []
        self.has_live_normalization = False

    def as_it_trains(self, after_each_model: Callable[[], None]) -> Comparison:
        """Compares the updates that the user's program takes."""
        stock = self._stock_update(self._start)
        after_each_model()
        ours = self.ours.update(self._start)
        after_each_model()
        is_outdated = self._take_up_late_variables()
        if self._take_up_assigned(stock) or is_outdated:
            stock, ours = self._stock_update(self._start), self.ours.update(self._start)
        self.has_live_normalization = any(calls.count for calls in self._calls)
        for layer, momentum in self._momenta.items():
            # A batch's mean may be 0 but for rounding, which then goes by the batch's spread.
            spread = np.sqrt(abs(stock.state[self._place_of(layer.moving_variance)]).sum())
            self._usual_moves[self._place_of(layer.moving_mean)] = (1 - momentum) * spread
        if self._hold_pooled_layers(stock, ours):
            return self._rounds(None)
        return self._rounds((ours, stock))

    @property
    def has_16_bits(self) -> bool:
        return self._last_bit > _last_bit(tf.float32)

    def in_float32(self) -> Comparison | None:
        """Compares again with all layers in float32, unless the user's code insists on 16 bits."""
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_last_bit", self._last_bit)
            self._last_bit = _last_bit(tf.float32)
            for run in (self.stock, self.ours):
                stack.enter_context(layer_modes.in_float32(run.model))
            try:
                stock = self._stock_update(self._start)
            except (TypeError, ValueError, tf.errors.InvalidArgumentError):
                return None
            return self._rounds((self.ours.update(self._start), stock))

    def with_moving_statistics(self) -> Comparison:
        """Compares the updates when no normalization layer mixes rows. This must come last."""
        with contextlib.ExitStack() as stack:
            self._calls = []
            for run in (self.stock, self.ours):
                stack.enter_context(layer_modes.with_moving_statistics(run.model))
            taken = self.ours.update(self._start), self._stock_update(self._start)
            return self._rounds(None if self._take_up_late_variables() else taken)

    def is_random(self) -> bool:
        """Whether two stock updates from the very same values differ by more than rounding."""
        first, second = (self._stock_update(self._start) for _ in range(2))
        found = Comparison()
        found.add(Round(second, first, first))
        return found.error > min(1000 * self._last_bit, 0.01)

    def _rounds(self, taken: tuple[Outcome, Outcome] | None) -> Comparison:
        found = Comparison(self._usual_moves)
        for number in range(_MOST_ROUNDS):
            start = _nudged(self._start, _OTHER_POINT * bool(number), seed=2 * number)
            ours, stock = taken or (self.ours.update(start), self._stock_update(start))
            again = self._stock_update(_nudged(start, self._last_bit, seed=2 * number + 1))
            found.add(Round(ours, stock, again))
            taken, differs = None, found.gradients_differ or bool(found.differing_state())
            if not _collectives.on_any_worker(self._strategy, differs):
                break
        return found

    def _stock_update(self, start: Values) -> Outcome:
        return self.stock.update(start, functools.partial(stock_calls.noted_in, self._calls))

    def _take_up_late_variables(self) -> bool:
        """A layer that is first called in the step has no weights before that."""
        have_grown = [run.take_up_new_variables() for run in (self.stock, self.ours)]
        if any(have_grown):
            check_alike(self.stock, self.ours)
            self._start += self.ours.values()[len(self._start) :]
        return any(have_grown)

    def _take_up_assigned(self, taken: Outcome) -> bool:
        """A step in pieces assigns before the update, so a weight that it prunes may differ."""
        handles = getattr(self.ours.model.train_function, "assigned", [])
        found = {p for p in taken.gradients if holdings.is_among(self.ours.variables[p], handles)}
        self.stock.assigned = self.ours.assigned = found
        return bool(found)

    def _hold_pooled_layers(self, stock: Outcome, ours: Outcome) -> bool:
        """Judges the layers that differ by design, and then stops them from moving in both models.

        Whatever reads their statistics, such as a teacher, can then be compared exactly.
        """
        for calls, (layer, twin) in zip(self._calls, self._layers):
            parameters = [each for each in (layer.gamma, layer.beta) if each is not None]
            is_trained = any(self._place_of(each) in stock.gradients for each in parameters)
            if calls.count < 2 or twin.updates == "call" or (parameters and not is_trained):
                continue
            places = [self._place_of(layer.moving_mean), self._place_of(layer.moving_variance)]
            before, momentum = np.stack([self._start[p] for p in places]), self._momenta[layer]
            stock_fits, ours_fits = (
                all(calls.can_explain(before, after, momentum) for after in _by_copy(each, places))
                for each in (stock, ours)
            )
            self.pooled.append(layer)
            # If stock's do not fit either, the step has assigned them in some way of its own.
            self.unexplained += places if stock_fits and not ours_fits else []
            for each in (layer, twin):
                each.momentum.assign(1.0)
        return bool(self.pooled)

    def _place_of(self, variable: _compat.Variable) -> int:
        return self.stock.places[id(_compat.layers.raw(variable))]


def check_alike(stock: Run, ours: Run) -> None:
    first, second = ([(v.shape, v.dtype) for v in run.variables] for run in (stock, ours))
    if first != second:
        raise ValueError(
            "`build` has returned two models with different variables. It must make the same "
            "network in each call."
        )


def _agree_on_rule(stock: Layer, ours: Layer) -> float:
    """Gives both layers our momentum and epsilon, and stock's formula for the variance.

    The momenta become variables, so that they can change without a new trace. Returns their value.
    """
    momentum, dtype = (
        float(tf.convert_to_tensor(ours.momentum, dtype_hint=tf.float64)),
        ours.moving_mean.dtype,
    )
    stock.epsilon, ours.unbiased = ours.epsilon, experiments.is_unbiased(stock)
    for layer in (stock, ours):
        with _compat.scope_of(_compat.strategy_of(_compat.layers.raw(layer.moving_mean))):
            vars(layer)["momentum"] = tf.Variable(momentum, trainable=False, dtype=dtype)
    return momentum


def _by_copy(outcome: Outcome, places: list[int]) -> np.ndarray:
    return np.stack([outcome.state[place] for place in places], 1).astype(np.float64)


def _last_bit(dtype: tf.DType) -> float:
    return float(np.spacing(dtype.as_numpy_dtype(1)))


def _off_zero(name: str, variable: tf.Variable, value: np.ndarray) -> np.ndarray:
    """A kernel or a scale that starts at zero would hide the gradients of all layers before it."""
    is_offset = re.search("bias|beta", name.rpartition("/")[2])
    if not variable.trainable or is_offset or value.any():
        return value
    return np.random.default_rng(0).uniform(-0.1, 0.1, value.shape).astype(value.dtype)


def _nudged(values: Values, part: float, seed: int) -> Values:
    """Changes each array of floats by up to this part. Equal ones stay equal, as a teacher's do."""
    if not part:
        return values
    factors = 1 + part * np.random.default_rng(seed).uniform(-1, 1, 10_007)
    return [
        value * np.resize(factors.astype(value.dtype), value.shape)
        if value.ndim and value.dtype.kind in "fV"
        else value
        for value in values
    ]
