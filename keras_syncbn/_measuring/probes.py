"""Takes the moments of what a model's normalization layers receive, and leaves no trace."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _subclassing
from keras_syncbn._compat import Layer, Model, Nest, Variable, keras
from keras_syncbn._layer import destinations, layer_search
from keras_syncbn._layer.layer import BatchNormReplica, single_axis
from keras_syncbn._layer.training import measure, refuse_vectorizing
from keras_syncbn._statistics.moments import Moments


class Probe:
    """Each replica's running moments of one layer's input, in inference mode and in training.

    With `pools`, a layer that trains with more than its own batch does so here too: it is
    normalized by the moments so far. Without it, a layer has no memory.
    """

    def __init__(self, layer: Layer, pools: bool) -> None:
        self.layer = layer
        self._pools = pools and any(
            getattr(layer, name, False) for name in ("accumulated", "renorm")
        )
        # Our own layer takes these very moments to normalize, which saves a pass over its input.
        self._reports = (
            type(layer) is BatchNormReplica and layer.weighting == "count" and not self._pools
        )
        zeros = tf.zeros((3, layer.moving_mean.shape.num_elements()), tf.float64)
        local = tf.VariableSynchronization.ON_READ
        self._moments = [
            tf.Variable(zeros, trainable=False, synchronization=local) for _mode in range(2)
        ]

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Within this, the layer's calls go through this probe."""
        with contextlib.ExitStack() as stack:
            vars(self.layer)["_syncbn_probe"] = self
            stack.callback(vars(self.layer).pop, "_syncbn_probe")
            stack.enter_context(_subclassing.extended([self.layer], _Probed))
            yield

    def call(
        self, call: Callable[..., tf.Tensor], inputs: tf.Tensor, *args: object, **kwargs: object
    ) -> tf.Tensor:
        """Takes the moments of the inputs, and returns the layer's outputs."""
        layer, given = self.layer, {**dict(zip(("training", "mask"), args)), **kwargs}
        _collectives.check_strategy()
        trains = bool(_compat.layers.in_training(layer, given.get("training")))
        if not (trains and self._reports):
            axis = single_axis(layer.axis) % inputs.shape.rank
            self._add(trains, measure(inputs, given.get("mask"), axis))
        if not (trains and self._pools):
            return call(inputs, *args, **kwargs)
        so_far = Moments.over_replicas(self._moments[trains].read_value())
        moving = layer.moving_mean, layer.moving_variance
        for variable, value in zip(moving, (so_far.mean, so_far.variance())):
            _compat.assign_quietly(variable, tf.cast(value, variable.dtype))
        return call(inputs, **{**given, "training": False})

    def take_reported(self, moments: Moments) -> None:
        if self._reports:
            self._add(True, moments)

    def _add(self, trains: bool, new: Moments) -> None:
        held = self._moments[trains]
        held.assign(tf.stack(Moments(*tf.unstack(held)).merged_with(new)), read_value=False)

    def take(self) -> list[Moments]:
        """Returns the moments of each mode over all replicas, and starts anew."""
        pooled = [Moments.over_replicas(held.read_value()) for held in self._moments]
        for held in self._moments:
            held.assign(tf.zeros(held.shape, held.dtype), read_value=False)
        return pooled


class _Probed(_compat.Mixin):
    """Is mixed into a layer's class while a probe is attached. Ours then has no memory."""

    _syncbn_probe: Probe
    held_memory = property(lambda _: None)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: tf.Tensor, *args: object, **kwargs: object) -> tf.Tensor:
        outputs = self._syncbn_probe.call(super().call, inputs, *args, **kwargs)
        refuse_vectorizing(self, outputs)
        return outputs

    def _destination(self) -> destinations.Destination:
        return destinations.ToCallback(self._syncbn_probe.take_reported)


def check_callable(caller: str, model: Model) -> None:
    if type(model).call is keras.Model.call:
        parts = [part.name for part in model.layers if layer_search.normalizations(part)]
        raise ValueError(
            f"`{caller}` runs the model on the data, but '{model.name}' has no `call`. Pass one of "
            f"its parts {parts}, with that part's inputs."
        )


def forward(model: Model, batch: Nest) -> Nest:
    """Traces a training-mode call, in which every `tf.function` of the model is traced anew.

    An earlier trace would lack the probes, and a later step must not get one that has them.
    """
    with _compat.graphs.separate_traces():
        return model(keras.utils.unpack_x_y_sample_weight(batch)[0], training=True)


@contextlib.contextmanager
def attached(model: Model, probes: list[Probe]) -> Iterator[None]:
    """Leaves the model as it was, whatever happens."""
    with contextlib.ExitStack() as stack:
        # Training mode moves stock statistics, random states, and some layers' kernels.
        stack.callback(snapshot(model.variables))
        for probe in probes:
            stack.enter_context(probe.attached())
        yield


def progress_bar(steps: int | None, verbose: int | str) -> keras.utils.Progbar:
    return keras.utils.Progbar(steps, verbose=1 if verbose == "auto" else int(verbose))


def snapshot(variables: list[Variable]) -> Callable[[], None]:
    """Returns a function that puts each replica's copy of these variables back as it is now."""
    copies = [copy for v in variables for copy in _compat.components(_compat.layers.raw(v))]
    values = [copy.numpy() for copy in copies]

    def restore() -> None:
        for copy, value in zip(copies, values):
            _compat.assign_quietly(copy, value)

    return restore
