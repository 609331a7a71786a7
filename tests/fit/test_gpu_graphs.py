"""The steps of `fit` trace for GPUs, have a kernel for every op, and seldom wait for the device."""

import contextlib

import pytest
import tensorflow as tf
from tensorflow.python.distribute import mirrored_run, mirrored_strategy
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

import keras_syncbn as ksb
from keras_syncbn import _collectives
from keras_syncbn._compat import tf_internals
from keras_syncbn._kernels import dispatch
from tests.helpers import harness as h
from tests.helpers import virtual_gpus
from tests.helpers.harness import keras

layers = keras.layers
ROWS = {
    "default": {},
    "synchronized": {"synchronized": True},
    "accumulated": {"accumulated": True},
    "call": {"updates": "call"},
    "recompute": {"recompute": True},
}


@pytest.fixture(autouse=True)
def _as_for_gpus(monkeypatch):
    for module in (mirrored_run, mirrored_strategy):
        monkeypatch.setattr(module, "_is_gpu_device", lambda device: True)
    monkeypatch.setattr(_collectives, "share_memory", lambda: False)
    monkeypatch.setattr(dispatch, "device_type", lambda _: "GPU")
    monkeypatch.setattr(tf.test, "is_built_with_gpu_support", lambda: True)


def network(blocks, points=False):
    """With `points`, it has layers that run as plain ops too."""
    x = inputs = keras.Input((6, 5, 4))
    for _ in range(blocks):
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(x)))
    x = layers.Flatten()(x) if points else x
    for _ in range(blocks * points):
        x = layers.ReLU()(layers.BatchNormalization()(layers.Dense(4)(x)))
    return keras.Model(inputs, x)


class Traced(Exception):
    pass


def step_of_fit(gpus, blocks, options, jit=False):
    strategy = virtual_gpus.strategy(gpus)
    with strategy.scope():
        model = ksb.prepare(network(blocks, points=True), **options)
        steps = 2 if "accumulated" in options else None
        model.compile(h.SGD(gradient_accumulation_steps=steps), "mse", jit_compile=jit)
        model.optimizer.build(model.trainable_weights)
    data = tf.data.Dataset.from_tensor_slices((tf.ones((7, 6, 5, 4)), tf.ones((7, 4)))).batch(4)
    batches = iter(strategy.experimental_distribute_dataset(data))

    def trace(_):
        raise Traced(model.train_function.traced_execution.get_concrete_function(batches))

    with pytest.raises(Traced) as stopped:
        model.fit(data, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_begin=trace)])
    return stopped.value.args[0]


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("row", ROWS)
def test_no_wait_grows_with_the_layers(row, gpus):
    (_, shallow), (without_kernel, deep) = (
        virtual_gpus.faults(virtual_gpus.optimized(step_of_fit(gpus, blocks, ROWS[row])))
        for blocks in (1, 2)
    )
    assert not without_kernel
    assert deep.total() <= shallow.total(), deep - shallow


class WithTeacher(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.teacher = layers.BatchNormalization()

    def call(self, x, training=None):
        return x + tf.stop_gradient(self.teacher(x, training=training))


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2])
def test_pieces_a_loss_in_two_passes_and_a_teacher_have_their_kernels(monkeypatch, gpus):
    with virtual_gpus.strategy(gpus).scope():
        model = keras.Sequential([network(1, points=True), WithTeacher()])
        ksb.prepare(model, micro_batch_size=2, accumulated=True)
        model.compile(h.SGD(), lambda y, p: tf.reduce_sum(y * p) / tf.reduce_sum(p**2))
    run, ran = ConcreteFunction._call_flat, {}

    def noting(function, *arguments, **named):
        ran.setdefault(function, tf.executing_eagerly())
        return run(function, *arguments, **named)

    monkeypatch.setattr(ConcreteFunction, "_call_flat", noting)
    model.fit(tf.ones((7, 6, 5, 4)), tf.ones((7, 4)), verbose=0)
    graphs = [virtual_gpus.optimized(f) for f, is_outermost in ran.items() if is_outermost]
    on_gpus = [graph for graph in graphs if any("GPU" in node.device for node in graph.node)]
    # These are the first pass, the loss, a piece and the update.
    assert len(on_gpus) >= 4 and not any(virtual_gpus.faults(graph)[0] for graph in on_gpus)


def test_a_wait_and_a_missing_kernel_are_seen():
    @tf.function(autograph=False)
    def step(x):
        with tf.device("CPU:1"):
            return tf.zeros(tf.shape(x, tf.int64) // 2), tf.strings.as_string(x)

    without_kernel, waits = virtual_gpus.faults(
        virtual_gpus.optimized(step.get_concrete_function(tf.TensorSpec([None])))
    )
    assert "AsString" in without_kernel and waits["FloorDiv", "Fill"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("row", ROWS)
def test_a_compiled_step_traces_for_one_gpu(row):
    library = step_of_fit(1, 1, ROWS[row], jit=True).graph.as_graph_def().library
    assert any(
        f.attr["_XlaMustCompile"].b and "Conv2D" in {n.op for n in f.node_def}
        for f in library.function
    )


@pytest.mark.parametrize("in_xla", [False, True])
@pytest.mark.parametrize("labels", [tf.int64, tf.uint8])
def test_a_gathered_loss_has_its_kernels(labels, in_xla):
    loss, strategy = ksb.WholeBatchLoss("sparse_categorical_crossentropy"), virtual_gpus.strategy(2)

    def step(y_true, y_pred):
        y_pred = tf.nn.softmax(y_pred)
        with tf.GradientTape() as tape:
            tape.watch(y_pred)
            value = loss(tf.identity(y_true), y_pred)
        return tape.gradient(value, y_pred)

    step = tf.function(step, jit_compile=True, autograph=False) if in_xla else step
    rows = 4 if in_xla else None
    traced = tf.function(
        lambda *given: strategy.run(step, given), autograph=False
    ).get_concrete_function(tf.TensorSpec([rows], labels), tf.TensorSpec((rows, 3)))
    if not in_xla:
        assert not virtual_gpus.faults(virtual_gpus.optimized(traced))[0]
        return
    # XLA needs the size of any padding while it compiles, which no collective may then feed.
    functions = traced.graph.as_graph_def().library.function
    kinds = [[node.op for node in f.node_def] for f in functions if f.attr["_XlaMustCompile"].b]
    assert kinds and all(each.count("CollectiveReduceV2") == 3 for each in kinds)
    assert all(map(tf_internals.xla_supports, {kind for each in kinds for kind in each}))


def test_the_check_of_a_weight_has_its_kernels():
    with virtual_gpus.strategy(1).scope():
        variable, optimizer = tf.Variable(1.0), h.SGD(gradient_accumulation_steps=2)
        optimizer.build([variable])

    def step(weight):
        virtual_gpus.strategy(1).run(
            lambda: optimizer.apply_gradients([(weight, variable)], weight=weight)
        )

    traced = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec(()))
    assert not virtual_gpus.faults(virtual_gpus.optimized(traced))[0]


@contextlib.contextmanager
def automatic_mixed_precision(enabled):
    tf.config.optimizer.set_experimental_options({"auto_mixed_precision": enabled})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"auto_mixed_precision": False})


def optimized_pass(model, batch, backward=True, mixed=False):
    weights = [weight for weight in model.trainable_weights if not ksb.is_statistic(weight)]

    def step(x):
        with tf.device("CPU:1"):
            with tf.GradientTape() if backward else contextlib.nullcontext() as tape:
                loss = tf.reduce_sum(tf.sin(model(x, training=True)))
            return tape.gradient(loss, weights) if backward else loss

    with automatic_mixed_precision(mixed):
        traced = tf.function(step, autograph=False).get_concrete_function(
            tf.TensorSpec((batch, 6, 5, 4))
        )
    return virtual_gpus.optimized(traced, mixed)


def transposes(graph):
    return sum(node.op == "Transpose" for node in graph.node)


@pytest.mark.slow
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("batch", "backward", "mixed"),
    [(8, True, False), (None, True, False), (None, False, False), (None, True, True)],
)
def test_six_blocks_have_two_transposes_at_most(fuse, batch, backward, mixed):
    count = transposes(optimized_pass(ksb.convert(network(6), fuse=fuse), batch, backward, mixed))
    assert count <= 2


def test_the_other_layout_would_have_many(monkeypatch):
    monkeypatch.setattr(dispatch, "comes_channels_first", lambda *_: False)
    assert transposes(optimized_pass(ksb.convert(network(6)), 8)) > 20


def test_automatic_mixed_precision_leaves_the_plain_kernels_alone():
    graph = optimized_pass(ksb.convert(network(1, points=True)), None, mixed=True)
    nodes = [
        *graph.node,
        *(node for function in graph.library.function for node in function.node_def),
    ]
    halves = {node.op for node in nodes if "T" in node.attr and node.attr["T"].type == tf.float16}
    assert "MatMul" in halves and not halves & {"Pack", "Unpack", "Mul", "Sub"}
