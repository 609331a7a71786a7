"""One layer, forward and backward, beside its peers."""

import functools
import importlib.util
import itertools

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import keras_syncbn as ksb
from benchmarks import timing

LARGE = (32, 56, 56, 64)
# shape, axis, policy, and what else is special
CASES = [
    (LARGE, -1, "float32", ""),
    (LARGE, -1, "mixed_bfloat16", ""),
    ((24, 20, 20, 96), -1, "float32", ""),
    ((4096, 256), -1, "float32", ""),
    ((4096, 256), -1, "float32", "unknown batch"),
    (LARGE, -1, "mixed_float16", ""),
    ((24, 20, 20, 96), -1, "float64", ""),
    ((32, 64, 28, 28), 1, "float32", ""),
    ((64, 200, 128), -1, "float32", ""),
    ((64, 200, 128), -1, "float32", "masked"),
    ((4, 16, 28, 28, 32), -1, "float32", ""),
    ((32, 64), -1, "float32", ""),
    ((8, 8, 8, 16), -1, "float32", ""),
    ((32, 28, 28, 64), -1, "float32", "unknown batch"),
    ((31, 28, 28, 64), -1, "float32", "unknown batch"),
    ((32, 28, 28, 64), -1, "float32", "whole step in XLA"),
    ((32, 28, 28, 64), -1, "float32", "eager"),
    ((32, 64), -1, "float32", "eager"),
    ((32, 28, 28, 64), -1, "float32", "inference"),
]


def step_of(layer, special="", mask=None):
    def step(x, dy):
        if special == "inference":
            return layer(x, training=False)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True, mask=mask)
        return y, tape.gradient(y, [x, *layer.trainable_weights], dy)

    return step


def keras_work(cls, shape, axis, policy, special):
    layer = cls(axis=axis, dtype=policy)
    layer.build(shape)
    x, dy = (tf.cast(tf.random.normal(shape), layer.compute_dtype) for _ in range(2))
    mask = tf.random.uniform(shape[:-1]) < 0.8 if special == "masked" else None
    step = step_of(layer, special, mask)
    if special != "eager":
        spec = tf.TensorSpec((None, *shape[1:]) if special == "unknown batch" else shape, x.dtype)
        step = tf.function(step, jit_compile="XLA" in special).get_concrete_function(spec, spec)
    return lambda: step(x, dy)


def torch_work(shape, axis, policy):
    import torch

    dtype = getattr(torch, policy.removeprefix("mixed_"))
    x, dy = (torch.randn(shape).to(dtype).movedim(axis, 1) for _ in range(2))
    layer = torch.nn.BatchNorm2d(x.shape[1], dtype=dtype if policy == "float64" else None)
    x.requires_grad_()
    return lambda: torch.autograd.grad(layer(x), [x, layer.weight, layer.bias], dy)


def one_layer():
    """No optimizer takes part, so our layer moves its statistics itself, as a teacher's does."""
    timing.header("input", "stock ms", "tf-keras ms", "PyTorch ms", "ours ms", "stock / ours")
    for case in CASES:
        shape, axis, policy, special = case
        works = {
            "stock": keras_work(keras.layers.BatchNormalization, *case),
            "ours": keras_work(ksb.BatchNormReplica, *case),
            "tf-keras": keras_work(tf_keras.layers.BatchNormalization, *case),
        }
        if len(shape) == 4 and not special and importlib.util.find_spec("torch"):
            works["torch"] = torch_work(shape, axis, policy)
        times = timing.interleave(works, least=15)
        name = ", ".join(
            filter(None, (f"{shape} {policy}", "channels first" * (axis == 1), special))
        )
        peers = (timing.ms(times[k]) if k in times else "" for k in ("stock", "tf-keras", "torch"))
        timing.row(
            name, *peers, timing.ms(times["ours"]), timing.spread(times["stock"] / times["ours"])
        )


def tiny_layers():
    """Whole steps of networks that have nothing but layers on (32, 64), with SGD."""
    timing.header("tiny layers in a step", "stock ms", "ours ms", "stock / ours")
    for depth, eagerly in itertools.product((1, 8), (False, True)):
        works = {ours: tiny_step(depth, ours, eagerly) for ours in (False, True)}
        times = timing.interleave(works, budget=3)
        name = f"{depth}, {'eager' if eagerly else 'traced'}"
        timing.row(name, *map(timing.ms, times.values()), timing.spread(times[False] / times[True]))


def tiny_step(depth, ours, eagerly):
    stack = [keras.layers.BatchNormalization() for _ in range(depth)]
    model, x = keras.Sequential([keras.Input((64,)), *stack]), tf.random.normal((32, 64))
    (ksb.prepare(model) if ours else model).compile("sgd", "mse")
    model.train_on_batch(x, x)
    step = functools.partial(model.train_step, (x, x))
    return step if eagerly else tf.function(step, autograph=False).get_concrete_function()


def changing_sizes():
    """Every step has a size that no step had before."""
    timing.header("new size each step", "stock / ours, total", "median", "growth MB")
    for name, spec, shapes in (
        (
            "height and width",
            (2, None, None, 64),
            ((2, 40 + i % 47, 40 + i % 53, 64) for i in itertools.count()),
        ),
        ("rows", (None, 256), ((2000 + i, 256) for i in itertools.count())),
    ):
        steps = {}
        for key, cls in (
            ("stock", keras.layers.BatchNormalization),
            ("ours", ksb.BatchNormReplica),
        ):
            layer = cls()
            layer.build(spec)
            steps[key] = tf.function(step_of(layer)).get_concrete_function(
                *[tf.TensorSpec(spec)] * 2
            )
        times, peaks = {key: [] for key in steps}, []
        for shape in itertools.islice(shapes, 400):
            x = tf.random.normal(shape)
            for key, step in steps.items():
                times[key].append(timing.seconds(lambda step=step, x=x: step(x, x)))
            peaks.append(timing.peak_megabytes())
        # The total counts every compilation. The growth is over the second half.
        stock, ours = map(np.array, times.values())
        total, growth = stock.sum() / ours.sum(), peaks[-1] - peaks[200]
        timing.row(name, f"{total:.2f}", timing.spread(stock / ours), f"{growth:.0f}")
