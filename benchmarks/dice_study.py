"""A U-Net with a Dice loss: `recompute=True` beside accumulation, in about the same memory.

It marks the pixels of shoes in Fashion-MNIST.
"""

import functools
import os
import warnings

# oneDNN's convolutions need little scratch space, and this allocator counts small tensors too.
os.environ.update(TF_ENABLE_ONEDNN_OPTS="1", TF_CPU_ALLOCATOR_USE_BFC="true")

import keras
import numpy as np

import keras_syncbn as ksb
from benchmarks import fashion_mnist, segmenters, timing

BATCH, UPDATES, SHOES = 12, 150, (5, 7, 9)
# Each method has the options of `prepare`, or None for the stock model, and its micro-batches.
METHODS = {
    "one large batch": (None, 1),
    "stock accumulation": (None, 4),
    "accumulated=True": ({"accumulated": True}, 4),
    "recompute=True": ({"recompute": True}, 1),
}


def network(seed):
    keras.utils.set_random_seed(seed)
    return segmenters.unet(keras.layers.BatchNormalization, (28, 28, 1), (8, 16, 32))


def load(part):
    images, labels = fashion_mnist.load(fashion_mnist.DIRECTORY, part)
    return images, np.float32((images > 0.1) & np.isin(labels, SHOES)[:, None, None, None])


def main():
    warnings.filterwarnings("ignore", "The loss 'dice' mixes")
    (images, masks), (tested, wanted) = load("train"), (part[:1000] for part in load("t10k"))
    timing.header("Dice loss", "K × rows", "peak MB", "test Dice")
    for name, (options, steps) in METHODS.items():
        model = network(0) if options is None else ksb.prepare(network(0), **options)
        adam = keras.optimizers.Adam(gradient_accumulation_steps=steps if steps > 1 else None)
        model.compile(adam, keras.losses.Dice())
        adam.build(model.trainable_weights)
        start, scores, rows = [v.numpy() for v in adam.variables], [], BATCH // steps
        for seed in fashion_mnist.SEEDS:
            model.set_weights(network(seed).get_weights())
            adam.set_weights(start)
            used = np.random.default_rng(seed).permutation(len(images))[: BATCH * UPDATES]
            model.fit(images[used], masks[used], rows, shuffle=False, verbose=0)
            # The statistics are made exact for all, so that only the training is compared.
            ksb.recalibrate(model, images[used[:480]], batch_size=BATCH, verbose=0)
            found = model.predict(tested, 250, verbose=0) > 0.5
            scores.append(200 * (found * wanted).sum() / (found.sum() + wanted.sum()))
        step = functools.partial(model.train_on_batch, images[:rows], masks[:rows])
        peaks = np.reshape([timing.peak_of(step) for _ in range(7 * steps)], (7, steps))
        peak = np.median(peaks.max(1))
        timing.row(
            name,
            f"{steps} × {rows}",
            f"{peak:.1f}",
            f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}",
        )


if __name__ == "__main__":
    main()
