"""Notes where a model's forward pass starts, and rewrites the graph once it is traced.

A call of the model, or of a layer that its `train_step` calls, marks its start and its end, and
notes the tensors that it hands out. The gradient of a branch is a graph of its own, and is
rewritten as it is traced.
"""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator

import tensorflow as tf

from keras_syncbn import _compat, _replicas
from keras_syncbn._compat import Layer, Model, Nest, branches, graphs, tf_internals
from keras_syncbn._layer import layer_search
from keras_syncbn._layer.gradients import with_gradient
from keras_syncbn._layer.training import recomputed_call
from keras_syncbn._patching import holding, patched
from keras_syncbn._recomputing import passes
from keras_syncbn._recomputing.passes import Call
from keras_syncbn._recomputing.rewriting import Rewriter
from keras_syncbn._recomputing.savings import Savings
from keras_syncbn._turns import attributes, turns

# While the `train_step` of a model with `recompute=True` is being traced, these are its savings.
_of_step: contextvars.ContextVar[Savings | None] = contextvars.ContextVar("savings", default=None)


class RecomputingMixin(_compat.Mixin):
    """Is mixed into the class of a model with `recompute=True`."""

    @tf_internals.unconverted
    def __call__(self, *args: Nest, **kwargs: Nest) -> Nest:
        return _noted(self, functools.partial(super().__call__, *args, **kwargs))

    @tf_internals.unconverted
    def train_step(self, data: Nest) -> Nest:
        """A step of the user's own may call any of the model's layers, and never the model."""
        if not tf.inside_function() or _of_step.get():
            return super().train_step(data)
        with _noting_all_layers(self):
            return super().train_step(data)


@contextlib.contextmanager
def _noting_all_layers(model: Model) -> Iterator[None]:
    def noting(call: Callable[..., Nest]) -> Callable[..., Nest]:
        @tf_internals.unconverted
        def noted(layer: Layer, *args: Nest, **kwargs: Nest) -> Nest:
            run = functools.partial(call, layer, *args, **kwargs)
            return _noted(layer, run) if _of_step.get() else run()

        return noted

    savings = _calls_in(tf_internals.enclosing_function()).savings_of(model)
    with holding(_of_step, savings), patched(Layer, "__call__", noting):
        yield


@tf_internals.unconverted
def _noted(layer: Layer, run: Callable[[], Nest]) -> Nest:
    """Runs a call of a layer or model, and marks it in the graph unless it is part of another."""
    if not tf.inside_function() or recomputed_call.get():
        return run()
    is_own = turns.own_operations()
    savings = _of_step.get() or _calls_in(tf_internals.enclosing_function()).savings_of(layer)
    savings.expects_gradient |= tf_internals.tape_is_recording()
    call = Call(tf.no_op("recomputed_from"), is_own, savings)
    calls = _calls_in(call.start.graph).by_replica[_replicas.local_replica()]
    with holding(recomputed_call, call):
        outputs = run()
    call.end, call.handed_out = tf.no_op("recomputed_to"), _handed_out(layer, outputs)
    calls.append(call)
    return outputs


def _handed_out(called: Layer, outputs: Nest) -> frozenset[str]:
    """Names the tensors that a loss may read: outputs, masks, added losses and kept tensors."""
    layers = layer_search.all_layers(called)
    kept = attributes.kept_on(filter(attributes.runs_users_code, layers)).values()
    losses = [list(_compat.models.added_losses(layer)) for layer in layers]
    tensors = tf_internals.tensors_among([outputs, losses, [each.value for each in kept]])
    tensors += [mark for tensor in tensors for mark in _compat.tensors.marks_of(tensor).values()]
    return frozenset(tensor.name for tensor in tensors if tf.is_symbolic_tensor(tensor))


class _Calls:
    """The calls in one graph. The graph holds them, so they are freed with it."""

    def __init__(self, graph: tf.Graph) -> None:
        self.by_replica: dict[int, list[Call]] = collections.defaultdict(list)
        self._savings: dict[tuple[int, int], Savings] = {}
        graphs.when_traced(self._finish, graph)

    def savings_of(self, model: Model) -> Savings:
        return self._savings.setdefault((id(model), _replicas.local_replica()), Savings(model))

    def _finish(self) -> None:
        for calls in self.by_replica.values():
            waiting = list(calls)
            while waiting:
                waiting = _rewrite_first_pass(waiting)
        for savings in self._savings.values():
            savings.warn_if_little()


def _calls_in(graph: tf.Graph) -> _Calls:
    if not hasattr(graph, "syncbn_calls"):
        graph.syncbn_calls = _Calls(graph)
    return graph.syncbn_calls


def _rewrite_first_pass(calls: list[Call]) -> list[Call]:
    """Rewrites the forward pass that starts with the first call. Returns the calls after it."""
    first = calls[0]
    everything = first.start.graph.get_operations()
    own = [
        operation
        for operation in everything[everything.index(first.start) :]
        if first.is_own(operation) and not hasattr(operation, "syncbn_from_rewriting")
    ]
    forward, later = passes.split(own, calls)
    with tf.device(first.start.device), tf_internals.without_tapes(), tf_internals.unwatched():
        found = Rewriter(forward, later, tf_internals.in_xla()).rewrite()
    for operation in first.start.graph.get_operations()[len(everything) :]:
        operation.syncbn_from_rewriting = True
    done = set(forward)
    for savings in {id(c.savings): c.savings for c in calls if c.start in done}.values():
        savings.add(found)
    return [call for call in calls if call.start not in done]


def _rewrite_branch(branch: tf.Graph) -> None:
    """Makes the gradient of a branch compute the branch again, if a model recomputes there."""
    if savings := _savings_of(branch):
        gradient = tf.compat.v1.get_default_graph()
        branches.chooser_of(branch).syncbn_recomputes = True
        for original, stand_in in branches.stand_ins(gradient):
            stand_in.syncbn_captured = original
        operations = branch.get_operations(), gradient.get_operations()
        with tf_internals.without_tapes(), tf_internals.unwatched():
            savings.add(Rewriter(*operations, tf_internals.in_xla(), of_branch=True).rewrite())


def _savings_of(branch: tf.Graph) -> Savings | None:
    """Returns those of a call in this branch, or of the call that the branch is in."""
    calls, graph = _all_calls(branch), branch
    while branches.is_branch(graph):
        chooser = branches.chooser_of(graph)
        graph = chooser.graph
        calls += [call for call in _all_calls(graph) if call.holds(chooser)]
    # For a second-order gradient, TensorFlow puts the branch into a function that keeps it all.
    return calls[0].savings if calls and hasattr(graph, "syncbn_calls") else None


def _all_calls(graph: tf.Graph) -> list[Call]:
    by_replica = graph.syncbn_calls.by_replica if hasattr(graph, "syncbn_calls") else {}
    return [call for calls in by_replica.values() for call in calls]


branches.after_each_gradient(_rewrite_branch)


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

    def note_call(self, results: list[tf.Tensor]) -> None:
        """Is given the results of the compiled call, in the graph around it."""
        if self._call:
            results[0].op.syncbn_recomputes = True

    def _rewrite(self, forward: list[tf.Operation]) -> None:
        if self.first_order and self._call:
            self.first_order, graph = False, tf.compat.v1.get_default_graph()
            for outer, placeholder in graph.captures:
                placeholder.syncbn_captured = outer
            self._call.savings.add(Rewriter(forward, graph.get_operations(), True).rewrite())
            graphs.drop_unread_captures(graph)
