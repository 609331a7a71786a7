"""Turns users' data into a stream of a model's inputs."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _checks
from keras_syncbn._compat import keras


def distribute(
    model: Any, data: Any, steps: int | None, batch_size: int | None
) -> tuple[Any, int | None]:
    """Returns a distributed dataset of batches, and how many of them to use if that is known."""
    steps = _checks.optional_count("steps", steps)
    batch_size = _checks.optional_count("batch_size", batch_size)
    batched = (tf.data.Dataset, tf.distribute.DistributedDataset, keras.utils.Sequence)
    if not isinstance(data, batched):
        data = _from_arrays(_inputs_only(model, data), batch_size or 32)
    elif batch_size:
        raise ValueError("`batch_size` is for arrays: a dataset is batched already. Drop it.")
    elif isinstance(data, keras.utils.Sequence):
        data = _from_batches(data.__getitem__, len(data))
    if isinstance(data, tf.distribute.DistributedDataset):
        length = int(data.cardinality)
    else:
        length = int(data.cardinality())
        data = model.distribute_strategy.experimental_distribute_dataset(data)
    if length == tf.data.INFINITE_CARDINALITY and steps is None:
        raise ValueError("`data` repeats for ever. Say how many batches to use with `steps`.")
    return data, steps if length < 0 else min(length, steps or length)


def _inputs_only(model: Any, data: Any) -> Any:
    """A tuple is `(x, y)` or `(x, y, sample_weight)`, unless the model takes that many inputs."""
    if not isinstance(data, tuple) or len(data) not in (2, 3):
        return data
    inputs = getattr(model, "inputs", None)
    if inputs is not None:
        return data if len(inputs) == len(tf.nest.flatten(data)) else data[0]
    shape = (model.get_build_config() or {}).get("input_shape", [()])
    return data if any(tf.nest.is_nested(size) for size in shape) else data[0]


def _from_arrays(data: Any, batch_size: int) -> tf.data.Dataset:
    arrays = tf.nest.flatten(data)
    if not arrays or not all(len(getattr(array, "shape", ())) for array in arrays):
        raise TypeError(
            "`data` must be an array, a list or dict of arrays, a `tf.data.Dataset` or a "
            f"`keras.utils.Sequence`. Received: {type(data).__name__}. Use `np.asarray` for "
            "nested lists, and `tf.data.Dataset.from_generator` for a generator."
        )
    lengths = sorted({array.shape[0] for array in arrays})
    if len(lengths) > 1:
        raise ValueError(f"The arrays in `data` must have equally many rows. Received: {lengths}")

    def batch(index: int) -> Any:
        # The arrays are sliced here, since `from_tensor_slices` would copy all the data.
        rows = slice(index * batch_size, (index + 1) * batch_size)
        return (tf.nest.map_structure(lambda array: np.asarray(array[rows]), data),)

    return _from_batches(batch, -(-lengths[0] // batch_size))


def _from_batches(batch: Callable[[int], Any], length: int) -> tf.data.Dataset:
    if not length:
        raise empty_data_error()

    def inputs(index: int) -> Any:
        return keras.utils.unpack_x_y_sample_weight(batch(index))[0]

    def spec(first: Any, last: Any) -> tf.TensorSpec:
        sizes = [a if a == b else None for a, b in zip(first.shape[1:], last.shape[1:])]
        return tf.TensorSpec([None, *sizes], tf.convert_to_tensor(first).dtype)

    def generate() -> Iterator[tuple[Any, ...]]:
        return (tuple(tf.nest.flatten(inputs(index))) for index in range(length))

    structure = tf.nest.map_structure(spec, inputs(0), inputs(length - 1))
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return (
        tf.data.Dataset.from_generator(generate, output_signature=tuple(tf.nest.flatten(structure)))
        .map(lambda *flat: (tf.nest.pack_sequence_as(structure, flat),))
        .apply(tf.data.experimental.assert_cardinality(length))
        .with_options(options)
    )


def empty_data_error() -> ValueError:
    return ValueError("`data` is empty, so there are no moments to take. Pass at least one row.")
