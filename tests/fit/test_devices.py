"""What differs on GPUs, checked by tracing where it cannot be run."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute import mirrored_run, mirrored_strategy

import keras_syncbn as ksb
from benchmarks.collectives import Counter
from keras_syncbn import _compat
from keras_syncbn._compat import tf_internals
from keras_syncbn._kernels import dispatch
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras


def functions_of(traced):
    return traced.graph.as_graph_def().library.function


def compiles(layer):
    call = tf.function(lambda x: layer(x, training=True), autograph=False)
    traced = call.get_concrete_function(tf.TensorSpec((8192, 3)))
    return any(f.attr["_XlaMustCompile"].b for f in functions_of(traced))


def test_use_xla_switches_the_compiled_kernels_off_and_on():
    layer, optimizer = h.setup(0, (None, 3))
    data = h.pieces([(8192, 3)])
    ksb.use_xla(False)
    try:
        assert not compiles(layer)
        h.trainer(0, layer, optimizer, "eager")(data)
    finally:
        ksb.use_xla(True)
    assert compiles(layer)
    h.assert_statistics(layer, reference.moments(data))
    with pytest.raises(TypeError, match="`enabled`"):
        ksb.use_xla("no")


def test_nothing_is_compiled_while_functions_run_eagerly():
    x = tf.zeros((8192, 3))
    tf.config.run_functions_eagerly(True)
    try:
        assert dispatch.choose(x, 1) is dispatch.OPS
    finally:
        tf.config.run_functions_eagerly(False)
    assert dispatch.choose(x, 1) is dispatch.XLA_CPU


@pytest.mark.parametrize(
    ("device", "built_for_gpus", "expected"),
    [("CPU:0", True, "XLA_CPU"), ("GPU:0", True, "XLA_GPU"), ("GPU:0", False, "OPS")],
)
def test_the_kernel_follows_the_tensor(monkeypatch, device, built_for_gpus, expected):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    monkeypatch.setattr(tf.test, "is_built_with_gpu_support", lambda: built_for_gpus)
    with tf.Graph().as_default(), tf.device(device):
        assert dispatch.choose(tf.zeros((8192, 3)), 1) is getattr(dispatch, expected)


@h.keras_2_only
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_step_that_xla_compiles_for_each_gpu_traces(monkeypatch, wrapped):
    strategy = h.strategy(2)
    for module in (mirrored_run, mirrored_strategy):
        monkeypatch.setattr(module, "_is_gpu_device", lambda device: True)
    with strategy.scope():
        model = ksb.wrap_model(h.dense_model()) if wrapped else h.dense_model()
        inner = h.SGD(gradient_accumulation_steps=2)
        model.compile(keras.mixed_precision.LossScaleOptimizer(inner), "mse", jit_compile=True)
    h.build(2, model.optimizer, model.trainable_weights)
    data = tf.data.Dataset.from_tensors((tf.ones((4, 3)), tf.ones((4, 2))))
    batches = iter(strategy.experimental_distribute_dataset(data))
    function = model.make_train_function()
    traced = (function.traced_execution if wrapped else function.function).get_concrete_function(
        batches
    )
    compiled = [f for f in functions_of(traced) if f.attr["_XlaMustCompile"].b]
    kinds = {node.op for f in compiled for node in f.node_def}
    # Keras compiles the whole step, and a wrapped model only its calls.
    assert "MatMul" in kinds and ("CollectiveReduceV2" in kinds) != wrapped


def test_the_strategy_packs_the_gradients(monkeypatch):
    options = tf.distribute.experimental.CommunicationOptions(bytes_per_pack=1)
    monkeypatch.setattr(h.strategy(2).extended, "_communication_options", options)
    layer, optimizer = h.setup(2, (None, 3))
    with Counter().watch() as counter:
        h.trainer(2, layer, optimizer)(h.pieces([(4, 3)] * 2))
    assert counter.take(2) == 3  # for gamma, beta and the statistics


def test_int32_is_summed_in_a_type_that_gpus_accept():
    run = h.runner(2, ksb.all_reduce)
    values = [np.int32([1, 2]), np.int32([3, 4])]
    for total in run(values):
        assert total.dtype == tf.int32 and total.numpy().tolist() == [4, 6]
    operations = run.function.get_concrete_function(h.distribute(2, values)).graph.get_operations()
    assert {op.get_attr("T") for op in operations if op.type == "CollectiveReduceV2"} == {tf.int64}


def convolutions(blocks, **options):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = [keras.Input((6, 5, 4))]
    for _ in range(blocks):
        stack += [layers.Conv2D(4, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
    return ksb.convert(keras.Sequential(stack), **options)


def gradients_of(model, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(model(x, training=True)))
    return tape.gradient(loss, [w for w in model.trainable_weights if not ksb.is_statistic(w)])


@pytest.mark.parametrize("options", [{}, {"fuse": True, "virtual_batch_size": 2}])
def test_transposing_changes_no_result(monkeypatch, options):
    (x,) = map(tf.constant, h.pieces([(3, 6, 5, 4)]))
    expected = gradients_of(model := convolutions(2, **options), x)
    monkeypatch.setattr(dispatch, "comes_channels_first", lambda *_: True)
    h.assert_close(tf.function(gradients_of, autograph=False)(model, x), expected, 1e-4)


def test_op_determinism_switches_xla_off(monkeypatch):
    monkeypatch.setattr(tf_internals.config, "is_op_determinism_enabled", lambda: True)
    assert not compiles(h.built_layer((None, 3)))
    with h.scope(2):
        model = ksb.wrap_model(h.dense_model())
        model.compile("sgd", "mse", jit_compile=True)
    assert not _compat.models.wants_jit(model)
