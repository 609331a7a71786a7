"""What `updates="call"`, `accumulated=True` and `PreciseBN` cost, each beside the plain way."""

import functools

import keras
import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from benchmarks import classifiers, layer, networks, timing


def updates_by_call():
    timing.header("one layer", "default ms", '`updates="call"` ms', "call / default")
    by_call = functools.partial(ksb.BatchNormReplica, updates="call")
    for shape in (layer.LARGE, (24, 20, 20, 96), (4096, 256), (32, 64)):
        classes = {"default": ksb.BatchNormReplica, "call": by_call}
        works = {k: layer.keras_work(cls, shape, -1, "float32", "") for k, cls in classes.items()}
        times = timing.interleave(works, budget=3, least=40)
        ratio = timing.spread(times["call"] / times["default"])
        timing.row(shape, *map(timing.ms, times.values()), ratio)


def accumulated(strategy):
    columns = "synchronized ms", "accumulated ms", "ratio", "peak MB", "peak MB, accumulated"
    timing.header("8 micro-batches", *columns)
    alone, resnet20 = tf.distribute.get_strategy(), functools.partial(networks.resnet, keras)
    for name, network, where, rows in (
        ("dense, 3 layers, 2 rows", classifiers.dense, alone, 2),
        ("ResNet-20, 2 rows", resnet20, alone, 2),
        ("ResNet-20, 2 replicas of 2 rows", resnet20, strategy, 4),
    ):
        works = {}
        for option in ("synchronized", "accumulated"):
            with where.scope():
                model = network(functools.partial(ksb.BatchNormReplica, **{option: True}))
                optimizer = ksb.wrap_optimizer(keras.optimizers.SGD)(gradient_accumulation_steps=8)
            step = networks.training_step(where, model, optimizer, rows)
            works[option] = lambda step=step: [step() for _ in range(8)]
        times = timing.interleave(works, budget=4, least=20)
        peaks = (np.median([timing.peak_of(work) for _ in range(5)]) for work in works.values())
        ratio = timing.spread(times["accumulated"] / times["synchronized"])
        timing.row(
            name, *map(timing.ms, times.values()), ratio, *(f"{p:.2f}" if p else "" for p in peaks)
        )


def precise_bn(cases=None):
    timing.header("ResNet-20", "rows", "forward pass ms", "`PreciseBN` ms", "ratio")
    ours, stock = ksb.BatchNormReplica, keras.layers.BatchNormalization
    for cls, rows in cases or ((ours, 2048), (ours, 512), (stock, 512)):
        x = np.random.default_rng(0).normal(size=(rows, 32, 32, 3)).astype("float32")
        model = networks.resnet(keras, cls)
        forward = tf.function(functools.partial(model, training=True))
        callback = ksb.PreciseBN(x, batch_size=64)
        callback.set_model(model)
        callback.set_params({})
        works = {
            "forward": lambda f=forward, x=x: [f(part) for part in np.split(x, len(x) // 64)],
            "precise": lambda c=callback: (c.on_epoch_begin(0), c.on_epoch_end(0)),
        }
        times = timing.interleave(works, least=7, warm_up=1)
        ratio = timing.spread(times["precise"] / times["forward"])
        timing.row(cls.__name__, rows, *map(timing.ms, times.values()), ratio)


def all_modes():
    strategy = timing.cpu_strategy(2)
    updates_by_call()
    accumulated(strategy)
    precise_bn()
