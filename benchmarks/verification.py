"""What `verify` says of set-ups that are right, and how long it takes."""

import functools
import time

import keras
import numpy as np

import keras_syncbn as ksb
from benchmarks import timing
from tests.helpers import trainers

ROWS = 8
# Each way has a dtype policy, whether XLA compiles, and options for `prepare`.
WAYS = {
    "plain": ("float32", False, {}),
    "mixed_float16": ("mixed_float16", False, {}),
    "XLA": ("float32", True, {}),
    "recompute": ("float32", False, {"recompute": True}),
}


def application(name, size=64):
    def build():
        make = getattr(keras.applications, name)
        model = make(weights=None, input_shape=(size, size, 3), classes=10)
        return trainers.compiled(model, "sparse_categorical_crossentropy")

    return build, (trainers.values(size, size, 3) * 20, trainers.labels(10))


def verdicts(programs, ways=tuple(WAYS)):
    strategy = timing.cpu_strategy(2)
    timing.header("program", "way", "equal", "error", "floor", "seconds")
    for name, program in programs.items():
        for way in ways:
            policy, jit, options = WAYS[way]
            keras.mixed_precision.set_global_policy(policy)
            build, data = program()
            # Replicas that communicate are not compiled, so XLA runs on one device.
            split = {} if jit else {"strategy": strategy, "synchronized": True}
            start = time.perf_counter()
            found = ksb.verify(
                functools.partial(_with_xla, build, jit),
                data,
                batch_size=ROWS,
                verbose=0,
                **split | options,
            )
            seconds = f"{time.perf_counter() - start:.0f}"
            timing.row(name, way, found.equal, f"{found.error:.1g}", f"{found.floor:.1g}", seconds)


def _with_xla(build, jit):
    model = build()
    model.jit_compile = jit
    return model


def of_programs():
    verdicts({program.__name__: program for program in trainers.ALL})


def of_applications():
    verdicts(
        {name: functools.partial(application, name) for name in ("ResNet50", "EfficientNetB0")}
    )


def beside_a_first_step():
    """Times `verify` first, so that the first step profits from whatever both of them compile."""
    strategy, (build, (x, y)) = timing.cpu_strategy(2), application("ResNet50", 224)
    data = x[:ROWS], y[:ROWS]

    def first_step():
        with strategy.scope():
            model = ksb.prepare(build(), synchronized=True)
        model.fit(*data, ROWS, verbose=0)

    options = {"batch_size": ROWS, "strategy": strategy, "synchronized": True, "verbose": 0}
    seconds = [
        timing.seconds(lambda: ksb.verify(build, data, **options)),
        timing.seconds(first_step),
    ]
    timing.header("verify, s", "first step, s", "ratio")
    timing.row(*(f"{each:.1f}" for each in (*seconds, np.divide(*seconds))))
