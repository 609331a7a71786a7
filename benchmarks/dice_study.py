"""Losses that mix rows: recomputing and pieces beside accumulation, and beside the whole batch.

A U-Net marks the pixels of shoes in Fashion-MNIST with a Dice loss. An encoder learns to match the
top half of an image with its bottom half, with a contrastive loss.
"""

import functools
import os
import sys
import warnings

# oneDNN's convolutions need little scratch space, but are very slow on one row. So the peaks are
# taken with it, in a run with the argument "peaks". This allocator counts small tensors too.
os.environ.update(
    TF_ENABLE_ONEDNN_OPTS=str(int("peaks" in sys.argv)), TF_CPU_ALLOCATOR_USE_BFC="true"
)

import keras
import numpy as np

import keras_syncbn as ksb
from benchmarks import fashion_mnist, segmenters, timing

UPDATES, SHOES = 150, (5, 7, 9)
PEAKS, layers = "peaks" in sys.argv, keras.layers


class Segmentation:
    batch, title = 12, "test Dice"
    # A method has the options of `prepare`, or None for the stock model, and its K.
    methods = (
        ("one large batch", None, 1),
        ("stock accumulation", None, 4),
        ("accumulated=True", {"accumulated": True}, 4),
        ("recompute=True", {"recompute": True}, 1),
        ("pieces of 1", {"micro_batch_size": 1}, 1),
        ("pieces of 1, accumulated=True", {"micro_batch_size": 1, "accumulated": True}, 1),
    )
    loss = keras.losses.Dice()

    def network(self):
        return segmenters.unet(layers.BatchNormalization, (28, 28, 1), (8, 16, 32))

    def data(self, images, labels):
        return images, np.float32((images > 0.1) & np.isin(labels, SHOES)[:, None, None, None])

    def score(self, predicted, wanted):
        found = predicted > 0.5
        return 200 * (found * wanted).sum() / (found.sum() + wanted.sum())


class Matching:
    batch, title = 32, "matched among 100, %"
    methods = (
        ("one large batch", None, 1),
        ("stock accumulation", None, 16),
        ("pieces of 2", {"micro_batch_size": 2}, 1),
        ("pieces of 2, accumulated=True", {"micro_batch_size": 2, "accumulated": True}, 1),
    )

    def loss(self, _, codes):
        logits = 10 * keras.ops.matmul(codes[:, 0], keras.ops.transpose(codes[:, 1]))
        return keras.ops.logsumexp(logits, 1) - keras.ops.diagonal(logits)

    def network(self):
        def encoded(x):
            for filters in (16, 32):
                x = layers.Conv2D(filters, 3, 2, "same", use_bias=False)(x)
                x = layers.ReLU()(layers.BatchNormalization()(x))
            return layers.UnitNormalization()(layers.Dense(32)(layers.Flatten()(x)))

        image = keras.Input((28, 28, 1))
        return keras.Model(
            image, keras.ops.stack([encoded(image[:, :14]), encoded(image[:, 14:])], 1)
        )

    def data(self, images, labels):
        return images, np.float32(labels)

    def score(self, codes, _):
        groups = codes.reshape(-1, 100, 2, 32)
        nearest = np.argmax(groups[:, :, 0] @ groups[:, :, 1].transpose(0, 2, 1), -1)
        return 100 * np.mean(nearest == np.arange(100))


def network(task, seed):
    keras.utils.set_random_seed(seed)
    return task.network()


def study(task):
    parts = (fashion_mnist.load(fashion_mnist.DIRECTORY, part) for part in ("train", "t10k"))
    (images, targets), (tested, wanted) = (task.data(*part) for part in parts)
    timing.header(type(task).__name__, "rows at a time", "peak MB" if PEAKS else task.title)
    for name, options, steps in task.methods:
        model = network(task, 0) if options is None else ksb.prepare(network(task, 0), **options)
        adam = keras.optimizers.Adam(gradient_accumulation_steps=steps if steps > 1 else None)
        model.compile(adam, task.loss)
        adam.build(model.trainable_weights)
        start, scores, rows = [v.numpy() for v in adam.variables], [], task.batch // steps
        at_a_time = (options or {}).get("micro_batch_size", rows)
        if PEAKS:
            step = functools.partial(model.train_on_batch, images[:rows], targets[:rows])
            peaks = np.reshape([timing.peak_of(step) for _ in range(5 * steps)], (5, steps))
            timing.row(name, at_a_time, f"{np.median(peaks.max(1)):.1f}")
            continue
        for seed in fashion_mnist.SEEDS:
            model.set_weights(network(task, seed).get_weights())
            adam.set_weights(start)
            used = np.random.default_rng(seed).permutation(len(images))[: task.batch * UPDATES]
            model.fit(images[used], targets[used], rows, shuffle=False, verbose=0)
            # The statistics are made exact for all, so that only the training is compared.
            ksb.recalibrate(model, images[used[:480]], batch_size=task.batch, verbose=0)
            predicted = np.concatenate([model(part) for part in np.split(tested[:1000], 4)])
            scores.append(task.score(predicted, wanted[:1000]))
        timing.row(name, at_a_time, f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}")


def main():
    warnings.filterwarnings("ignore", "The loss 'dice' mixes")
    for task in (Segmentation(), Matching()):
        study(task)


if __name__ == "__main__":
    main()
