"""The forms in which Keras 3 hands data to a model's step functions."""

import functools
import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework.none_tensor import NoneTensorSpec

from keras_syncbn import _replicas
from keras_syncbn._compat import selection, tensors
from keras_syncbn._compat.hooks import Batches
from keras_syncbn._compat.selection import Model, Nest

_get_adapter = selection.internal("trainers.data_adapters").get_data_adapter


def batches_or_iterator(model: Model, source: Any) -> Any:
    """Returns the `Batches` of the next execution, or an iterator from which a graph reads them."""
    strategy, steps = model.distribute_strategy, model.steps_per_execution
    if isinstance(source, list):  # It comes from `predict`.
        return Batches(tensors.with_nones(source))
    if isinstance(source, types.GeneratorType):  # It comes from `train_on_batch` or its like.
        if _replicas.is_default(strategy):
            return Batches([next(source)])
        source = iter(strategy.experimental_distribute_dataset(one_batch(next(source))))
    if isinstance(source, tf.data.Iterator) and steps == 1:
        # As in Keras, the step is then traced for the batch's own shape, which is faster.
        return Batches([tensors.with_nones(next(source))])
    if isinstance(source, tf.distribute.DistributedIterator):
        spec = source.element_spec
        if any(part is None for part in tf.nest.flatten(shard_specs(spec))):
            # A graph cannot read such batches. It would need an empty stand-in for each part.
            return Batches([next(source), *itertools.islice(source, steps - 1)], spec)
    return source


def shard_specs(element_spec: Nest) -> Nest:
    """Returns the specs of one replica's part of a distributed batch, with None for None."""

    def of_shard(spec: Any) -> Any:
        spec = getattr(spec, "_value_specs", [spec])[0]
        return None if isinstance(spec, NoneTensorSpec) else spec

    return tf.nest.map_structure(of_shard, element_spec)


def one_batch(batch: Nest) -> tf.data.Dataset:
    """Returns a dataset of this batch, whose number of rows is not part of its type."""
    return tf.data.Dataset.from_tensors(batch).unbatch().batch(2**31 - 1)


def as_dataset(
    model: Model, data: tuple[Nest, ...], batch_size: int | None
) -> tuple[tf.data.Dataset, int | None]:
    """Reads the inputs, targets and weights as `fit` does. Also returns the number of batches."""
    adapter = _adapter_with_nones(*data, batch_size=batch_size)
    return adapter.get_tf_dataset(), adapter.num_batches


def taking_nones(method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fit`, `evaluate` or `predict`, with generators that may yield None under a strategy.

    Keras turns None into an empty `Optional`, which a strategy cannot split.
    """
    signature = inspect.signature(method)

    @functools.wraps(method)
    def taking(model: Model, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(model, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        for name in () if _replicas.is_default(model.distribute_strategy) else _DATA:
            if isinstance(given.get(name), types.GeneratorType | keras.utils.PyDataset):
                options = {key: given[key] for key in _DATA[name] if key in given}
                given[name] = _adapter_with_nones(given[name], **options)
        return getattr(keras.Model, method.__name__)(*bound.args, **bound.kwargs)

    return taking


# These arguments hold data, and those listed for each say how it is read.
_DATA = {"x": ("y", "sample_weight", "shuffle", "class_weight"), "validation_data": ()}


def _adapter_with_nones(*data: Nest, **options: Any) -> Any:
    adapter = _get_adapter(*data, **options)
    read = adapter.get_tf_dataset

    def get_tf_dataset() -> tf.data.Dataset:
        dataset = read()
        if tf.OptionalSpec(None) not in tf.nest.flatten(dataset.element_spec):
            return dataset
        return dataset.map(lambda *batch: tensors.with_nones(batch))

    adapter.get_tf_dataset = get_tf_dataset
    return adapter
