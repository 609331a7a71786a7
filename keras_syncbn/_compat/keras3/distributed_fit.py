"""Runs the steps of Keras 3's `fit` and `evaluate` under a strategy.

Keras's own loop puts the step in a branch, from which TensorFlow cannot communicate, and reduces
the logs along an axis that they lack.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from keras_syncbn._compat.selection import Model, Nest
from keras_syncbn._compat.tensors import rows_of_batch
from keras_syncbn._patching import patched


class DistributedSteps:
    """Takes an iterator, runs `steps_per_execution` steps on all replicas, and returns the logs."""

    def __init__(self, model: Model, replica_step: Callable[[Nest], Nest]) -> None:
        self._model, self._strategy = model, model.distribute_strategy
        self._trace = (lambda function, **_: function) if model.run_eagerly else tf.function
        self._replica_step = replica_step
        self._run = lambda data: model.distribute_strategy.run(replica_step, (data,))
        if model.jit_compile and self._strategy.num_replicas_in_sync == 1:
            self._run = self._trace(self._run_merging, jit_compile=True)
        self._traces: dict[str, Callable[[Nest, Nest], Nest]] = {}

    def __call__(self, iterator: Nest) -> Nest:
        if not isinstance(iterator, tf.distribute.DistributedIterator):
            batch = tf.data.Dataset.from_tensors(next(iterator)).unbatch().batch(2**31 - 1)
            iterator = iter(self._strategy.experimental_distribute_dataset(batch))
        first, key = next(iterator), repr(iterator.element_spec)
        if key not in self._traces:
            self._traces[key] = self._for_iterator(iterator)
        return self._traces[key](first, iterator)

    def _for_iterator(self, iterator: Nest) -> Callable[[Nest, Nest], Nest]:
        # One trace serves all batches, as a shard that is known to be empty breaks Keras's losses.
        spec, times = iterator.element_spec, self._model.steps_per_execution
        if times == 1:
            step = self._trace(self._one_step, input_signature=[spec], autograph=False)
            return lambda first, _: step(first)
        # The step is inlined, as TensorFlow cannot call a function with collectives from a branch.
        repeat = functools.partial(_repeat, self._one_step, times)
        return self._trace(repeat, input_signature=[spec, tf.type_spec_from_value(iterator)])

    def _run_merging(self, data: Nest) -> Nest:
        """Under XLA, a GPU strategy would avoid `merge_call`, without which Keras cannot assign."""
        with patched(self._strategy.extended, "_use_merge_call", lambda _: lambda: True):
            return self._strategy.run(self._replica_step, (data,))

    @tf.autograph.experimental.do_not_convert
    def _one_step(self, data: Nest) -> Nest:
        logs = self._run(data)
        with self._strategy.scope():
            results = self._model.get_metrics_result()
            if isinstance(logs, dict) and set(logs) == set(results):
                return results
            return _mean_by_rows(self._strategy, logs, data)


def _repeat(step: Callable[[Nest], Nest], times: int, first: Nest, iterator: Nest) -> Nest:
    logs = step(first)
    for _ in tf.range(times - 1):
        following = iterator.get_next_as_optional()
        if not following.has_value():
            break
        logs = step(following.get_value())
    return logs


def _mean_by_rows(strategy: tf.distribute.Strategy, logs: Nest, data: Nest) -> Nest:
    def weigh(logs: Nest, data: Nest) -> Nest:
        count = rows_of_batch(data)
        values = [tf.cast(value, tf.float32) for value in tf.nest.flatten(logs)]
        return [count, *(tf.math.multiply_no_nan(value, count) for value in values)]

    count, *sums = (strategy.reduce("SUM", v, None) for v in strategy.run(weigh, (logs, data)))
    return tf.nest.pack_sequence_as(logs, [total / count for total in sums])
