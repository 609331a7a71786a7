"""Runs pure functions of tensors as traces that all layers, replicas and steps share.

Arguments and results may be nested. Whatever in them is not a tensor is a constant, and must be
hashable. No gradient flows through such a function.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import tensorflow as tf

from keras_syncbn._compat import Nest, tf_internals

# A process keeps at most this many plain traces, and forgets the least recently used.
MOST_PLAIN = 256


def exact_spec(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def signature_of(arguments: Nest, spec: Callable[..., Any] = exact_spec) -> Hashable:
    """Replaces each tensor among the arguments by its spec."""
    return tf.nest.map_structure(lambda part: spec(part) if _is_tensor(part) else part, arguments)


def trace(
    function: Callable[..., Any], signature: Any, jit: bool = False, inline: bool = True
) -> Callable[..., Any]:
    """Returns the function, traced for arguments of this signature."""
    template = None

    def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        nonlocal template
        template = function(*filled(signature, tensors))
        # A persistent or outer tape would differentiate whatever a traced caller keeps.
        return [tf.stop_gradient(result) for result in tensors_in(template)]

    flat.__name__ = function.__name__
    attributes = None if inline else tf_internals.NO_INLINE
    traced = tf.function(flat, jit_compile=jit, autograph=False, experimental_attributes=attributes)
    # It is traced outside the caller's graph, whose device would otherwise be written into it.
    with tf.init_scope():
        concrete = traced.get_concrete_function(*tensors_in(signature))
    return lambda *arguments: filled(template, tf_internals.call(concrete, tensors_in(arguments)))


plain_trace = functools.lru_cache(maxsize=MOST_PLAIN)(trace)


def run_shared(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function through its shared trace, which saves tracing its ops each time."""
    return plain_trace(function, signature_of(arguments))(*arguments)


def tensors_in(structure: Any) -> list[Any]:
    return list(filter(_is_tensor, tf.nest.flatten(structure)))


def filled(structure: Nest, tensors: Iterable[tf.Tensor]) -> Any:
    """Returns the structure with these tensors in place of its own, and with its constants."""
    given = iter(tensors)
    return tf.nest.map_structure(lambda part: next(given) if _is_tensor(part) else part, structure)


def _is_tensor(part: Any) -> bool:
    return isinstance(part, (tf.Tensor, tf.TensorSpec))
