"""Fits a batch of digits into less memory than stock Keras needs, and checks the result."""

import argparse
import importlib.util
import os
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._commands import devices
from keras_syncbn._compat import Model, keras

layers = keras.layers
_BATCH, _TRAINING_ROWS, _EPOCHS = 512, 1536, 10


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m keras_syncbn.demo", description=__doc__)
    parser.add_argument("--memory-mb", type=float, default=28, help="the budget (28)")
    budget = parser.parse_args(arguments).memory_mb
    if not importlib.util.find_spec("sklearn"):
        parser.error("the digits come with scikit-learn: install keras-syncbn[demo]")
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # This allocator counts a CPU's tensors.
    try:
        with devices.quietly():
            _show(budget)
    except ValueError as error:
        parser.error(str(error))


def _show(budget: float) -> None:
    data = _digits()
    print(f"1. A batch of {_BATCH} digits should fit {budget:g} MB. `advise` says:\n", flush=True)
    advice = ksb.advise(_build, data, batch_size=_BATCH, memory_mb=budget, verbose=0)
    print(advice, "\n\n2. `verify` compares one such update with stock Keras's:\n", flush=True)
    print(ksb.verify(_build, data, batch_size=8, verbose=0, **advice.options))
    print("\n3. Both train with the same call of `fit`.\n")
    print(f"{'':14}{'test accuracy':>15}{'peak of a step, MB':>21}", flush=True)
    for name, model in (
        ("stock", _build()),
        ("keras_syncbn", ksb.prepare(_build(), **advice.options)),
    ):
        accuracy, peak = _train(model, *data)
        print(f"{name:14}{accuracy:15.1%}{peak:21.0f}", flush=True)
    print("\nSo early in a run, stock's moving statistics still lag. `prepare` warms them up.")


def _digits() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return (digits.images / 16).astype("float32"), digits.target


def _build() -> Model:
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((8, 8))
    for _ in range(6):
        x = layers.ReLU()(layers.BatchNormalization()(layers.Dense(128)(x)))
    model = keras.Model(inputs, layers.Dense(10, "softmax")(layers.Flatten()(x)))
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def _train(model: Model, images: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Returns the accuracy on the remaining digits, and the MB of the last step's own tensors."""
    device = "GPU:0" if tf.config.get_visible_devices("GPU") else "CPU:0"
    reset = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: tf.config.experimental.reset_memory_stats(device)
    )
    used = slice(_TRAINING_ROWS)
    model.fit(images[used], labels[used], _BATCH, _EPOCHS, 0, [reset], shuffle=False)
    memory = tf.config.experimental.get_memory_info(device)
    is_right = np.argmax(model(images[used.stop :]), -1) == labels[used.stop :]
    return float(is_right.mean()), (memory["peak"] - memory["current"]) / 2**20


if __name__ == "__main__":
    main()
