"""The exact moments of what each normalization layer receives over a data set."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import keras
from keras_syncbn._layer.layer import single_axis
from keras_syncbn._layer.training import measure, vectorized_map_error
from keras_syncbn._models import batches, finding
from keras_syncbn._moments import Moments


class Finding(NamedTuple):
    layer: Any
    trains: bool  # False if the layer ran only in inference mode
    values: int
    mean: np.ndarray
    variance: np.ndarray  # with N / (N - 1) if the layer asks for it


def survey(
    caller: str, model: Any, data: Any, steps: int | None, batch_size: int | None, verbose: Any
) -> list[Finding]:
    """Runs training-mode forward passes, and leaves the model as it was, whatever happens."""
    layers = [layer for layer in finding.required_normalizations(caller, model) if layer.built]
    dataset, steps = batches.distribute(model, data, steps, batch_size)
    strategy = model.distribute_strategy
    with _compat.scope_of(strategy):
        _collectives.check_strategy()
        probes = [_Probe(layer) for layer in layers]

    def forward(batch: Any) -> None:
        model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=True)

    @tf.function(input_signature=[dataset.element_spec], autograph=False)
    def step(batch: Any) -> None:
        strategy.run(forward, (batch,))

    @tf.function(autograph=False)
    def pool() -> Any:
        return strategy.run(lambda: [_collectives.gather(probe.read()) for probe in probes])

    progress = keras.utils.Progbar(steps, verbose=1 if verbose == "auto" else int(verbose))
    done = 0
    with contextlib.ExitStack() as stack:
        # Training mode moves stock statistics, random states, and some layers' kernels.
        stack.callback(snapshot(model.variables))
        for probe in probes:
            stack.enter_context(probe.attached())
        for done, batch in enumerate(itertools.islice(dataset, steps), 1):
            step(batch)
            progress.update(done, finalize=False)
    progress.update(done, finalize=True)
    gathered = strategy.experimental_local_results(pool())[0]
    findings = [found for probe, parts in zip(probes, gathered) if (found := probe.finding(parts))]
    if not findings:
        raise batches.empty_data_error()
    return findings


class _Probe:
    """Each replica's running moments of one layer's input: in inference mode, and in training."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._axis = single_axis(layer.axis)
        self._moments = [
            tf.Variable(
                tf.zeros((3, layer.moving_mean.shape.num_elements()), tf.float64),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
            )
            for _mode in range(2)
        ]

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        call: Callable[..., Any] = self._layer.call

        @tf.autograph.experimental.do_not_convert
        def probed(inputs: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
            given = {**dict(zip(("training", "mask"), args)), **kwargs}
            if _compat.in_vectorized_map():
                raise vectorized_map_error(self._layer)
            held = self._moments[
                bool(_compat.layers.in_training(self._layer, given.get("training")))
            ]
            new = measure(inputs, given.get("mask"), self._axis % inputs.shape.rank)
            both = tf.stack([held, tf.stack(new)], 1)
            held.assign(tf.stack(Moments(*tf.unstack(both)).merged()))
            return call(inputs, *args, **kwargs)

        vars(self._layer)["call"] = probed
        try:
            yield
        finally:
            del vars(self._layer)["call"]

    def read(self) -> tf.Tensor:
        return tf.stack(self._moments)

    def finding(self, gathered: tf.Tensor) -> Finding | None:
        for trains in (True, False):
            pooled = Moments(*tf.unstack(gathered[:, int(trains)], axis=1)).merged()
            if values := int(pooled.count[0]):
                variance = pooled.variance(getattr(self._layer, "unbiased", False))
                return Finding(self._layer, trains, values, pooled.mean.numpy(), variance.numpy())
        return None


def snapshot(variables: list[Any]) -> Callable[[], None]:
    """A function that puts each replica's copy of these variables back to its present value."""
    copies = [copy for v in variables for copy in _compat.components(_compat.layers.raw(v))]
    values = [copy.numpy() for copy in copies]

    def restore() -> None:
        for copy, value in zip(copies, values):
            copy.assign(value)

    return restore
