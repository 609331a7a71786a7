"""A run that is stopped in the middle of an update, and the files that it leaves.

`python -m tests.helpers.saved DIRECTORY` writes them for `start_in_pieces`. That is how
`tests/fixtures/0.4.0` was made, with the oldest version of each Keras. `test_saving.py` lists the
function behind each earlier release's. No fixture is ever written again.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras

BATCHES = h.pieces([(8, 3)] * 6)
STOP = 4


def start(replicas, base=keras.optimizers.Adam):
    with h.scope(replicas):
        model = ksb.wrap_model(h.dense_model(synchronized=True))
        model.compile(ksb.wrap_optimizer(base)(0.01, gradient_accumulation_steps=3), "mse")
    return model


def start_with_every_mode(replicas):
    layers = keras.layers
    with h.scope(replicas):
        stack = [keras.Input((3,))]
        for seed, options in enumerate(
            ({"accumulated": True}, {"updates": "call"}, {"renorm": True})
        ):
            norm = ksb.BatchNormReplica(momentum=0.5, **options)
            kernel = keras.initializers.GlorotUniform(seed)
            dense = layers.Dense(2, use_bias=False, kernel_initializer=kernel)
            stack += [dense, norm, layers.Activation("swish")]
        model = ksb.wrap_model(ksb.convert(keras.Sequential(stack), fuse=True))
        model.compile(h.SGD(0.1, momentum=0.5, gradient_accumulation_steps=3), "mse")
    return model


def start_prepared(replicas, **options):
    with h.scope(replicas):
        stack = [keras.Input((3,))]
        for seed in range(4):
            dense = keras.layers.Dense(
                2, use_bias=False, kernel_initializer=keras.initializers.GlorotUniform(seed)
            )
            stack += [dense, keras.layers.BatchNormalization(), keras.layers.Activation("swish")]
        model = ksb.prepare(keras.Sequential(stack), recompute=h.KERAS_3, **options)
        model.compile(keras.optimizers.SGD(0.1, momentum=0.5), ksb.WholeBatchLoss("mse"))
    return model


def start_in_pieces(replicas):
    return start_prepared(replicas, micro_batch_size=3, accumulated=True)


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
    model = train(start_in_pieces(0), BATCHES[:STOP])
    write_files(model, directory)
    np.savez(directory / "final.npz", *train(model, BATCHES[STOP:]).get_weights())
