"""Strategies, data and training steps for the tests."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.grappler import tf_optimizer

import keras_syncbn as ksb
from keras_syncbn._compat import keras

ROOT = Path(__file__).parents[2]
KERAS_3 = hasattr(keras, "ops")
keras_3_only = pytest.mark.skipif(not KERAS_3, reason="needs Keras 3")
keras_2_only = pytest.mark.skipif(KERAS_3, reason="needs Keras 2")
SGD = ksb.wrap_optimizer(keras.optimizers.SGD)
TOLERANCE = {"float32": 1e-5, "float64": 1e-10, "float16": 2e-3, "bfloat16": 2e-3}
POLICIES = ("float32", "float64", "mixed_float16", "mixed_bfloat16")


@functools.cache
def strategy(replicas):
    """A MirroredStrategy on that many virtual CPUs, or no strategy for 0."""
    if not replicas:
        return tf.distribute.get_strategy()
    # TensorFlow numbers every strategy's collective groups from the same start.
    tf.distribute.MirroredStrategy._collective_key_base = 100 * replicas
    return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(replicas)])


def scope(replicas):
    return strategy(replicas).scope() if replicas else tf.name_scope("")


def pieces(shapes, dtype="float32", mean=0.0, seed=0):
    """An array for each shape, each with another mean and spread."""
    random = np.random.default_rng(seed)
    dtype = tf.as_dtype(dtype).as_numpy_dtype
    return [
        (random.normal(size=shape) * (1 + i % 3 / 2) + mean + 1 + 1.5 * i).astype(dtype)
        for i, shape in enumerate(shapes)
    ]


def distribute(replicas, values):
    """Gives replica i the structure `values[i]`."""
    return strategy(replicas).experimental_distribute_values_from_function(
        lambda context: tf.nest.map_structure(tf.constant, values[context.replica_id_in_sync_group])
    )


def runner(replicas, step, mode="graph"):
    """Runs `step` on a list with a value per replica, and returns such a list."""
    replica_step = tf.function(step, jit_compile=True) if mode == "xla" else step

    def on_all(values):
        return strategy(replicas).run(replica_step, (values,))

    if mode == "graph":
        on_all = tf.function(on_all, reduce_retracing=True, autograph=False)

    def run(values):
        return strategy(replicas).experimental_local_results(on_all(distribute(replicas, values)))

    run.function = on_all
    return run


def scaled_gradients(optimizer, tape, loss, variables):
    """The gradients as each Keras wants them from a custom loop with or without a loss scaler."""
    with tape:
        if KERAS_3:
            loss = optimizer.scale_loss(loss)
        elif hasattr(optimizer, "get_scaled_loss"):
            loss = optimizer.get_scaled_loss(loss)
    gradients = tape.gradient(loss, variables)
    return getattr(optimizer, "get_unscaled_gradients", list)(gradients)


def build(replicas, optimizer, variables):
    with scope(replicas):
        if not hasattr(optimizer, "build"):  # It is one of Keras 2's legacy optimizers.
            getattr(optimizer, "inner_optimizer", optimizer)._create_all_weights(variables)
        elif not getattr(optimizer, "built", False):
            optimizer.build(variables)


def trainer(replicas, model, optimizer, mode="graph", loss=None, edit=None, lazily=False):
    """A `runner` of a custom training step on `x`, or on `(x, mask)`.

    The optimizer is built first, unless `lazily`, as a step that makes variables is traced twice.
    """
    if mode != "eager" and not lazily:
        build(replicas, optimizer, model.trainable_weights)

    def default_loss(data):
        x, mask = data if isinstance(data, tuple) else (data, None)
        y = model(x, training=True, **({} if mask is None else {"mask": mask}))
        return tf.reduce_sum(tf.sin(tf.cast(y, tf.float32))) / 64

    def step(data):
        with tf.GradientTape() as tape:
            value = (loss or default_loss)(data)
        variables = model.trainable_weights
        pairs = list(zip(scaled_gradients(optimizer, tape, value, variables), variables))
        optimizer.apply_gradients(edit(pairs) if edit else pairs)

    return runner(replicas, step, mode)


def built_layer(shape, cls=ksb.BatchNormReplica, **options):
    layer = cls(**{"momentum": 0.0, **options})
    layer.build(tuple(shape))
    return layer


def setup(replicas, shape, optimizer=None, **options):
    """A built layer with momentum 0, and an optimizer that leaves its weights alone."""
    with scope(replicas):
        return built_layer(shape, **options), SGD(0.0, **(optimizer or {}))


def dense_model(cls=ksb.BatchNormReplica, **options):
    """Normalization first, so that NumPy knows its input. The same weights each time."""
    seeded = functools.partial(keras.initializers.GlorotUniform)
    return keras.Sequential(
        [
            keras.Input((3,)),
            cls(**{"momentum": 0.5, **options}),
            keras.layers.Dense(4, "tanh", kernel_initializer=seeded(1)),
            keras.layers.Dense(2, kernel_initializer=seeded(2)),
        ]
    )


def copies(variable):
    """Each replica's copy of a variable."""
    raw = variable.value if KERAS_3 else variable
    return [copy.numpy() for copy in getattr(raw, "values", [raw])]


def assert_statistics(layer, expected, tolerance=1e-5):
    for variable, value in zip((layer.moving_mean, layer.moving_variance), expected):
        first, *others = copies(variable)
        np.testing.assert_allclose(first, np.broadcast_to(value, first.shape), rtol=tolerance)
        for other in others:
            np.testing.assert_array_equal(other, first)


def assert_close(actual, expected, tolerance=1e-5):
    """Compares lists of arrays, each relative to its largest magnitude if that is over 1."""
    assert len(actual) == len(expected)
    for a, e in zip(actual, expected):
        a, e = (np.asarray(v).astype(np.float64) for v in (a, e))
        bound = tolerance * np.abs(e).max(initial=1)
        np.testing.assert_allclose(a, e, rtol=0, atol=bound, equal_nan=False)


def after_grappler(traced, cluster=None):
    """The graph of a concrete function as TensorFlow would run it."""
    graph = tf.compat.v1.train.export_meta_graph(
        graph_def=traced.graph.as_graph_def(), graph=traced.graph
    )
    graph.collection_def["train_op"].node_list.value.extend(t.name for t in traced.outputs)
    return tf_optimizer.OptimizeGraph(tf.compat.v1.ConfigProto(), graph, cluster=cluster)


def run_python(*arguments, cwd=ROOT, **environment):
    """What a new process prints. It must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout
