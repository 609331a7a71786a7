"""The one place that chooses how a kernel runs.

XLA is several times faster than TensorFlow's own ops here, but compiles once per shape and never
forgets one. So a shape is compiled only if it is likely to come again. TensorFlow's fused op never
takes the moments: on the CPU it adds row by row, and its variance is off by 1e-4 on long batches.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._layer import sweeps

Kernel = Callable[..., Any]

# Under this many values a CPU gains less than the calls cost.
_SMALL = 1 << 15
# Batch sizes that people choose divide this: eight in each doubling.
_ROUND_BATCHES = 3 * 125 << 40
# So do the rows of batches of 7 x 7, 56 x 56 or 224 x 224 images.
_ROUND_ROWS = 49 * _ROUND_BATCHES


def compiled(kernel: Kernel, *arguments: Any) -> Any:
    """Runs a kernel under XLA. Arguments that are not tensors are constants of it."""
    # Within XLA, a nested compiled function would silently read a dynamic slice past its end.
    return _call(kernel, arguments, jit=not _compat.in_xla())


class Plan(NamedTuple):
    """How to run a call's kernels. Each field takes a kernel and its arguments."""

    sweep: Kernel
    arithmetic: Kernel


def choose(inputs: tf.Tensor, axis: int) -> Plan:
    on_gpu = bool(tf.config.get_visible_devices("GPU"))
    size = inputs.shape.num_elements()
    if _compat.in_xla():
        return Plan(_unsampled if size is None else _fused if on_gpu else _fenced, compiled)
    fast, smallest = (_fused, 1) if on_gpu else (_split, _SMALL)
    if size is not None:
        if size < smallest:
            return Plan(_plain, _as_ops)
        # Eager shapes all look fixed, though each call may bring another.
        recurs = not tf.executing_eagerly() or _ROUND_ROWS % (size // inputs.shape[axis]) == 0
        return Plan(fast if recurs else _plain, compiled)
    example = inputs.shape[1:].num_elements()
    if example is None:
        return Plan(_plain, compiled)
    batch = tf.shape(inputs, tf.int64)[0]
    least = -(-smallest // max(example, 1))
    return Plan(functools.partial(_by_batch, fast, least, batch), compiled)


def _as_ops(kernel: Kernel, *arguments: Any) -> Any:
    return _call(kernel, arguments)


def _behind_barrier(kernel: Kernel, *arguments: Any) -> Any:
    fenced = iter(_compat.optimization_barrier(list(filter(tf.is_tensor, arguments))))
    return kernel(*(next(fenced) if tf.is_tensor(a) else a for a in arguments))


def _inline(kernel: Kernel, *arguments: Any) -> Any:
    return kernel(*arguments)


_OPS = sweeps.Engine(_inline, sweeps.blocked_total, sweeps.one_pass_affine)
_ONE_KERNEL = sweeps.Engine(_inline, sweeps.total, sweeps.affine)
_FENCED = sweeps.Engine(_behind_barrier, sweeps.total, sweeps.affine)
_MANY_KERNELS = sweeps.Engine(compiled, sweeps.total, sweeps.affine)


def _plain(sweep: Kernel, *arguments: Any) -> Any:
    return _call(sweep, (_OPS, *arguments))


def _fused(sweep: Kernel, *arguments: Any) -> Any:
    """A GPU takes all the sums of a sweep in one read."""
    return compiled(sweep, _ONE_KERNEL, *arguments)


def _split(sweep: Kernel, *arguments: Any) -> Any:
    """On a CPU, XLA writes out whatever two sums share, so each is faster on its own."""
    if sweep in (sweeps.outputs, sweeps.input_gradient):
        return _fused(sweep, *arguments)
    return _call(sweep, (_MANY_KERNELS, *arguments))


def _fenced(sweep: Kernel, *arguments: Any) -> Any:
    """`_split` within a step that XLA compiles whole."""
    return _as_ops(sweep, _FENCED, *arguments)


def _unsampled(sweep: Kernel, *arguments: Any) -> Any:
    """XLA needs constant strides, and an unknown size may depend on the data."""
    return _as_ops(sweep, _ONE_KERNEL._replace(samples=False), *arguments)


def _by_batch(fast: Kernel, least: int, batch: tf.Tensor, sweep: Kernel, *arguments: Any) -> Any:
    return _call(_branch, (fast, least, batch, sweep, *arguments))


def _branch(fast: Kernel, least: int, batch: tf.Tensor, sweep: Kernel, *arguments: Any) -> Any:
    recurs = tf.equal(_ROUND_BATCHES % tf.maximum(batch, 1), 0) & (batch >= least)
    return tf.cond(recurs, lambda: fast(sweep, *arguments), lambda: _plain(sweep, *arguments))


def _call(kernel: Kernel, arguments: tuple[Any, ...], jit: bool = False) -> Any:
    relax = tf.executing_eagerly() and kernel.__module__ == sweeps.__name__
    function = _trace(kernel, jit, tuple(_describe(argument, relax) for argument in arguments))
    return function(*filter(tf.is_tensor, arguments))


def _describe(argument: Any, relax: bool) -> Any:
    if not tf.is_tensor(argument):
        return argument
    shape = argument.shape.as_list()
    if relax and shape[1] != 1:
        # One trace serves eager calls with any number of rows and columns.
        shape[1::2] = [None] * len(shape[1::2])
    return tf.TensorSpec(shape, argument.dtype)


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
