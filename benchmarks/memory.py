"""What `recompute=True` saves and costs. Tensors are counted by oneDNN's allocator."""

import functools
import importlib.util
import os
import subprocess
import sys

import keras
import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from benchmarks import networks, segmenters, timing

Norm = keras.layers.BatchNormalization
BATCH, CAP = 16, 700  # rows, and MB
NETWORKS = {
    name: functools.partial(
        getattr(keras.applications, name),
        weights=None,
        input_shape=(128, 128, 3),
        classes=10,
        classifier_activation=None,
    )
    for name in ("ResNet50", "MobileNetV2", "EfficientNetB0")
} | {"U-Net": functools.partial(segmenters.unet, Norm)}


def step_of(network, ours, batch=BATCH, jit=False):
    model, optimizer = network(), keras.optimizers.SGD()
    if ours:
        ksb.prepare(model, recompute=True)
        ksb.wrap_optimizer(optimizer)
    return networks.training_step(tf.distribute.get_strategy(), model, optimizer, batch, jit=jit)


def peak(step):
    return np.median([timing.peak_of(step) for _ in range(5)])


def recomputing(names=tuple(NETWORKS), jit=False):
    timing.header("network", "stock MB", "ours MB", "stock's peak / ours", "stock's time / ours")
    for name in names:
        steps = {ours: step_of(NETWORKS[name], ours, jit=jit) for ours in (False, True)}
        times = timing.interleave(steps, least=7, warm_up=1)
        stock, ours = map(peak, steps.values())
        timing.row(
            name,
            f"{stock:.0f}",
            f"{ours:.0f}",
            f"{stock / ours:.1f}",
            timing.spread(times[False] / times[True]),
        )


def under_xla():
    """A CPU's usual schedule ignores memory. A GPU's does not, and nor does the other one."""
    for flags in ("", "--xla_cpu_enable_concurrency_optimized_scheduler=false"):
        print(f"\nXLA_FLAGS={flags}", flush=True)
        program = "from benchmarks.memory import recomputing; recomputing(['U-Net'], jit=True)"
        subprocess.run(
            [sys.executable, "-c", program], env=os.environ | {"XLA_FLAGS": flags}, check=True
        )


def largest_batch(names=("MobileNetV2", "U-Net")):
    """Finds the largest batch whose step stays within the cap."""
    timing.header(f"rows within {CAP} MB", "stock", "ours")
    for name in names:
        timing.row(name, *(_largest(NETWORKS[name], ours) for ours in (False, True)))


def _largest(network, ours):
    model = ksb.prepare(network(), recompute=True) if ours else network()
    model.compile("sgd", "mse")
    shapes = model.input_shape, model.output_shape
    step = tf.function(model.train_step, input_signature=[tuple(map(tf.TensorSpec, shapes))])

    def peak_at(rows):
        batch = tuple(tf.ones((rows, *shape[1:])) for shape in shapes)
        step(batch)
        return timing.peak_of(lambda: step(batch))

    # The peak grows about in proportion, so each guess is scaled by how far it missed.
    rows = BATCH
    for _ in range(2):
        rows = int(rows * CAP / peak_at(rows))
    while peak_at(rows) > CAP:
        rows -= 1 + rows // 50
    return rows


def depth():
    timing.header(
        "blocks of 32 filters on 32 x 32", "stock MB", "ours MB", "trace and first step, s"
    )

    def chain(blocks):
        x = inputs = keras.Input((32, 32, 32))
        for _ in range(blocks):
            x = keras.layers.ReLU()(Norm()(keras.layers.Conv2D(32, 1, use_bias=False)(x)))
        return keras.Model(inputs, x)

    # This compiles the kernels that both depths share.
    step_of(functools.partial(chain, 3), True)()
    for blocks in (16, 160):
        stock, ours = (step_of(functools.partial(chain, blocks), ours) for ours in (False, True))
        first = timing.seconds(ours)
        stock()
        timing.row(blocks, f"{peak(stock):.0f}", f"{peak(ours):.0f}", f"{first:.1f}")


def pytorch():
    """The same ResNet-50 with `checkpoint_sequential`, beside PyTorch's own plain step."""
    if not importlib.util.find_spec("torch"):
        return print("PyTorch is not installed.")
    program = [sys.executable, "-m", "benchmarks.pytorch_checkpoints"]
    return subprocess.run(program, check=True)
