"""Lets `.weights.h5` files go both ways between a stock model and its converted twin.

Keras files a layer's weights under its class's name, and only the model sees the whole file. So
the model gives each normalization layer's entry the other class's name too, as a hard link.
"""

import contextlib
import functools
import inspect
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import h5py
import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import Model, keras
from keras_syncbn._layer import layer_search
from keras_syncbn._layer.layer import BatchNormReplica

_STOCK, _OURS = "batch_normalization", "batch_norm_replica"


def attach(model: Model) -> None:
    """Replaces two methods on the instance, so that its class and its config stay as they are."""
    vars(model)["save_weights"] = functools.partial(_save_weights, model)
    vars(model)["load_weights"] = functools.partial(_load_weights, model)


def detach(model: Model) -> None:
    for name in ("save_weights", "load_weights"):
        vars(model).pop(name, None)


def _save_weights(
    model: Model, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> object:
    result = type(model).save_weights(model, filepath, *args, **kwargs)
    given = inspect.signature(type(model).save_weights).bind(model, filepath, *args, **kwargs)
    sharded = given.arguments.get("max_shard_size") is not None
    if _has_stock_twin(model, filepath) and not sharded:
        with _local_copy(filepath) as copy:
            _link(copy, _OURS, _STOCK)
            _copy_contents(copy, os.fspath(filepath))
    return result


def _load_weights(
    model: Model, filepath: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> object:
    if not _has_stock_twin(model, filepath) or not tf.io.gfile.exists(os.fspath(filepath)):
        return type(model).load_weights(model, filepath, *args, **kwargs)
    with _local_copy(filepath) as copy:
        _link(copy, _STOCK, _OURS)
        return type(model).load_weights(model, copy, *args, **kwargs)


def _has_stock_twin(model: Model, filepath: str | os.PathLike[str]) -> bool:
    """Keras numbers each class's layers apart, so the names fit only where the two do not mix."""
    kinds = [
        set(map(type, _compat.layers.sublayers(container, recursive=False)))
        for container in layer_search.all_layers(model)
    ]
    holding = [found for found in kinds if BatchNormReplica in found]
    mixed = any(keras.layers.BatchNormalization in found for found in holding)
    return str(filepath).endswith(".weights.h5") and bool(holding) and not mixed


@contextlib.contextmanager
def _local_copy(filepath: str | os.PathLike[str]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory:
        copy = os.path.join(directory, "copy.weights.h5")
        _copy_contents(os.fspath(filepath), copy)
        yield copy


def _copy_contents(source: str, target: str) -> None:
    """Writes through a symbolic link, as Keras does, and carries no permissions over."""
    with tf.io.gfile.GFile(source, "rb") as read, tf.io.gfile.GFile(target, "wb") as written:
        shutil.copyfileobj(read, written)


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
