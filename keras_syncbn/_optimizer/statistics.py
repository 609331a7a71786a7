"""From pseudo-gradients to moving statistics, for all layers at once."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _carrier, _checks, _compat
from keras_syncbn._carrier import Owner, PseudoGradients
from keras_syncbn._moments import Moments

_ALTERED = (
    "The gradients of a BatchNormReplica's statistics were clipped or rescaled. They are batch "
    "moments, and dwarf the true gradients in any norm. Clip with the optimizer's "
    "`global_clipnorm`, `clipnorm` or `clipvalue`, or change only the gradients of variables for "
    "which `keras_syncbn.is_statistic` is False."
)
# The last op of each of TensorFlow's clipping functions.
_CLIPPING = re.compile(r"(^|/)clip_by_(global_norm|norm|value)(_\d+)?(/_\d+)?$")


def owners(variables: Iterable[Any]) -> list[Owner]:
    """The layers that these variables are statistics of, in order."""
    return list({id(o): o for o in map(_compat.owner_of, variables) if o is not None}.values())


def collect(pairs: _compat.Pairs) -> dict[Owner, PseudoGradients]:
    """The pseudo-gradients among these pairs, by layer."""
    given = {id(_compat.layers.raw(variable)): gradient for gradient, variable in pairs}
    collected, missed = {}, []
    for layer in owners(variable for _, variable in pairs):
        # `strategy.run` replaces a variable among its arguments by the replica's copy.
        found = [
            [given[id(part)] for part in (v, *_compat.components(v)) if id(part) in given][:1]
            for v in _carrier.statistics_of(layer)
        ]
        gradients = [gradient for match in found for gradient in match if gradient is not None]
        if not all(found) or (found[-1][0] is not None and len(gradients) < len(found)):
            raise ValueError(
                f"The optimizer received only some of the statistics of layer '{layer.name}'. "
                "Pass `moving_mean`, `moving_variance` and `carrier` together, with their "
                "gradients, or none of them: `is_statistic` tells which they are."
            )
        if found[-1][0] is not None:
            collected[layer] = PseudoGradients(*map(tf.convert_to_tensor, gradients))
        elif layer.last_call_trained:
            missed.append(layer.name)
    if missed:
        _checks.warn(
            f"The layers {missed} ran in training mode, but no gradient flows through them, so "
            "their moving statistics are not updated. Set them with `keras_syncbn.recalibrate`, "
            "or call the layers with `training=False`."
        )
    return collected


class Table:
    """The channels of some layers side by side, so that the op count does not grow with depth."""

    def __init__(self, layers: Sequence[Owner]) -> None:
        self.layers = layers
        self._variables = [_carrier.statistics_of(layer) for layer in layers]
        self._sizes = [mean.shape[0] for mean, _, _ in self._variables]
        self.channels = sum(self._sizes)

    def moving_means(self) -> tf.Tensor:
        return _join([mean for mean, _, _ in self._variables])

    def read(self, given: dict[Owner, PseudoGradients]) -> tuple[Moments, list[tf.Operation]]:
        """The moments in these pseudo-gradients, and checks that must precede any change."""
        if not tf.executing_eagerly() and any(
            _CLIPPING.search(gradients.carrier.op.name) for gradients in given.values()
        ):
            raise ValueError(_ALTERED)
        rows = [
            given.get(layer) or [tf.zeros(v.shape, v.dtype) for v in variables]
            for layer, variables in zip(self.layers, self._variables)
        ]
        moments, intact = _carrier.decode(PseudoGradients(*map(_join, zip(*rows))))
        if _compat.in_xla():
            # XLA drops assertions. A NaN leaves the statistics as they are.
            poison = tf.constant(np.nan, tf.float64)
            return moments._replace(squares=tf.where(intact, moments.squares, poison)), []
        if not tf.executing_eagerly():
            return moments, [tf.debugging.Assert(tf.reduce_all(intact), [_ALTERED])]
        if not tf.reduce_all(intact):
            raise ValueError(_ALTERED)
        return moments, []

    def update(self, pooled: Moments, bn_momentum: float | None) -> tf.Tensor:
        """One momentum step on this replica's copies. Returns the new moving means."""
        momenta = [float(o.momentum) if bn_momentum is None else bn_momentum for o in self.layers]
        momentum = tf.constant(self._per_channel(momenta))
        unbiased = self._per_channel([layer.unbiased for layer in self.layers])
        largest = self._per_channel([float(mean.dtype.max) for mean, _, _ in self._variables])
        old = tf.stack([self.moving_means(), _join([v for _, v, _ in self._variables])])
        batch = tf.stack([pooled.mean, pooled.variance(unbiased)])

        usable = (pooled.count > 0) & tf.reduce_all(tf.abs(batch) <= largest, 0)
        layer_index = self._per_channel(range(len(self.layers))).astype(np.int32)
        by_layer = tf.math.unsorted_segment_min(
            tf.cast(usable, tf.float32), layer_index, len(self.layers)
        )
        new = tf.where(
            tf.gather(by_layer, layer_index) > 0, momentum * old + (1 - momentum) * batch, old
        )
        narrow = tf.cast(new, _widest([mean for mean, _, _ in self._variables]))
        for column, row in enumerate(tf.unstack(narrow)):
            for variables, value in zip(self._variables, tf.split(row, self._sizes)):
                variables[column].assign(tf.cast(value, variables[column].dtype), read_value=False)
        return new[0]

    def _per_channel(self, values: Iterable[Any]) -> np.ndarray:
        return np.repeat(list(values), self._sizes)


def _widest(tensors: Sequence[tf.Tensor]) -> tf.DType:
    return max((tensor.dtype for tensor in tensors), key=lambda dtype: dtype.size)


def _join(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    dtype = _widest(tensors)
    parts = [tf.cast(tf.convert_to_tensor(tensor), dtype) for tensor in tensors]
    return tf.cast(tf.concat(parts, -1), tf.float64)
