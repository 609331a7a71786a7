"""Switches Keras's random layers off, or has the normalization layers use their statistics."""

import contextlib
import inspect
from collections.abc import Iterator

import tensorflow as tf

from keras_syncbn import _compat, _subclassing
from keras_syncbn._compat import Layer, Model, Nest, keras, tf_internals
from keras_syncbn._layer import layer_search


@contextlib.contextmanager
def without_random_layers(model: Model) -> Iterator[None]:
    layers = list(filter(_is_random, layer_search.all_layers(model)))
    crops = [x for x in layers if _compat.KERAS_3 and isinstance(x, keras.layers.RandomCrop)]
    with (
        _subclassing.extended((layer for layer in layers if layer not in crops), _Inferring),
        _subclassing.extended(crops, _CroppingInOnePlace),
    ):
        yield


@contextlib.contextmanager
def with_moving_statistics(model: Model) -> Iterator[None]:
    """Within this, no normalization layer mixes rows. The model's functions are traced anew."""
    _compat.models.forget_traces(model)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_subclassing.extended(layer_search.normalizations(model), _Inferring))
        stack.enter_context(_compat.graphs.separate_traces("with moving statistics"))
        # Keras 2 would log that the carriers get no gradient.
        stack.callback(tf.get_logger().setLevel, tf.get_logger().level)
        tf.get_logger().setLevel("ERROR")
        yield


@contextlib.contextmanager
def in_float32(model: Model) -> Iterator[None]:
    """Within this, the layers with mixed precision compute in float32, in traces of their own."""
    with contextlib.ExitStack() as stack:
        for layer in layer_search.all_layers(model):
            if layer.compute_dtype != layer.variable_dtype:
                stack.callback(_compat.experiments.set_policy, layer, layer.dtype_policy)
                _compat.experiments.set_policy(layer, layer.variable_dtype)
        stack.enter_context(_compat.graphs.separate_traces("in float32"))
        stack.callback(_compat.models.forget_traces, model)
        _compat.models.forget_traces(model)
        yield


def is_users(layer: Layer) -> bool:
    """Whether the layer runs code of the user's."""
    return isinstance(layer, keras.layers.Lambda) or not _is_keras_own(layer)


def blends_rows(layer: Layer) -> bool:
    """Whether the layer is one of Keras's that augment each row with others."""
    names = {cls.__name__ for cls in type(layer).__mro__}
    return bool(names & {"CutMix", "MixUp", "Mosaic"}) and _is_random(layer)


def _is_keras_own(layer: Layer) -> bool:
    """Whether Keras has written the layer's `call`."""
    return type(layer).call.__module__.partition(".")[0] == keras.__name__


def _is_random(layer: Layer) -> bool:
    """A recurrent layer may apply the dropout of its cell itself."""
    parts = layer_search.all_layers(layer) if isinstance(layer, keras.layers.RNN) else [layer]
    return all(map(_is_keras_own, parts)) and any(
        map(_compat.experiments.draws_random_numbers, parts)
    )


class _Inferring(_compat.Mixin):
    """Runs a layer in inference mode, whatever its caller asks for."""

    @tf_internals.unconverted
    def call(self, *args: Nest, **kwargs: Nest) -> Nest:
        call = super().call
        bound = inspect.signature(call).bind(*args, **kwargs)
        if "training" in bound.signature.parameters:
            bound.arguments["training"] = False
        return _compat.models.as_keras_calls(call)(*bound.args, **bound.kwargs)


class _CroppingInOnePlace(_compat.Mixin):
    """Keras 3's `RandomCrop` does not crop in inference, so the later layers would not fit."""

    def get_random_transformation(
        self, data: Nest, training: bool = True, seed: Nest = None
    ) -> Nest:
        return 0, 0
