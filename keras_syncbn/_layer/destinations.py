"""Where a training call sends its moments: to the optimizer, to its variables, or to a meter."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step
from keras_syncbn._compat import Variable, tf_internals
from keras_syncbn._kernels import reports
from keras_syncbn._layer.gradients import with_gradient
from keras_syncbn._statistics import held_moments, own_moves, ownership, payload, waiting
from keras_syncbn._statistics.moments import Moments
from keras_syncbn._statistics.ownership import Owner
from keras_syncbn._statistics.rules import Settings, as_momenta, rule_of


class Destination(Protocol):
    """`pooled` says that the call's kernel knows the moments of all replicas."""

    def report(self, pooled: bool) -> reports.Report:
        """Returns the form in which the kernel is to report the moments."""

    def take(self, reported: tf.Tensor, pooled: bool, inputs: tf.Tensor) -> list[tf.Tensor]:
        """Returns the input to differentiate by, and for a memory a tensor that takes its sums."""


def usual(layer: Owner) -> Destination:
    if layer.updates == "call" and _step.current().piece:
        return ToCallback(functools.partial(held_moments.add, layer))
    # Whoever loads a SavedModel gets plain variables, which no optimizer could tell from weights.
    if layer.updates == "call" or tf_internals.in_saved_model() or not waiting.can_wait():
        return ToVariables(layer)
    moving_mean = read(layer.moving_mean)
    is_in_keras_step = _step.current().graph_of_keras_step is tf.compat.v1.get_default_graph()
    return ToOptimizer(
        layer, moving_mean, own_moves.origin_of_payload(layer, moving_mean, is_in_keras_step)
    )


class ToOptimizer(NamedTuple):
    """Gives the moments to the tape, as the gradients of the layer's statistics.

    The call also waits for the optimizer, and moves the statistics itself if none comes.
    """

    layer: Owner
    moving_mean: tf.Tensor
    origin: tf.Tensor

    def report(self, pooled: bool) -> reports.Report:
        # A memory needs all replicas' moments, and the optimizer must not communicate for it.
        return reports.AsPayload(
            self.origin, self.layer.trainable_statistics, of_all=self.layer.accumulated
        )

    def take(self, reported: tf.Tensor, pooled: bool, inputs: tf.Tensor) -> list[tf.Tensor]:
        """The gradient sits on the input, as a gradient penalty never meets the output."""
        layer, graph = self.layer, tf.compat.v1.get_default_graph()
        statistics = [_compat.layers.value_of(getattr(layer, n)) for n in ownership.names_of(layer)]
        is_inner = len(list(_compat.graphs.being_traced())) > 1
        call = waiting.Call(reported, self.moving_mean, is_inner or tf_internals.tape_exists())

        def backward(upstream: tf.Tensor, sums: tf.Tensor | None = None) -> list[tf.Tensor]:
            if _compat.layers.stock_optimizer_is_asking(layer):
                ownership.refuse_stock_optimizer(layer.name)
            layer.delivery.note_backward_pass()
            gradients = ownership.pseudo_gradients(layer, reported, sums)
            if tf.compat.v1.get_default_graph() is graph:
                call.gradients = gradients
            return [upstream, *gradients]

        results = [inputs, ownership.no_gradient_sums(layer)] if layer.accumulated else [inputs]
        results = with_gradient(results, [inputs, *statistics], backward)
        if not _compat.layers.is_stateless():
            waiting.add(layer, call)
        elif not layer.trainable_statistics and _collectives.can_communicate():
            # A stateless call returns the new values of the variables that are not trainable.
            ToVariables(layer).take(tf.stack(payload.moments_of(reported)), False, inputs)
        return results


class ToVariables(NamedTuple):
    """Applies the layer's rule at once, to the moments of all replicas."""

    layer: Owner

    def report(self, pooled: bool) -> reports.Report:
        return self._update() if pooled else reports.AsMoments()

    def take(self, reported: tf.Tensor, pooled: bool, inputs: tf.Tensor) -> list[tf.Tensor]:
        new = reported if pooled else self._update()(Moments.over_replicas(reported))
        for name, value in zip(rule_of(self.layer).names, tf.unstack(new)):
            _compat.assign_quietly(getattr(self.layer, name), value)
        return [inputs]

    def _update(self) -> reports.AsStatistics:
        rule, (*momenta, epsilon, unbiased, largest) = rule_of(self.layer), Settings.of(self.layer)
        settings = Settings(
            as_momenta(momenta[:1]), as_momenta(momenta[1:]), epsilon, unbiased, largest
        )
        old = tuple(read(getattr(self.layer, name)) for name in rule.names)
        return reports.AsStatistics(rule, settings, old)


class ToCallback(NamedTuple):
    """Hands this replica's moments to a function, and leaves the statistics alone."""

    callback: Callable[[Moments], None]

    def report(self, pooled: bool) -> reports.Report:
        return reports.AsMoments()

    def take(self, reported: tf.Tensor, pooled: bool, inputs: tf.Tensor) -> list[tf.Tensor]:
        self.callback(Moments(*tf.unstack(reported)))
        return [inputs]


def read(variable: Variable) -> tf.Tensor:
    return tf.stop_gradient(_compat.layers.value_of(variable))
