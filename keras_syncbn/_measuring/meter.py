"""Measures the exact moments of what each normalization layer receives over a data set."""

import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import Layer, Model, Nest
from keras_syncbn._fit import driver
from keras_syncbn._layer import layer_search
from keras_syncbn._measuring import batches, probes


class Measurement(NamedTuple):
    layer: Layer
    trains: bool  # False if the layer ran only in inference mode
    values: int
    mean: np.ndarray
    variance: np.ndarray  # with N / (N - 1) if the layer asks for it


class MomentMeter:
    """Runs training-mode forward passes over some data. It is traced once for all of them."""

    def __init__(
        self,
        caller: str,
        model: Model,
        data: Nest,
        steps: int | None,
        batch_size: int | None,
        repeated: bool = False,
    ) -> None:
        layers = layer_search.required_normalizations(caller, model)
        probes.check_callable(caller, model)
        self._caller, self._model, self._strategy = caller, model, model.distribute_strategy
        self._dataset, self._steps = batches.distribute(
            model, data, steps, batch_size, caller if repeated else None
        )
        with _compat.scope_of(self._strategy):
            _collectives.check_strategy()
            self._probes = [probes.Probe(layer, pools=True) for layer in layers if layer.built]
        self._step = driver.traced(
            model, self._forward, input_signature=[self._dataset.element_spec]
        )
        self._collect = tf.function(lambda: self._strategy.run(self._take), autograph=False)

    def run(self, verbose: int | str = 0) -> list[Measurement]:
        """Makes one pass, and leaves the model as it was."""
        with probes.attached(self._model, self._probes):
            for batch in batches.counted(self._caller, self._dataset, self._steps, verbose):
                self._step(batch)
        gathered = self._strategy.experimental_local_results(self._collect())[0]
        found = [_measurement(probe.layer, *modes) for probe, modes in zip(self._probes, gathered)]
        if not any(found):
            raise batches.empty_data_error()
        return list(filter(None, found))

    def _forward(self, batch: Nest) -> None:
        self._strategy.run(functools.partial(probes.forward, self._model), (batch,))

    def _take(self) -> list[list[tf.Tensor]]:
        """Returns each layer's count, mean and variance, in inference mode and in training."""
        return [
            [
                tf.stack([m.count, m.mean, m.variance(getattr(probe.layer, "unbiased", False))])
                for m in probe.take()
            ]
            for probe in self._probes
        ]


def _measurement(layer: Layer, inference: tf.Tensor, training: tf.Tensor) -> Measurement | None:
    for trains, rows in ((True, training), (False, inference)):
        count, mean, variance = rows.numpy()
        if count[0]:
            return Measurement(layer, trains, int(count[0]), mean, variance)
    return None
