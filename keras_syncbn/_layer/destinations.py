"""Where a training call sends its moments: to the optimizer, to its variables, or to a meter."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import Variable, tf_internals
from keras_syncbn._kernels import reports
from keras_syncbn._layer.gradients import with_gradient
from keras_syncbn._statistics import delivery, ownership, payload
from keras_syncbn._statistics.moments import Moments
from keras_syncbn._statistics.ownership import Owner
from keras_syncbn._statistics.payload import GradientSums
from keras_syncbn._statistics.rules import Settings, as_momenta, rule_of


class Destination(Protocol):
    """`pooled` says that the call's kernel knows the moments of all replicas."""

    def report(self, pooled: bool) -> reports.Report:
        """Returns the form in which the kernel is to report the moments."""

    def take(self, reported: tf.Tensor, pooled: bool, inputs: tf.Tensor) -> list[tf.Tensor]:
        """Returns the input to differentiate by, and for a memory a tensor that takes its sums."""


def usual(layer: Owner) -> Destination:
    # Whoever loads a SavedModel gets plain variables, which no optimizer could tell from weights.
    exported = tf_internals.in_saved_model()
    return ToVariables(layer) if layer.updates == "call" or exported else ToOptimizer(layer)


class ToOptimizer(NamedTuple):
    """Gives the moments to the tape, as the gradients of the layer's statistics."""

    layer: Owner

    def report(self, pooled: bool) -> reports.Report:
        # A memory needs all replicas' moments, and the optimizer must not communicate for it.
        return reports.AsPayload(read(self.layer.moving_mean), of_all=self.layer.accumulated)

    def take(self, reported: tf.Tensor, pooled: bool, inputs: tf.Tensor) -> list[tf.Tensor]:
        """The gradient sits on the input, as a gradient penalty never meets the output."""
        layer = self.layer
        layer.delivery.note_training_call(layer)
        ownership.mark_parameters(layer)
        statistics = [_compat.layers.value_of(getattr(layer, n)) for n in ownership.names_of(layer)]
        mean, _, *others, _ = statistics
        no_sums = lambda: tf.zeros((len(GradientSums._fields), *mean.shape), mean.dtype)  # noqa: E731

        def backward(upstream: tf.Tensor, *added: tf.Tensor | None) -> list[tf.Tensor]:
            self._note_backward_pass()
            carried = reported[: payload.CARRIER_ROWS]
            for sums in added:
                sums = no_sums() if sums is None else sums
                carried = tf.concat([carried, sums * payload.GRADIENT_SUMS_UNIT], 0)
            payload.mark_untouched(carried)
            remainders = reported[payload.CARRIER_ROWS], reported[payload.CARRIER_ROWS + 1]
            return [upstream, *remainders, *(tf.zeros(v.shape, v.dtype) for v in others), carried]

        results = [inputs, no_sums()] if layer.accumulated else [inputs]
        return with_gradient(results, [inputs, *statistics], backward)

    def _note_backward_pass(self) -> None:
        layer = self.layer
        if _compat.layers.stock_optimizer_is_asking(layer):
            ownership.refuse_stock_optimizer(layer.name)
        layer.delivery.note_backward_pass()
        sources = _compat.call_stack.gradient_sources() if layer.accumulated else None
        if sources and layer not in ownership.owners(sources):
            layer.delivery.saw_other_loss = True
            # A gradient by the inputs matters only if training goes on, so the optimizer warns.
            by_weights = any(isinstance(_compat.layers.raw(s), tf.Variable) for s in sources)
            if by_weights and (receiver := layer.delivery.receiver) and receiver.accumulates:
                delivery.warn_of_other_loss([layer])


class ToVariables(NamedTuple):
    """Applies the layer's rule at once, to the moments of all replicas."""

    layer: Owner

    def report(self, pooled: bool) -> reports.Report:
        return self._update() if pooled else reports.AsMoments()

    def take(self, reported: tf.Tensor, pooled: bool, inputs: tf.Tensor) -> list[tf.Tensor]:
        new = reported if pooled else self._update()(Moments.over_replicas(reported))
        for name, value in zip(rule_of(self.layer).names, tf.unstack(new)):
            getattr(self.layer, name).assign(value)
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
