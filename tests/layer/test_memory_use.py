"""Models are freed, and traces are bounded."""

import functools
import gc
import re
import weakref

import pytest
import tensorflow as tf
from tensorflow.python.framework import ops

import keras_syncbn as ksb
from keras_syncbn import _tracing
from keras_syncbn._kernels import dispatch
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras


@pytest.mark.parametrize("replicas", [0, 2])
def test_a_trained_model_is_freed(replicas):
    def train():
        with h.scope(replicas):
            model = ksb.wrap_model(h.dense_model(accumulated=True))
            model.compile(h.SGD(gradient_accumulation_steps=2), "mse")
        (x,) = h.pieces([(8, 3)])
        model.fit(x, x[:, :2], 4, verbose=0)
        variables = [v.value if h.KERAS_3 else v for v in model.weights]
        return [weakref.ref(part) for part in (model, model.optimizer, *variables)]

    def registered():
        gradients = map(ops.gradient_registry.lookup, list(ops.gradient_registry.list()))
        return sum(type(gradient) in weakref.ProxyTypes for gradient in gradients)

    before = registered()
    alive = train()
    keras.backend.clear_session()
    gc.collect()
    gc.collect()
    assert [part() for part in alive] == [None] * len(alive)
    assert registered() <= before


def test_only_so_many_kernels_are_compiled(monkeypatch):
    monkeypatch.setattr(dispatch, "_compiled", {})
    monkeypatch.setattr(dispatch, "MOST_COMPILED", 1)
    layer, optimizer = h.setup(0, (None, 3))
    for x in h.pieces([(8192, 3), (16384, 3)]):
        h.trainer(0, layer, optimizer, "eager")([x])
        h.assert_statistics(layer, reference.moments([x]))
    assert len(dispatch._compiled) == 1


def test_only_so_many_plain_traces_are_kept(monkeypatch):
    # The shared cache stays as it is, for the tests that follow.
    assert _tracing.plain_trace.cache_parameters()["maxsize"] == _tracing.MOST_PLAIN
    monkeypatch.setattr(_tracing, "plain_trace", functools.lru_cache(4)(_tracing.trace))

    def double(x):
        graphs.append(weakref.ref(x.graph))
        return 2 * x

    graphs = []
    for size in range(7):
        _tracing.run_shared(double, tf.zeros(size))
    gc.collect()
    assert sum(graph() is not None for graph in graphs) == 4


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_compiled_forward_pass_writes_no_wide_copy_of_its_input(dtype):
    layer = h.built_layer((None, 3), dtype=f"mixed_{dtype}")
    forward = tf.function(lambda x: layer(x, training=True), jit_compile=True)
    program = forward.experimental_get_compiler_ir(tf.ones((8192, 3), dtype))("optimized_hlo")
    written = re.findall(r"= (\w+)\[(?:1,)?8192,3\]", program[program.index("ENTRY") :])
    assert written and "f32" not in written
