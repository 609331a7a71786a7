"""Times the steps of `fit` beside those of an earlier revision of the package.

    python -m benchmarks.against_revision REVISION

Each revision runs in a process of its own, and the two take turns. It needs a git checkout.
"""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from benchmarks import networks, timing
from keras_syncbn._compat import keras

ROOT = Path(__file__).parents[1]
layers = keras.layers


def tiny():
    stack = [layers.Dense(32), layers.BatchNormalization(), layers.ReLU(), layers.Dense(10)]
    return keras.Sequential([keras.Input((16,)), *stack])


resnet = functools.partial(networks.resnet, keras, layers.BatchNormalization, blocks=1)
# Each has its network, its number of replicas, the options of `prepare`, and `jit_compile`.
CASES = {
    "tiny": (tiny, 1, {}, False),
    "tiny, XLA": (tiny, 1, {}, True),
    "tiny, 2 replicas": (tiny, 2, {}, False),
    "tiny, 2 replicas, accumulated": (tiny, 2, {"accumulated": True}, False),
    "ResNet-8": (resnet, 1, {}, False),
    "ResNet-8, 2 replicas": (resnet, 2, {}, False),
}


def step_of_fit(strategy, network, options, jit):
    with strategy.scope():
        model = ksb.prepare(network(), **options)
        optimizer = ksb.wrap_optimizer(keras.optimizers.SGD(0.01))
        optimizer.gradient_accumulation_steps = 4 if options.get("accumulated") else None
        model.compile(optimizer, "mse", jit_compile=jit)
    batch = tf.random.normal((32, *model.input_shape[1:])), tf.zeros((32, 10))
    data = tf.data.Dataset.from_tensors(batch).repeat()
    model.fit(data, steps_per_epoch=3, verbose=0, shuffle=False)
    batches = iter(strategy.experimental_distribute_dataset(data))
    return functools.partial(model.train_function, batches)


def serve():
    """Answers each case's name on standard input with the time of its step."""
    strategies = {2: timing.cpu_strategy(2), 1: tf.distribute.get_strategy()}
    steps = {
        name: step_of_fit(strategies[replicas], network, options, jit)
        for name, (network, replicas, options, jit) in CASES.items()
    }
    for line in sys.stdin:
        times = timing.interleave({"step": steps[line.strip()]}, budget=0.05, least=2, warm_up=0)
        print(np.median(times["step"]), flush=True)


def ask(process, name):
    print(name, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def compare(revision, rounds=40):
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", revision, "keras_syncbn"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        command = [sys.executable, "-c", f"from {__spec__.name} import serve; serve()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        with (
            subprocess.Popen(command, cwd=earlier, env=environment, **pipes) as old,
            subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as new,
        ):
            ask(old, "tiny"), ask(new, "tiny")  # Both have now traced all their steps.
            timing.header("a step of `fit`", f"{revision}, ms", "now, ms", f"{revision} / now")
            for name in CASES:
                pairs = [[ask(old, name), ask(new, name)] for _ in range(rounds)]
                before, now = np.transpose(pairs)
                timing.row(name, timing.ms(before), timing.ms(now), timing.spread(before / now))


if __name__ == "__main__":
    compare(sys.argv[1])
