"""Shows on the digits data what the stock layer loses when a batch is split, and what ours keeps.

The first part splits batches over replicas, and the second into micro-batches.
"""

import argparse
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn import _trial
from keras_syncbn._compat import keras

_BATCH = 96
_MOMENTUM = 0.9
_TRAINING_ROWS = 15 * _BATCH
# The second part accumulates this many micro-batches of this many rows.
_STEPS, _ROWS = 8, 2


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m keras_syncbn.demo", description=__doc__)
    _trial.add_replicas_flag(parser, fewest_gpus=2)
    parser.add_argument(
        "--accumulate", type=int, default=1, metavar="K", help="micro-batches per update (1)"
    )
    parser.add_argument(
        "--epochs", type=int, default=12, help="passes over the data in the first part (12)"
    )
    flags = parser.parse_args(arguments)
    replicas = flags.replicas
    if min(replicas, flags.accumulate, flags.epochs) < 1 or replicas * flags.accumulate > _BATCH:
        parser.error(f"the flags must be positive, and --replicas times K at most {_BATCH}")
    if not importlib.util.find_spec("sklearn"):
        parser.error("the digits come with scikit-learn: install keras-syncbn[demo]")

    strategy = _trial.make_strategy(replicas, fewest_gpus=2)
    print(f"Digits sorted by label over {replicas} replicas, {flags.accumulate} micro-batch(es)")
    rows = [_train(ours, strategy, flags.accumulate, flags.epochs) for ours in (False, True)]
    print("\nThe first normalization layer against float64 NumPy, at its worst channel:\n")
    print(f"{'':18}{'mean error':>12}{'variance error':>16}{'test accuracy':>15}{'ms/update':>11}")
    for name, (mean, variance, accuracy, seconds) in zip(("stock", "keras_syncbn"), rows):
        print(f"{name:18}{mean:12.1e}{variance:16.1e}{accuracy:15.1%}{seconds * 1e3:11.1f}")
    print("\nThe mean's error is in standard deviations; the variance's is relative.")
    if flags.accumulate > 1:
        print("Stock Keras 3 cannot accumulate under a strategy, so stock took each batch whole.")

    print(f"\nA dense network on one device, {_STEPS * _ROWS} rows in each update:\n")
    print(f"{'':44}{'test accuracy':>15}")
    for name, steps, accumulated in (
        (f"one batch of {_STEPS * _ROWS}", 1, False),
        (f"accumulated, stock: {_STEPS} micro-batches of {_ROWS}", _STEPS, False),
        ("accumulated, keras_syncbn: the same", _STEPS, True),
    ):
        print(f"{name:44}{_accuracy_when_split(steps, accumulated):15.1%}", flush=True)
    print("\nThe last row has `convert(model, accumulated=True)`.")


def _digits() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    return (digits.images[order, ..., None] / 16).astype("float32"), digits.target[order]


def _network(norm: Any) -> keras.Model:
    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = [keras.Input((8, 8, 1))]
    for filters in (16, 32, 64):
        convolution = layers.Conv2D(filters, 3, use_bias=False)
        stack += [convolution, norm(momentum=_MOMENTUM), layers.ReLU()]
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(10)])


def _train(
    ours: bool, strategy: tf.distribute.Strategy, accumulate: int, epochs: int
) -> tuple[float, float, float, float]:
    """Returns the errors of the first mean and variance, the accuracy, and the time per update."""
    images, labels = _digits()
    replicas = strategy.num_replicas_in_sync
    size = _BATCH - _BATCH % (replicas * accumulate)
    with strategy.scope():
        if ours:
            model = _network(ksb.BatchNormReplica)
            optimizer = ksb.wrap_optimizer(keras.optimizers.Adam)(
                3e-3, gradient_accumulation_steps=accumulate
            )
        else:
            model = _network(keras.layers.BatchNormalization)
            optimizer, accumulate = keras.optimizers.Adam(3e-3), 1
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    random, per_epoch = np.random.default_rng(0), _TRAINING_ROWS // size
    batches = [
        rows[np.argsort(labels[rows])]
        for _ in range(epochs)
        for rows in random.permutation(_TRAINING_ROWS)[: per_epoch * size].reshape(-1, size)
    ]
    # Each replica keeps its own labels in every micro-batch.
    order = np.concatenate(
        [b.reshape(replicas, accumulate, -1).swapaxes(0, 1) for b in batches], None
    )
    watch = _Watch([images[rows] for rows in batches], accumulate, unbiased=ours)
    print("\nBatchNormReplica" if ours else "\nThe stock layer")
    model.fit(
        images[order],
        labels[order],
        size // accumulate,
        verbose=0,
        callbacks=[watch],
        shuffle=False,
    )

    return *watch.true.errors(model.layers[1]), _accuracy(model), watch.median()


def _accuracy(model: keras.Model) -> float:
    images, labels = (part[_TRAINING_ROWS:] for part in _digits())
    return float(np.mean(np.argmax(model(images), -1) == labels))


def _accuracy_when_split(steps: int, accumulated: bool) -> float:
    """Trains from the same weights on the same rows, with each batch split into `steps` parts."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    # The stock layer moves its statistics with every micro-batch, so it gets the same span.
    momentum = _MOMENTUM if accumulated else _MOMENTUM ** (1 / steps)
    stack = [keras.Input((8, 8, 1)), layers.Flatten()]
    for _ in range(3):
        stack += [layers.Dense(64), layers.BatchNormalization(momentum=momentum), layers.ReLU()]
    model = keras.Sequential([*stack, layers.Dense(10)])
    if accumulated:
        ksb.convert(model, accumulated=True)
    # Keras 2 cannot accumulate, so the stock layer borrows our optimizer.
    optimizer = ksb.wrap_optimizer(keras.optimizers.SGD)(0.05, gradient_accumulation_steps=steps)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    images, labels = (part[:_TRAINING_ROWS] for part in _digits())
    model.fit(images, labels, _STEPS * _ROWS // steps, epochs=3, verbose=0, shuffle=False)
    return _accuracy(model)


class _Watch(_trial.UpdateTimer):
    """Also follows the first layer's true moving statistics, and shows the progress."""

    def __init__(self, batches: list[np.ndarray], accumulate: int, unbiased: bool) -> None:
        super().__init__(accumulate)
        self._batches = batches
        self._progress = keras.utils.Progbar(len(batches), interval=2, stateful_metrics=["loss"])
        self.true = _trial.TrueStatistics(_MOMENTUM, unbiased)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch % self.steps == 0:
            images = self._batches[batch // self.steps][..., 0].astype(np.float64)
            patches = np.lib.stride_tricks.sliding_window_view(images, (3, 3), (1, 2))
            kernel = self.model.layers[0].get_weights()[0]
            self.true.update(patches.reshape(-1, 9) @ kernel.reshape(9, -1))
        super().on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(batch, logs)
        if (batch + 1) % self.steps == 0:
            self._progress.update(len(self.seconds), [("loss", float(logs["loss"]))])


if __name__ == "__main__":
    main()
