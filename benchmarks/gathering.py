"""What it costs to take a loss of the user's own on all replicas' rows."""

import functools

import keras
import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from benchmarks import segmenters, timing


def own_loss(y_true, y_pred):
    return keras.losses.binary_crossentropy(y_true, y_pred)


def step_of_fit(strategy, classes, loss, **options):
    """Returns one step on 16 images. Without options, the model is a stock one."""
    with strategy.scope():
        model = segmenters.unet(keras.layers.BatchNormalization, classes=classes)
        (ksb.prepare(model, **options) if options else model).compile("sgd", loss)
    batch = tf.random.normal((16, 96, 96, 3)), tf.round(tf.random.uniform((16, 96, 96, classes)))
    data = tf.data.Dataset.from_tensors(batch).repeat()
    model.fit(data, steps_per_epoch=1, verbose=0, shuffle=False)
    batches = iter(strategy.experimental_distribute_dataset(data))
    return functools.partial(model.train_function, batches)


def compare():
    strategy = timing.cpu_strategy(2)
    timing.header("U-Net on 2 replicas", "loss", "ms", "stock / this", "peak tensors MB")
    for classes in (1, 21):
        step = functools.partial(step_of_fit, strategy, classes)
        works = {
            "stock": step(own_loss),
            "Keras's own": step("binary_crossentropy", loss_splits=False),
            "loss_splits=True": step(own_loss, loss_splits=True),
            "gathered": step(own_loss, loss_splits=False),
        }
        times = timing.interleave(works, budget=20, least=15)
        for name, work in works.items():
            peak = np.median([timing.peak_of(work) for _ in range(5)])
            ratio = timing.spread(times["stock"] / times[name])
            timing.row(f"{classes} classes", name, timing.ms(times[name]), ratio, f"{peak:.0f}")
