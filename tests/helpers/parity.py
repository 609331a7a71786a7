"""Compares worker processes under MultiWorkerMirroredStrategy with one process on the joined batch.

    python -m tests.helpers.parity --shape 8 16 32 32 --dtype float16 --layout first --workers 2

The network is a 1 x 1 convolution with 32 filters and no bias, the normalization, a sigmoid and a
sum, trained by SGD at learning rate 0.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._compat import keras
from tests.helpers import workers

FILTERS = 32


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple[int, ...] = (8, 16, 32, 32)  # batch, channels, height, width
    dtype: str = "float32"
    layout: str = "last"
    forward_only: bool = False
    synchronized: bool = True

    def batch(self):
        """Each row has another mean, so each worker has."""
        x = np.random.default_rng(0).normal(size=self.shape)
        x += np.linspace(-1, 1, len(x))[:, None, None, None]
        return (x if self.layout == "first" else np.moveaxis(x, 1, -1)).astype(self.dtype)

    def tolerance(self, expected):
        """1e-3, or in float16 two units in the last place of the tensor's largest value.

        float16 has 11 significant bits, so it stores an output of 4 only to 4e-3. The two sides
        may each round once, to different neighbours.
        """
        if self.dtype != "float16":
            return 1e-3
        return max(1e-3, 2 * 2.0**-10 * np.abs(expected).max())


def compute(case, strategy, x):
    """This process's tensors. The parameters' gradients are its share of their sum."""
    policy = "mixed_float16" if case.dtype == "float16" else case.dtype
    first = case.layout == "first"
    with strategy.scope():
        start = keras.initializers.GlorotUniform(seed=1)
        convolution = keras.layers.Conv2D(
            FILTERS, 1, use_bias=False, kernel_initializer=start, dtype="float64"
        )
        norm = ksb.BatchNormReplica(
            1 if first else -1, 0.5, synchronized=case.synchronized, dtype=policy
        )
        convolution.build((None, None, None, case.shape[1]))
        norm.build((None, FILTERS, None, None) if first else (None, None, None, FILTERS))
        optimizer = ksb.wrap_optimizer(keras.optimizers.SGD)(0.0)
    variables = convolution.trainable_weights + norm.trainable_weights

    def step(x):
        with tf.GradientTape() as tape:
            # Channels last and in float64: TensorFlow's CPU kernel has no other layout, and its
            # float32 kernel gradient alone differs by more than the bound between batch sizes.
            convolved = convolution(tf.transpose(x, (0, 2, 3, 1)) if first else x)
            convolved = tf.transpose(convolved, (0, 3, 1, 2)) if first else convolved
            convolved = tf.cast(convolved, case.dtype)
            normalized = norm(convolved, training=not case.forward_only)
            loss = tf.reduce_sum(tf.sigmoid(tf.cast(normalized, tf.float64)))
        results = {"convolution output": convolved, "normalization output": normalized}
        if case.forward_only:
            return {**results, "training output": norm(convolved, training=True)}
        of_input, *gradients = tape.gradient(loss, [convolved, *variables])
        optimizer.apply_gradients(zip(gradients, variables))
        names = ("kernel gradient", "gamma gradient", "beta gradient")
        return {**results, "input gradient": of_input, **dict(zip(names, gradients))}

    results = tf.function(lambda x: strategy.run(step, (x,)), autograph=False)(tf.constant(x))
    results |= {"moving mean": norm.moving_mean, "moving variance": norm.moving_variance}
    return {name: value.numpy().astype(np.float64) for name, value in results.items()}


def work(directory):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    for number, fields in enumerate(json.loads((directory / "cases.json").read_text())):
        stem = directory / f"case{number}-worker{workers.index()}"
        np.savez(f"{stem}-out.npz", **compute(Case(**fields), strategy, np.load(f"{stem}-in.npy")))


def compare(cases, count, directory, time_limit=300.0):
    """For each case, the largest error of each tensor and its tolerance."""
    (directory / "cases.json").write_text(json.dumps(list(map(dataclasses.asdict, cases))))
    for number, case in enumerate(cases):
        for worker, shard in enumerate(np.array_split(case.batch(), count)):
            np.save(directory / f"case{number}-worker{worker}-in.npy", shard)
    workers.launch(
        count, ["-m", "tests.helpers.parity", "--work", directory], directory, time_limit
    )
    reports = []
    for number, case in enumerate(cases):
        written = [np.load(directory / f"case{number}-worker{w}-out.npz") for w in range(count)]
        report = {}
        for name, expected in compute(case, tf.distribute.get_strategy(), case.batch()).items():
            parts = [file[name] for file in written]
            if name.startswith("moving"):
                actual = np.stack(parts)
            else:
                actual = (
                    sum(parts)
                    if name.startswith(("kernel", "gamma", "beta"))
                    else np.concatenate(parts)
                )
            report[name] = (np.abs(actual - expected).max(), case.tolerance(expected))
        reports.append(report)
    return reports


def misses(report):
    return [name for name, (error, tolerance) in report.items() if not error <= tolerance]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=4, default=Case.shape, metavar=tuple("NCHW"))
    parser.add_argument("--dtype", choices=("float16", "float32", "float64"), default="float32")
    parser.add_argument("--layout", choices=("first", "last"), default="last", help="of channels")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--forward-only", action="store_true")
    parser.add_argument("--unsynchronized", action="store_true", help="the control, which fails")
    parser.add_argument("--time-limit", type=float, default=300, help="in seconds")
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.work:
        return work(flags.work)
    case = Case(
        flags.shape, flags.dtype, flags.layout, flags.forward_only, not flags.unsynchronized
    )
    with tempfile.TemporaryDirectory() as directory:
        (report,) = compare([case], flags.workers, Path(directory), flags.time_limit)
    for name, (error, tolerance) in report.items():
        verdict = "MISSED" if name in misses(report) else "ok"
        print(f"{name:22} error {error:8.1e}  tolerance {tolerance:8.1e}  {verdict}")
    return bool(misses(report))


if __name__ == "__main__":
    sys.exit(main())
