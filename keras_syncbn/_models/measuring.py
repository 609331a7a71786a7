"""Measures the exact moments of what each normalization layer receives over a data set."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import keras
from keras_syncbn._layer.layer import BatchNormReplica, single_axis
from keras_syncbn._layer.training import check_traceable, measure
from keras_syncbn._models import batches, layer_search
from keras_syncbn._statistics.moments import Moments


class Measurement(NamedTuple):
    layer: Any
    trains: bool  # False if the layer ran only in inference mode
    values: int
    mean: np.ndarray
    variance: np.ndarray  # with N / (N - 1) if the layer asks for it


class MomentMeter:
    """Runs training-mode forward passes over some data. It is traced once for all of them."""

    def __init__(
        self, caller: str, model: Any, data: Any, steps: int | None, batch_size: int | None
    ) -> None:
        layers = layer_search.required_normalizations(caller, model)
        self._model, self._strategy = model, model.distribute_strategy
        self._dataset, self._steps = batches.distribute(model, data, steps, batch_size)
        with _compat.scope_of(self._strategy):
            _collectives.check_strategy()
            self._probes = [_Probe(layer) for layer in layers if layer.built]
        self._step = tf.function(self._forward, [self._dataset.element_spec], autograph=False)
        self._collect = tf.function(self._gather_and_clear, autograph=False)

    def run(self, verbose: Any = 0) -> list[Measurement]:
        """Makes one pass, and leaves the model as it was, whatever happens."""
        progress = keras.utils.Progbar(
            self._steps, verbose=1 if verbose == "auto" else int(verbose)
        )
        done = 0
        with contextlib.ExitStack() as stack:
            # Training mode moves stock statistics, random states, and some layers' kernels.
            stack.callback(snapshot(self._model.variables))
            for probe in self._probes:
                stack.enter_context(probe.attached())
            for done, batch in enumerate(itertools.islice(self._dataset, self._steps), 1):
                self._step(batch)
                progress.update(done, finalize=False)
        progress.update(done, finalize=True)
        gathered = self._strategy.experimental_local_results(self._collect())[0]
        found = [probe.measurement(*parts) for probe, parts in zip(self._probes, gathered)]
        if not any(found):
            raise batches.empty_data_error()
        return list(filter(None, found))

    def _forward(self, batch: Any) -> None:
        def on_replica(batch: Any) -> None:
            self._model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=True)

        self._strategy.run(on_replica, (batch,))

    def _gather_and_clear(self) -> Any:
        return self._strategy.run(lambda: [probe.take() for probe in self._probes])


class _Probe:
    """Each replica's running moments of one layer's input, in inference mode and in training."""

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
        layer, call = self._layer, self._layer.call
        # These layers normalize with more than their own batch in training, so they do here too.
        remembers = getattr(layer, "accumulated", False) or getattr(layer, "renorm", False)
        # Our own layer takes these very moments to normalize, which saves a pass over its input.
        reports = type(layer) is BatchNormReplica and layer.weighting == "count" and not remembers

        @tf.autograph.experimental.do_not_convert
        def probed(inputs: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
            given = {**dict(zip(("training", "mask"), args)), **kwargs}
            check_traceable(layer)
            trains = bool(_compat.layers.in_training(layer, given.get("training")))
            if not (trains and reports):
                self._add(
                    trains, measure(inputs, given.get("mask"), self._axis % inputs.shape.rank)
                )
            if not (trains and remembers):
                return call(inputs, *args, **kwargs)
            so_far = Moments.over_replicas(self._moments[trains].read_value())
            layer.moving_mean.assign(tf.cast(so_far.mean, layer.moving_mean.dtype))
            layer.moving_variance.assign(tf.cast(so_far.variance(), layer.moving_variance.dtype))
            return call(inputs, **{**given, "training": False})

        vars(layer).update(call=probed, moments_sink=reports and functools.partial(self._add, True))
        try:
            # These calls are meant not to reach an optimizer, and must cause no warning.
            ours = isinstance(layer, BatchNormReplica)
            with layer.delivery.paused() if ours else contextlib.nullcontext():
                yield
        finally:
            del vars(layer)["call"], vars(layer)["moments_sink"]

    def _add(self, trains: bool, new: Moments) -> None:
        held = self._moments[trains]
        held.assign(tf.stack(Moments(*tf.unstack(held)).merged_with(new)), read_value=False)

    def take(self) -> list[tf.Tensor]:
        """Returns the count, mean and variance of each mode over all replicas, and starts anew."""
        pooled = [Moments.over_replicas(held.read_value()) for held in self._moments]
        for held in self._moments:
            held.assign(tf.zeros(held.shape, held.dtype), read_value=False)
        unbiased = getattr(self._layer, "unbiased", False)
        return [tf.stack([each.count, each.mean, each.variance(unbiased)]) for each in pooled]

    def measurement(self, inference: tf.Tensor, training: tf.Tensor) -> Measurement | None:
        for trains, rows in ((True, training), (False, inference)):
            count, mean, variance = rows.numpy()
            if count[0]:
                return Measurement(self._layer, trains, int(count[0]), mean, variance)
        return None


def snapshot(variables: list[Any]) -> Callable[[], None]:
    """Returns a function that puts each replica's copy of these variables back as it is now."""
    copies = [copy for v in variables for copy in _compat.components(_compat.layers.raw(v))]
    values = [copy.numpy() for copy in copies]

    def restore() -> None:
        for copy, value in zip(copies, values):
            copy.assign(value)

    return restore
