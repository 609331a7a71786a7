"""Whole training steps."""

import functools
import itertools
import json
import os
import subprocess
import sys

import keras
import tensorflow as tf
import tf_keras

import keras_syncbn as ksb
from benchmarks import networks, profiling, timing
from benchmarks.collectives import Counter

SGD = ksb.wrap_optimizer(keras.optimizers.SGD)


def resnet_step(strategy, kind, batch=64, blocks=3, synchronized=False, **accumulation):
    K = tf_keras if kind == "tf-keras" else keras
    cls = ksb.BatchNormReplica if kind == "ours" else K.layers.BatchNormalization
    norm = None if kind == "none" else functools.partial(cls, synchronized=synchronized)
    with strategy.scope():
        model = networks.resnet(K, norm, blocks)
        optimizer = (SGD if kind == "ours" else K.optimizers.SGD)(0.01, 0.9, **accumulation)
    return networks.training_step(strategy, model, optimizer, batch)


def collectives(make, calls=1):
    """Counted on a step of its own, since counting takes time."""
    with Counter().watch() as counter:
        step = make()
        counter.take(2)
        for _ in range(calls):
            step()
    return f"{counter.take(2):g}"


def resnet20():
    strategy = timing.cpu_strategy(2)
    makers = {
        kind + ", synchronized" * synchronized: functools.partial(
            resnet_step, strategy, kind, synchronized=synchronized
        )
        for synchronized, kinds in ((False, "stock tf-keras ours none"), (True, "stock ours"))
        for kind in kinds.split()
    }
    times = timing.interleave({name: make() for name, make in makers.items()}, least=60)
    timing.header("ResNet-20 step, batch 64, 2 replicas", "ms", "stock / this", "collectives")
    for name, make in makers.items():
        stock = times["stock, synchronized" if "," in name else "stock"]
        timing.row(
            name, timing.ms(times[name]), timing.spread(stock / times[name]), collectives(make)
        )


def profile():
    """Where the time of a ResNet-20 step goes, summed over both replicas' threads."""
    strategy = timing.cpu_strategy(2)
    timing.header("ms in ops, both replicas", *profiling.GROUPS)
    for kind, synchronized in itertools.product(("stock", "ours"), (False, True)):
        times = profiling.by_group(resnet_step(strategy, kind, synchronized=synchronized))
        timing.row(kind + ", synchronized" * synchronized, *(f"{t:.0f}" for t in times.values()))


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
    if kind == "ours":
        model, optimizer = ksb.convert(model), ksb.wrap_optimizer(optimizer)
    return model, networks.training_step(tf.distribute.get_strategy(), model, optimizer, 8, known)


def statistics_update():
    model, step = resnet50_step("ours")
    variables = list(filter(ksb.is_statistic, model.trainable_weights))
    with tf.GradientTape() as tape:
        y = model(tf.random.normal((1, 224, 224, 3)), training=True)
    gradients = tape.gradient(y, variables)

    optimizer = SGD()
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
    counted = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"  # no other allocator keeps figures
    if counted:
        tf.config.experimental.reset_memory_stats("CPU:0")
    later = timing.interleave({"step": step}, least=3, warm_up=0)["step"]
    growth, tensors = timing.peak_megabytes() - before, ""
    if counted:
        memory = tf.config.experimental.get_memory_info("CPU:0")
        tensors = f"{(memory['peak'] - memory['current']) / 2**20:.0f}"
    print(json.dumps([f"{first:.1f}", timing.spread(later * 1e3, 0), f"{growth:.0f}", tensors]))


def _probed(network, kind, **options):
    program = f"from benchmarks.steps import probe; probe({network!r}, {kind!r}, **{options})"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


_PROBED = ("trace and first step, s", "later steps, ms", "process growth, MB", "tensors, MB")


def first_step_and_memory():
    timing.header("ResNet-50, batch 8", *_PROBED)
    for known, kind in itertools.product((True, True, False), ("stock", "ours")):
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
