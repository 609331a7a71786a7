"""Turns users' data into a stream of batches, with the code by which `fit` reads it."""

import collections
import itertools
import math
import time
from collections.abc import Iterable, Iterator

import tensorflow as tf

from keras_syncbn import _arguments, _compat, _rows, _warnings
from keras_syncbn._compat import Model, Nest, keras
from keras_syncbn._measuring import probes

_BATCHED = (tf.data.Dataset, tf.distribute.DistributedDataset, keras.utils.Sequence, Iterator)
# A silent pass over data of unknown length warns after this many seconds.
_PATIENCE = 30


def distribute(
    model: Model, data: Nest, steps: int | None, batch_size: int | None, repeated_by: str | None
) -> tuple[tf.distribute.DistributedDataset, int | None]:
    """Returns a distributed dataset of batches, and how many of them to use if that is known.

    `repeated_by` names the caller if it will read the dataset more than once.
    """
    steps = _arguments.optional_count("steps", steps)
    batch_size = _arguments.optional_count("batch_size", batch_size)
    if batch_size and is_batched(data):
        raise ValueError("`batch_size` is for arrays: a dataset is batched already. Drop it.")
    if isinstance(data, tf.distribute.DistributedDataset):
        dataset, length = data, int(data.cardinality)
    else:
        dataset, length = read(model, data, batch_size or 32, with_targets=False)
        if repeated_by and isinstance(data, Iterator):
            # A generator gives each batch only once.
            dataset = dataset.take(steps or -1).cache()
            collections.deque(dataset if steps else counted(repeated_by, dataset, None, 0), 0)
        dataset = model.distribute_strategy.experimental_distribute_dataset(dataset)
    if length == tf.data.INFINITE_CARDINALITY and steps is None:
        raise ValueError("`data` repeats for ever. Say how many batches to use with `steps`.")
    return dataset, steps if length < 0 else min(length, steps or length)


def counted(
    caller: str, dataset: Iterable[Nest], steps: int | None, verbose: int | str
) -> Iterator[Nest]:
    """Yields up to `steps` batches, with a progress bar. It says so if no end is in sight."""
    progress, done = probes.progress_bar(steps, verbose), 0
    no_end = (
        f"`{caller}` reads `data` to its end, and its length is not known. If it never ends, "
        "interrupt this, which changes no weight, and pass `steps`."
    )
    warn_at = math.inf
    if steps is None and progress.verbose:
        print(no_end)
    elif steps is None:
        warn_at = time.monotonic() + _PATIENCE
    for done, batch in enumerate(itertools.islice(dataset, steps), 1):
        yield batch
        progress.update(done, finalize=False)
        if time.monotonic() > warn_at:
            warn_at = math.inf
            _warnings.warn(f"{no_end} So far it has read {done} batches.")
    progress.update(done, finalize=True)


def is_batched(data: object) -> bool:
    """Keras also takes the loaders of other libraries, which can be iterated but have no shape."""
    loads = hasattr(data, "__iter__") and not isinstance(data, str | list | tuple | dict)
    return isinstance(data, _BATCHED) or (loads and not hasattr(data, "shape"))


def read(
    model: Model, data: Nest, batch_size: int, with_targets: bool
) -> tuple[tf.data.Dataset, int]:
    """Returns a dataset and its cardinality. `batch_size` applies to arrays."""
    if isinstance(data, tf.distribute.DistributedDataset):
        raise TypeError("`data` is a distributed dataset. Pass the one that you made it from.")
    if isinstance(data, tf.data.Dataset):
        return data, int(data.cardinality())
    if isinstance(data, Iterator):
        if (first := list(itertools.islice(data, 1))) == []:
            raise empty_data_error()
        parts: tuple[Nest, ...] = (
            (
                batch if isinstance(batch, tuple) else (batch,)
                for batch in itertools.chain(first, data)
            ),
        )
    elif isinstance(data, keras.utils.Sequence) and not with_targets:
        parts = (_InputsOf(data),)
    elif is_batched(data):
        parts = (data,)
    else:
        parts = _checked_arrays(model, data)[: 3 if with_targets else 1]
    dataset, length = _compat.models.as_dataset(
        model, parts, None if is_batched(data) else batch_size
    )
    if length is not None:
        return dataset.take(length), length
    endless = isinstance(data, keras.utils.Sequence)
    return dataset, int(tf.data.INFINITE_CARDINALITY if endless else tf.data.UNKNOWN_CARDINALITY)


def first_rows(caller: str, model: Model, data: Nest, count: int) -> tuple[Nest, bool]:
    """Returns the data's first rows as one batch, and whether its batches have a fixed size."""
    dataset, _ = read(model, data, count, with_targets=True)
    specs = tf.nest.flatten(dataset.element_spec)
    is_fixed = any(isinstance(s, tf.TensorSpec) and s.shape.rank and s.shape[0] for s in specs)
    return next(with_rows(caller, dataset, count, least=1)), is_batched(data) and is_fixed


def with_rows(caller: str, dataset: tf.data.Dataset, count: int, least: int) -> Iterator[Nest]:
    """Yields the rows in batches of `count`, and raises if there are fewer than `least` of those.

    Rows from batches with other lengths are padded with zeros.
    """
    taken: list[Nest] = []
    seen = 0
    for batch in map(_compat.tensors.with_nones, dataset):
        if len(sizes := _rows.known_counts(batch)) > 1:
            if taken or int(_compat.tensors.rows_of_batch(batch)) != count:
                raise ValueError(
                    f"The tensors of a batch have different numbers of rows, {sorted(sizes)}, so "
                    f"`{caller}` cannot cut or join batches. Pass the data's own `batch_size`, or "
                    "call `batch` on a dataset of single rows."
                )
            seen += count
            yield batch
            continue
        start, size = 0, max(sizes, default=count)
        while start < size:
            end = min(size, start + count - seen % count)
            taken.append(_rows.between(batch, start, end))
            seen, start = seen + end - start, end
            if seen % count == 0:
                yield _rows.joined(taken, pads=True)
                taken = []
    if seen < least * count:
        raise ValueError(
            f"`data` has {seen} rows, but `{caller}` needs {least * count}. Pass at least "
            f"{least * count} rows, or a smaller `batch_size`."
        )


class _InputsOf(keras.utils.Sequence):
    """Keras cannot read a sequence whose targets are None."""

    def __init__(self, batches: keras.utils.Sequence) -> None:
        super().__init__()
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def num_batches(self) -> int | None:
        return self._batches.num_batches if hasattr(self._batches, "num_batches") else len(self)

    def __getitem__(self, index: int) -> tuple[Nest]:
        return keras.utils.unpack_x_y_sample_weight(self._batches[index])[:1]


def _checked_arrays(model: Model, data: Nest) -> tuple[Nest, ...]:
    """Returns the inputs, and any targets and sample weights."""
    parts = data if _has_targets(model, data) else (data,)
    arrays = [array for array in tf.nest.flatten(parts[0]) if array is not None]
    if not arrays or not all(len(getattr(array, "shape", ())) for array in arrays):
        raise TypeError(
            "`data` must be an array, a list or dict of arrays, a dataset or a generator, as for "
            f"`fit`. Received: {type(data).__name__}. Use `np.asarray` for nested lists."
        )
    lengths = sorted({array.shape[0] for array in arrays})
    if len(lengths) > 1:
        raise ValueError(f"The arrays in `data` must have equally many rows. Received: {lengths}")
    if not lengths[0]:
        raise empty_data_error()
    return parts


def _has_targets(model: Model, data: Nest) -> bool:
    """A tuple is `(x, y)` or `(x, y, sample_weight)`, unless the model takes that many inputs."""
    if not isinstance(data, tuple) or len(data) not in (2, 3):
        return False
    inputs = getattr(model, "inputs", None)
    if inputs is not None:
        return len(inputs) != len(tf.nest.flatten(data))
    shape = (model.get_build_config() or {}).get("input_shape", ())
    return not any(tf.nest.is_nested(size) for size in shape)


def empty_data_error() -> ValueError:
    return ValueError("`data` is empty, so there are no moments to take. Pass at least one row.")
