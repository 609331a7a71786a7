"""Reads and changes a graph while it is being traced."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import mirrored_run
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import auto_control_deps
from tensorflow.python.ops import handle_data_util

from keras_syncbn._compat.tf_internals import tensors_among
from keras_syncbn._patching import patched, wrap_for_good

# These are the keys of all uses of `separate_traces` that have not ended.
_keys: list[object] = []


@contextlib.contextmanager
def separate_traces(key: str | None = None) -> Iterator[None]:
    """Within this, a `tf.function` shares its traces only with calls that have the same key."""

    def keyed_apart(make: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *scope: (made := make(*scope))._replace(
            context=(made.context, frozenset(_keys))
        )

    _keys.append(token := key or object())
    try:
        with patched(function_context, "make_function_context", keyed_apart):
            yield
    finally:
        _keys.remove(token)


def when_traced(callback: Callable[[], None], graph: tf.Graph | None = None) -> None:
    """Calls back once a graph has all its ops, but can still be changed. A failed trace does not.

    By default, that is the innermost graph that is being traced.
    """
    graph = graph or tf.compat.v1.get_default_graph()
    graph.syncbn_callbacks = [*getattr(graph, "syncbn_callbacks", []), callback]
    _call_back_at_exit(graph)


def _call_back_at_exit(graph: tf.Graph) -> None:
    handled = sys.exc_info()[1]

    def call_back() -> None:
        if sys.exc_info()[1] is handled and not getattr(graph, "syncbn_runs", 0):
            while graph.syncbn_callbacks:
                graph.syncbn_callbacks.pop(0)()

    graph._add_scope_exit_callback(call_back)


def _postponing_callbacks(run: Callable[..., Any], *arguments: Any) -> Any:
    """Surrounds a `strategy.run`, in which each replica enters the graph and exits it again.

    TensorFlow calls back at each such exit, though other replicas may have ops yet to trace.
    """
    if not tf.inside_function():
        return run(*arguments)
    graph = tf.compat.v1.get_default_graph()
    graph.syncbn_runs = getattr(graph, "syncbn_runs", 0) + 1
    try:
        return run(*arguments)
    finally:
        graph.syncbn_runs -= 1
        if getattr(graph, "syncbn_callbacks", []):
            _call_back_at_exit(graph)


wrap_for_good(mirrored_run, "_call_for_each_replica", _postponing_callbacks)


def add_when_traced(add: Callable[[], None]) -> None:
    """Lets a function add ops to the graph that is being traced, which run after all its others.

    TensorFlow has listed the graph's inputs and the ops that must run, so that is done anew.
    """
    graph = tf.compat.v1.get_default_graph()

    def at_end() -> None:
        earlier = list(filter(is_stateful, graph.get_operations()))
        with (
            auto_control_deps.AutomaticControlDependencies() as order,
            tf.control_dependencies(earlier),
        ):
            add()
        graph.control_outputs.extend(order.ops_which_must_run)
        last = tf.nest.flatten(graph.deferred_internal_captures, expand_composites=True)
        moved = set(map(id, last))
        graph.inputs = [tensor for tensor in graph.inputs if id(tensor) not in moved] + last

    when_traced(at_end)


def being_traced() -> Iterator[tf.Graph]:
    """Yields the graph that is being traced, and then those around it."""
    graph = tf.compat.v1.get_default_graph()
    while hasattr(graph, "outer_graph"):
        yield graph
        graph = graph.outer_graph


def readers_from_now_on() -> Callable[[tf.Variable], bool]:
    """Returns a test of whether any op that this graph gets from now on uses a variable."""
    graph = tf.compat.v1.get_default_graph()
    latest = graph.version

    def is_used(variable: tf.Variable) -> bool:
        captured = graph.function_captures.by_val_internal.get(id(variable.handle))
        return captured is not None and any(op._id > latest for op in captured.consumers())

    return is_used


def may_read_data(tensor: tf.Tensor, except_through: list[tf.Tensor]) -> bool:
    """Whether a tensor comes from more than variables and constants. An eager one always may."""
    seen, waiting = set(map(id, except_through)), [tensor]
    while waiting:
        if id(tensor := waiting.pop()) not in seen and tensor.dtype != tf.resource:
            seen.add(id(tensor))
            if not tf.is_symbolic_tensor(tensor) or tensor.op.type.startswith(
                ("Placeholder", "Iterator")
            ):
                return True
            waiting += tensor.op.inputs
    return False


def may_have_rows(structure: Any) -> bool:
    """Whether any tensor may come from the data, or from noise that is drawn for its rows."""
    flat = list(filter(tf.is_symbolic_tensor, tf.nest.flatten(structure, expand_composites=True)))
    kinds = [operation.type for operation in ancestors(tensor.op for tensor in flat)]
    return (
        tf.executing_eagerly()
        or any("Random" in kind or "Call" in kind for kind in kinds)
        or any(may_read_data(tensor, []) for tensor in flat)
    )


def ancestors(operations: Iterable[tf.Operation], with_control: bool = False) -> list[tf.Operation]:
    """Returns these ops and those that they come from, each after all that it needs."""
    found: dict[tf.Operation, None] = {}
    waiting = [(operation, False) for operation in operations]
    while waiting:
        operation, has_all_inputs = waiting.pop()
        if has_all_inputs or operation in found:
            found[operation] = None
            continue
        needed = [tensor.op for tensor in operation.inputs]
        needed += operation.control_inputs if with_control else []
        waiting += [(operation, True), *((each, False) for each in needed if each not in found)]
    return list(found)


_SELECTING_ROWS = re.compile("Where|Unique|DynamicPartition|NonMaxSuppression|Ragged|SparseTo")


def may_select_rows(tensor: tf.Tensor) -> bool:
    """Whether the values in the data may decide how long a tensor is. An eager one always may."""
    if not tf.is_symbolic_tensor(tensor):
        return True
    return any(map(_SELECTING_ROWS.match, types_in(ancestors([tensor.op]))))


def is_stateful(operation: tf.Operation) -> bool:
    return operation._is_stateful


def calls_function(operation: tf.Operation) -> bool:
    return any(value.func.name for value in operation.node_def.attr.values())


def element_of(tensor: tf.Tensor) -> tf.TensorSpec | None:
    """Returns the spec of the elements, if this is a list that a loop fills."""
    if tensor.dtype != tf.variant or not tensor.op.type.endswith("While"):
        return None
    held = handle_data_util.get_resource_handle_data(tensor).shape_and_type
    return tf.TensorSpec(tf.TensorShape(held[0].shape), held[0].dtype) if held else None


def is_between(operation: tf.Operation, first: tf.Operation, last: tf.Operation) -> bool:
    return first._id < operation._id < last._id


def types_inside(operation: tf.Operation) -> set[str]:
    """Returns the types of all ops in the functions that an op calls, to any depth."""
    types: set[str] = set()
    seen: set[str] = set()
    waiting = [operation.node_def]
    while waiting:
        for name in _functions_called_by(waiting.pop()) - seen:
            seen.add(name)
            if function := operation.graph._get_function(name):
                nodes = function.cached_definition.node_def
                types.update(node.op for node in nodes)
                waiting += nodes
    return types


def types_in(operations: Iterable[tf.Operation]) -> set[str]:
    """Returns the types of these ops, and of those in the functions that they call."""
    return {kind for op in operations for kind in (op.type, *types_inside(op))}


def _functions_called_by(node: tf.compat.v1.NodeDef) -> set[str]:
    names = {each.name for value in node.attr.values() for each in (value.func, *value.list.func)}
    return names - {""}


def outputs_inside(tensor: tf.Tensor) -> list[tf.Tensor]:
    """Returns the tensor that this one is in each function that its op calls, such as a branch."""
    if not tensor.op.type.endswith(("PartitionedCall", "If", "Case")):
        return []
    functions = map(tensor.graph._get_function, _functions_called_by(tensor.op.node_def))
    return [function.graph.outputs[tensor.value_index] for function in functions]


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
    # XLA's automatic clustering would merge the copy with its original, and ignore its waiting.
    attributes = {"_XlaCompile": tf.compat.v1.AttrValue(b=False), **operation.node_def.attr}
    if operation.type == "ConcatV2":
        attributes["N"] = tf.compat.v1.AttrValue(i=len(inputs) - 1)
    with tf.device(operation.device):
        copy = tf.compat.v1.get_default_graph()._create_op_internal(
            operation.type, inputs, kinds, name=f"{operation.name}/again", attrs=attributes
        )
    for output, original in zip(copy.outputs, operation.outputs):
        output.set_shape(original.shape)
    return copy


def drop_unread_captures(graph: tf.Graph) -> None:
    """Keeps a function from asking its caller for tensors that it no longer reads.

    It gets a zero for each, because older versions of XLA refuse a placeholder that is not fed.
    """
    for outer, placeholder in list(graph.captures):
        if not placeholder.consumers() and placeholder.dtype.is_numeric:
            graph.function_captures.pop(id(outer))
            graph.inputs[:] = [tensor for tensor in graph.inputs if tensor is not placeholder]
            with tf.init_scope():
                zero = tf.zeros([0] * (placeholder.shape.rank or 0), placeholder.dtype)
            graph.add_capture(zero, placeholder)
