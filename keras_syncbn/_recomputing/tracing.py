"""Notes where a model's forward pass starts, and rewrites the graph once it is traced."""

import functools
import re
import weakref

import tensorflow as tf

from keras_syncbn import _compat, _step, _warnings
from keras_syncbn._compat import Model, Nest, graphs, tf_internals
from keras_syncbn._layer.gradients import with_gradient
from keras_syncbn._recomputing.rewriting import Rewriter

# A tape and `tf.gradients` put their ops into name scopes such as these.
_GRADIENT = re.compile(r"(^|/)(gradient_tape|gradients(_\d+)?)/")
# For each graph, these are the names of the ops in the forward passes that have been dealt with.
_rewritten: weakref.WeakKeyDictionary[tf.Graph, set[str]] = weakref.WeakKeyDictionary()


class RecomputingMixin(_compat.Mixin):
    """Is mixed into the class of a model with `recompute=True`."""

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Nest, **kwargs: Nest) -> Nest:
        if not tf.inside_function() or _step.current().recomputation:
            return super().__call__(*args, **kwargs)
        request = _step.Recomputation(due=tf_internals.tape_is_recording())
        graphs.when_traced(functools.partial(_rewrite, self, tf.no_op("recomputed_from"), request))
        with _step.setting(recomputation=request):
            return super().__call__(*args, **kwargs)


def _rewrite(model: Model, start: tf.Operation, request: _step.Recomputation) -> None:
    """Rewrites all that the replica does from `start` up to its next gradient."""
    # Several calls before one gradient make one forward pass, which the first of them rewrites.
    done = _rewritten.setdefault(start.graph, set())
    if start.name in done:
        return
    everything = start.graph.get_operations()
    own = [op for op in everything[everything.index(start) :] if op.device == start.device]
    end = next((place for place, op in enumerate(own) if _GRADIENT.search(op.name)), len(own))
    done.update(operation.name for operation in own[:end])
    # The first replica that finishes does this for all, and so reads the others' tensors.
    with tf.device(start.device), tf_internals.without_tapes(), tf_internals.unwatched():
        rewritten = Rewriter(own[:end], own[end:], tf_internals.in_xla()).rewrite()
    if request.due and not rewritten:
        _warn(model, has_gradient=end < len(own))


class CompiledGradient:
    """Rewrites the gradient of a compiled call, which TensorFlow traces as a graph of its own.

    That graph cannot be differentiated afterwards. So this acts only while `first_order` is set.
    """

    def __init__(self) -> None:
        self.first_order = True
        self._request = _step.current().recomputation

    def follow(self, results: list[tf.Tensor]) -> list[tf.Tensor]:
        """Passes the call's results on, and learns through them when their gradient is traced."""
        if not self._request:
            return results
        forward = tf.compat.v1.get_default_graph().get_operations()

        def backward(upstream: tf.Tensor) -> tf.Tensor:
            graphs.when_traced(functools.partial(self._rewrite, forward))
            return upstream

        return [with_gradient(t, [t], backward) if t.dtype.is_floating else t for t in results]

    def _rewrite(self, forward: list[tf.Operation]) -> None:
        if self.first_order and self._request:
            self.first_order, graph = False, tf.compat.v1.get_default_graph()
            for outer, placeholder in graph.captures:
                placeholder.syncbn_captured = outer
            self._request.due &= not Rewriter(forward, graph.get_operations(), True).rewrite()
            graphs.drop_unread_captures(graph)


def _warn(model: Model, has_gradient: bool) -> None:
    if not vars(model).get("_syncbn_warned"):
        vars(model)["_syncbn_warned"] = True
        if has_gradient:
            cause = "it has too few activations that can be computed again. Drop `recompute`"
        else:
            cause = (
                "its gradient is not taken in the function or branch that calls it. Trace the "
                "whole step in one `tf.function`, or stop the tape if it needs no gradient"
            )
        _warnings.warn(
            f"Model '{model.name}' has `recompute=True`, but saves no memory, because {cause}."
        )
