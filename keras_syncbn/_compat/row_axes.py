"""Finds out which axes of a traced tensor are as long as the batch, whatever its size."""

import tensorflow as tf

from keras_syncbn._compat import graphs

# No layer is likely to have this size, so an axis that has it has taken it from the rows.
_MARK = 100_003


def pairs_rows(tensor: object) -> bool:
    """Whether a tensor has the rows along two axes, as a matrix of their similarities does.

    The ops behind it are repeated in a scratch graph on a batch of an odd size, only for their
    shapes. An eager tensor has no ops to ask.
    """
    if not tf.is_symbolic_tensor(tensor) or not (shape := tensor.shape).rank:  # type: ignore[attr-defined]
        return False
    if shape[0] not in shape.as_list()[1:]:
        return False
    made: dict[str, tf.Tensor] = {}
    of_data: set[tf.Operation] = set()
    with tf.Graph().as_default():
        for operation in graphs.ancestors([tensor.op]):  # type: ignore[attr-defined]
            is_source = operation.type.startswith(("Placeholder", "Iterator"))
            if (is_source and operation.outputs[0].dtype != tf.resource) or any(
                given.op in of_data for given in operation.inputs
            ):
                of_data.add(operation)
            for old, new in zip(operation.outputs, _repeated(operation, made)):
                made[old.name] = _marked(new, shape[0]) if operation in of_data else new
    found = made[tensor.name].shape.as_list()  # type: ignore[attr-defined]
    return found[0] == _MARK and _MARK in found[1:]


def _repeated(operation: tf.Operation, made: dict[str, tf.Tensor]) -> list[tf.Tensor]:
    """Returns the op's outputs on the new inputs, or stand-ins where that cannot be done."""
    if not graphs.is_stateful(operation) and not graphs.calls_function(operation):
        inputs = [made[given.name] for given in operation.inputs]
        kinds, attributes = [t.dtype for t in operation.outputs], dict(operation.node_def.attr)
        for name in [name for name in attributes if name.startswith("_")]:
            del attributes[name]
        try:
            graph = tf.compat.v1.get_default_graph()
            return graph._create_op_internal(
                operation.type, inputs, kinds, attrs=attributes
            ).outputs
        except ValueError:
            pass  # The op has the true number of rows among its constants.
    return [tf.compat.v1.placeholder(old.dtype, old.shape) for old in operation.outputs]


def _marked(tensor: tf.Tensor, rows: int | None) -> tf.Tensor:
    """Gives the odd size to a tensor that has the rows first, and has not got that size yet."""
    shape = tensor.shape.as_list() if tensor.shape.rank else []
    is_shape = tensor.dtype.is_integer and len(shape) == 1
    if not shape or is_shape or shape[0] != rows or _MARK in shape:
        return tensor
    return tf.compat.v1.placeholder(tensor.dtype, [_MARK, *shape[1:]])
