"""The owner of a wrapped model's steps. From top to bottom, this is what happens to a batch.

    Driver.__call__    Keras asks for the next execution, which is `steps_per_execution` batches.
    Driver._batch      All replicas run their rows of one batch, and their results are joined.
    run_step           One replica begins its `Step`, runs the model's own step, and finishes.

`fit`, `evaluate` and `predict` all take this path, with or without a strategy, on Keras 3 and 2.
Keras's own loops would not do. Keras 3's puts the step in a branch, from which TensorFlow cannot
communicate, and neither generation's can run a batch in pieces, as `split_driver` does.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Literal

import tensorflow as tf

from keras_syncbn import _compat, _replicas, _rows, _step
from keras_syncbn._compat import Batches, Model, Nest, tf_internals
from keras_syncbn._fit import compiled_calls, frozen_layers, own_draws, results, whole_metrics  # noqa: F401
from keras_syncbn._fit.upkeep import Upkeep, our_layers, updaters_of
from keras_syncbn._losses import empty_replicas, reporting, shares  # noqa: F401
from keras_syncbn._losses.joining import needs_a_call_for_each_batch
from keras_syncbn._sizes import Size
from keras_syncbn._statistics import waiting
from keras_syncbn._turns.turns import checked_results, keep_apart

# This names the model's method that is run: `train_step`, `test_step` or `predict_step`.
Kind = Literal["train", "test", "predict"]


class Driver:
    """Is the `train_function`, `test_function` or `predict_function` of a wrapped model."""

    def __init__(self, model: Model, kind: Kind) -> None:
        self._model, self._kind = model, kind
        self._strategy = model.distribute_strategy
        self._is_distributed = not _replicas.is_default(self._strategy)
        self._is_compiled = model.jit_compile and self._strategy.num_replicas_in_sync == 1
        self._batches_per_execution = _compat.models.batches_per_execution(model)
        if self._is_distributed:
            whole_metrics.connect()
        self.upkeep = Upkeep(model, self._forget_traces)
        self._forget_traces()

    def _forget_traces(self) -> None:
        model = self._model
        self.traced_execution = traced(model, self._execution)
        self._runs_one_batch = False  # If so, a traced execution is called once for each batch.
        self._by_iterator: MutableMapping[Any, Callable[[Any], Nest]] = weakref.WeakKeyDictionary()
        self._traced_batch = traced(model, self._batch)
        self._traced_run: Callable[[Nest], Nest] = self._run
        if self._is_compiled:
            self._traced_run = traced(model, self._run, jit_compile=True)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, source: Any) -> Nest:
        """Runs the next batches. Returns the logs after the last, or the predictions for all."""
        with self.upkeep.around_execution():
            source = _compat.models.batches_or_iterator(self._model, source)
            if isinstance(source, Batches):
                # A compiled step is called directly, as a graph around it would only cost time.
                is_direct = self._is_compiled and not self._is_distributed
                run = self._batch if is_direct else self._traced_batch
                run = run if source.spec is None else _trace_for(run, source.spec)
                return functools.reduce(self._followed_by, map(run, source.values))
            # Looking up the trace takes as long as a small step, so it is done once per iterator.
            if source not in self._by_iterator:
                self._by_iterator[source] = _trace_for(self.traced_execution, source)
            return self._run_execution(self._by_iterator[source], source)

    def _run_execution(self, run: Callable[[Any], Nest], iterator: Any) -> Nest:
        so_far = run(iterator)
        if self._batches_per_execution is not None and self._runs_one_batch:
            with contextlib.suppress(StopIteration, tf.errors.OutOfRangeError):
                for _ in range(int(tf.convert_to_tensor(self._batches_per_execution)) - 1):
                    so_far = self._followed_by(so_far, run(iterator))
        return so_far

    def _execution(self, iterator: Any) -> Nest:
        """Reads and runs the batches inside one graph, which spares a call for each."""
        batch = _compat.tensors.with_nones(next(iterator))
        # The step waits for its data. So when there is none left, no counter or weight moves.
        with _compat.graphs.waiting_for(self._strategy.experimental_local_results(batch)):
            first = self._traced_batch(batch)
        self._runs_one_batch = needs_a_call_for_each_batch(self._model)
        if self._batches_per_execution is None or self._runs_one_batch:
            return first
        # TensorFlow cannot call a function with collectives from a loop, so there it is inlined.
        run = self._batch if self._is_distributed else self._traced_batch
        return tf_internals.with_autograph(_fold_batches)(
            first, iterator, self._batches_per_execution - 1, run, self._followed_by
        )

    @tf.autograph.experimental.do_not_convert
    def _followed_by(self, earlier: Nest, later: Nest) -> Nest:
        return results.concatenated([earlier, later]) if self._kind == "predict" else later

    @tf.autograph.experimental.do_not_convert
    def _batch(self, batch: Nest) -> Nest:
        """Runs one batch, and returns its logs or its predictions."""
        batch = _compat.tensors.with_nones(batch)
        with self._as_the_model_asks():
            returned = self._traced_run(batch)
        with _compat.scope_of(self._strategy):
            _compat.models.count_batch(self._model, self._kind)
            if self._kind == "predict":
                return results.predictions(self._strategy, returned)
            return results.logs(self._model, returned, batch)

    @contextlib.contextmanager
    def _as_the_model_asks(self) -> Iterator[None]:
        """Surrounds the replicas' steps."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(compiled_calls.where_wanted(self._model))
            if self._is_distributed:
                stack.enter_context(tf.variable_creator_scope(_made_at_once))
            if self._kind == "train":
                stack.enter_context(frozen_layers.as_before(self._model))
            yield

    def _run(self, data: Nest) -> Nest:
        """Runs the step on all replicas, and returns what each of them has returned."""
        with contextlib.ExitStack() as stack:
            if self._is_compiled and not self._model.run_eagerly:
                # With one replica nothing is communicated, so XLA can compile the whole step.
                stack.enter_context(tf_internals.keeping_merge_calls(self._strategy))
            returned = self._strategy.run(self._on_replica, (data,))
        if self._strategy.num_replicas_in_sync > 1:
            _compat.onednn.allow_empty_replicas()
        return returned

    @tf.autograph.experimental.do_not_convert
    def _on_replica(self, data: Nest) -> Nest:
        own_step = getattr(self._model, f"{self._kind}_step")
        if self._strategy.num_replicas_in_sync > 1:
            data = _compat.tensors.owning_their_memory(data)
        with _compat.models.autograph_as_in_fit():
            return run_step(self._model, self._kind, own_step, data)


@tf_internals.unconverted
def run_step(model: Model, kind: Kind, own_step: Callable[[Nest], Nest], data: Nest) -> Nest:
    """Runs the model's own step on the calling replica's rows.

    A user's loop that calls `model.train_step` itself comes straight here.
    """
    outer = _step.current()
    if outer.piece and hasattr(own_step, "python_function"):
        # The first pass could not reach the losses inside a step that is a `tf.function`.
        own_step = tf_internals.with_autograph(own_step.python_function)
    if outer.model is model:
        return own_step(data)
    keep_apart(model)
    # A model's step may run the step of another wrapped model, which is then part of it.
    step = dataclasses.replace(
        outer, model=model, known_rows=_rows.known_count(data), warn_if_accumulated=None
    )
    has_keras_steps = _compat.has_keras_steps(model._syncbn_base)
    if kind != "predict":
        step.size = outer.size or Size(data, _has_memory(model))
    if kind == "train":
        step.updaters = [*outer.updaters, *updaters_of(model)]
        if outer.model is None and has_keras_steps:
            step.graph_of_keras_step = tf.compat.v1.get_default_graph()

    with contextlib.ExitStack() as stack:
        stack.enter_context(_step.running(step))
        if step.size and not outer.size and not has_keras_steps:
            stack.enter_context(shares.told(step.size))
        # At the end, the layers that no optimizer has taken move their statistics themselves.
        stack.enter_context(waiting.until_end())
        returned = checked_results(own_step(data))
        if has_keras_steps or outer.model or not isinstance(returned, dict):
            return returned
        return {name: reporting.whole(value) for name, value in returned.items()}


def _made_at_once(make: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
    """Makes a weight outside the graph, for a layer that is first called in the step.

    TensorFlow would put the step into a branch to initialize it, where a collective may fail.
    """
    with tf.init_scope() if callable(options.get("initial_value")) else contextlib.nullcontext():
        return make(**options)


def _has_memory(model: Model) -> bool:
    return any(layer.accumulated for layer in our_layers(model))


def traced(model: Model, function: Callable[..., Nest], **options: Any) -> Any:
    """Returns the function as a `tf.function`, unless the model runs eagerly."""
    if model.run_eagerly:
        return function
    # TensorFlow would add up the traces of all models that share this code, and warn of retracing.
    own = functools.partial(function)
    return tf.function(own, autograph=False, reduce_retracing=True, **options)


def _trace_for(function: Any, argument: Any) -> Callable[[Any], Nest]:
    """Returns the function's trace for this argument or spec, unless it is to run eagerly."""
    if tf.config.functions_run_eagerly() or not hasattr(function, "get_concrete_function"):
        return function
    return function.get_concrete_function(argument)


def _fold_batches(
    so_far: Nest,
    iterator: Any,
    most: tf.Tensor | int,
    run: Callable[[Nest], Nest],
    join: Callable[[Nest, Nest], Nest],
) -> Nest:
    """Runs up to `most` more batches in a loop of the graph, and joins their results."""
    shapes = results.with_any_rows(so_far)
    for _ in tf.range(most):
        tf.autograph.experimental.set_loop_options(shape_invariants=[(so_far, shapes)])
        following = iterator.get_next_as_optional()
        if not following.has_value():
            break
        so_far = join(so_far, run(following.get_value()))
    return so_far
