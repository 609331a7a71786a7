"""Gives each row of a traced tensor a number from 0 to 1, which grows with the row's view.

A tensor with other rows than the batch's must be explained by a stack, a slice of one, a mask or a
flattening. Otherwise its views are unknown. A loop of the user's own does not tell the batch's
rows, so there a tensor is taken to have one view unless a stack is found.
"""

import math

import tensorflow as tf

from keras_syncbn import _step
from keras_syncbn._compat import graphs
from keras_syncbn._losses import finding_stacks

# These stand for the view of a row that does not come from the data, and for one that is not known.
SHARED, UNKNOWN = -math.inf, math.inf
# A stack with this view has left the rows as they were.
_NO_SAY = math.nan
_MOST_VIEWS = 1024


class Numbering:
    """Numbers the views of each stack once, however many others are made of it."""

    def __init__(self) -> None:
        self._of_stacks: dict[str, tf.Tensor] = {}
        size = _step.current().size
        self._rows_of_batch = None if size is None else tf.cast(size.rows_of_batch, tf.int32)

    def views(self, tensor: tf.Tensor, stacks: list[tf.Tensor]) -> tf.Tensor:
        """Which stack has made the rows shows only in their number. The nearest counts."""
        rows, numbered = tf.shape(tensor)[0], list(map(self._of_stack, reversed(stacks)))
        views = _filled(tensor, 0.0 if self._rows_of_batch is None else UNKNOWN)
        if numbered:
            views = self._if_sliced(numbered[0], views)
        pairs = [(op.inputs[0], op.outputs[0]) for op in finding_stacks.flattenings_behind(tensor)]
        lengths = tf.reshape([tf.shape(each)[0] for pair in pairs for each in pair], (-1, 2))
        flattened = tf.where(lengths[:, 1] == rows, lengths[:, 0], -1) if pairs else [-1]
        batch = [] if self._rows_of_batch is None else [tf.zeros([self._rows_of_batch], tf.float64)]
        for stack in batch + numbered:
            fits = tf.reduce_any(tf.size(stack) == flattened) & tf.reduce_all(stack > SHARED)
            views = _if_it_fits(stack, fits, views)
        views = self._unless_one_view(views)
        for stack in numbered:
            views = _if_as_long(stack, views)
        return views

    def _if_sliced(self, stack: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
        """A slice of a stack has some of its views, each of which has the rows of the batch."""
        if (one_view := self._rows_of_batch) is None:
            one_view = tf.math.count_nonzero(stack == 0, dtype=tf.int32)
        rows, length = tf.size(otherwise), tf.maximum(one_view, 1)
        is_slice = (rows < tf.size(stack)) & (one_view > 0) & (rows % length == 0)
        views = tf.cast(tf.range(rows) // length, tf.float64) / _MOST_VIEWS
        return tf.where(is_slice, views, otherwise)

    def _unless_one_view(self, views: tf.Tensor) -> tf.Tensor:
        if self._rows_of_batch is None:
            return views
        return tf.where(tf.size(views) == self._rows_of_batch, tf.zeros_like(views), views)

    def _of_stack(self, stack: tf.Tensor) -> tf.Tensor:
        if stack.name not in self._of_stacks:
            self._of_stacks[stack.name] = self._made_by(stack.op, stack)
        return self._of_stacks[stack.name]

    def _made_by(self, operation: tf.Operation, stack: tf.Tensor) -> tf.Tensor:
        inputs = list(operation.inputs)
        if operation.type == "ConcatV2":
            views = self._of_parts(inputs[:-1])
            # A step that cuts its rows by their places and joins them again has only one view.
            return views if graphs.may_select_rows(stack) else self._unless_one_view(views)
        if operation.type == "Tile":
            if inputs[0].shape[0] == 1 != _step.current().known_rows:
                return _filled(stack, _NO_SAY)  # This spreads one value over the rows.
            return self._of_parts([inputs[0]] * int(tf.get_static_value(inputs[1])[0]))
        if finding_stacks.gathers_rows(operation):
            return self._of_gathered(operation)
        if graphs.calls_function(operation):
            return _of_inner_function(inputs, stack)
        stack = inputs[0] if operation.type == "Reshape" else stack
        if not finding_stacks.has_views_first(stack):
            return tf.zeros(0, tf.float64)
        shape = tf.shape(stack)
        return _stretched(tf.range(shape[0]) / shape[0], shape[0] * shape[1])

    def _of_parts(self, parts: list[tf.Tensor]) -> tf.Tensor:
        numbered = [(place + self._of_part(part)) / len(parts) for place, part in enumerate(parts)]
        return tf.concat(numbered, 0)

    def _of_part(self, part: tf.Tensor) -> tf.Tensor:
        """A part may be made of stacks itself, as with crops of two sizes."""
        if not graphs.may_have_rows(part):
            return _filled(part, SHARED)
        stacks = list(finding_stacks.behind(part))
        views = self.views(part, stacks)
        if self._rows_of_batch is None:
            return views
        # Some of the batch's rows are one view, unless the nearest stack has just made them.
        few = _filled(part, 0.0)
        few = _if_as_long(self._of_stack(stacks[0]), few) if stacks else few
        return tf.where(tf.size(views) <= self._rows_of_batch, few, views)

    def _of_gathered(self, gather: tf.Operation) -> tf.Tensor:
        """A mask keeps the order of the rows. Other places may have been made to change it."""
        source, places = gather.inputs[0], gather.inputs[1]
        firsts = places[..., 0] if gather.type == "GatherNd" else places
        views = self.views(source, list(finding_stacks.behind(source)))
        views = tf.gather(views, tf.reshape(firsts, [-1]))
        while places.op.type in ("Squeeze", "Reshape", "StridedSlice", "Cast", "Identity"):
            places = places.op.inputs[0]
        if places.op.type == "Where":
            return views
        is_one_view = views == tf.reduce_min(views)
        if self._rows_of_batch is not None:
            is_one_view &= tf.size(views) <= self._rows_of_batch
        return tf.where(is_one_view, views, UNKNOWN)


def _of_inner_function(inputs: list[tf.Tensor], output: tf.Tensor) -> tf.Tensor:
    """Its stack is its own affair if it returns as many rows as it has been given."""
    given = [each for each in inputs if each.dtype != tf.resource and each.shape.rank]
    lengths = tf.constant([], tf.int32) if not given else [tf.shape(each)[0] for each in given]
    keeps_rows = tf.reduce_any(tf.shape(output)[0] == lengths)
    return tf.where(keeps_rows, _filled(output, _NO_SAY), UNKNOWN)


def _filled(tensor: tf.Tensor, view: float) -> tf.Tensor:
    return tf.fill(tf.shape(tensor)[:1], tf.constant(view, tf.float64))


def _if_as_long(stack: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    return _if_it_fits(stack, tf.size(stack) == tf.size(otherwise), otherwise)


def _if_it_fits(stack: tf.Tensor, fits: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    """Returns a stack's views for these rows if it fits and has a say, and else the other views."""
    found = _stretched(stack, tf.size(otherwise))
    return tf.where(fits & ~tf.math.is_nan(found), found, otherwise)


def _stretched(views: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Repeats each view equally often. The rows that are left over get no say."""
    places = tf.range(rows) // tf.maximum(rows // tf.maximum(tf.size(views), 1), 1)
    padded = tf.concat([views, tf.constant([_NO_SAY], tf.float64)], 0)
    return tf.gather(padded, tf.minimum(places, tf.size(views)))
