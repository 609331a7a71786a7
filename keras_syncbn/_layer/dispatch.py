"""The one place that chooses how a kernel runs.

XLA is several times faster than TensorFlow's own ops here, but compiles once per shape and never
forgets one. So a shape is compiled only if it is likely to come again, and only so many are.
TensorFlow's fused op is not used: on the CPU it adds row by row, and its variance is off by 1e-4
on long batches.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from keras_syncbn import _checks, _tracing
from keras_syncbn._compat import tf_internals
from keras_syncbn._layer import summation
from keras_syncbn._layer.passes import SumMethod

Kernel = Callable[..., Any]
# A runner takes a kernel and its arguments from the input on, which may be nested. Those that are
# not tensors are constants.
Runner = Callable[..., Any]

# A process compiles at most this many kernels, and runs any further ones as plain ops.
MOST_COMPILED = 256
# With fewer values than this, a CPU gains less from XLA than its launches cost.
_SMALL = 1 << 14
# A batch size that is unknown while tracing is compiled only if it divides this number, as common
# ones like 32, 48, 100 and 250 do.
_COMMON_BATCHES = 3 * 125 << 40
# Beyond this many, rows tend to be points or tokens, whose number varies. Only powers of 2 count.
_MANY = 1024
# The number of rows in a common batch of 7 x 7, 56 x 56 or 224 x 224 images divides this number.
_COMMON_ROWS = 49 * _COMMON_BATCHES
_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")
_AFTER_CONVOLUTION = ("BiasAdd", "Identity")


@dataclasses.dataclass(frozen=True)
class KernelRunner:
    """Runs kernels as traced functions that all layers, replicas and steps share."""

    method: SumMethod
    jit: bool = False
    inline: bool = True

    def __call__(self, kernel: Kernel, x: tf.Tensor, *rest: Any) -> Any:
        def for_any_size(tensor: tf.Tensor) -> tf.TensorSpec:
            shape = tensor.shape.as_list()
            if len(shape) == x.shape.rank:
                shape[1::2] = [None] * len(shape[1::2])
            return tf.TensorSpec(shape, tensor.dtype)

        arguments = self.method, x, *rest
        if not self.jit:
            # One plain trace serves eager calls with any number of rows and columns.
            spec = for_any_size if tf.executing_eagerly() else _tracing.exact_spec
            signature = _tracing.signature_of(arguments, spec)
            return _tracing.plain_trace(kernel, signature, inline=self.inline)(*arguments)
        key = kernel, _tracing.signature_of(arguments)
        if key not in _compiled:
            if len(_compiled) >= MOST_COMPILED:
                return OPS(kernel, x, *rest)
            _compiled[key] = _tracing.trace(*key, jit=True)
        return _compiled[key](*arguments)


_compiled: dict[Hashable, Kernel] = {}


OPS = KernelRunner(SumMethod(xla=False))
XLA_CPU = KernelRunner(SumMethod(xla=True, two_sums=summation.in_one_read, samples=True), jit=True)
# Checking a sample would make the host wait for the GPU, so it takes the whole mean.
XLA_GPU = KernelRunner(SumMethod(xla=True), jit=True)
# XLA needs constant strides, and within its step an unknown size may depend on the data.
_XLA_UNKNOWN = KernelRunner(SumMethod(xla=True))
# Grappler optimizes such a function once, and not again in each layer that calls it.
_OUTLINED = dataclasses.replace(OPS, inline=False)


_xla_enabled = True


def use_xla(enabled: bool) -> None:
    """Switches the compilation of this package's own kernels off or on, for later traces.

    Without it the layer runs as plain ops, with the same results but slower. It is off by itself
    under `tf.config.run_functions_eagerly`, and on devices that lack XLA, such as Metal. A step
    that you compile yourself with `jit_compile=True` still includes the layer.

    Example:
        >>> use_xla(False)
        >>> use_xla(True)
    """
    global _xla_enabled
    _xla_enabled = _checks.flag("enabled", enabled)


def device_type(inputs: tf.Tensor) -> str:
    """Returns the kind of device on which an op on `inputs` would run here."""
    named = tf.stop_gradient(inputs).device or inputs.device
    # A graph that names no device is placed on a GPU if there is one.
    default = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    return tf.DeviceSpec.from_string(named).device_type or default


def comes_channels_first(inputs: tf.Tensor, axis: int) -> bool:
    """Whether Grappler will have the channels of this input first, though they look last.

    It moves float32 convolutions on a GPU to that layout, with a transpose on either side. If the
    layer transposes too, the two cancel.
    """
    if not tf.is_symbolic_tensor(inputs) or inputs.dtype != tf.float32 or tf_internals.in_xla():
        return False
    source = inputs.op
    while source.type in _AFTER_CONVOLUTION:
        source = source.inputs[0].op
    moved = source.type in _CONVOLUTIONS and axis == inputs.shape.rank - 1 == 3
    enabled = tf.config.optimizer.get_experimental_options().get("layout_optimizer", True)
    return moved and enabled and device_type(inputs) == "GPU"


def choose(inputs: tf.Tensor, axis: int) -> Runner:
    device = device_type(inputs)
    fast, smallest = (XLA_CPU, _SMALL) if device == "CPU" else (XLA_GPU, 1)
    size = inputs.shape.num_elements()
    if tf_internals.in_xla():
        # A nested compiled function would silently read a dynamic slice past its end.
        return _XLA_UNKNOWN if size is None else dataclasses.replace(fast, jit=False)
    # A GPU that TensorFlow was not built for comes from a plugin, such as Metal, and has no XLA.
    has_xla = device == "CPU" or (device == "GPU" and tf.test.is_built_with_gpu_support())
    if not (has_xla and _xla_enabled) or tf.config.functions_run_eagerly():
        return OPS
    if size is not None:
        if size < smallest:
            return OPS
        # Eager shapes all look fixed, though each call may bring another.
        recurs = not tf.executing_eagerly() or _COMMON_ROWS % (size // inputs.shape[axis]) == 0
        return fast if recurs else OPS
    example = inputs.shape[1:].num_elements()
    if example is None:
        return OPS
    shape = tf.shape(inputs, tf.int64)
    # The shape is in the host's memory. A condition computed on a GPU would make the host wait.
    with tf.device("CPU:0") if device == "GPU" else contextlib.nullcontext():
        fewest_rows = tf.constant(math.ceil(smallest / max(example, 1)), tf.int64)
        recurs = _tracing.run_shared(_is_common_batch, shape, fewest_rows)
    return lambda kernel, x, *rest: _OUTLINED(_either, x, recurs, fast, kernel, *rest)


def _is_common_batch(shape: tf.Tensor, fewest_rows: tf.Tensor) -> tf.Tensor:
    batch = shape[0]
    multiple = tf.where(batch > _MANY, tf.constant(1 << 40, tf.int64), _COMMON_BATCHES)
    return tf.equal(multiple % tf.maximum(batch, 1), 0) & (batch >= fewest_rows)


def _either(
    _: SumMethod, x: tf.Tensor, recurs: tf.Tensor, fast: KernelRunner, kernel: Kernel, *rest: Any
) -> Any:
    """Chooses between the compiled and the plain kernel while the step runs."""
    results = []

    def branch(run: KernelRunner) -> list[tf.Tensor]:
        results.append(run(kernel, x, *rest))
        return _tracing.tensors_in(results[-1])

    tensors = tf.cond(recurs, lambda: branch(fast), lambda: branch(_OUTLINED))
    return _tracing.filled(results[0], tf.nest.flatten(tensors))
