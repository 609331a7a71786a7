"""Reads and changes a graph while it is being traced."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import ops

from keras_syncbn._compat.tf_internals import tensors_among
from keras_syncbn._patching import patched


def separate_traces() -> contextlib.AbstractContextManager[None]:
    """Within this, a `tf.function` neither uses nor adds to the traces that it has elsewhere."""
    token = object()

    def keyed_apart(make: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *scope: (key := make(*scope))._replace(context=(key.context, token))

    return patched(function_context, "make_function_context", keyed_apart)


def when_traced(callback: Callable[[], None]) -> None:
    """Calls back once the graph that is being traced has all its ops, but can still be changed."""
    ops.add_exit_callback_to_default_func_graph(callback)


def is_stateful(operation: tf.Operation) -> bool:
    return operation._is_stateful


def types_inside(operation: tf.Operation) -> set[str]:
    """Returns the types of all ops in the functions that an op calls, to any depth."""
    types: set[str] = set()
    seen, waiting = {""}, [operation.node_def]
    while waiting:
        for value in waiting.pop().attr.values():
            for name in {function.name for function in (value.func, *value.list.func)} - seen:
                seen.add(name)
                if function := operation.graph._get_function(name):
                    nodes = function.cached_definition.node_def
                    types.update(node.op for node in nodes)
                    waiting += nodes
    return types


def replace_input(operation: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    operation._update_input(index, tensor)


def run_after(operation: tf.Operation, others: list[tf.Operation]) -> None:
    operation._add_control_inputs(others)


@contextlib.contextmanager
def waiting_for(tensors: Any) -> Iterator[None]:
    """The ops that are traced within this run only once these tensors are there.

    `tf.control_dependencies` would leave out a call of a function that captures a variable.
    """
    if tf.executing_eagerly():
        yield
        return
    arrived = tf.group(tensors_among(tensors))
    known = len(arrived.graph.get_operations())
    yield
    for operation in arrived.graph.get_operations()[known:]:
        if operation.inputs:
            run_after(operation, [arrived])


def copy_operation(operation: tf.Operation, inputs: list[tf.Tensor]) -> tf.Operation:
    """Adds the same op on other inputs, to the graph that is being traced. No tape records it."""
    kinds = [output.dtype for output in operation.outputs]
    attributes = dict(operation.node_def.attr)
    with tf.device(operation.device):
        copy = tf.compat.v1.get_default_graph()._create_op_internal(
            operation.type, inputs, kinds, name=f"{operation.name}/again", attrs=attributes
        )
    for output, original in zip(copy.outputs, operation.outputs):
        output.set_shape(original.shape)
    return copy


def drop_unread_captures(graph: tf.Graph) -> None:
    """Keeps a function from asking its caller for tensors that it no longer reads."""
    for outer, placeholder in list(graph.captures):
        if not placeholder.consumers() and placeholder.dtype != tf.resource:
            graph.function_captures.pop(id(outer))
            graph.inputs[:] = [tensor for tensor in graph.inputs if tensor is not placeholder]
