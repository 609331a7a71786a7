"""Lets `.weights.h5` files go both ways between a stock model and its converted twin.

Keras files a layer's weights under its class's name, and only the model sees the whole file. So
the model gives each normalization layer's entry the other class's name too, as a hard link.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import h5py
import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import keras
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._models import layer_search

_STOCK, _OURS = "batch_normalization", "batch_norm_replica"


def attach(model: Any) -> None:
    """Replaces two methods on the instance, so that its class and its config stay as they are."""
    vars(model)["save_weights"] = functools.partial(_save_weights, model)
    vars(model)["load_weights"] = functools.partial(_load_weights, model)


def detach(model: Any) -> None:
    for name in ("save_weights", "load_weights"):
        vars(model).pop(name, None)


def _save_weights(model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    result = type(model).save_weights(model, filepath, *args, **kwargs)
    if _has_stock_twin(model, filepath):
        with _local_copy(filepath) as copy:
            _link(copy, _OURS, _STOCK)
            # The file is replaced in one move, so that a crash cannot leave half of it.
            tf.io.gfile.copy(copy, beside := f"{os.fspath(filepath)}.partial", overwrite=True)
            tf.io.gfile.rename(beside, os.fspath(filepath), overwrite=True)
    return result


def _load_weights(model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    if not _has_stock_twin(model, filepath) or not tf.io.gfile.exists(os.fspath(filepath)):
        return type(model).load_weights(model, filepath, *args, **kwargs)
    with _local_copy(filepath) as copy:
        _link(copy, _STOCK, _OURS)
        return type(model).load_weights(model, copy, *args, **kwargs)


def _has_stock_twin(model: Any, filepath: Any) -> bool:
    """Keras numbers each class's layers apart, so the names fit only where the two do not mix."""
    kinds = [
        set(map(type, _compat.layers.sublayers(container, recursive=False)))
        for container in layer_search.all_layers(model)
    ]
    holding = [found for found in kinds if BatchNormReplica in found]
    mixed = any(keras.layers.BatchNormalization in found for found in holding)
    return str(filepath).endswith(".weights.h5") and bool(holding) and not mixed


@contextlib.contextmanager
def _local_copy(filepath: Any) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory:
        copy = os.path.join(directory, "copy.weights.h5")
        tf.io.gfile.copy(os.fspath(filepath), copy)
        yield copy


def _link(path: str, present: str, wanted: str) -> None:
    """Gives the entries `present`, `present_1` and so on the names `wanted`, `wanted_1` too."""
    with h5py.File(path, "r+") as file:
        names: list[str] = []
        file.visit(names.append)
        for name in names:
            parent, _, leaf = name.rpartition("/")
            number = leaf.removeprefix(present)
            is_layer = leaf.startswith(present) and (not number or number[1:].isdigit())
            if is_layer and f"{parent}/{wanted}{number}" not in file:
                file[f"{parent}/{wanted}{number}"] = file[name]
