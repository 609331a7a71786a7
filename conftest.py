"""Sets up the virtual devices before anything starts TensorFlow."""

import collections
import gc
import os
import random

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "agg")

import hypothesis
import pytest
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.data.ops import multi_device_iterator_ops
from tensorflow.python.util import tf_stack

from keras_syncbn._compat import keras
from keras_syncbn._kernels import dispatch
from keras_syncbn._layer import fusion

tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(100_000)
# Setting a seed would drop every eager kernel. Keras draws with stateless ops, which need no reset.
pywrap_tfe.TFE_ContextClearCaches = lambda _: None
tf.debugging.disable_traceback_filtering()
# TensorFlow notes the Python stack for every op that it traces, in a twentieth of the time.
tf_stack.extract_stack = lambda *_, stack=tf_stack.extract_stack(), **__: stack  # noqa: B008


def _without_autotuning(*arguments, make=multi_device_iterator_ops._create_device_dataset):
    """Dropping a replica's iterator can wait up to a minute for its sleeping autotuner."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return make(*arguments).with_options(options)


multi_device_iterator_ops._create_device_dataset = _without_autotuning


def pytest_addoption(parser):
    parser.addoption("--no-grappler", action="store_true", help="run graphs as they were traced")
    parser.addoption("--draws", default="0:24", help="the seeds of the random programs, as FROM:TO")
    parser.addoption("--verified-draws", default="0:2", help="the same, for `verify`'s verdicts")
    parser.addoption("--half", type=int, choices=(0, 1), help="run this half of each test's cases")


def pytest_collection_modifyitems(config, items):
    if config.option.half is None:
        return
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.path, item.originalname].append(item)
    kept = set()
    for place, each in enumerate(cases.values()):
        # In their own order, every other case would have the same value of some parameter.
        random.Random(0).shuffle(each)
        # A test with one case is always in the first half, and every other one is in the second.
        kept.update(each[config.option.half :: 2] or each[place % 2 :])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_configure(config):
    if config.option.no_grappler:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    config.addinivalue_line("filterwarnings", "error::keras_syncbn._warnings.SyncBNWarning")


@pytest.fixture(autouse=True)
def _seeded_float32():
    keras.utils.set_random_seed(0)
    # Graphs are millions of objects, so what earlier tests have left alive is not scanned again.
    gc.collect()
    gc.freeze()
    yield
    keras.mixed_precision.set_global_policy("float32")


@pytest.fixture(autouse=True)
def _room_for_kernels():
    """At the process's bound, a test would get plain ops because of the tests before it."""
    if len(dispatch._compiled) > 0.75 * dispatch.MOST_COMPILED:
        dispatch._compiled.clear()


@pytest.fixture
def fused(monkeypatch):
    """Lists the activations that are fused, as they are traced."""
    found, activate = [], fusion.activate

    def noting(inputs, activation):
        result = activate(inputs, activation)
        found.extend([activation] * (result is not None))
        return result

    monkeypatch.setattr(fusion, "activate", noting)
    return found
