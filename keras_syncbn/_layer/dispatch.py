"""The one place that chooses how a kernel runs.

XLA is several times faster than TensorFlow's own ops here, but compiles once per shape and never
forgets one. So a shape is compiled only if it is likely to come again. TensorFlow's fused op is
not used: on the CPU it adds row by row, and its variance is off by 1e-4 on long batches.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._layer import totals
from keras_syncbn._layer.sweeps import Engine

Kernel = Callable[..., Any]
# Takes a kernel and its arguments from the input on. Those that are not tensors are constants.
Runner = Callable[..., Any]

# Under this many values a CPU gains less than the launches cost.
_SMALL = 1 << 14
# Batch sizes that people choose divide this: eight in each doubling.
_ROUND_BATCHES = 3 * 125 << 40
# Beyond this many, rows tend to be points or tokens, whose number varies. Only powers of 2 count.
_MANY = 1024
# The rows of round batches of 7 x 7, 56 x 56 or 224 x 224 images divide this.
_ROUND_ROWS = 49 * _ROUND_BATCHES


@dataclasses.dataclass(frozen=True)
class Launch:
    """Runs kernels as functions that all layers, replicas and steps share."""

    engine: Engine
    jit: bool = False
    inline: bool = True

    def __call__(self, kernel: Kernel, x: tf.Tensor, *rest: Any) -> Any:
        arguments = x, *rest
        relax = tf.executing_eagerly() and not self.jit

        def spec(tensor: tf.Tensor) -> tf.TensorSpec:
            shape = tensor.shape.as_list()
            if relax and len(shape) == x.shape.rank:
                # One trace serves eager calls with any number of rows and columns.
                shape[1::2] = [None] * len(shape[1::2])
            return tf.TensorSpec(shape, tensor.dtype)

        signature = tuple(spec(a) if tf.is_tensor(a) else a for a in arguments)
        return _trace(self, kernel, signature)(*filter(tf.is_tensor, arguments))


OPS = Launch(Engine(xla=False))
XLA_CPU = Launch(Engine(xla=True, both_totals=totals.in_streams), jit=True)
XLA_GPU = Launch(Engine(xla=True), jit=True)
# XLA needs constant strides, and within its step an unknown size may depend on the data.
_XLA_UNKNOWN = Launch(Engine(xla=True, samples=False))
# A branch that is seldom taken is not worth optimizing once for each layer.
_SELDOM = dataclasses.replace(OPS, inline=False)


def choose(inputs: tf.Tensor, axis: int) -> Runner:
    fast, smallest = (XLA_GPU, 1) if tf.config.get_visible_devices("GPU") else (XLA_CPU, _SMALL)
    size = inputs.shape.num_elements()
    if _compat.in_xla():
        # A nested compiled function would silently read a dynamic slice past its end.
        return _XLA_UNKNOWN if size is None else dataclasses.replace(fast, jit=False)
    if size is not None:
        if size < smallest:
            return OPS
        # Eager shapes all look fixed, though each call may bring another.
        recurs = not tf.executing_eagerly() or _ROUND_ROWS % (size // inputs.shape[axis]) == 0
        return fast if recurs else OPS
    example = inputs.shape[1:].num_elements()
    if example is None:
        return OPS
    batch = tf.shape(inputs, tf.int64)[0]
    multiple = tf.where(batch > _MANY, tf.constant(1 << 40, tf.int64), _ROUND_BATCHES)
    recurs = tf.equal(multiple % tf.maximum(batch, 1), 0) & (batch * example >= smallest)
    return lambda kernel, x, *rest: OPS(_either, x, recurs, fast, kernel, *rest)


def _either(
    _: Engine, x: tf.Tensor, recurs: tf.Tensor, fast: Launch, kernel: Kernel, *rest: Any
) -> Any:
    return tf.cond(recurs, lambda: fast(kernel, x, *rest), lambda: _SELDOM(kernel, x, *rest))


@functools.lru_cache(maxsize=1024)
def _trace(launch: Launch, kernel: Kernel, signature: tuple[Any, ...]) -> Kernel:
    def bound(*tensors: tf.Tensor) -> Any:
        given = iter(tensors)
        arguments = (next(given) if isinstance(s, tf.TensorSpec) else s for s in signature)
        # A persistent or outer tape would differentiate whatever a traced caller keeps.
        return tf.nest.map_structure(tf.stop_gradient, kernel(launch.engine, *arguments))

    bound.__name__ = kernel.__name__
    function = tf.function(
        bound,
        jit_compile=launch.jit,
        autograph=False,
        experimental_attributes=None if launch.inline else _compat.NO_INLINE,
    )
    # Outside the caller's graph, whose device would otherwise be written into the trace.
    with tf.init_scope():
        return function.get_concrete_function(*(s for s in signature if type(s) is tf.TensorSpec))
