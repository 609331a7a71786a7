"""Accuracy, error of the statistics and time on Fashion-MNIST, over 4 CPU replicas.

The data is by Zalando Research (Xiao, Rasul and Vollgraf, 2017). Debian packages it as
`dataset-fashion-mnist`.
"""

import argparse
import gzip
import itertools
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from benchmarks import plots, timing

DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
REPLICAS, SEEDS = 4, (0, 1, 2)
METHODS = ("stock", "stock synchronized", "ours", "ours synchronized")
SETTINGS = list(itertools.product((2, 32), ("shuffled", "skewed")))


def load(directory, part):
    def read(name, offset):
        content = gzip.decompress((directory / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=offset)

    images = read("images-idx3", 16).reshape(-1, 28, 28, 1) / np.float32(255)
    return images, read("labels-idx1", 8).astype(np.int32)


def network(method, seed):
    keras.utils.set_random_seed(seed)
    norm = ksb.BatchNormReplica if "ours" in method else keras.layers.BatchNormalization
    stack = [keras.Input((28, 28, 1))]
    for filters in (16, 32, 64):
        stack += [
            keras.layers.Conv2D(filters, 3, 2, use_bias=False),
            norm(momentum=0.95, synchronized="synchronized" in method),
            keras.layers.ReLU(),
        ]
    return keras.Sequential([*stack, keras.layers.Flatten(), keras.layers.Dense(10)])


class Trainer:
    """One trace serves all runs of a method and batch size."""

    def __init__(self, strategy, method, batch, steps):
        self.strategy, self.method, self.batch, self.steps = strategy, method, batch, steps
        with strategy.scope():
            self.model = network(method, 0)
            self.optimizer = keras.optimizers.Adam(
                keras.optimizers.schedules.CosineDecay(5e-3, steps)
            )
            if "ours" in method:
                ksb.wrap_optimizer(self.optimizer)
            self.optimizer.build(self.model.trainable_weights)
        self.step = tf.function(lambda data: strategy.run(self._step, data), autograph=False)

    def _step(self, x, y):
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, self.model(x, training=True))
            loss = tf.nn.compute_average_loss(losses)
        variables = self.model.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    def run(self, train, test, sharding, seed):
        """Test accuracy, the first layer's worst error of the mean in std, and ms per step."""
        self.model.set_weights(network(self.method, seed).get_weights())
        self.optimizer.set_weights([np.zeros(v.shape) for v in self.optimizer.variables])
        (images, labels), random = train, np.random.default_rng(seed)
        order = np.argsort(labels) if sharding == "skewed" else random.permutation(len(labels))
        shards, times = np.split(order, REPLICAS), []

        def draw(context):
            rows = random.choice(shards[context.replica_id_in_sync_group], self.batch)
            return tf.constant(images[rows]), tf.constant(labels[rows])

        for _ in range(self.steps):
            data = self.strategy.experimental_distribute_values_from_function(draw)
            times.append(timing.seconds(lambda data=data: self.step(data)))
        convolution, norm = self.model.layers[:2]
        values = convolution(images[:4000]).numpy().reshape(-1, 16).astype(np.float64)
        error = np.abs(norm.moving_mean.numpy() - values.mean(0)) / values.std(0)
        accuracy = np.mean(np.argmax(self.model(test[0]), -1) == test[1])
        return 100 * accuracy, error.max(), 1e3 * np.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DIRECTORY)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", type=Path, help="draw this run's accuracies into that file")
    flags = parser.parse_args()
    strategy = timing.cpu_strategy(REPLICAS)
    train, test = load(flags.data, "train"), load(flags.data, "t10k")
    trainers, accuracies = {}, {}
    timing.header(
        "per replica", "shards", "layer", "accuracy, %", "error of the mean, std", "ms per step"
    )
    for (batch, sharding), method in itertools.product(SETTINGS, METHODS):
        if (batch, method) not in trainers:
            trainers[batch, method] = Trainer(strategy, method, batch, flags.steps)
        runs = np.array([trainers[batch, method].run(train, test, sharding, s) for s in SEEDS])
        group = accuracies.setdefault(f"{sharding}\n{batch} rows each", {})
        group[method] = runs[:, 0].mean(), runs[:, 0].std(ddof=1)
        cells = (f"{v.mean():.{n}f} ± {v.std(ddof=1):.{n}f}" for v, n in zip(runs.T, (1, 3, 1)))
        timing.row(batch, sharding, method, *cells)
    if flags.plot:
        plots.draw(flags.plot, {"Four replicas": accuracies})


if __name__ == "__main__":
    main()
