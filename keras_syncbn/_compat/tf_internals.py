"""What this package needs from TensorFlow beyond its public API."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.distribute import distribute_utils, values
from tensorflow.python.eager import context, forwardprop_util, record
from tensorflow.python.framework import config, kernels, none_tensor, ops
from tensorflow.python.saved_model import save_context

from keras_syncbn._patching import patched

Function = TypeVar("Function", bound=Callable[..., Any])
# TensorFlow does not copy a function with these attributes into its callers.
NO_INLINE = {"_noinline": True}


def in_xla() -> bool:
    """Whether the calling code is being traced for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


@functools.cache
def xla_supports(op_type: str) -> bool:
    """Whether XLA can compile ops of this type."""
    _register_xla_kernels()
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return any(kernel.device_type.endswith("_JIT") for kernel in found)


@functools.cache
def _register_xla_kernels() -> None:
    """TensorFlow lists them only after its first compilation."""
    with tf.init_scope():
        tf.function(tf.negative, jit_compile=True, autograph=False)(tf.zeros(()))


def call(traced: Any, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Calls a concrete function on tensors that are known to fit, which is a quarter faster."""
    return traced._call_flat(tensors, traced.captured_inputs)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function with its `if` and `for` converted."""
    return tf.__internal__.autograph.tf_convert(function, enabling_autograph())


def unconverted(function: Function) -> Function:
    """Keeps AutoGraph from converting this function, and changes nothing for those that it calls.

    `do_not_convert` would also stop Keras 2 from converting the `call` of a user's layer.
    """
    return autograph_api.autograph_artifact(function)


def enabling_autograph() -> contextlib.AbstractContextManager[object]:
    """Within this, TensorFlow and Keras 2 convert the functions that they are given."""
    return ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)


def as_autograph_is_set(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function converted, unless the calling code has switched AutoGraph off."""
    if tf.executing_eagerly():
        return function
    return tf.__internal__.autograph.tf_convert(function, ag_ctx.control_status_ctx())


def refuse_vectorizing(tensor: tf.Tensor, message: str) -> None:
    """Makes `tf.vectorized_map` raise this error if it rewrites the op behind this tensor."""

    def refuse(_: object) -> None:
        raise ValueError(message)

    if tf.is_symbolic_tensor(tensor):
        tensor.op.pfor_converter = refuse


def in_control_flow() -> bool:
    """Whether the calling code is being traced as the body of a loop or a branch."""
    return enclosing_function() is not tf.compat.v1.get_default_graph()


def enclosing_function() -> tf.Graph:
    """Returns the graph that is being traced, or the one around a loop or a branch."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def in_saved_model() -> bool:
    """Whether the calling code is being traced for a SavedModel."""
    return save_context.in_save_context()


def allowing_tapes() -> Any:
    """Within this, a new tape records even while a `ForwardAccumulator` is calling a gradient."""
    return forwardprop_util.push_forwardprop_state()


def have_tangents(tensors: list[tf.Tensor]) -> bool:
    """Whether a `ForwardAccumulator` is following any of these tensors."""
    return bool(forwardprop_util.pack_tangents(tensors).tangents)


def tape_is_recording() -> bool:
    return record.could_possibly_record()


def tape_exists() -> bool:
    """Whether a tape records, or has been stopped for a while, as by `tf.recompute_grad`."""
    return tape_is_recording() or pywrap_tfe.TFE_Py_TapeSetIsStopped()


def without_tapes() -> contextlib.AbstractContextManager[None]:
    return record.stop_recording()


def replace_gradient(result: tf.Tensor, backward: Callable[..., object]) -> None:
    """Tells the tapes another gradient for the op behind `result`, which has been recorded."""
    record.record_operation_backprop_only(
        result.op.type, [result], list(result.op.inputs), backward
    )


def ops_are_deterministic() -> bool:
    return config.is_op_determinism_enabled()


def is_refused_merge(error: Exception) -> bool:
    """Whether a replica has tried to communicate in an inner graph. Keras may change the type."""
    return "`merge_call` called while defining a new graph" in str(error)


def can_merge_replicas() -> bool:
    """Whether `merge_call` is available. It is not when XLA compiles each GPU's step alone."""
    return not tf.__internal__.distribute.strategy_supports_no_merge_call()


def keeping_merge_calls(
    strategy: tf.distribute.Strategy,
) -> contextlib.AbstractContextManager[None]:
    """Under XLA a GPU strategy would avoid `merge_call`, without which Keras 3 cannot assign."""
    return patched(strategy.extended, "_use_merge_call", lambda _: lambda: True)


def guard_merges(replica: tf.distribute.ReplicaContext, guard: Callable[..., Any]) -> None:
    """Sends a replica's `merge_call`s to `guard`, with the original before their arguments."""
    replica._merge_call = functools.partial(guard, replica._merge_call)


def of_replica(distributed_values: Any, place: int) -> Any:
    """Returns the values of the replica at this place among the worker's."""
    return distribute_utils.select_replica(place, distributed_values)


def distributed(by_replica: list[Any]) -> Any:
    """Returns one structure of distributed values, given one for each of the worker's replicas."""

    def joined(*parts: Any) -> Any:
        return parts[0] if len(parts) == 1 or parts[0] is None else values.PerReplica(parts)

    return tf.nest.map_structure(joined, *by_replica)


def specs_of(structure: Any) -> Any:
    """Returns the structure with a spec in place of each tensor."""

    def spec(part: Any) -> Any:
        is_value = tf.is_tensor(part) or isinstance(part, values.PerReplica)
        return tf.type_spec_from_value(part) if is_value else part

    return tf.nest.map_structure(spec, structure)


def map_shard_specs(change: Callable[[Any], Any], specs: Any) -> Any:
    """Changes each replica's spec in those of distributed values, and puts None for None."""

    def changed(spec: Any) -> Any:
        shards = getattr(spec, "_value_specs", [spec])
        if shards[0] is None or isinstance(shards[0], none_tensor.NoneTensorSpec):
            return None
        return (
            change(shards[0]) if len(shards) == 1 else values.PerReplicaSpec(*map(change, shards))
        )

    return tf.nest.map_structure(changed, specs)


def with_open_rows(spec: Any) -> Any:
    """Returns one tensor's spec without its number of rows. Anything else stays as it is."""
    if isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec) and spec.shape.rank:
        return type(spec)([None, *spec.shape[1:]], spec.dtype)
    if isinstance(spec, tf.RaggedTensorSpec):
        return type(spec)(
            [None, *spec.shape[1:]], spec.dtype, spec.ragged_rank, spec.row_splits_dtype
        )
    return spec


def is_cached_constant(tensor: tf.Tensor) -> bool:
    """Whether TensorFlow keeps this tensor for the eager gradients of all threads."""
    caches = context.context().ones_rank_cache(), context.context().zeros_cache()
    return any(tensor is kept for cache in caches for kept in cache._data.values())


def watch_ops_of_thread(watch: Callable[[str, Any, Any], None]) -> None:
    """Shows `watch` the type, inputs and outputs of each op that this thread runs or traces."""
    # The list is replaced, because a replica's thread shares it with the thread that started it.
    state = context.context()._thread_local_data
    state.op_callbacks = [*state.op_callbacks, _Watcher(watch)]


@contextlib.contextmanager
def watching_ops(watch: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """Does as `watch_ops_of_thread`, but only within this."""
    watch_ops_of_thread(watch)
    try:
        yield
    finally:
        state = context.context()._thread_local_data
        state.op_callbacks = [each for each in state.op_callbacks if each != _Watcher(watch)]


class _Watcher(NamedTuple):
    watch: Callable[[str, Any, Any], None]

    def __call__(self, kind: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> Any:
        self.watch(kind, inputs, outputs)
        # TensorFlow passes a tuple, and makes the result the op's own. `tf.split` returns a list.
        return list(outputs)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Within this, `watch_ops_of_thread` shows nothing."""
    state = context.context()._thread_local_data
    before = state.op_callbacks
    state.op_callbacks = [each for each in before if not isinstance(each, _Watcher)]
    try:
        yield
    finally:
        state.op_callbacks = before


def tensors_among(structure: Any) -> list[tf.Tensor]:
    """Returns the dense tensors in a structure, and those that its other tensors are made of."""
    found = []
    for part in tf.nest.flatten(structure):
        if isinstance(part, tf.Tensor):
            found.append(part)
        elif isinstance(part, tf.IndexedSlices | tf.RaggedTensor | tf.SparseTensor):
            found += tensors_among(tf.nest.flatten(part, expand_composites=True))
    return found


def serial_of(tensor: tf.Tensor) -> int:
    """Returns a tensor's serial number, which is higher the later it was made."""
    return tensor._id


def next_serial() -> int:
    """Returns a number between the serial numbers of all earlier tensors and all later ones."""
    return ops.uid()


def free_gradient_with_graph(result: Any) -> Any:
    """Lets the gradient function behind a `tf.custom_gradient` result die with its graph.

    TensorFlow keeps each such function in a global registry for ever. The function refers to
    its graph, and so to every weight of the model. There is no public way to remove it. Here
    its op becomes its owner, and the registry keeps only a weak reference.
    """
    if tf.executing_eagerly():
        return result
    operation = tf.nest.flatten(result)[0].op
    name = operation.get_attr("_gradient_op_type").decode()
    registry = ops.gradient_registry._registry
    function = registry[name]["type"]
    operation._gradient_function = function
    registry[name]["type"] = weakref.proxy(function)
    weakref.finalize(function, registry.pop, name)
    return result


def optimization_barrier(*tensors: tf.Tensor) -> list[tf.Tensor]:
    """Returns the tensors, and keeps XLA from moving any work across. This runs only within XLA."""
    return xla.optimization_barrier(*tensors)


def sum_both(first: tf.Tensor, second: tf.Tensor, axis: int) -> list[tf.Tensor]:
    """Takes two sums as one reduction. This runs only within XLA."""
    zeros = [tf.zeros((), first.dtype)] * 2
    return xla.variadic_reduce([first, second], zeros, [axis], _pair_adder(first.dtype))


@functools.cache
def _pair_adder(dtype: tf.DType) -> Any:
    with tf.init_scope():
        add = tf.function(lambda a, b, c, d: (a + c, b + d), autograph=False)
        return add.get_concrete_function(*[tf.TensorSpec((), dtype)] * 4)
