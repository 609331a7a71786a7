"""Whole training steps."""

import functools
import itertools
import json
import subprocess
import sys

import keras
import numpy as np
import tensorflow as tf
import tf_keras

import keras_syncbn as ksb
from benchmarks import classifiers, networks, profiling, timing
from benchmarks.collectives import Counter

# Each network, and its batch size over all replicas.
NETWORKS = {
    "ResNet-20": (networks.resnet, 64),
    "inverted residuals": (networks.inverted_residuals, 64),
    "EfficientNetB0": (networks.efficientnet, 16),
}


def network_step(strategy, kind, network=networks.resnet, batch=64, synchronized=False, **options):
    """`kind` is "stock", "ours", "fused" or "none", on Keras 3 or after "tf-keras, " on that.

    `options` go to the optimizer.
    """
    K, kind = tf_keras if kind.startswith("tf-keras") else keras, kind.removeprefix("tf-keras, ")
    norm = functools.partial(K.layers.BatchNormalization, synchronized=synchronized)
    with strategy.scope():
        model, base = network(K, None if kind == "none" else norm), K.optimizers.SGD
        if kind in ("ours", "fused"):
            model, base = ksb.convert(model, fuse=kind == "fused"), ksb.wrap_optimizer(base)
        optimizer = base(0.01, 0.9, **options)
    return networks.training_step(strategy, model, optimizer, batch)


def resnet_step(strategy, kind, blocks=3, **options):
    return network_step(
        strategy, kind, functools.partial(networks.resnet, blocks=blocks), **options
    )


def collectives(make, calls=1):
    """Counted on a step of its own, since counting takes time."""
    with Counter().watch() as counter:
        step = make()
        counter.take(2)
        for _ in range(calls):
            step()
    return f"{counter.take(2):g}"


def whole_steps(names=tuple(NETWORKS), kinds=("stock", "tf-keras, stock", "ours", "fused", "none")):
    strategy = timing.cpu_strategy(2)
    timing.header("2 replicas", "layer", "ms", "stock / this", "this / none", "peak tensors MB")
    for name in names:
        works = {kind: network_step(strategy, kind, *NETWORKS[name]) for kind in kinds}
        _compare(name, works)


def on_tf_keras():
    """Separates Keras's share of a step from the layer's. Needs `TF_USE_LEGACY_KERAS=1`."""
    legacy = (f"tf-keras, {kind}" for kind in ("stock", "fused", "none"))
    whole_steps(["ResNet-20"], ("stock", "none", *legacy))


def synchronized_steps():
    strategy = timing.cpu_strategy(2)
    timing.header("2 replicas", "layer", "ms", "stock / this", "this / none", "peak tensors MB")
    makers = {
        kind: functools.partial(network_step, strategy, kind, synchronized=True)
        for kind in ("stock", "ours", "fused", "none")
    }
    _compare("ResNet-20, synchronized", {kind: make() for kind, make in makers.items()})
    print("\nCollectives:", {kind: collectives(make) for kind, make in makers.items()})


def _compare(name, works):
    times = timing.interleave(works, budget=20, least=15)
    for kind, work in works.items():
        ratios = (times["stock"] / times[kind], times[kind] / times["none"])
        peak = np.median([timing.peak_of(work) for _ in range(3)])
        timing.row(
            name,
            kind,
            timing.ms(times[kind]),
            *map(timing.spread, ratios),
            f"{peak:.0f}" if peak else "",
        )


def compiled_fit():
    """`wrap_model` with and without `jit_compile=True`."""
    strategy = timing.cpu_strategy(2)
    timing.header("`fit` on 2 replicas", "uncompiled ms", "compiled ms", "uncompiled / compiled")
    for name, network in (
        ("dense, 3 layers", classifiers.dense),
        ("ResNet-8", functools.partial(networks.resnet, keras, blocks=1)),
    ):
        works = {}
        for jit in (False, True):
            with strategy.scope():
                model = ksb.wrap_model(network(ksb.BatchNormReplica))
                model.compile("sgd", "mse", jit_compile=jit)
            batch = tf.random.normal((64, *model.input_shape[1:])), tf.zeros((64, 10))
            data = tf.data.Dataset.from_tensors(batch).repeat()
            model.fit(data, steps_per_epoch=1, verbose=0, shuffle=False)
            batches = iter(strategy.experimental_distribute_dataset(data))
            works[jit] = functools.partial(model.train_function, batches)
        times = timing.interleave(works, budget=3)
        timing.row(name, *map(timing.ms, times.values()), timing.spread(times[False] / times[True]))


def profile(
    names=("ResNet-20", "inverted residuals"), kinds=("stock", "tf-keras, stock", "fused", "none")
):
    """Where the time of a step goes, summed over both replicas' threads."""
    strategy = timing.cpu_strategy(2)
    timing.header("ms in ops, both replicas", *profiling.GROUPS)
    for name, kind in itertools.product(names, kinds):
        times = profiling.by_group(network_step(strategy, kind, *NETWORKS[name]), steps=5)
        timing.row(f"{name}, {kind}", *(f"{t:.0f}" for t in times.values()))


def accumulation():
    strategy = timing.cpu_strategy(2)
    timing.header(
        "ResNet-8, micro-batch 16", "sync after", "ms per update", "collectives per update"
    )
    for steps in (1, 4, 16):
        options = {"batch": 16, "blocks": 1, "gradient_accumulation_steps": steps}
        makers = {
            str(after): functools.partial(
                resnet_step, strategy, "ours", sync_after_accumulate=after, **options
            )
            for after in (True, False)
        }
        works = {
            name: lambda step=make(), steps=steps: [step() for _ in range(steps)]  # noqa: B008
            for name, make in makers.items()
        }
        for name, times in timing.interleave(works).items():
            timing.row(
                f"K = {steps}",
                name,
                timing.spread(times * 1e3, 1),
                collectives(makers[name], steps),
            )


def resnet50_step(kind, known=True):
    model, optimizer = keras.applications.ResNet50(weights=None), keras.optimizers.SGD(0.01, 0.9)
    if kind != "stock":
        model, optimizer = ksb.convert(model, fuse=kind == "fused"), ksb.wrap_optimizer(optimizer)
    return model, networks.training_step(tf.distribute.get_strategy(), model, optimizer, 8, known)


def statistics_update():
    model, step = resnet50_step("ours")
    variables = list(filter(ksb.is_statistic, model.trainable_weights))
    with tf.GradientTape() as tape:
        y = model(tf.random.normal((1, 224, 224, 3)), training=True)
    gradients = tape.gradient(y, variables)

    optimizer = ksb.wrap_optimizer(keras.optimizers.SGD)()
    update = tf.function(lambda given: optimizer.apply_gradients(zip(given, variables)))
    traced = update.get_concrete_function(gradients)
    times = timing.interleave({"step": step, "update": lambda: traced(gradients)}, least=5)
    timing.header("ResNet-50, batch 8", "step ms", "statistics update ms", "% of the step")
    timing.row(
        "53 layers",
        *map(timing.ms, times.values()),
        timing.spread(100 * times["update"] / times["step"]),
    )


def probe(network, kind, replicas=1, **options):
    """In a process of its own: the time of the first step and of later ones, and their memory."""
    if network == "resnet50":
        step = resnet50_step(kind, **options)[1]
    else:
        step = resnet_step(timing.cpu_strategy(replicas), kind, **options)
    before, first = timing.peak_megabytes(), timing.seconds(step)
    later = timing.interleave({"step": step}, least=3, warm_up=0)["step"]
    growth, peak = timing.peak_megabytes() - before, timing.peak_of(step)
    tensors = f"{peak:.0f}" if peak else ""
    print(json.dumps([f"{first:.1f}", timing.spread(later * 1e3, 0), f"{growth:.0f}", tensors]))


def _probed(network, kind, **options):
    program = f"from benchmarks.steps import probe; probe({network!r}, {kind!r}, **{options})"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


_PROBED = ("trace and first step, s", "later steps, ms", "process growth, MB", "tensors, MB")


def first_step_and_memory():
    timing.header("ResNet-50, batch 8", *_PROBED)
    for known, kind in itertools.product((True, False), ("stock", "ours", "fused")):
        name = kind if known else f"{kind}, unknown batch"
        timing.row(name, *_probed("resnet50", kind, known=known))


def scaling():
    timing.header("ours", *_PROBED)
    for name, options in (
        ("9 layers, batch 32, 1 replica", {}),
        ("93 layers", {"blocks": 15}),
        ("batch 320", {"batch": 320}),
        ("8 replicas of 32 rows", {"batch": 256, "replicas": 8}),
    ):
        timing.row(name, *_probed("resnet", "ours", **{"blocks": 1, "batch": 32, **options}))
