"""One layer on one GPU, forward and backward, against the memory floor and PyTorch's fused op.

Where TensorFlow sees a GPU, `python -m benchmarks gpu` does it all. For a machine that has only
JAX and PyTorch, export the layer's kernels as StableHLO, and run those there:

    python -m benchmarks.gpu export DIRECTORY
    python -m benchmarks.gpu replay DIRECTORY
"""

import importlib.util
import os
import sys
import time
from pathlib import Path

import numpy as np

SHAPE = (128, 56, 56, 256)
DTYPES = ("float32", "bfloat16")
REPEATS = 20


def layer_step(dtype):
    """Output and gradients as a function of (x, dy)."""
    import keras_syncbn as ksb
    from benchmarks.layer import step_of

    layer = ksb.BatchNormReplica(dtype=dtype if dtype == "float32" else f"mixed_{dtype}")
    layer.build(SHAPE)
    return step_of(layer)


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
        step, copy = tf.function(layer_step(dtype)), tf.function(tf.negative, jit_compile=True)
        starts = {"ours": lambda f=step, x=x, dy=dy: f(x, dy), "copy": lambda f=copy, x=x: f(x)}
        report(
            dtype,
            {k: (v, lambda _: tf.test.experimental.sync_devices()) for k, v in starts.items()},
        )


def export(directory):
    """Writes each kernel that the layer launches on a GPU, as it launches them."""
    from unittest import mock

    import tensorflow as tf

    from keras_syncbn._layer import dispatch

    directory.mkdir(parents=True, exist_ok=True)
    for dtype in DTYPES:

        def record(kernel, *arguments, dtype=dtype):
            @tf.function(jit_compile=True, autograph=False)
            def launch(arguments):
                return kernel(dispatch.XLA_GPU.engine, *arguments)

            text = launch.experimental_get_compiler_ir(arguments)(stage="stablehlo")
            (directory / f"{dtype}-{kernel.__name__}.mlir").write_text(text)
            print(dtype, kernel.__name__)
            return launch(arguments)

        x = tf.zeros(SHAPE, dtype)
        with mock.patch.object(dispatch, "choose", lambda *_, record=record: record):
            layer_step(dtype)(x, x)


def replay(directory):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    device = jax.devices()[0]
    print(device.device_kind)
    for dtype in DTYPES:
        kernels = {
            path.stem.split("-")[1]: device.client.compile_and_load(
                path.read_text(), [device]
            ).execute
            for path in directory.glob(f"{dtype}-*.mlir")
        }
        folded = (1, np.prod(SHAPE[:-1]), SHAPE[-1])
        x, dy = (
            (jax.random.normal(jax.random.key(seed), folded, "float32") + 3 * seed).astype(dtype)
            for seed in (1, 0)
        )
        ones, zeros = jnp.ones(SHAPE[-1], "float32"), jnp.zeros(SHAPE[-1], "float32")

        def step(k=kernels, x=x, dy=dy, ones=ones, zeros=zeros):
            y, scaling, encoded = k["forward"]([x, ones, zeros, zeros])
            dx, of_gamma, _ = k["backward"]([x, dy, ones, scaling])
            return y, dx, of_gamma, encoded

        wide, up = (np.asarray(v[0, :, :4].astype("float64")) for v in (x, dy))
        std = np.sqrt(wide.var(0) + 1e-3)
        unit = (wide - wide.mean(0)) / std
        expected = {
            "y": unit,
            "dx": (up - up.mean(0) - unit * (up * unit).mean(0)) / std,
            "dgamma": (up * unit).sum(0),
            "variance": wide.var(0) * len(wide),
        }
        for (name, wanted), got in zip(expected.items(), step()):
            # The squared deviations are the last row of the pseudo-gradients.
            part = got[0, :, :4] if got.ndim == 3 else got.reshape(-1, SHAPE[-1])[-1, :4]
            got = np.asarray(part.astype("float64"))
            error = np.abs(got - wanted).max() / np.abs(wanted).max()
            print(f"{dtype} {name}: relative error {error:.1e}")
        copy = jax.jit(jnp.negative)
        starts = {"ours": step, "copy": lambda f=copy, x=x: f(x)}
        report(dtype, {name: (start, jax.block_until_ready) for name, start in starts.items()})


if __name__ == "__main__":
    {"export": export, "replay": replay}[sys.argv[1]](Path(sys.argv[2]))
