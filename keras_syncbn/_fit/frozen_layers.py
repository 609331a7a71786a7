"""Keeps the layers that a running model trains the same, when `prepare` drops its traced step.

In Keras, a change of `trainable` takes effect at the next `compile`. That is how a discriminator
trains on while it is frozen inside its GAN. Keras 3 gets this only by keeping its old trace.
"""

import contextlib
import weakref

from keras_syncbn import _compat
from keras_syncbn._compat import Model
from keras_syncbn._layer import layer_search

# These have each layer's `trainable`, by the layer's identity. The first holds the flags with
# which a model's training function was made, and the second those of a function that was dropped.
_when_made: weakref.WeakKeyDictionary[Model, dict[int, bool]] = weakref.WeakKeyDictionary()
_kept: weakref.WeakKeyDictionary[Model, dict[int, bool]] = weakref.WeakKeyDictionary()


def note(model: Model) -> None:
    """Is called when a training function is made for a model, stock or not."""
    now = {id(layer): layer.trainable for layer in layer_search.all_layers(model)}
    _when_made[model] = _kept.get(model, now)


def keep(model: Model) -> None:
    """Is called before a model's training function is dropped."""
    if model.train_function is not None and model in _when_made and not model.run_eagerly:
        _kept[model] = _when_made[model]


def forget(model: Model) -> None:
    """Is called when a model is compiled or uncompiled."""
    _kept.pop(model, None)


def as_before(model: Model) -> contextlib.AbstractContextManager[None]:
    """Within this, the layers are trainable as they were for the function that was dropped."""
    flags = _kept.get(model, {})
    layers = layer_search.all_layers(model) if flags else []
    changed = [
        layer for layer in layers if flags.get(id(layer), layer.trainable) != layer.trainable
    ]
    return _compat.layers.with_trainable_flipped(changed)
