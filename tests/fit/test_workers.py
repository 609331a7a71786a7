"""Real processes under MultiWorkerMirroredStrategy."""

import itertools
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import (
    accumulated_fit,
    compiled_fit,
    in_pieces,
    mixing_losses,
    parity,
    recomputed,
    reference,
    trainers,
    workers,
)
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.split_fit import X, experiment


@pytest.mark.slow
def test_parity_with_one_process(tmp_path):
    table = itertools.product(("float16", "float32", "float64"), ("first", "last"), (False, True))
    cases = [parity.Case(dtype=d, layout=layout, forward_only=f) for d, layout, f in table]
    no_rows_on_one_worker, control = parity.Case((1, 4, 5, 5)), parity.Case(synchronized=False)
    *reports, missed = parity.compare([*cases, no_rows_on_one_worker, control], 2, tmp_path)
    assert [len(report) for report in reports[:2]] == [8, 5]
    assert not any(map(parity.misses, reports)), reports
    assert {"normalization output", "input gradient"} <= set(parity.misses(missed))


def branches(strategy):
    """Parallel synchronized branches under a loss scaler, with an overflow on the last replica."""
    with strategy.scope():
        layers = [h.built_layer((None, 3), synchronized=True) for _ in range(3)]
        optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(0.0))
        ksb.wrap_optimizer(optimizer)
    variables = [weight for layer in layers for weight in layer.trainable_weights]

    def step(x, factor):
        with tf.GradientTape() as tape:
            outputs = [layer(x * (i + 1), training=True) for i, layer in enumerate(layers)]
            loss = tf.reduce_sum(outputs) + factor * tf.reduce_sum(layers[0].beta)
        optimizer.apply_gradients(
            zip(h.scaled_gradients(optimizer, tape, loss, variables), variables)
        )

    run = tf.function(lambda *arguments: strategy.run(step, arguments), autograph=False)
    mine = X if workers.index() == 0 else X[:0]
    run(tf.constant(mine), tf.constant(1.0))
    run(tf.constant(mine + 9), tf.constant(np.inf if workers.index() else 1.0))
    return [(layer.moving_mean.numpy(), layer.moving_variance.numpy()) for layer in layers]


def remembering(scope):
    model = accumulated_fit.start(0, scope)
    return accumulated_fit.train(model, accumulated_fit.X).get_weights()


def updating_itself(strategy):
    with strategy.scope():
        layer = h.built_layer((None, 3), updates="call")
    mine = tf.constant(np.split(X, [5])[workers.index()])
    strategy.run(layer, (mine,), {"training": True})
    return layer.get_weights()[2:]


def padded_apart(strategy):
    """Each worker has its own length. Without a mask, both raise and can then go on."""
    loss, mine = ksb.WholeBatchLoss("mae"), workers.index()

    def step(outputs, masks):
        if masks:
            outputs._keras_mask = tf.ones(tf.shape(outputs)[:2], tf.bool)
        return loss(tf.zeros_like(outputs), outputs)

    def run(masks):
        traced = tf.function(
            lambda outputs: strategy.run(step, (outputs, masks)),
            [tf.TensorSpec((None, None, 1))],
            autograph=False,
        )
        return traced(tf.fill((1, 2 + mine, 1), 1.0 + mine)).numpy()

    with pytest.raises(tf.errors.InvalidArgumentError, match="one length"):
        run(masks=False)
    return [run(masks=True)]


def in_pieces_with_dice(size, strategy):
    """The first worker has more pieces than the second."""
    model = in_pieces.started(size, loss=trainers.dice, replicas=strategy)
    return [*in_pieces.outcome(model), model.predict(in_pieces.X, 9, verbose=0)]


def verified(strategy):
    """The workers read other rows, and must repeat the same rounds where the update differs."""
    build, (x, y) = trainers.survival()
    data = x + workers.index(), y
    found = [
        ksb.verify(build, data, batch_size=5, strategy=strategy, verbose=0, synchronized=each)
        for each in (True, False)
    ]
    assert [(each.equal, each.cause) for each in found] == [(True, None), (False, "normalization")]


def work(directory):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    results = {"fit": experiment(strategy.scope()), "branches": branches(strategy)}
    results |= {"accumulated": remembering(strategy.scope()), "call": updating_itself(strategy)}
    results["compiled"], in_xla, _ = compiled_fit.experiment(strategy.scope(), True, steps=3)
    assert in_xla == {True}
    results["whole"] = mixing_losses.train(
        strategy.scope(), mixing_losses.dice, batch=3, steps_per_execution=2
    )
    verified(strategy)
    results["pieces"] = in_pieces_with_dice(1, strategy)
    results["lengths"] = padded_apart(strategy)
    results["recomputed"] = recomputed.train(
        recomputed.unet, True, strategy.scope(), synchronized=True
    )
    with strategy.scope():
        model = h.dense_model()
    results["recalibrate"] = ksb.recalibrate(model, X, batch_size=10, verbose=0).get_weights()[2:4]
    (directory / f"results{workers.index()}").write_bytes(pickle.dumps(results))


@pytest.mark.slow
def test_training_on_two_workers_equals_one_device(tmp_path):
    workers.launch(2, ["-m", "tests.fit.test_workers", tmp_path], tmp_path)
    first, second = (pickle.loads((tmp_path / f"results{i}").read_bytes()) for i in range(2))
    h.assert_close(first["fit"], experiment(None), 1e-4)
    h.assert_close(first["branches"], [reference.moments([X * i]) for i in (1, 2, 3)])
    h.assert_close(first["recalibrate"], reference.moments([X]))
    h.assert_close(first["accumulated"], remembering(None))
    h.assert_close(first["call"], reference.moments([X]))
    h.assert_close(first["compiled"], compiled_fit.experiment(h.scope(2), False, steps=3)[0])
    h.assert_close(first["whole"], mixing_losses.train(None, mixing_losses.dice, batch=3))
    h.assert_close(first["pieces"], in_pieces_with_dice(None, 0))
    h.assert_close(first["lengths"], [(2 * 1 + 3 * 2) / 5 / 2])
    h.assert_close(first["recomputed"], recomputed.train(recomputed.unet, False))
    for name in first:
        h.assert_close(second[name], first[name], 0)


@pytest.mark.parametrize(("fault", "message"), [("sys.exit(3)", "exited with 3"), ("pass", "hung")])
def test_a_faulty_worker_fails_the_run_and_none_is_left(fault, message, tmp_path):
    program = f"""
import os, sys, time
print("pid", os.getpid(), flush=True)
time.sleep(1)
if '"index": 1' in os.environ["TF_CONFIG"]: {fault}
time.sleep(600)
"""
    with pytest.raises(workers.WorkerError, match=rf"Worker 1 {message}.*\npid \d+"):
        workers.launch(2, ["-c", program], tmp_path, time_limit=3)
    for log in tmp_path.glob("*.log"):
        with pytest.raises(ProcessLookupError):
            os.kill(int(log.read_text().split()[1]), 0)


if __name__ == "__main__":
    work(Path(sys.argv[1]))
