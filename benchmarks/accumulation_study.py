"""Test accuracy on Fashion-MNIST when small micro-batches are accumulated, over three seeds.

`pretrained` needs the packages huggingface_hub and safetensors, and downloads ResNet-18.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from benchmarks import classifiers, fashion_mnist, timing

LARGE, ALONE, OURS = "one large batch", "stock accumulation", "accumulated=True"
GROUPS, RENORM, FROZEN = "GroupNormalization", "renorm=True", "frozen statistics"
MOMENTUM = 0.9  # per update
RENORM_CLIPPING = {"rmin": 1 / 3, "rmax": 3, "dmax": 5}


@dataclasses.dataclass(frozen=True)
class Setting:
    name: str
    network: Callable
    steps: int
    rows: int
    optimizer: str
    rate: float
    updates: int = 300
    tested: int = 10_000  # images
    warm_up: int = 0
    clip: float | None = None
    jit: bool = True  # XLA runs small convolutions faster on a CPU, and large ones slower.


_DEEP = functools.partial(classifiers.dense, depth=10)
_HIGH_RATE = Setting("dense, 3 layers", classifiers.dense, 8, 2, "SGD", 0.5)
SECTIONS = {
    "networks": (
        (LARGE, ALONE, OURS, GROUPS, RENORM),
        [
            Setting("dense, 3 layers", classifiers.dense, 8, 2, "SGD", 0.02),
            Setting("residual, 10 layers", classifiers.residual, 16, 1, "Adam", 3e-3),
            Setting(
                "inverted residual, 10 layers", classifiers.inverted_residual, 16, 1, "Adam", 3e-3
            ),
        ],
    ),
    "limits": (
        (LARGE, ALONE, OURS),
        [
            Setting("dense, 3 layers", classifiers.dense, 2, 2, "SGD", 0.005, updates=1200),
            Setting("dense, 10 layers", _DEEP, 8, 2, "SGD", 0.02),
            _HIGH_RATE,
            dataclasses.replace(_HIGH_RATE, clip=1.0),
            dataclasses.replace(_HIGH_RATE, warm_up=100),
        ],
    ),
    "pretrained": (
        (LARGE, ALONE, OURS, FROZEN),
        [
            Setting(
                "ResNet-18",
                classifiers.pretrained_resnet18,
                16,
                2,
                "Adam",
                2e-3,
                60,
                2500,
                jit=False,
            )
        ],
    ),
}


class Trainer:
    """One trace serves all seeds of a setting and a method."""

    def __init__(self, setting, method):
        self.setting, self.method = setting, method
        # Groups and frozen statistics ignore the other rows, so accumulation changes nothing.
        self.steps = 1 if method in (LARGE, GROUPS, FROZEN) else setting.steps
        self.model = self._network(0)
        schedule = keras.optimizers.schedules.CosineDecay(
            0.0 if setting.warm_up else setting.rate,
            setting.updates - setting.warm_up,
            warmup_target=setting.rate if setting.warm_up else None,
            warmup_steps=setting.warm_up,
        )
        # All methods share the wrapped optimizer, whose schedule counts updates.
        self.optimizer = ksb.wrap_optimizer(getattr(keras.optimizers, setting.optimizer))(
            schedule,
            global_clipnorm=setting.clip,
            gradient_accumulation_steps=self.steps,
            **({"momentum": 0.9} if setting.optimizer == "SGD" else {}),
        )
        self.optimizer.build(self.model.trainable_weights)
        self.step = tf.function(self._step, jit_compile=setting.jit, autograph=False)
        self.predict = tf.function(self.model, autograph=False)

    def _network(self, seed):
        keras.utils.set_random_seed(seed)
        ours = functools.partial(ksb.BatchNormReplica, momentum=MOMENTUM)
        # The stock layer moves its statistics with every micro-batch, so it gets the same span.
        momentum = MOMENTUM ** (1 / self.steps)
        norms = {
            OURS: functools.partial(ours, accumulated=True),
            RENORM: functools.partial(
                ours, renorm=True, renorm_momentum=MOMENTUM, renorm_clipping=RENORM_CLIPPING
            ),
            GROUPS: functools.partial(keras.layers.GroupNormalization, groups=4),
        }
        stock = functools.partial(keras.layers.BatchNormalization, momentum=momentum)
        return self.setting.network(norms.get(self.method, stock))

    def _step(self, x, y):
        with tf.GradientTape() as tape:
            logits = self.model(x, training=self.method != FROZEN)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        variables = self.model.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    def accuracy(self, train, test, seed):
        """Trains from the seed's weights, on the rows that every method gets for that seed."""
        self.model.set_weights(self._network(seed).get_weights())
        self.optimizer.set_weights([np.zeros(v.shape) for v in self.optimizer.variables])
        setting, (images, labels) = self.setting, train
        order = np.random.default_rng(seed).permutation(len(labels))
        used = order[: setting.updates * setting.steps * setting.rows]
        for rows in np.split(used, setting.updates * self.steps):
            self.step(images[rows], labels[rows])
        images, labels = (part[: setting.tested] for part in test)
        logits = np.concatenate([self.predict(part) for part in np.split(images, 20)])
        return 100 * np.mean(logits.argmax(-1) == labels)


def describe(setting):
    extras = [f"{setting.warm_up} of warm-up"] * bool(setting.warm_up)
    extras += [f"clipped at {setting.clip}"] * bool(setting.clip)
    training = f"{setting.optimizer} at {setting.rate}", f"{setting.updates} updates", *extras
    return setting.name, f"{setting.steps} × {setting.rows}", ", ".join(training)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("--data", type=Path, default=fashion_mnist.DIRECTORY)
    flags = parser.parse_args()
    train, test = (fashion_mnist.load(flags.data, part) for part in ("train", "t10k"))
    methods, settings = SECTIONS[flags.section]
    timing.header("network", "K × rows", "training", *methods, "loss won back")
    for setting in settings:
        runs = {}
        for method in methods:
            trainer = Trainer(setting, method)
            runs[method] = np.array([trainer.accuracy(train, test, s) for s in fashion_mnist.SEEDS])
        large, alone, ours = (runs[method].mean() for method in (LARGE, ALONE, OURS))
        cells = (f"{each.mean():.1f} ± {each.std(ddof=1):.1f}" for each in runs.values())
        won_back = f"{(ours - alone) / (large - alone):.0%}" if large > alone else ""
        timing.row(*describe(setting), *cells, won_back)


if __name__ == "__main__":
    main()
