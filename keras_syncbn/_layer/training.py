"""A training-mode call: it normalizes, and passes its moments on to the moving statistics."""

import functools
from typing import Any

import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import tf_internals
from keras_syncbn._layer import dispatch, fusion, gradients, kernels, reports, sources
from keras_syncbn._layer.coefficients import Renorm
from keras_syncbn._layer.layout import Layout
from keras_syncbn._layer.options import LayerOptions
from keras_syncbn._statistics.memory import GradientUnits
from keras_syncbn._statistics.moments import Moments
from keras_syncbn._statistics.rules import Settings, rule_of


def check_traceable(layer: Any) -> None:
    _collectives.check_strategy()
    if _compat.in_vectorized_map():
        raise ValueError(
            f"Layer '{layer.name}' cannot train inside `tf.vectorized_map`, which drops custom "
            "gradients. `TimeDistributed` uses it when the time axis is unknown. Apply the layer "
            "directly to the whole input: it takes any rank."
        )


def measure(inputs: tf.Tensor, mask: tf.Tensor | None, axis: int) -> Moments:
    """Returns the per-channel moments of an input's unmasked values."""
    layout = Layout(inputs, axis)
    run = dispatch.choose(inputs, axis)
    return Moments(*tf.unstack(run(kernels.moments, layout.fold(inputs), layout.fold_mask(mask))))


def normalize(
    layer: Any,
    inputs: tf.Tensor,
    mask: tf.Tensor | None,
    axis: int,
    gamma: tf.Tensor,
    beta: tf.Tensor,
) -> tf.Tensor:
    """Normalizes by the batch's moments, and emits them or updates the statistics with them."""
    options = LayerOptions.of(layer)
    transposes = dispatch.comes_channels_first(inputs, axis)
    layout = Layout(inputs, axis, options.virtual_batch_size, transposes)
    run = dispatch.choose(inputs, axis)
    watched, mask = layout.fold(inputs), layout.fold_mask(mask)

    # A tape that saw the kernels would keep their intermediate values.
    x = tf.stop_gradient(watched)
    group = _group(options, run, x, mask)
    normalizer = kernels.Normalizer(
        options.epsilon,
        tf.stop_gradient(gamma),
        tf.stop_gradient(beta),
        group,
        _memory(layer),
        _renorm(layer, options),
    )
    sink = vars(layer).get("moments_sink")
    # Only a graph can drop an output that nobody reads.
    fuses = options.fuse and not sink and not tf.executing_eagerly()
    forward = functools.partial(run, kernels.forward, x, mask, normalizer, not fuses)
    if sink:
        # A measuring pass takes the moments in place of the statistics, and needs no gradient.
        y, _, moments = forward(reports.AsMoments())
        sink(Moments(*tf.unstack(moments)))
        return layout.unfold(y)
    if options.updates == "call":
        y, scaling = _updating(layer, forward, pooled=bool(group) or _alone())
        emitted = [watched]
    else:
        # A memory needs all replicas' moments, and the optimizer must not communicate for it.
        report = reports.AsPayload(_read(layer.moving_mean), of_all=options.accumulated)
        y, scaling, rows = forward(report)
        emitted = gradients.emit(watched, layer, rows)

    kept = kernels.Kept(mask, scaling, normalizer.memory)
    units = functools.partial(_gradient_units, layer)
    backward_pass = gradients.BackwardPass(run, kept, group.size if group else 1, units)
    source, *extra = emitted
    output = fusion.Output(
        run, layout, x, kernels.Affine(scaling, normalizer.gamma, normalizer.beta)
    )
    if not tf.executing_eagerly() and tf_internals.have_tangents([source, gamma, beta]):
        # In a graph, forward-mode differentiation follows the ops and ignores a custom gradient.
        y = backward_pass.followed_outputs(source, gamma, beta)
    y = output.compute() if y is None else layout.unfold(y)
    if transposes:
        # Grappler carries its layout on only from ops that it has moved itself, and this is the
        # cheapest of them. It would remove a zero that it could recognize.
        y = tf.nn.bias_add(y, tf.cast(normalizer.beta - normalizer.beta, y.dtype))

    def backward(dy: tf.Tensor) -> list[tf.Tensor | None]:
        dy = tf.convert_to_tensor(dy)
        folded = layout.for_gradient(dy).fold(dy)
        *found, sums = backward_pass(source, gamma, folded, gradients.noted_upstream(dy))
        return found + [None if sums is None else tf.cast(sums, e.dtype) for e in extra]

    y = gradients.with_gradient(y, [source, gamma, beta, *extra], backward)
    if fuses:
        output.note_on(y)
    return y


def _alone() -> bool:
    return _collectives.replica_count() == 1


def _group(
    options: LayerOptions, run: dispatch.Runner, x: tf.Tensor, mask: tf.Tensor | None
) -> sources.Group | None:
    """Exchanges sums with the other replicas, if the call depends on them."""
    size = _collectives.resolve_group_size(options.group_size) if options.synchronized else 1
    equal = options.weighting == "equal"
    if _alone() or (size == 1 and not equal):
        return None
    gathered = _collectives.gather(run(kernels.packed_sums, x, mask))
    return sources.Group(gathered, _collectives.replica_id(), size, equal)


def _memory(layer: Any) -> tf.Tensor | None:
    # A SavedModel does not hold the memory, which is the optimizer's.
    if layer.held_memory is None or tf_internals.in_saved_model():
        return None
    return _read(layer.held_memory.variable)


def _renorm(layer: Any, options: LayerOptions) -> Renorm | None:
    if not options.renorm:
        return None
    limits = options.renorm_clipping or {}
    return Renorm(_read(layer.renorm_mean), _read(layer.renorm_stddev), **limits)


def _gradient_units(layer: Any) -> GradientUnits:
    optimizer = layer.delivery.receiver
    if optimizer is None or not layer.accumulated:
        return GradientUnits()
    return optimizer._syncbn.gradient_units()


def _updating(layer: Any, forward: Any, pooled: bool) -> tuple[Any, Any]:
    """Runs `forward` and updates the statistics. `pooled` says that it sees all the replicas."""
    rule = rule_of(layer)
    variables = [_compat.layers.raw(getattr(layer, name)) for name in rule.names]
    update = reports.AsStatistics(rule, Settings.of(layer), tuple(map(_read, variables)))
    if pooled:
        y, scaling, new = forward(update)
    else:
        y, scaling, own = forward(reports.AsMoments())
        new = update(Moments.over_replicas(own))
    for name, value in zip(rule.names, tf.unstack(new)):
        getattr(layer, name).assign(value)
    return y, scaling


def _read(variable: Any) -> tf.Tensor:
    return tf.stop_gradient(_compat.layers.raw(variable))
