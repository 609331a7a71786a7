"""Notes where a model's forward pass starts, and rewrites the graph once it is traced."""

import functools

import tensorflow as tf

from keras_syncbn import _compat, _replicas, _warnings
from keras_syncbn._compat import Model, Nest, graphs, tf_internals
from keras_syncbn._layer import layer_search
from keras_syncbn._layer.gradients import with_gradient
from keras_syncbn._layer.training import recomputed_call
from keras_syncbn._recomputing import passes
from keras_syncbn._recomputing.passes import Call
from keras_syncbn._recomputing.rewriting import Rewriter
from keras_syncbn._turns import attributes, turns


class RecomputingMixin(_compat.Mixin):
    """Is mixed into the class of a model with `recompute=True`."""

    @tf_internals.unconverted
    def __call__(self, *args: Nest, **kwargs: Nest) -> Nest:
        if not tf.inside_function() or recomputed_call.get():
            return super().__call__(*args, **kwargs)
        is_own = turns.own_operations()
        call = Call(tf.no_op("recomputed_from"), is_own, due=tf_internals.tape_is_recording())
        token = recomputed_call.set(call)
        try:
            outputs = super().__call__(*args, **kwargs)
        finally:
            recomputed_call.reset(token)
        call.end, call.handed_out = tf.no_op("recomputed_to"), _handed_out(self, outputs)
        # The graph holds the calls that wait for it to be finished, so they are freed with it.
        graph = call.start.graph
        graph.syncbn_calls = getattr(graph, "syncbn_calls", {})
        calls = graph.syncbn_calls.setdefault(_replicas.local_replica(), [])
        calls.append(call)
        graphs.when_traced(functools.partial(_rewrite, self, call, calls))
        return outputs


def _handed_out(model: Model, outputs: Nest) -> frozenset[str]:
    """Names the tensors that a loss may read: outputs, masks, added losses and kept tensors."""
    layers = layer_search.all_layers(model)
    kept = attributes.kept_on(filter(attributes.runs_users_code, layers)).values()
    losses = [list(_compat.models.added_losses(layer)) for layer in layers]
    tensors = tf_internals.tensors_among([outputs, losses, [each.value for each in kept]])
    tensors += [mark for tensor in tensors for mark in _compat.tensors.marks_of(tensor).values()]
    return frozenset(tensor.name for tensor in tensors if tf.is_symbolic_tensor(tensor))


def _rewrite(model: Model, call: Call, waiting: list[Call]) -> None:
    """Rewrites the forward pass that starts with this call, unless it is part of an earlier one."""
    if call not in waiting:
        return
    everything = call.start.graph.get_operations()
    own = [
        operation
        for operation in everything[everything.index(call.start) :]
        if call.is_own(operation) and not hasattr(operation, "syncbn_from_rewriting")
    ]
    forward, later = passes.split(own, waiting)
    done = set(forward)
    waiting[:] = [other for other in waiting if other.start not in done]
    # The first replica that finishes does this for all, and so reads the others' tensors.
    with tf.device(call.start.device), tf_internals.without_tapes(), tf_internals.unwatched():
        rewritten = Rewriter(forward, later, tf_internals.in_xla()).rewrite()
    for operation in call.start.graph.get_operations()[len(everything) :]:
        operation.syncbn_from_rewriting = True
    if call.due and not rewritten:
        _warn(model, has_gradient=bool(later))


class CompiledGradient:
    """Rewrites the gradient of a compiled call, which TensorFlow traces as a graph of its own.

    That graph cannot be differentiated afterwards. So this acts only while `first_order` is set.
    """

    def __init__(self) -> None:
        self.first_order = True
        self._call = recomputed_call.get()

    def follow(self, results: list[tf.Tensor]) -> list[tf.Tensor]:
        """Passes the call's results on, and learns through them when their gradient is traced."""
        if not self._call:
            return results
        forward = tf.compat.v1.get_default_graph().get_operations()

        def backward(upstream: tf.Tensor) -> tf.Tensor:
            graphs.when_traced(functools.partial(self._rewrite, forward))
            return upstream

        return [with_gradient(t, [t], backward) if t.dtype.is_floating else t for t in results]

    def _rewrite(self, forward: list[tf.Operation]) -> None:
        if self.first_order and self._call:
            self.first_order, graph = False, tf.compat.v1.get_default_graph()
            for outer, placeholder in graph.captures:
                placeholder.syncbn_captured = outer
            self._call.due &= not Rewriter(forward, graph.get_operations(), True).rewrite()
            graphs.drop_unread_captures(graph)


def _warn(model: Model, has_gradient: bool) -> None:
    if not vars(model).get("_syncbn_warned"):
        vars(model)["_syncbn_warned"] = True
        if has_gradient:
            cause = "it has too few activations that can be computed again. Drop `recompute`"
        else:
            cause = (
                "no gradient in the function or branch that calls it reads its activations. Trace "
                "the whole step in one `tf.function`, or stop the tape if it needs no gradient"
            )
        _warnings.warn(
            f"Model '{model.name}' has `recompute=True`, but saves no memory, because {cause}."
        )
