"""Gives each replica a loss's arguments for the whole batch, with their masks and logits.

The replicas first exchange their shapes. So all of them know how to pad, and all raise the same
error, before any starts a collective that the others could not finish.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import Nest, tf_internals
from keras_syncbn._losses import joining
from keras_syncbn._losses.calls import Arguments
from keras_syncbn._optimizer.alarm import assert_on_host

# Shapes are exchanged with this many axes, of which those that a tensor lacks have a length of -1.
_MOST_AXES = 8
# Masked outputs are padded with a value that every loss of probabilities can take.
_PADDED_OUTPUT = 0.5
_OTHER_LENGTHS = (
    "the replicas' arguments differ in another axis than the first, and no mask says what the "
    "padding means. Pad all batches to one length, or give the loss a mask or a weight for each "
    "position"
)
OTHER_ROWS = (
    "its targets, outputs and weights do not all have one row for each of the batch's. Put "
    "several views of a row along another axis"
)
_FIXED_ROWS = (
    "it returns values for only as many rows as one replica has. Have it read the number of rows "
    "from its arguments"
)


class Gathering:
    """Gathers one call's arguments.

    Attributes:
        whole: The arguments for all rows.
        masked_axes: The number of leading axes that a mask or the sample weights cover.
    """

    def __init__(
        self, arguments: Arguments, explain: Callable[[str], str], rows: tf.Tensor | None = None
    ) -> None:
        """`explain` makes an error's message of its cause. All arguments must have `rows`."""
        self._explain = explain
        if not _collectives.can_communicate() and tf_internals.can_merge_replicas():
            raise ValueError(
                explain("it is called in a branch, a loop or a `tf.function` of the step's own")
            )
        masks = map(_compat.tensors.mask_of, tf.nest.flatten(arguments.y_pred))
        covers = filter(tf.is_tensor, (*masks, *tf.nest.flatten(arguments.sample_weight)))
        self.masked_axes = max([1, *(cover.shape.rank or 1 for cover in covers)])

        # Each part is taken apart into plain tensors, and is later made of their gathered ones.
        self._tensors: list[tf.Tensor] = []
        self._with_rows: list[int] = []
        self._fills: list[float] = []
        fills = 0.0, _PADDED_OUTPUT, 0.0
        makers = [
            [self._take_apart(part, fill) for part in tf.nest.flatten(argument)]
            for argument, fill in zip(arguments, fills)
        ]
        self._rows: tf.Tensor | None = None
        self._was_padded = tf.constant(False)
        gathered = self._gather(rows) if self._tensors else []
        self.whole = Arguments(
            *(
                tf.nest.pack_sequence_as(argument, [make(gathered) for make in each])
                for argument, each in zip(arguments, makers)
            )
        )

    def own_rows(self, values: tf.Tensor) -> tf.Tensor:
        """Returns the calling replica's part of some values for all rows."""
        if self._rows is None:
            return values
        ends = tf.concat([[0], tf.cumsum(self._rows)[:-1], tf.shape(values)[:1]], 0)
        return values[ends[_collectives.replica_id()] : ends[_collectives.replica_id() + 1]]

    def unless_padded(self, value: tf.Tensor) -> tf.Tensor:
        """Returns the value, or raises if any replica's arguments were padded."""
        return self._checked(value, ~self._was_padded, _OTHER_LENGTHS)

    def unless_for_one_replica(self, value: tf.Tensor, length: int) -> tf.Tensor:
        """Returns the value, or raises if each replica has just as many rows as this length."""
        if self._rows is None or any(length in tensor.shape[1:] for tensor in self._tensors):
            return value
        return self._checked(value, tf.reduce_any(tf.not_equal(self._rows, length)), _FIXED_ROWS)

    def _take_apart(self, part: Nest, fill: float) -> Callable[[list[tf.Tensor]], Nest]:
        if isinstance(part, tf.SparseTensor):
            raise TypeError(self._explain("one of its arguments is sparse. Make that dense"))
        if isinstance(part, tf.RaggedTensor):
            outer, *inner = part.nested_row_lengths()
            lengths = [self._add(outer, 0), *(self._add(each, 0, False) for each in inner)]
            values = self._add(part.flat_values, 0, False)
            return lambda gathered: tf.RaggedTensor.from_nested_row_lengths(
                gathered[values], [gathered[place] for place in lengths], validate=False
            )
        if part is None or (tensor := tf.convert_to_tensor(part)).shape.rank == 0:
            return lambda _: part
        own, marks = self._add(tensor, fill), _compat.tensors.marks_of(part)
        places = {name: self._add(mark, 0) for name, mark in marks.items()}

        def make(gathered: list[tf.Tensor]) -> tf.Tensor:
            _compat.tensors.set_marks(gathered[own], {n: gathered[p] for n, p in places.items()})
            return gathered[own]

        return make

    def _add(self, tensor: tf.Tensor, fill: float, has_rows: bool = True) -> int:
        if not (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool):
            raise TypeError(self._explain(f"one of its arguments has the type {tensor.dtype.name}"))
        self._with_rows += [len(self._tensors)] if has_rows else []
        self._tensors.append(tensor)
        self._fills.append(fill if tensor.dtype.is_floating else 0)
        return len(self._tensors) - 1

    def _gather(self, rows: tf.Tensor | None) -> list[tf.Tensor]:
        if tf_internals.in_xla():
            return list(map(self._of_equal_shards, self._tensors))
        # This has the axes (replica, tensor, axis). The last tensor stands for the batch.
        own = [*map(tf.shape, self._tensors), tf.cast([0 if rows is None else rows], tf.int32)]
        shapes = _of_all_replicas(tf.stack(list(map(_with_all_axes, own))))
        counts = tf.gather(
            shapes[:, :, 0], self._with_rows + [len(own) - 1] * (rows is not None), axis=1
        )
        # A replica without rows may have any shape, so it has no say unless all are like it.
        has_rows = shapes[:, :, :1] > 0
        has_say = has_rows | ~tf.reduce_any(has_rows, 0)
        longest = tf.reduce_max(tf.where(has_say, shapes, -1), 0)
        differs = tf.reduce_any(has_rows & tf.not_equal(shapes, longest), (0, 1))
        self._was_padded = tf.reduce_any(differs[1:])
        shapes = self._checked(shapes, tf.reduce_all(tf.equal(counts, counts[:, :1])), OTHER_ROWS)
        shapes = self._checked(shapes, ~tf.reduce_any(differs[self.masked_axes :]), _OTHER_LENGTHS)
        self._rows = shapes[:, self._with_rows[0], 0]
        return [
            _gathered(tensor, shapes[:, place, 0], longest[place], fill, static)
            for place, (tensor, fill, static) in enumerate(
                zip(self._tensors, self._fills, _static_shapes(self._tensors))
            )
        ]

    def _of_equal_shards(self, tensor: tf.Tensor) -> tf.Tensor:
        """XLA compiles for fixed shapes, and one program serves all replicas."""
        self._rows = tf.fill([_collectives.replica_count()], tf.shape(self._tensors[0])[0])
        stacked = _collectives.gather(_as_float(tensor))
        return tf.cast(tf.concat(tf.unstack(stacked), 0), tensor.dtype)

    def _checked(self, value: tf.Tensor, holds: tf.Tensor, cause: str) -> tf.Tensor:
        return checked(value, holds, self._explain(cause))


def checked(value: tf.Tensor, holds: tf.Tensor, message: str) -> tf.Tensor:
    """Returns the value, or raises this message unless a condition holds. XLA cannot raise."""
    if tf.executing_eagerly() and not holds:
        raise ValueError(message)
    if tf.executing_eagerly() or tf_internals.in_xla():
        return value
    with tf.control_dependencies([assert_on_host(holds, message)]):
        return tf.identity(value)


def _gathered(
    tensor: tf.Tensor, rows: tf.Tensor, longest: tf.Tensor, fill: float, static: tf.TensorShape
) -> tf.Tensor:
    rank = tensor.shape.rank or tf.reduce_sum(tf.cast(longest >= 0, tf.int32))
    own_rows = rows[_collectives.replica_id()]
    wanted = tf.concat([[own_rows], longest[1:rank]], 0)
    shape = tf.where(own_rows > 0, _with_all_axes(tf.shape(tensor))[:rank], wanted)
    paddings = tf.stack([tf.zeros_like(shape), wanted - shape], 1)
    values = tf.reshape(_as_float(tensor), shape)
    values = tf.pad(values, paddings, constant_values=tf.cast(fill, values.dtype))
    return tf.ensure_shape(tf.cast(joining.joined(values, rows), tensor.dtype), static)


def _as_float(tensor: tf.Tensor) -> tf.Tensor:
    """A GPU can pad and add floats of any size, but not all integers."""
    if tensor.dtype.is_floating:
        return tensor
    return tf.cast(tensor, tf.float32 if tensor.dtype.size <= 2 else tf.float64)


def _with_all_axes(shape: tf.Tensor) -> tf.Tensor:
    return tf.concat([shape, [-1] * _MOST_AXES], 0)[:_MOST_AXES]


def _of_all_replicas(own: tf.Tensor) -> tf.Tensor:
    """Stacks the replicas' small arrays of whole numbers."""
    is_own = tf.one_hot(_collectives.replica_id(), _collectives.replica_count())
    stacked = tf.cast(is_own, tf.float64)[:, None, None] * tf.cast(own, tf.float64)
    return tf.cast(_collectives.sum_on_host(stacked), tf.int32)


def _static_shapes(tensors: list[tf.Tensor]) -> list[tf.TensorShape]:
    """Returns what is known of the gathered shapes while tracing, as a loss may read that."""
    if tf.executing_eagerly():
        return [tf.TensorShape(None)] * len(tensors)
    if not _collectives.is_one_worker():
        return [tf.TensorShape([None]).concatenate(tensor.shape[1:]) for tensor in tensors]

    def merge(strategy: tf.distribute.Strategy, every: Nest) -> list[tf.TensorShape]:
        return [
            _joined_shape([t.shape for t in strategy.experimental_local_results(each)])
            for each in every
        ]

    return tf.distribute.get_replica_context().merge_call(merge, (tensors,))


def _joined_shape(shapes: list[tf.TensorShape]) -> tf.TensorShape:
    rows = [shape[0] for shape in shapes]
    others = [shape[1:] for shape in shapes if shape[0] != 0] or [shapes[0][1:]]
    common = functools.reduce(tf.TensorShape.most_specific_compatible_shape, others)
    return tf.TensorShape([None if None in rows else sum(rows)]).concatenate(common)
