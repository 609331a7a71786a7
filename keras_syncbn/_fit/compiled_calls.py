"""Gives `jit_compile=True` back under a strategy, by compiling each replica's calls of a model.

A whole step cannot be compiled, because its optimizer communicates. A call can, because our
default layer does not communicate. TensorFlow then compiles its gradient too.
The plain call runs instead if XLA lacks one of the traced ops, or if the replicas communicate.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from keras_syncbn import _compat, _subclassing, _tracing, _warnings
from keras_syncbn._compat import Model, Nest, keras, tf_internals
from keras_syncbn._layer import layer_search
from keras_syncbn._recomputing.tracing import CompiledGradient
from keras_syncbn._statistics import waiting
from keras_syncbn._statistics.ownership import Owner

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
_COMMUNICATES = 'the replicas communicate in it, as for `synchronized=True` or `updates="call"`'
_WARNED = "_syncbn_runs_uncompiled"


class _NotCompilable(Exception):
    """Its message is the cause."""


def where_wanted(model: Model) -> contextlib.AbstractContextManager[None]:
    """Within this, calls of the model and of the models in it are compiled, if it asks for that."""
    if model.distribute_strategy.num_replicas_in_sync == 1 or not _compat.models.wants_jit(model):
        return contextlib.nullcontext()
    return _subclassing.extended(_models_in(model), _Compiling)


def forget_warning(model: Model) -> None:
    for part in _models_in(model):
        vars(part).pop(_WARNED, None)


class _Compiling(_compat.Mixin):
    """Compiles the outermost call, which in a custom step may be that of an inner model."""

    @tf_internals.unconverted
    def call(self, *args: Nest, **kwargs: Nest) -> Nest:
        plain = functools.partial(_compat.models.as_keras_calls(super().call), *args, **kwargs)
        if tf.executing_eagerly() or tf_internals.in_xla():
            return plain()
        try:
            return _run_compiled(self, plain)
        except _NotCompilable as cause:
            _warn(self, cause)
        return plain()


def _models_in(model: Model) -> list[Model]:
    return [part for part in layer_search.all_layers(model) if isinstance(part, keras.Model)]


def _warn(model: Model, cause: Exception) -> None:
    if _WARNED not in vars(model):
        for part in _models_in(model):
            vars(part)[_WARNED] = True
        _warnings.warn(
            f"Model '{model.name}' runs uncompiled despite `jit_compile=True`, because "
            f"{cause}. The results are the same. Pass `jit_compile=False` to silence this."
        )


def _run_compiled(model: Model, call: Callable[[], Nest]) -> Nest:
    """Runs the call as a compiled function, which also returns its masks, losses and moments."""
    layers = layer_search.all_layers(model)
    if refusing := [layer.name for layer in layers if not getattr(layer, "supports_jit", True)]:
        raise _NotCompilable(f"the layers {refusing} do not support XLA")
    lists = [_compat.models.added_losses(layer) for layer in layers]
    lengths, results = list(map(len, lists)), None

    recomputed = CompiledGradient()
    calls: list[tuple[Owner, waiting.Call]] = []

    def take_new_losses() -> list[list[tf.Tensor]]:
        new = [losses[length:] for losses, length in zip(lists, lengths)]
        for losses, length in zip(lists, lengths):
            del losses[length:]
        return new

    def flat() -> list[tf.Tensor]:
        nonlocal results, calls
        try:
            with _compat.models.autograph_as_in_fit(), waiting.collected() as calls:
                outputs = call()
        finally:
            losses = take_new_losses()
        marks = list(map(_compat.tensors.marks_of, tf.nest.flatten(outputs)))
        results = outputs, marks, losses
        return [each.payload for _, each in calls] + recomputed.follow(_tracing.tensors_in(results))

    compiled = _traced_alone(tf.function(flat, jit_compile=True, autograph=False))
    _check_operations(compiled.graph)
    if tf_internals.tape_is_recording():
        _check_operations(_gradient_graph(compiled))
    recomputed.first_order = False
    if any(
        isinstance(part, tf.RaggedTensor | tf.SparseTensor) for part in tf.nest.flatten(results)
    ):
        raise _NotCompilable("it returns a ragged or sparse tensor")

    recomputed.note_call(flat_results := compiled())
    returned = iter(flat_results)
    for (layer, each), payload in zip(calls, returned):
        waiting.add(layer, dataclasses.replace(each, payload=payload, gradients=None))
    outputs, marks, new_losses = _tracing.filled(results, returned)
    for output, attributes in zip(tf.nest.flatten(outputs), marks):
        _compat.tensors.set_marks(output, attributes)
    for losses, new in zip(lists, new_losses):
        losses.extend(new)
    return outputs


def _traced_alone(function: Callable[[], Nest]) -> ConcreteFunction:
    """Traces a function, and gives up if it waits for the other replicas."""
    try:
        return function.get_concrete_function()  # type: ignore[attr-defined]
    except Exception as error:
        if tf_internals.is_refused_merge(error):
            raise _NotCompilable(_COMMUNICATES) from None
        raise


def _gradient_graph(compiled: ConcreteFunction) -> tf.Graph:
    """TensorFlow keeps the gradient that is traced here, and uses it in the step."""

    def gradient() -> None:
        outputs = [output for output in compiled() if output.dtype.is_floating]
        inputs = tf.compat.v1.get_default_graph().internal_captures
        tf.gradients(outputs, [t for t in inputs if t.dtype.is_floating or t.dtype == tf.resource])

    return tf.function(gradient, autograph=False).get_concrete_function().graph


def _check_operations(graph: tf.Graph) -> None:
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    kinds = {node.op for node in nodes} - {"Placeholder"}
    if any(kind.startswith(("Collective", "Nccl")) for kind in kinds):
        raise _NotCompilable(_COMMUNICATES)
    if missing := sorted(kind for kind in kinds if not tf_internals.xla_supports(kind)):
        raise _NotCompilable(f"XLA lacks the ops {missing}")
