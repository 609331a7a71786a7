"""The one place that chooses how a kernel runs.

XLA is several times faster than TensorFlow's own ops here, but compiles once per shape and never
forgets one. So a shape is compiled only if it is likely to come again, and only so many are.
TensorFlow's fused op is not used: on the CPU it adds row by row, and its variance is off by 1e-4
on long batches.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator

import tensorflow as tf

from keras_syncbn import _arguments, _tracing
from keras_syncbn._compat import Nest, tf_internals
from keras_syncbn._kernels import summation
from keras_syncbn._kernels.passes import SumMethod

Kernel = Callable[..., Nest]

# A process compiles at most this many kernels, and runs any further ones as plain ops.
MOST_COMPILED = 256
# With fewer values than this, a CPU gains less from XLA than its launches cost.
_SMALL = 1 << 14
# A batch whose size is unknown while tracing is taken to have this many rows, as in `fit`.
_USUAL_BATCH = 32
# A row with this many positions is a sequence, and not a point with its neighbours.
_LONG = 64
# Flat rows may come in any number, as points do. These few numbers are likely a batch size.
_USUAL_SIZES = [m * 2**k for m in (2, 3) for k in range(20)]
_USUAL_SIZES += [m * 10**k for m in (1, 2, 5) for k in range(2, 7)]
# For narrower rows, the choice would cost small batches more than it could save large ones.
_WIDE = 128
_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")
_AFTER_CONVOLUTION = ("BiasAdd", "Identity")


@dataclasses.dataclass(frozen=True)
class KernelRunner:
    """Runs kernels as traced functions that all layers, replicas and steps share.

    It takes a kernel and its arguments from the input on, which may be nested. Those that are not
    tensors are constants.
    """

    method: SumMethod
    jit: bool = False
    inline: bool = True

    def __call__(self, kernel: Kernel, x: tf.Tensor, *rest: Nest) -> Nest:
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


@contextlib.contextmanager
def keeping_room() -> Iterator[None]:
    """Kernels that are compiled within this are dropped at its end, and leave room for others."""
    before = set(_compiled)
    try:
        yield
    finally:
        for key in set(_compiled) - before:
            del _compiled[key]


OPS = KernelRunner(SumMethod(xla=False))
XLA_CPU = KernelRunner(SumMethod(xla=True, two_sums=summation.in_one_read, samples=True), jit=True)
# Checking a sample would make the host wait for the GPU, so it takes the whole mean.
XLA_GPU = KernelRunner(SumMethod(xla=True), jit=True)
# XLA needs constant strides, and within its step an unknown size may depend on the data.
_XLA_UNKNOWN = KernelRunner(SumMethod(xla=True))
# Grappler's `auto_mixed_precision` does not reach into a function that is not inlined.
_OUTLINED = dataclasses.replace(OPS, inline=False)


@dataclasses.dataclass(frozen=True)
class _ByBatchSize(KernelRunner):
    """Compiles for a usual batch size, and runs plain ops for any other number of rows."""

    values_in_row: int = 1

    def __call__(self, kernel: Kernel, x: tf.Tensor, *rest: Nest) -> Nest:
        plain = KernelRunner(self.method)
        if len(_compiled) >= MOST_COMPILED:
            return plain(kernel, x, *rest)
        sizes = [rows * self.values_in_row for rows in _USUAL_SIZES]
        worth_it = tf.constant([size for size in sizes if size >= 4 * _SMALL], tf.int64)
        results = []

        def branch(runner: KernelRunner) -> list[tf.Tensor]:
            results.append(runner(kernel, x, *rest))
            return _tracing.tensors_in(results[-1])

        with tf_internals.without_tapes():
            chosen = tf.cond(
                tf.reduce_any(tf.equal(tf.size(x, tf.int64), worth_it)),
                functools.partial(branch, XLA_CPU),
                functools.partial(branch, plain),
            )
        return _tracing.filled(results[0], map(tf.stop_gradient, tf.nest.flatten(chosen)))


_xla_enabled = True


def use_xla(enabled: bool) -> None:
    """Switches the compilation of this package's own kernels off or on, for later traces.

    Without it the layer runs as plain ops, with the same results but slower. It is off by itself
    under `tf.config.run_functions_eagerly`, and with op determinism, and on devices that lack
    XLA, such as Metal. A step that you compile with `jit_compile=True` still includes the layer.

    Example:
        >>> use_xla(False)
        >>> use_xla(True)
    """
    global _xla_enabled
    _xla_enabled = _arguments.flag("enabled", enabled)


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
    if not moved or device_type(inputs) != "GPU" or not _grappler("layout_optimizer", True):
        return False
    # It leaves them as they are if they run in float16, or in TF32 without their gradients.
    in_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
    return not _grappler("auto_mixed_precision") and (
        tf_internals.tape_is_recording() or not in_tf32
    )


def _grappler(option: str, default: bool = False) -> bool:
    return tf.config.optimizer.get_experimental_options().get(option, default)


def choose(inputs: tf.Tensor, axis: int) -> KernelRunner:
    """Chooses while tracing, so a step on a GPU has no condition for which the host would wait."""
    device = device_type(inputs)
    fast, smallest = (XLA_CPU, _SMALL) if device == "CPU" else (XLA_GPU, 1)
    plain = _OUTLINED if _grappler("auto_mixed_precision") else OPS
    if tf_internals.in_xla():
        # A nested compiled function would silently read a dynamic slice past its end.
        known = inputs.shape.is_fully_defined()
        return dataclasses.replace(fast, jit=False) if known else _XLA_UNKNOWN
    if not _may_compile(device) or not inputs.shape[1:].is_fully_defined():
        return plain
    in_row, batch = inputs.shape[1:].num_elements(), inputs.shape[0]
    if _recurs(inputs.shape, axis) and (batch or _USUAL_BATCH) * in_row >= smallest and batch != 0:
        return fast
    if batch is None and in_row >= _WIDE and device == "CPU" and plain is OPS:
        return _ByBatchSize(SumMethod(xla=False, stacks=True), values_in_row=in_row)
    return plain


def _may_compile(device: str) -> bool:
    # A GPU that TensorFlow was not built for comes from a plugin, such as Metal, and has no XLA.
    has_xla = device == "CPU" or (device == "GPU" and tf.test.is_built_with_gpu_support())
    refused = tf.config.functions_run_eagerly() or tf_internals.ops_are_deterministic()
    return has_xla and _xla_enabled and not refused


def _recurs(shape: tf.TensorShape, axis: int) -> bool:
    """Whether a run is likely to bring only a few shapes like this one."""
    positions = [size for place, size in enumerate(shape) if place not in (0, axis)]
    if tf.executing_eagerly():
        # Eager shapes all look fixed. Those that vary are seldom square images or a power of 2.
        is_square = len(positions) > 1 and positions[-1] == positions[-2]
        return is_square or (shape[0] * math.prod(positions)).bit_count() == 1
    # Images and sequences come in few batch sizes, but points and tokens in any number.
    return shape[0] is not None or len(positions) > 1 or math.prod(positions) >= _LONG
