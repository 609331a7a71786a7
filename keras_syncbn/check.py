"""Trains a few steps in each mode on this machine's devices, and compares them with float64.

Run it before a long job. It exits with 1 if a mode gives wrong results or fails to run.
"""

import argparse
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._commands import devices
from keras_syncbn._commands.float64_training import (
    EPSILON,
    LEARNING_RATE,
    MOMENTUM,
    TANH_LAYERS,
    Reference,
)
from keras_syncbn._compat import Config, keras

_TOLERANCE = 1e-4
_UPDATES = 12
# Each replica gets this shape in each step, which is large enough for the compiled kernels.
_SHARD = (16, 16, 16, 32)


class Mode(NamedTuple):
    name: str
    options: Config | None  # what `convert` gets, or None for the stock layer
    steps: int = 1
    jit: bool = False
    loss: Any = "mse"
    in_pieces: bool = False  # whether its `steps` are the pieces of one batch
    teaches: bool = False  # whether the model is only called, and takes no gradient


def _own_loss(targets: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
    """A wrapped model cannot know that this treats each row alone, so it gets all rows."""
    return tf.reduce_mean(tf.square(targets - outputs))


STOCK = Mode("stock layer", None)
MODES = (
    Mode("default", {}),
    Mode("synchronized=True", {"synchronized": True}),
    Mode("accumulated=True", {"accumulated": True}, steps=2),
    Mode('updates="call"', {"updates": "call"}),
    Mode("prepare", {"fuse": True, "momentum_warmup": True, "trainable_statistics": False}),
    Mode("recompute=True", {"fuse": True, "recompute": True}),
    Mode("a gathered loss", {}, loss=_own_loss),
    Mode("micro_batch_size", {"accumulated": True}, steps=2, in_pieces=True),
    Mode("a loss in two passes", {}, steps=2, loss=_own_loss, in_pieces=True),
    Mode("a teacher", {}, teaches=True),
    Mode("jit_compile=True", {}, jit=True),
)


class Result(NamedTuple):
    statistics_error: float
    weights_error: float
    seconds: float  # of one step

    def agrees(self) -> bool:
        return self.statistics_error <= _TOLERANCE and self.weights_error <= _TOLERANCE


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m keras_syncbn.check", description=__doc__)
    parser.add_argument(
        "--replicas",
        type=int,
        default=len(tf.config.list_physical_devices("GPU")) or 2,
        help="default: all GPUs, or 2 virtual CPUs if there are none",
    )
    replicas = parser.parse_args(arguments).replicas
    if replicas < 1:
        parser.error("--replicas must be positive")
    # TensorFloat-32 keeps only three digits of a convolution, which would hide a fault.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    return report(devices.make_strategy(replicas), MODES)


def report(strategy: tf.distribute.Strategy, modes: Sequence[Mode]) -> int:
    """Prints the table, and returns the exit status."""
    names = (name.rpartition("device:")[2] for name in strategy.extended.worker_devices)
    print(f"keras_syncbn {ksb.__version__}, TensorFlow {tf.__version__}, on {', '.join(names)}\n")
    print(f"{'':22}{'statistics':>12}{'weights':>10}{'ms/step':>10}{'stock/this':>12}")
    stock, failed = train(strategy, STOCK), []
    _print_row(STOCK, stock, stock, "")
    for mode in modes:
        try:
            result = train(strategy, mode)
        except Exception:
            # The other modes may still be of use on this machine.
            traceback.print_exc()
            print(f"{mode.name:22}  FAILED with the error above")
            failed.append(mode.name)
            continue
        _print_row(mode, result, stock, "ok" if result.agrees() else "MISMATCH")
        failed += [] if result.agrees() else [mode.name]
    print(
        f"\nThe first two columns are errors against float64. Ours may be {_TOLERANCE:g} at most."
    )
    print(f"Do not use here: {', '.join(failed)}." if failed else "All modes agree.")
    return int(bool(failed))


def _print_row(mode: Mode, result: Result, stock: Result, verdict: str) -> None:
    errors = f"{result.statistics_error:12.1e}{result.weights_error:10.1e}"
    times = f"{result.seconds * 1e3:10.1f}{stock.seconds / result.seconds:12.2f}"
    print(f"{mode.name:22}{errors}{times}  {verdict}", flush=True)


def train(strategy: tf.distribute.Strategy, mode: Mode) -> Result:
    replicas = strategy.num_replicas_in_sync
    with strategy.scope():
        model = _network(mode)
    convolution, norm, *_ = model.layers
    remembers = getattr(norm, "accumulated", False)
    groups = 1 if norm.synchronized else replicas
    groups, steps = (groups, mode.steps) if remembers else (groups * mode.steps, 1)
    reference = Reference(
        convolution.get_weights()[0], groups, steps, getattr(norm, "momentum_warmup", False)
    )

    # Every shard has a mean of its own, so that a wrong merge shows.
    random, shards = np.random.default_rng(0), _UPDATES * mode.steps * replicas
    images = random.standard_normal((shards, *_SHARD), np.float32)
    images += random.standard_normal((shards, 1, 1, 1, _SHARD[-1]), np.float32)
    images = images.reshape(-1, *_SHARD[1:])
    targets, timer = np.sin(images), _StepTimer()
    order, size = np.arange(len(images)), replicas * _SHARD[0]
    if mode.in_pieces:  # A replica's pieces follow each other in the batch.
        order = order.reshape(_UPDATES, mode.steps, replicas, -1).swapaxes(1, 2).ravel()
        size *= mode.steps
    model.fit(images[order], targets[order], size, verbose=0, shuffle=False, callbacks=[timer])

    for batch in zip(np.split(images, _UPDATES), np.split(targets, _UPDATES)):
        reference.update(*batch, learns=not mode.teaches)
    weights = (convolution.kernel, norm.gamma, norm.beta)
    errors = [np.abs(w.numpy() - true).max() for w, true in zip(weights, reference.weights)]
    # NumPy's `max` keeps a NaN, and Python's may drop it.
    statistics_error = np.max(reference.statistics.errors(norm))
    seconds = float(np.median(timer.seconds)) / (mode.steps if mode.in_pieces else 1)
    return Result(statistics_error, np.max(errors), seconds)


class _StepTimer(keras.callbacks.Callback):
    def on_train_begin(self, logs: Config | None = None) -> None:
        self.seconds: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Config | None = None) -> None:
        self._start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Config) -> None:
        float(logs["loss"])  # This waits for the devices.
        self.seconds.append(time.perf_counter() - self._start)


class Teacher(keras.Sequential):
    """Is called in training mode, but no optimizer takes its gradients."""

    def train_step(self, data: tuple[tf.Tensor, tf.Tensor]) -> Config:
        with tf.GradientTape():
            return {"loss": tf.reduce_mean(self(data[0], training=True))}


def _network(mode: Mode) -> keras.Model:
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = (Teacher if mode.teaches else keras.Sequential)(
        [
            keras.Input(_SHARD[1:]),
            layers.Conv2D(_SHARD[-1], 1, use_bias=False),
            layers.BatchNormalization(momentum=MOMENTUM, epsilon=EPSILON),
            layers.Activation("swish"),
            *(layers.Activation("tanh") for _ in range(TANH_LAYERS)),
        ]
    )
    if mode.options is not None:
        ksb.convert(model, **mode.options)
    SGD = ksb.wrap_optimizer(keras.optimizers.SGD)
    steps, size = (1, _SHARD[0]) if mode.in_pieces else (mode.steps, None)
    optimizer = SGD(LEARNING_RATE, gradient_accumulation_steps=steps)
    ksb.wrap_model(model, micro_batch_size=size).compile(optimizer, mode.loss, jit_compile=mode.jit)
    return model


if __name__ == "__main__":
    sys.exit(main())
