"""Interleaved timing, and how results are printed."""

import os
import resource
import time

import numpy as np
import tensorflow as tf


def cpu_strategy(replicas):
    """Call it before anything starts TensorFlow."""
    devices = [tf.config.LogicalDeviceConfiguration()] * replicas
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
    return tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(replicas)])


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleave(works, budget=1.5, least=9, warm_up=2):
    """Each work's times. They take turns in a shuffled order, so that drift hits all alike."""
    for work in [*works.values()] * warm_up:
        work()
    times, random = {name: [] for name in works}, np.random.default_rng(0)
    end = time.perf_counter() + budget
    while time.perf_counter() < end or min(map(len, times.values())) < least:
        for name in random.permutation(list(works)):
            times[name].append(seconds(works[name]))
    return {name: np.array(values) for name, values in times.items()}


def spread(values, digits=2):
    low, middle, high = np.percentile(values, (25, 50, 75))
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def ms(times):
    return f"{np.median(times) * 1e3:.2f}"


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def peak_of(work):
    """Returns the peak of a step's own tensors in MB, or 0 without oneDNN, which counts them."""
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "1":
        return 0
    tf.config.experimental.reset_memory_stats("CPU:0")
    work()
    memory = tf.config.experimental.get_memory_info("CPU:0")
    return (memory["peak"] - memory["current"]) / 2**20


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
