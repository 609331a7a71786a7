"""Runs only a part of a step, and takes back what that has written to variables."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops import resource_variable_ops

from keras_syncbn._compat import graphs, variables
from keras_syncbn._compat.selection import Nest
from keras_syncbn._compat.tf_internals import tensors_among
from keras_syncbn._patching import patched

_RANDOM = re.compile(
    r"Random(?!IndexShuffle|GammaGrad)\w+|(Parameterized)?TruncatedNormal|Multinomial"
    r"|\w+CandidateSampler|SampleDistortedBoundingBox\w*"
)


class Pruned:
    """A copy of a traced function that has only the ops behind some of its results.

    It also assigns the variables that those read, such as a seed, so that its next call has the
    results that the whole function's next call would have.

    Attributes:
        written: The handles of the variables that those ops may assign.
        random_op: The name of one of them that draws other numbers in each run, or None.
    """

    def __init__(
        self, traced: Any, wanted: Nest, unknown: list[tf.Tensor], jit_compile: bool
    ) -> None:
        """`unknown` has the handles of variables whose values the copy must not depend on."""
        # TensorFlow returns each result through an op that waits for all others with state.
        wanted = tf.nest.map_structure(_before_returning, wanted, expand_composites=True)
        self._traced, self._wanted = traced, wanted
        results = tensors_among(tf.nest.flatten(wanted, expand_composites=True))
        self._operations = _needed_by(traced.graph, [result.op for result in results], unknown)
        self.written = written_by(traced, self._operations)
        found = (
            f"{kind} in '{operation.name}'"
            for operation in self._operations
            for kind in (operation.type, *graphs.types_inside(operation))
            if _RANDOM.fullmatch(kind)
        )
        self.random_op = next(found, None)
        self._given = traced.graph.inputs[: len(traced.graph.inputs) - len(traced.captured_inputs)]
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in self._given]
        self._copy = tf.function(
            self._copied, specs, autograph=False, jit_compile=jit_compile
        ).get_concrete_function()

    def __call__(self, *arguments: Nest) -> Nest:
        flat = tf.nest.flatten(arguments, expand_composites=True)
        return self._copy(*(part for part in flat if isinstance(part, tf.Tensor)))

    def _copied(self, *inputs: tf.Tensor) -> Nest:
        source, graph = self._traced.graph, tf.compat.v1.get_default_graph()
        for function in source._functions.values():
            graph._add_function_recursive(function)
        given = zip(source.inputs, (*inputs, *self._traced.captured_inputs))
        copies = {placeholder.op: [tensor] for placeholder, tensor in given}
        made: dict[tf.Operation, tf.Operation] = {}
        for operation in (each for each in self._operations if each not in copies):
            earlier = [made[each] for each in operation.control_inputs if each in made]
            with tf.control_dependencies(earlier):
                read = [copies[tensor.op][tensor.value_index] for tensor in operation.inputs]
                made[operation] = graphs.copy_operation(operation, read)
            copies[operation] = made[operation].outputs

        def copy_of(part: Any) -> Any:
            return copies[part.op][part.value_index] if isinstance(part, tf.Tensor) else part

        return tf.nest.map_structure(copy_of, self._wanted, expand_composites=True)


def _needed_by(
    graph: tf.Graph, results: list[tf.Operation], unknown: list[tf.Tensor]
) -> list[tf.Operation]:
    writers = {operation: _written(operation) for operation in graph.get_operations()}
    writers = {operation: handles for operation, handles in writers.items() if handles}
    hidden = set(map(id, unknown))
    spoiled = {inner.op for outer, inner in graph.captures if id(outer) in hidden}
    for operation in graphs.ancestors(writers, with_control=True):
        if not spoiled.isdisjoint(
            [*(each.op for each in operation.inputs), *operation.control_inputs]
        ):
            spoiled.add(operation)
    while True:
        needed = graphs.ancestors(results, with_control=True)
        found = set(needed)
        more = [
            op
            for op, handles in writers.items()
            if op not in found and op not in spoiled and handles & found
        ]
        if not more:
            return needed
        results = [*results, *more]


def _written(operation: tf.Operation) -> set[tf.Operation]:
    """Returns the ops that give this one the handles of the variables that it may assign."""
    if not graphs.is_stateful(operation):
        return set()
    return {
        each.op for each in auto_control_deps_utils.get_read_write_resource_inputs(operation)[1]
    }


def _before_returning(part: Any) -> Any:
    return part.op.inputs[0] if isinstance(part, tf.Tensor) and part.op.type == "Identity" else part


def written_by(traced: Any, operations: Iterable[tf.Operation]) -> list[tf.Tensor]:
    """Returns the handles of the variables that these ops of a traced function may assign."""
    written = set().union(*map(_written, operations))
    return [
        outer for outer, inner in traced.graph.captures if inner.op in written and _dtype_of(outer)
    ]


def _dtype_of(handle: tf.Tensor) -> tf.DType | None:
    """Returns None for a resource that is no variable, such as a table."""
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    held = data.shape_and_type if data else []
    return tf.as_dtype(held[0].dtype) if len(held) == 1 else None


class Snapshot:
    """Keeps the values of some variables, by their handles. It copies none until that changes."""

    def __init__(self, handles: Iterable[tf.Tensor] = ()) -> None:
        self._values: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}
        for handle in handles:
            self.add(handle)

    def add(self, handle: tf.Tensor) -> None:
        if id(handle) not in self._values and _dtype_of(handle):
            self._values[id(handle)] = handle, _read(handle)

    @contextlib.contextmanager
    def of_all_that_are_used(self) -> Iterator[None]:
        """Within this, each variable is added before eager code first reads or writes it."""

        def noting(handle: property) -> property:
            def get(variable: tf.Variable) -> tf.Tensor:
                found = handle.__get__(variable)
                if not variables.is_setting_up():
                    with tf.init_scope():
                        self.add(found)
                return found

            return property(get)

        with patched(resource_variable_ops.BaseResourceVariable, "handle", noting):
            yield

    def changed(self) -> list[tf.Tensor]:
        return [
            handle
            for handle, value in self._values.values()
            if value.shape != (now := _read(handle)).shape or tf.reduce_any(now != value)
        ]

    def restore(self) -> None:
        for handle, value in self._values.values():
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)


def _read(handle: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=_dtype_of(handle))
