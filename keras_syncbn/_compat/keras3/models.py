"""Models in Keras 3."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_syncbn._compat import common, rows
from keras_syncbn._compat.keras3 import layers

# Their configs list their layers.
TRANSPARENT = (keras.Sequential, common.internal("models.functional").Functional)


class TrainingHooks(rows.RowWeighted):
    """Mends `fit`, `evaluate` and `predict` under a strategy."""

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras would average the shards, which needs them to be equal and on one worker."""
        if self._distribute_strategy is None:
            return
        if iterator is not None:
            shards = next(iter(iterator._get_iterator()))
            data_batch = self.distribute_strategy.experimental_local_results(shards)[0]
        super()._maybe_symbolic_build(data_batch=data_batch)
        if (compiled := self._compile_loss) is not None and compiled.built:
            _weight_by_rows(compiled)

    def _make_function(self, step_function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Keras's own puts the step in a branch, and reduces the logs along an axis they lack."""
        strategy = self.distribute_strategy
        if self._distribute_strategy is None:
            return super()._make_function(step_function)
        trace = (lambda f, **_: f) if self.run_eagerly else tf.function
        if self.jit_compile:
            step_function = trace(step_function, jit_compile=True)

        def one_step(data: Any) -> Any:
            logs = strategy.run(step_function, (data,))
            with strategy.scope():
                results = self.get_metrics_result()
                if isinstance(logs, dict) and set(logs) == set(results):
                    return results
                return _mean_by_rows(strategy, logs, data)

        traces: dict[str, Callable[[Any, Any], Any]] = {}

        def for_spec(spec: Any, iterator_spec: Any) -> Callable[[Any, Any], Any]:
            # One trace for all batches: a shard that is known to be empty breaks Keras's losses.
            if self.steps_per_execution == 1:
                step = trace(one_step, input_signature=[spec], autograph=False)
                return lambda first, _: step(first)
            # Not a nested function: TensorFlow cannot call one with collectives from a branch.
            plain = tf.autograph.experimental.do_not_convert(one_step)
            repeat = functools.partial(_repeat, plain, self.steps_per_execution)
            return trace(repeat, input_signature=[spec, iterator_spec])

        def function(iterator: Any) -> Any:
            if not isinstance(iterator, tf.distribute.DistributedIterator):
                batch = tf.data.Dataset.from_tensors(next(iterator)).unbatch().batch(2**31 - 1)
                iterator = iter(strategy.experimental_distribute_dataset(batch))
            first, key = next(iterator), repr(iterator.element_spec)
            if key not in traces:
                traces[key] = for_spec(iterator.element_spec, tf.type_spec_from_value(iterator))
            return traces[key](first, iterator)

        return function


def _repeat(step: Callable[[Any], Any], times: int, first: Any, iterator: Any) -> Any:
    logs = step(first)
    for _ in tf.range(times - 1):
        following = iterator.get_next_as_optional()
        if not following.has_value():
            break
        logs = step(following.get_value())
    return logs


def _mean_by_rows(strategy: tf.distribute.Strategy, logs: Any, data: Any) -> Any:
    def weigh(logs: Any, data: Any) -> Any:
        count = rows.count(data)
        values = [tf.cast(value, tf.float32) for value in tf.nest.flatten(logs)]
        return [count, *(tf.math.multiply_no_nan(value, count) for value in values)]

    count, *sums = (strategy.reduce("SUM", v, None) for v in strategy.run(weigh, (logs, data)))
    return tf.nest.pack_sequence_as(logs, [total / count for total in sums])


def _weight_by_rows(compiled: Any) -> None:
    for index, entry in enumerate(compiled._flat_losses):
        if not isinstance(entry.loss, rows.CompiledLoss):
            compiled._flat_losses[index] = entry._replace(loss=rows.CompiledLoss(entry.loss))
    for tracker in compiled.metrics:
        # Keras weights these by the static batch size, which is unknown here.
        vars(tracker)["update_state"] = functools.partial(_track, tracker)


def _track(tracker: Any, value: tf.Tensor, sample_weight: Any = None) -> None:
    weight = sample_weight if rows.step.rows is None else rows.step.rows
    type(tracker).update_state(tracker, value, sample_weight=weight)


def after_compile(model: Any) -> None:
    """Nothing: the losses are weighted once they are built."""


def compile_from_config(model: Any, config: dict[str, Any]) -> None:
    """As Keras's, which declines to run for a class that overrides `compile`."""
    model.compile(**keras.saving.deserialize_keras_object(config))
    if model.optimizer is not None and model.built:
        model.optimizer.build(model.trainable_variables)


def resolve_optimizer(optimizer: Any) -> Any:
    return keras.optimizers.get(optimizer)


def forget_traces(model: Any) -> None:
    model.train_function = model.test_function = model.predict_function = None


def uncompile(model: Any) -> None:
    forget_traces(model)
    for metric in (model._loss_tracker, model._compile_metrics):
        model._tracker.untrack(metric)
    for name in ("optimizer", "_compile_config", "_compiled_trainable_state"):
        if name in vars(model):
            layers.detach(model, name)
    model.compiled = False
    model.loss = model._compile_loss = model._compile_metrics = model._loss_tracker = None
