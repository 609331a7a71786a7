"""What `micro_batch_size` saves and costs, and whether `advise` keeps to its budget."""

import functools
import os
import time

# This allocator counts small tensors too.
os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"

import keras
import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from benchmarks import networks, segmenters, timing

Norm = keras.layers.BatchNormalization
BATCH, SIZE, CAP = 256, 16, 700  # rows, rows, and MB
resnet = functools.partial(networks.resnet, keras, Norm)
unet = functools.partial(segmenters.unet, Norm)
entropy = keras.losses.CategoricalCrossentropy(from_logits=True)


def contrastive(y_true, y_pred):
    logits = tf.matmul(y_pred, y_true, transpose_b=True)
    return tf.reduce_logsumexp(logits, 1) - tf.linalg.diag_part(logits)


def data_for(model, rows):
    shapes = model.input_shape, model.output_shape
    return tuple(tf.random.uniform((rows, *shape[1:])) for shape in shapes)


def update_of(network, loss, rows=BATCH, steps=None, **options):
    """Returns one update as `fit` takes it, in `steps` batches. Without options it is stock's."""
    model = ksb.prepare(network(), **options) if options else network()
    model.compile(keras.optimizers.SGD(1e-4, gradient_accumulation_steps=steps), loss)
    batches = iter(tf.data.Dataset.from_tensors(data_for(model, rows // (steps or 1))).repeat())
    model.make_train_function()
    return lambda: [model.train_function(batches) for _ in range(steps or 1)]


def beside_whole_batch():
    steps = BATCH // SIZE
    cases = {
        contrastive: {"stock, whole": {}, "pieces": {"micro_batch_size": SIZE}},
        entropy: {
            "stock, whole": {},
            "stock accumulation": {"steps": steps},
            "accumulating by hand": {"steps": steps, "fuse": True},
            "pieces": {"micro_batch_size": SIZE},
        },
    }
    timing.header("ResNet-20, 256 rows", "way", "ms", "time / stock's", "peak MB", "stock's / peak")
    for loss, ways in cases.items():
        works = {name: update_of(resnet, loss, **options) for name, options in ways.items()}
        times = timing.interleave(works, least=7, warm_up=1)
        peaks = {
            n: np.median([timing.peak_of(work) for _ in range(3)]) for n, work in works.items()
        }
        for name in works:
            ratio = timing.spread(times[name] / times["stock, whole"])
            saved = f"{peaks[name]:.0f}", f"{peaks['stock, whole'] / peaks[name]:.1f}"
            kind = "contrastive" if loss is contrastive else "cross-entropy"
            timing.row(kind, name, timing.ms(times[name]), ratio, *saved)


def ten_times_as_many():
    timing.header("pieces of 16, contrastive", "traces of the model", "peak MB")
    for rows in (BATCH // 2, 5 * BATCH):
        traces = []

        def counting(traces=traces):
            counter = keras.layers.Lambda(lambda x: traces.append(1) or x, lambda shape: shape)
            return keras.Sequential([keras.Input((32, 32, 3)), counter, resnet()])

        update = update_of(counting, contrastive, rows, micro_batch_size=SIZE)
        update()
        timing.row(rows // SIZE, len(traces), f"{timing.peak_of(update):.1f}")


def compiled(network, loss):
    model = network()
    model.compile("adam", loss)
    return model


def total_of(model, batch):
    """Returns the MB of a real step, with the weights, the optimizer and the batch."""
    before = model.trainable_weights if model.train_function is None else ()
    step = functools.partial(model.train_on_batch, *batch)
    if before:
        model.train_on_batch(*(part[:1] for part in batch))
    held = [*batch, *model.weights, *model.optimizer.variables]
    if "micro_batch_size" in model.get_config().get("keras_syncbn", ()):
        held += model.trainable_weights
    return sum(4 * np.prod(tuple(part.shape)) for part in held) / 2**20 + timing.peak_of(step)


def largest_batch():
    """A line through two sizes gives a first guess, which is lowered until it fits."""
    timing.header(f"U-Net with Dice within {CAP} MB", "rows", "MB")
    for options, few, many in ((None, 8, 24), ({"micro_batch_size": 8}, 300, 600)):
        model = compiled(unet, keras.losses.Dice())
        model = model if options is None else ksb.prepare(model, **options)
        low, high = (total_of(model, data_for(model, rows)) for rows in (few, many))
        rows = int(many + (0.98 * CAP - high) * (many - few) / (high - low))
        while (total := total_of(model, data_for(model, rows))) > CAP:
            rows = int(0.93 * rows * CAP / total)
        timing.row(options or "stock", rows, f"{total:.0f}")


def dense():
    stack = [
        layer for _ in range(6) for layer in (keras.layers.Dense(256), Norm(), keras.layers.ReLU())
    ]
    return keras.Sequential([keras.Input((64,)), *stack, keras.layers.Dense(10)])


def attention():
    x = inputs = keras.Input((128, 32))
    for _ in range(3):
        x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(2, 16)(x, x))
    return keras.Model(inputs, keras.layers.Dense(10)(keras.layers.GlobalAveragePooling1D()(x)))


def advice():
    """Each network has a loss, a batch size and three budgets in MB."""
    cases = {
        "U-Net": (unet, keras.losses.Dice(), 32, (100, 300, 800)),
        "ResNet-8": (functools.partial(resnet, 1), contrastive, 128, (20, 80, 200)),
        "inverted residuals": (
            functools.partial(networks.inverted_residuals, keras, Norm),
            entropy,
            32,
            (20, 120, 400),
        ),
        "dense": (dense, entropy, 2048, (15, 30, 80)),
        "attention": (attention, entropy, 128, (20, 100, 400)),
    }
    timing.header("network", "budget", "options", "advised MB", "measured MB", "of the budget", "s")
    for name, (network, loss, rows, budgets) in cases.items():
        build = functools.partial(compiled, network, loss)
        batch = data_for(build(), rows)
        for budget in budgets:
            start = time.perf_counter()
            found = ksb.advise(build, batch, batch_size=rows, memory_mb=budget, verbose=0)
            seconds = f"{time.perf_counter() - start:.0f}"
            (model := ksb.prepare(build(), **found.options)).train_on_batch(*batch)
            total = max(total_of(model, batch) for _ in range(2))
            used = f"{found.peak_mb:.0f}", f"{total:.0f}", f"{total / budget:.0%}"
            timing.row(name, budget, found.options, *used, seconds)
