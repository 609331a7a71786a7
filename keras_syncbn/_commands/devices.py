"""The devices on which a command runs."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import tensorflow as tf


def make_strategy(replicas: int) -> tf.distribute.Strategy:
    """Uses GPUs if there are enough, and else virtual CPUs. TensorFlow must not have started."""
    tf.get_logger().setLevel("ERROR")
    on_gpus = len(tf.config.list_physical_devices("GPU")) >= replicas
    if not on_gpus:
        (cpu,) = tf.config.list_physical_devices("CPU")
        devices = [tf.config.LogicalDeviceConfiguration()] * replicas
        tf.config.set_logical_device_configuration(cpu, devices)
        tf.config.set_visible_devices([], "GPU")
    kind = "GPU" if on_gpus else "CPU"
    return tf.distribute.MirroredStrategy([f"{kind}:{index}" for index in range(replicas)])


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Holds back TensorFlow's log, which no setting silences whole, unless something fails."""
    terminal = os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        try:
            yield
        except Exception:
            log.seek(0)
            os.write(terminal, log.read())
            raise
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)
