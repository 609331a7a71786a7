"""The one place that chooses how a kernel runs.

XLA is several times faster than TensorFlow's own ops here, but compiles once per shape and never
forgets one. So a shape is compiled only if it is likely to come again. TensorFlow's fused op never
takes the moments: on the CPU it adds row by row, and its variance is off by 1e-4 on long batches.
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
# Takes a kernel and its arguments after the engine. Those that are not tensors are constants.
Runner = Callable[..., Any]

# Under this many values a CPU gains less than the launches cost.
_SMALL = 1 << 14
# Batch sizes that people choose divide this: eight in each doubling.
_ROUND_BATCHES = 3 * 125 << 40
# Beyond this many, rows tend to be points or tokens, whose number varies. Only powers of 2 count.
_MANY = 1024
# The rows of round batches of 7 x 7, 56 x 56 or 224 x 224 images divide this.
_ROUND_ROWS = 49 * _ROUND_BATCHES


_OPS = Engine(xla=False)
_XLA_CPU = Engine(xla=True, both_totals=totals.in_streams)
_XLA_GPU = Engine(xla=True)
# XLA needs constant strides, and within its step an unknown size may depend on the data.
_XLA_UNKNOWN = Engine(xla=True, samples=False)


def choose(inputs: tf.Tensor, axis: int) -> Runner:
    on_gpu = bool(tf.config.get_visible_devices("GPU"))
    engine, smallest = (_XLA_GPU, 1) if on_gpu else (_XLA_CPU, _SMALL)
    size = inputs.shape.num_elements()
    if _compat.in_xla():
        # A nested compiled function would silently read a dynamic slice past its end.
        return _Run(_XLA_UNKNOWN if size is None else engine, jit=False)
    fast = _Run(engine, jit=True)
    if size is not None:
        if size < smallest:
            return _PLAIN
        # Eager shapes all look fixed, though each call may bring another.
        recurs = not tf.executing_eagerly() or _ROUND_ROWS % (size // inputs.shape[axis]) == 0
        return fast if recurs else _PLAIN
    example = inputs.shape[1:].num_elements()
    if example is None:
        return _PLAIN
    least = -(-smallest // max(example, 1))
    return functools.partial(_call, _by_batch, False, fast, least, tf.shape(inputs, tf.int64)[0])


@dataclasses.dataclass(frozen=True)
class _Run:
    engine: Engine
    jit: bool

    def __call__(self, kernel: Kernel, *arguments: Any) -> Any:
        return _call(kernel, self.jit, self.engine, *arguments)


_PLAIN = _Run(_OPS, jit=False)


def _by_batch(fast: Runner, least: int, batch: tf.Tensor, kernel: Kernel, *arguments: Any) -> Any:
    multiple = tf.where(batch > _MANY, tf.constant(1 << 40, tf.int64), _ROUND_BATCHES)
    recurs = tf.equal(multiple % tf.maximum(batch, 1), 0) & (batch >= least)
    return tf.cond(recurs, lambda: fast(kernel, *arguments), lambda: _PLAIN(kernel, *arguments))


def _call(kernel: Kernel, jit: bool, *arguments: Any) -> Any:
    tensors = list(filter(tf.is_tensor, arguments))
    relax = tf.executing_eagerly() and not jit
    signature = tuple(_spec(a, tensors[0], relax) if tf.is_tensor(a) else a for a in arguments)
    return _trace(kernel, jit, signature)(*tensors)


def _spec(tensor: tf.Tensor, x: tf.Tensor, relax: bool) -> tf.TensorSpec:
    shape = tensor.shape.as_list()
    if relax and len(shape) == x.shape.rank:
        # One trace serves eager calls with any number of rows and columns.
        shape[1::2] = [None] * len(shape[1::2])
    return tf.TensorSpec(shape, tensor.dtype)


@functools.lru_cache(maxsize=1024)
def _trace(kernel: Kernel, jit: bool, signature: tuple[Any, ...]) -> Kernel:
    """One graph per kernel and signature, shared by all layers, replicas and steps."""

    def bound(*tensors: tf.Tensor) -> Any:
        given = iter(tensors)
        return kernel(*(next(given) if isinstance(s, tf.TensorSpec) else s for s in signature))

    bound.__name__ = kernel.__name__
    specs = [spec for spec in signature if isinstance(spec, tf.TensorSpec)]
    # Outside the caller's graph, whose device would otherwise be written into the trace.
    with tf.init_scope():
        return tf.function(bound, jit_compile=jit, autograph=False).get_concrete_function(*specs)
