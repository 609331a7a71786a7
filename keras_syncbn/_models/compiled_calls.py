"""Gives `jit_compile=True` back under a strategy, by compiling each replica's calls of a model.

A whole step cannot be compiled, because its optimizer communicates. A call can, because our
default layer neither communicates nor assigns. TensorFlow then compiles its gradient too.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_syncbn import _checks, _compat, _tracing
from keras_syncbn._compat import keras, tf_internals
from keras_syncbn._models import layer_search

_COMMUNICATES = 'the replicas communicate in it, as for `synchronized=True` or `updates="call"`'


class _NotCompilable(Exception):
    """Its message is the cause."""


class CompiledCalls:
    """Compiles the calls of a model, and of the models in it that its own step calls directly."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._hooked: list[Any] = []
        self._replicas_inside = 0
        self._warned = False

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """The replicas' steps take turns, so the first one sets the hooks and the last clears."""
        if not self._replicas_inside:
            parts = layer_search.all_layers(self._model)
            self._hooked = [
                p for p in parts if isinstance(p, keras.Model) and "call" not in vars(p)
            ]
            for part in self._hooked:
                vars(part)["call"] = self._compiling(part, part.call)
        self._replicas_inside += 1
        try:
            yield
        finally:
            self._replicas_inside -= 1
            if not self._replicas_inside:
                for part in self._hooked:
                    del vars(part)["call"]

    def _compiling(self, model: Any, call: Callable[..., Any]) -> Callable[..., Any]:
        converted = tf_internals.with_autograph(call)

        @tf.autograph.experimental.do_not_convert
        @functools.wraps(call)
        def compiling(*args: Any, **kwargs: Any) -> Any:
            plain = functools.partial(converted, *args, **kwargs)
            if tf.executing_eagerly() or tf_internals.in_xla():
                return plain()
            try:
                return _run_compiled(model, plain)
            except _NotCompilable as cause:
                self._warn(model, cause)
            return plain()

        return compiling

    def _warn(self, model: Any, cause: Exception) -> None:
        if not self._warned:
            self._warned = True
            _checks.warn(
                f"Model '{model.name}' runs uncompiled despite `jit_compile=True`, because "
                f"{cause}. The results are the same. Pass `jit_compile=False` to silence this."
            )


def _run_compiled(model: Any, call: Callable[[], Any]) -> Any:
    """Runs the call as a compiled function, which also returns its masks and its added losses."""
    layers = layer_search.all_layers(model)
    if refusing := [layer.name for layer in layers if not getattr(layer, "supports_jit", True)]:
        raise _NotCompilable(f"the layers {refusing} do not support XLA")
    lists = [_compat.models.added_losses(layer) for layer in layers]
    lengths, results = list(map(len, lists)), None

    def take_new_losses() -> list[list[tf.Tensor]]:
        new = [losses[length:] for losses, length in zip(lists, lengths)]
        for losses, length in zip(lists, lengths):
            del losses[length:]
        return new

    def flat() -> list[tf.Tensor]:
        nonlocal results
        try:
            outputs = call()
        finally:
            losses = take_new_losses()
        marks = list(map(_compat.tensors.marks_of, tf.nest.flatten(outputs)))
        results = outputs, marks, losses
        return _tracing.tensors_in(results)

    try:
        compiled = tf.function(flat, jit_compile=True, autograph=False).get_concrete_function()
    except RuntimeError as error:
        if "merge_call" not in str(error):
            raise
        raise _NotCompilable(_COMMUNICATES) from None
    _check_operations(compiled.graph)
    if any(isinstance(part, tf.__internal__.CompositeTensor) for part in tf.nest.flatten(results)):
        raise _NotCompilable("it returns a ragged or sparse tensor")

    outputs, marks, new_losses = _tracing.filled(results, compiled())
    for output, attributes in zip(tf.nest.flatten(outputs), marks):
        for name, value in attributes.items():
            setattr(output, name, value)
    for losses, new in zip(lists, new_losses):
        losses.extend(new)
    return outputs


def _check_operations(graph: tf.Graph) -> None:
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    kinds = {node.op for node in nodes} - {"Placeholder"}
    if any(kind.startswith(("Collective", "Nccl")) for kind in kinds):
        raise _NotCompilable(_COMMUNICATES)
    if missing := sorted(kind for kind in kinds if not tf_internals.xla_supports(kind)):
        raise _NotCompilable(f"XLA lacks the ops {missing}")
