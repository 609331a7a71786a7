"""Test accuracy along short runs at Keras's defaults, beside what `advise` says of each split.

`run` adds its results to a file, and skips those that are there. `tables` prints it.
"""

import argparse
import functools
import itertools
import json
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from benchmarks import classifiers, fashion_mnist, segmenters, timing
from keras_syncbn._advising.advice import HARMFUL_NOISE

# The threshold of `advise` is set on the first four, and checked on the others.
TUNED = {
    "dense": classifiers.dense,
    "residual": classifiers.residual,
    "inverted residual": classifiers.inverted_residual,
    "segmentation": segmenters.with_pooling_branch,
}
HELD_OUT = {
    "plain convolutions": classifiers.plain_convolutions,
    "dense head": classifiers.dense_head,
    "row sequence": classifiers.row_sequence,
}
NETWORKS = TUNED | HELD_OUT
# These are the micro-batches in an update, and their rows.
SPLITS = ((16, 1), (8, 2), (4, 4), (2, 8), (2, 32))
MOMENTA = (0.99, 0.999)
CHECKS = (10, 25, 50, 100, 200)  # updates
TESTED = 2000  # images
LARGE, STOCK, PLAIN, ACCUMULATED = "one large batch", "stock", "prepare", "accumulated"


class Trainer:
    """One trace serves all seeds and momenta. Adam has Keras's default rate."""

    def __init__(self, network, method, steps):
        self.network, self.steps = network, 1 if method == LARGE else steps
        self.model, self.momentum = self.stock_model(0), tf.Variable(0.0)
        for layer in self.model.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = self.momentum
        adam = keras.optimizers.Adam
        if method != STOCK:
            ksb.prepare(self.model, accumulated=method == ACCUMULATED)
            adam = ksb.wrap_optimizer(adam)
        self.optimizer = adam(gradient_accumulation_steps=steps if self.steps > 1 else None)
        self.optimizer.build(self.model.trainable_weights)
        self.start = [variable.numpy() for variable in self.optimizer.variables]
        self.step = tf.function(self._step, jit_compile=True, autograph=False)
        self.predict = tf.function(self.model, autograph=False)

    def stock_model(self, seed):
        keras.utils.set_random_seed(seed)
        return self.network(keras.layers.BatchNormalization)

    def _step(self, x, y):
        with tf.GradientTape() as tape:
            logits = self.model(x, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        variables = self.model.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    def accuracies(self, train, test, batch, momentum, seed):
        """Returns the accuracy after each number of updates in `CHECKS`."""
        self.model.set_weights(self.stock_model(seed).get_weights())
        self.optimizer.set_weights(self.start)
        self.momentum.assign(momentum)
        order = np.random.default_rng(seed).permutation(len(train[1]))[: CHECKS[-1] * batch]
        found = []
        for done, rows in enumerate(np.split(order, CHECKS[-1] * self.steps), 1):
            self.step(*(part[rows] for part in train))
            if done / self.steps in CHECKS:
                found.append(100 * np.mean(np.argmax(self.predict(test[0]), -1) == test[1]))
        return found


def read(path):
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def run(name, path):
    train, test = (fashion_mnist.load(fashion_mnist.DIRECTORY, part) for part in ("train", "t10k"))
    if name == "segmentation":
        train, test = ((x, segmenters.pixel_labels(x, y)) for x, y in (train, test))
    test = [part[:TESTED] for part in test]

    @functools.cache
    def means(method, steps, batch, momentum):
        trainer = trainer_of(method, steps)
        runs = [trainer.accuracies(train, test, batch, momentum, s) for s in fashion_mnist.SEEDS]
        return np.mean(runs, 0).tolist()

    trainer_of = functools.cache(functools.partial(Trainer, NETWORKS[name]))
    done = [(r["network"], r["steps"], r["rows"]) for r in read(path)]
    for steps, rows in (split for split in SPLITS if (name, *split) not in done):
        batch, model = steps * rows, trainer_of(STOCK, steps).stock_model(0)
        advice = ksb.advise(
            model, train[0][:1024], batch_size=batch, micro_batch_size=rows, verbose=0
        )
        result = {"network": name, "steps": steps, "rows": rows, "noise": advice.layers[0].noise}
        result[LARGE] = {str(MOMENTA[0]): means(LARGE, 1, batch, MOMENTA[0])}
        for method in (STOCK, PLAIN, ACCUMULATED):
            # The held-out networks test only the advice.
            momenta = MOMENTA if name in TUNED else MOMENTA[:1]
            # The warm-up stays below both momenta for 891 updates, so one run serves both.
            used = momenta if method == STOCK else MOMENTA[:1] * len(momenta)
            result[method] = {str(m): means(method, steps, batch, u) for m, u in zip(momenta, used)}
        with path.open("a") as file:
            print(json.dumps(result), file=file)


def tables(path):
    results = sorted(read(path), key=lambda result: list(NETWORKS).index(result["network"]))
    for result in results:
        result["advised"] = ACCUMULATED if result["noise"] > HARMFUL_NOISE else PLAIN

    timing.header("network", "momentum", *(f"{steps} × {rows}" for steps, rows in SPLITS))
    for name, momentum in itertools.product(TUNED, map(str, MOMENTA)):
        own = [result for result in results if result["network"] == name]
        gains = [np.subtract(r[r["advised"]][momentum], r[STOCK][momentum]) for r in own]
        timing.row(name, momentum, *(f"{g.min():.0f} to {g.max():.0f}" for g in gains))

    # The split's cost is taken with `prepare`, as the stock layer's lag would be counted in too.
    timing.header("noise: cost → left", *(f"{steps} × {rows}" for steps, rows in SPLITS))
    for name, own in itertools.groupby(results, lambda result: result["network"]):
        timing.row(name, *map(judged, own))


def judged(result):
    large, plain, mended = (result[m][str(MOMENTA[0])][-1] for m in (LARGE, PLAIN, ACCUMULATED))
    cost, mends = large - plain, result["advised"] == ACCUMULATED
    cell = f"{result['noise']:.2f}: {cost:.1f}" + f" → {large - mended:.1f}" * mends
    missed = (cost > 3 and not mends) or (cost < 1 and mends)
    return f"**{cell}**" if missed else cell


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("run", "tables"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    flags = parser.parse_args()
    for name in flags.networks if flags.task == "run" else ():
        run(name, flags.file)
    tables(flags.file)


if __name__ == "__main__":
    main()
