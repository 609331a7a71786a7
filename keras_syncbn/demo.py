"""Shows on the digits data what the stock layer loses when a batch does not fit, and ours keeps."""

import argparse
import importlib.util
import os
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._commands import devices
from keras_syncbn._commands.float64_training import TrueStatistics
from keras_syncbn._compat import Model, keras

layers = keras.layers
_BATCH = 96
_TRAINING_ROWS = 15 * _BATCH
# The accuracy is shown for this many micro-batches of this many rows.
_STEPS, _ROWS = 8, 2
_LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
# Keras 2 cannot accumulate, so the stock layer borrows our optimizer.
_SGD = ksb.wrap_optimizer(keras.optimizers.SGD)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m keras_syncbn.demo", description=__doc__)
    devices.add_replicas_flag(parser, fewest_gpus=2)
    parser.add_argument(
        "--accumulate", type=int, default=1, metavar="K", help="micro-batches in part 4 (1)"
    )
    parser.add_argument("--epochs", type=int, default=2, help="passes over the data in part 4 (2)")
    flags = parser.parse_args(arguments)
    replicas = flags.replicas
    if min(replicas, flags.accumulate, flags.epochs) < 1 or replicas * flags.accumulate > _BATCH:
        parser.error(f"the flags must be positive, and --replicas times K at most {_BATCH}")
    if not importlib.util.find_spec("sklearn"):
        parser.error("the digits come with scikit-learn: install keras-syncbn[demo]")
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # This allocator counts a CPU's tensors.
    with devices.quietly():
        _show(devices.make_strategy(replicas, fewest_gpus=2), flags.accumulate, flags.epochs)


def _show(strategy: tf.distribute.Strategy, accumulate: int, epochs: int) -> None:
    print(
        f"1. Only {_ROWS} digits fit at a time, so gradients are accumulated. `advise` says:\n",
        flush=True,
    )
    advice = ksb.advise(
        _dense(), _digits()[0], batch_size=_STEPS * _ROWS, micro_batch_size=_ROWS, verbose=0
    )
    print(advice, "\n\n2. Training that network with the stock layer, and as advised.", flush=True)
    accuracy = [
        _accuracy(model, _STEPS) for model in (_dense(), ksb.prepare(_dense(), **advice.options))
    ]
    print(f"   If the batch is not split, it reaches {_accuracy(_dense(), 1):.1%}.")
    print("3. Measuring a step of 16 convolutions, with `recompute=True`.", flush=True)
    memory = [_peak_megabytes(model) for model in (_deep(), ksb.prepare(_deep(), recompute=True))]
    replicas = strategy.num_replicas_in_sync
    print(f"4. Comparing the statistics of {replicas} replicas with float64.\n", flush=True)
    means, variances = zip(*(_errors(ours, strategy, accumulate, epochs) for ours in (False, True)))
    print(f"{'':48}{'stock':>9}{'keras_syncbn':>14}")
    for name, (stock, ours), form in (
        (f"test accuracy, {_STEPS} micro-batches of {_ROWS} rows", accuracy, ".1%"),
        ("peak memory of a step, MB", memory, ".0f"),
        ("error of the moving mean, standard deviations", means, ".1e"),
        ("error of the moving variance, relative", variances, ".1e"),
    ):
        print(f"{name:48}{stock:9{form}}{ours:14{form}}")


def _digits() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    return (digits.data[order] / 16).astype("float32"), digits.target[order]


def _dense(depth: int = 3) -> Model:
    keras.utils.set_random_seed(0)
    stack = [keras.Input((64,))]
    for place in range(1, depth + 1):
        stack += [layers.Dense(64), layers.BatchNormalization(name=f"norm_{place}"), layers.ReLU()]
    return keras.Sequential([*stack, layers.Dense(10)])


def _deep() -> Model:
    stack = [keras.Input((64,)), layers.Reshape((8, 8, 1))]
    for _ in range(16):
        stack += [layers.Conv2D(32, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(10)])


def _accuracy(model: Model, steps: int) -> float:
    """Trains on the same rows each time, with each batch split into `steps` parts."""
    images, labels = _digits()
    model.compile(_SGD(0.05, gradient_accumulation_steps=steps), _LOSS)
    rows, used = _STEPS * _ROWS // steps, slice(_TRAINING_ROWS)
    model.fit(images[used], labels[used], rows, epochs=4, verbose=0, shuffle=False)
    return float(np.mean(np.argmax(model(images[used.stop :]), -1) == labels[used.stop :]))


def _peak_megabytes(model: Model) -> float:
    device = "GPU:0" if tf.config.get_visible_devices("GPU") else "CPU:0"
    batch = [part[:512] for part in _digits()]
    model.compile("sgd", _LOSS)
    model.train_on_batch(*batch)
    tf.config.experimental.reset_memory_stats(device)
    model.train_on_batch(*batch)
    used = tf.config.experimental.get_memory_info(device)
    return (used["peak"] - used["current"]) / 2**20


def _errors(
    ours: bool, strategy: tf.distribute.Strategy, accumulate: int, epochs: int
) -> tuple[float, float]:
    """Trains with other labels on each replica, and returns the errors of the statistics."""
    images, labels = _digits()
    replicas = strategy.num_replicas_in_sync
    size = _BATCH - _BATCH % (replicas * accumulate)
    # Stock Keras 3 cannot accumulate under a strategy, so it takes each batch whole.
    steps = accumulate if ours else 1
    with strategy.scope():
        model = ksb.prepare(_dense(1)) if ours else _dense(1)
        model.compile(_SGD(gradient_accumulation_steps=steps) if ours else "sgd", _LOSS)
    batches = np.arange(_TRAINING_ROWS // size * size).reshape(-1, size)
    batches = np.take_along_axis(batches, np.argsort(labels[batches]), 1)
    order = batches.reshape(len(batches), replicas, steps, -1).swapaxes(1, 2).ravel()
    true = TrueStatistics(model.layers[1].momentum, unbiased=ours, warms_up=ours)

    def follow(step: int, logs: object) -> None:
        if step % steps == 0:
            kernel, bias = model.layers[0].get_weights()
            true.update(images[batches[step // steps]].astype(np.float64) @ kernel + bias)

    following = keras.callbacks.LambdaCallback(on_train_batch_begin=follow)
    model.fit(images[order], labels[order], size // steps, epochs, 0, [following], shuffle=False)
    return true.errors(model.layers[1])


if __name__ == "__main__":
    main()
