"""A run that is stopped in the middle of an update, and the files that it leaves.

`python -m tests.saved DIRECTORY` writes them. That is how `tests/fixtures` was made, whose files
are never written again.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from tests import harness as h
from tests.harness import keras

BATCHES = h.pieces([(8, 3)] * 6)
STOP = 4


def start(replicas, base=keras.optimizers.Adam):
    with h.scope(replicas):
        model = ksb.wrap_model(h.dense_model(synchronized=True))
        model.compile(ksb.wrap_optimizer(base)(0.01, gradient_accumulation_steps=3), "mse")
    return model


def train(model, batches):
    x = np.concatenate(batches)
    model.fit(x, x[:, :2], batch_size=8, shuffle=False, verbose=0)
    return model


def write(directory, replicas=0):
    model = train(start(replicas), BATCHES[:STOP])
    write_files(model, directory)
    return model


def write_files(model, directory):
    model.save(directory / "model.keras")
    model.save_weights(directory / "model.weights.h5")
    tf.train.Checkpoint(model=model).write(str(directory / "checkpoint"))


def read_files(directory, kind, replicas, start=start):
    """Returns the model in one of the files, with its optimizer's state."""
    if kind == "keras":
        with h.scope(replicas):
            return keras.models.load_model(directory / "model.keras")
    model = start(replicas)
    with h.scope(replicas):
        model.optimizer.build(model.trainable_weights)
    if kind == "weights":
        model.load_weights(directory / "model.weights.h5")
    else:
        tf.train.Checkpoint(model=model).read(str(directory / "checkpoint")).expect_partial()
    return model


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    directory.mkdir(parents=True)
    np.savez(directory / "final.npz", *train(write(directory), BATCHES[STOP:]).get_weights())
