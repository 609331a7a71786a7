"""Sets up the virtual devices before anything starts TensorFlow."""

import gc
import itertools
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "agg")

import hypothesis
import pytest
import tensorflow as tf

from keras_syncbn._compat import keras

tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--ends", action="store_true", help="run each test's first and last case only")


def pytest_collection_modifyitems(config, items):
    if config.option.ends:
        tests = itertools.groupby(items, lambda item: item.function)
        ends = {case for _, (first, *rest) in tests for case in (first, *rest[-1:])}
        items[:] = [item for item in items if item in ends]


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::keras_syncbn._checks.SyncBNWarning")


@pytest.fixture(autouse=True)
def _seeded_float32():
    keras.utils.set_random_seed(0)
    # Graphs are millions of objects, and scanning those of earlier tests takes a fifth of the time.
    gc.freeze()
    yield
    keras.mixed_precision.set_global_policy("float32")
