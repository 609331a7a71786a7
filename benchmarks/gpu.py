"""One layer on one GPU, forward and backward, alone and with a fused ReLU.

It stands beside the memory floor and PyTorch's fused op.

Where TensorFlow sees a GPU, `python -m benchmarks gpu` does it all. For a machine that has only
JAX and PyTorch, export the layer's kernels as StableHLO, and run those there:

    python -m benchmarks.gpu export DIRECTORY
    python -m benchmarks.gpu replay DIRECTORY
"""

import functools
import importlib.util
import itertools
import os
import sys
import time
from pathlib import Path

import numpy as np

SHAPE = (128, 56, 56, 256)
DTYPES = ("float32", "bfloat16")
VARIANTS = {"ours": False, "ours with ReLU, fused": True}
REPEATS = 20


def layer_step(dtype, fuse):
    """Returns the output and gradients as a function of (x, dy). With `fuse`, a ReLU follows."""
    import keras

    import keras_syncbn as ksb
    from benchmarks.layer import step_of

    policy = dtype if dtype == "float32" else f"mixed_{dtype}"
    stack = [keras.Input(SHAPE[1:], dtype=dtype), ksb.BatchNormReplica(dtype=policy)]
    stack += [keras.layers.ReLU(dtype=policy)] * fuse
    return step_of(ksb.convert(keras.Sequential(stack), fuse=fuse))


def torch_work(dtype):
    import torch

    x, dy = (
        torch.randn(SHAPE, device="cuda").to(getattr(torch, dtype)).movedim(-1, 1) for _ in "xy"
    )
    layer = torch.nn.BatchNorm2d(SHAPE[-1]).cuda()
    x.requires_grad_()
    return (
        lambda: torch.autograd.grad(layer(x), [x, layer.weight, layer.bias], dy),
        lambda _: torch.cuda.synchronize(),
    )


def report(dtype, works):
    """`works` maps names to (start, wait). "copy" makes two passes, and the floor is eight."""
    if importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available():
        works["PyTorch"] = torch_work(dtype)
    times = {name: [] for name in works}
    for _ in range(12):
        for name, (start, wait) in works.items():
            begin = time.perf_counter()
            for _ in range(REPEATS):
                result = start()
            wait(result)
            times[name].append((time.perf_counter() - begin) / REPEATS * 1e3)
    times = {name: np.array(values[2:]) for name, values in times.items()}
    floor = times["memory floor"] = 4 * times.pop("copy")
    for name, values in times.items():
        low, middle, high = np.percentile(values / floor, (25, 50, 75))
        ratio = f"{middle:.2f} ({low:.2f} to {high:.2f})"
        print(f"| {dtype} | {name} | {np.median(values):.3f} ms | {ratio} times the floor |")


def through_tensorflow():
    import tensorflow as tf

    if not tf.config.list_physical_devices("GPU"):
        print("TensorFlow sees no GPU. See benchmarks/gpu.py for the way through JAX.")
        return
    tf.config.experimental.set_memory_growth(tf.config.list_physical_devices("GPU")[0], True)
    for dtype in DTYPES:
        x, dy = (tf.cast(tf.random.normal(SHAPE), dtype) for _ in "xy")
        functions = {name: tf.function(layer_step(dtype, fuse)) for name, fuse in VARIANTS.items()}
        starts = {name: functools.partial(f, x, dy) for name, f in functions.items()}
        starts["copy"] = functools.partial(tf.function(tf.negative, jit_compile=True), x)
        report(
            dtype,
            {k: (v, lambda _: tf.test.experimental.sync_devices()) for k, v in starts.items()},
        )


def export(directory):
    """Writes each kernel that the layer launches on a GPU, as it launches them."""
    from unittest import mock

    import tensorflow as tf

    from keras_syncbn import _tracing
    from keras_syncbn._kernels import dispatch

    def as_stablehlo(kernel, signature):
        @tf.function(jit_compile=True, autograph=False)
        def launch(tensors):
            return _tracing.tensors_in(kernel(*_tracing.filled(signature, tensors)))

        zeros = [tf.zeros(spec.shape, spec.dtype) for spec in _tracing.tensors_in(signature)]
        return launch.experimental_get_compiler_ir(zeros)("stablehlo")

    directory.mkdir(parents=True, exist_ok=True)
    for dtype, fuse in itertools.product(DTYPES, VARIANTS.values()):
        launched = {}

        def record(kernel, *arguments, launched=launched):
            # A later launch replaces one of the same kernel that the fused step never runs.
            launched[kernel] = _tracing.signature_of((dispatch.XLA_GPU.method, *arguments))
            return dispatch.XLA_GPU(kernel, *arguments)

        with mock.patch.object(dispatch, "choose", lambda *_, record=record: record):
            tf.function(layer_step(dtype, fuse)).get_concrete_function(
                *[tf.TensorSpec(SHAPE, dtype)] * 2
            )
        for kernel, signature in launched.items():
            text = as_stablehlo(kernel, signature)
            (directory / f"{dtype}-{fuse}-{kernel.__name__}.mlir").write_text(text)
            print(dtype, "fused" if fuse else "alone", kernel.__name__)


def replay(directory):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    device = jax.devices()[0]
    print(device.device_kind)
    ones, zeros = jnp.ones(SHAPE[-1], "float32"), jnp.zeros(SHAPE[-1], "float32")

    def step(kernels, fuse, x, dy):
        if fuse:
            scaling, _ = kernels["forward"]([x, ones, zeros, zeros])
            (y,) = kernels["outputs"]([x, scaling, ones, zeros])
            return y, *kernels["backward"]([x, dy, scaling, ones, zeros, ones, scaling])
        y, scaling, _ = kernels["forward"]([x, ones, zeros, zeros])
        return y, *kernels["backward"]([x, dy, ones, scaling])

    for dtype in DTYPES:
        folded = (1, np.prod(SHAPE[:-1]), SHAPE[-1])
        x, dy = (
            (jax.random.normal(jax.random.key(seed), folded, "float32") + 3 * seed).astype(dtype)
            for seed in (1, 0)
        )
        starts = {"copy": functools.partial(jax.jit(jnp.negative), x)}
        for name, fuse in VARIANTS.items():
            kernels = {
                path.stem.split("-")[2]: device.client.compile_and_load(
                    path.read_text(), [device]
                ).execute
                for path in directory.glob(f"{dtype}-{fuse}-*.mlir")
            }
            starts[name] = functools.partial(step, kernels, fuse, x, dy)
            print(f"{dtype}, {name}: relative errors", _errors(x, dy, fuse, starts[name]()))
        report(dtype, {name: (start, jax.block_until_ready) for name, start in starts.items()})


def _errors(x, dy, relu, results):
    """Compares the first four channels of the output and the gradients with float64."""
    x, dy, *results = (
        np.asarray(v[..., :4].astype("float64")).squeeze() for v in (x, dy, *results)
    )
    std = np.sqrt(x.var(0) + 1e-3)
    unit = (x - x.mean(0)) / std
    kept = unit > 0 if relu else 1
    dy = dy * kept
    expected = {
        "y": unit * kept,
        "dx": (dy - dy.mean(0) - unit * (dy * unit).mean(0)) / std,
        "dgamma": (dy * unit).sum(0),
        "dbeta": dy.sum(0),
    }
    return {
        name: f"{np.abs(got - wanted).max() / np.abs(wanted).max():.1e}"
        for (name, wanted), got in zip(expected.items(), results)
    }


if __name__ == "__main__":
    {"export": export, "replay": replay}[sys.argv[1]](Path(sys.argv[2]))
