"""What the demo and the check share: their devices, their timing and their true statistics."""

import argparse
import dataclasses
import time
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn._compat import keras


def add_replicas_flag(parser: argparse.ArgumentParser, fewest_gpus: int) -> None:
    gpus = len(tf.config.list_physical_devices("GPU"))
    parser.add_argument(
        "--replicas",
        type=int,
        default=gpus if gpus >= fewest_gpus else 2,
        help=f"default: all GPUs if there are at least {fewest_gpus}, else 2 virtual CPUs",
    )


def make_strategy(replicas: int, fewest_gpus: int) -> tf.distribute.Strategy:
    """Uses GPUs if there are enough, and else virtual CPUs. TensorFlow must not have started."""
    tf.get_logger().setLevel("ERROR")
    on_gpus = len(tf.config.list_physical_devices("GPU")) >= max(replicas, fewest_gpus)
    if not on_gpus:
        (cpu,) = tf.config.list_physical_devices("CPU")
        devices = [tf.config.LogicalDeviceConfiguration()] * replicas
        tf.config.set_logical_device_configuration(cpu, devices)
        tf.config.set_visible_devices([], "GPU")
    kind = "GPU" if on_gpus else "CPU"
    return tf.distribute.MirroredStrategy([f"{kind}:{index}" for index in range(replicas)])


class UpdateTimer(keras.callbacks.Callback):
    """Times each update of `steps` micro-batches."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.seconds: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch % self.steps == 0:
            self._start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (batch + 1) % self.steps == 0:
            float(logs["loss"])  # This waits for the devices.
            self.seconds.append(time.perf_counter() - self._start)

    def median(self) -> float:
        return float(np.median(self.seconds))


@dataclasses.dataclass
class TrueStatistics:
    """A layer's moving statistics in float64, as whole batches give them."""

    momentum: float
    unbiased: bool = True
    mean: Any = 0.0
    variance: Any = 1.0

    def update(self, values: np.ndarray) -> None:
        """Takes one batch, with a column for each channel."""
        variance = values.var(0, ddof=int(self.unbiased))
        self.mean = self.momentum * self.mean + (1 - self.momentum) * values.mean(0)
        self.variance = self.momentum * self.variance + (1 - self.momentum) * variance

    def errors(self, layer: Any) -> tuple[float, float]:
        """Returns the mean's worst error, in standard deviations, and the variance's, relative."""
        mean = np.abs(layer.moving_mean.numpy() - self.mean) / np.sqrt(self.variance)
        return mean.max(), np.abs(layer.moving_variance.numpy() / self.variance - 1).max()
