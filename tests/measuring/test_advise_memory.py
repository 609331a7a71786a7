"""`advise` with `memory_mb`. TensorFlow counts memory only if it is told before it starts."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._advising import fitting
from keras_syncbn._advising.lines import Line, Peak
from keras_syncbn._kernels import dispatch
from tests.helpers import harness as h
from tests.helpers.harness import keras

X = np.random.default_rng(0).normal(size=(64, 32, 32, 4)).astype("float32")


def build(loss):
    stack = [keras.layers.Dense(32, "tanh") for _ in range(8)]
    last = keras.layers.GlobalAveragePooling2D(), keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input(X.shape[1:]), *stack, *last])
    model.compile("sgd", loss)
    return model


def advised(budget, loss="mse"):
    data = X, np.zeros((64, 32))
    return ksb.advise(lambda: build(loss), data, batch_size=64, memory_mb=budget, verbose=0)


def pairing(y_true, y_pred):
    return tf.reduce_logsumexp(y_pred @ tf.transpose(y_pred), 1)


def advised_pairs(budget, replicas):
    """The loss's matrix of 2,048 rows takes 16 MB, and the network next to nothing."""

    def small():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
        model.compile("sgd", pairing)
        return model

    data = (X.reshape(-1, 4)[:2048],) * 2
    split = {"batch_size": 2048, "replicas": replicas}
    return ksb.advise(small, data, memory_mb=budget, steps=1, verbose=0, **split)


def wide():
    stack = [keras.layers.Dense(1024, "relu"), keras.layers.Dense(1024, "relu")]
    model = keras.Sequential([keras.Input((4,)), *stack, keras.layers.Dense(4)])
    model.compile(h.SGD(gradient_accumulation_steps=5), "mse")
    return model


def check_accumulation_without_recomputing():
    x, memory = X.reshape(-1, 4), lambda: tf.config.experimental.get_memory_info("CPU:0")
    advice = ksb.advise(wide, (x, x), batch_size=4096, memory_mb=48, steps=1, verbose=0)
    assert list(advice.options) == ["micro_batch_size"], advice
    gc.collect()
    before, model = memory()["current"], ksb.prepare(wide(), **advice.options)
    tf.config.experimental.reset_memory_stats("CPU:0")
    for _ in range(5):
        model.train_on_batch(x[:4096], x[:4096])
    assert 24 < (memory()["peak"] - before) / 2**20 <= 48, advice


def work():
    check_accumulation_without_recomputing()
    peaks, measure = [], fitting.Fitter._peak_of
    fitting.Fitter._peak_of = lambda *given: peaks.append(measure(*given)) or peaks[-1]
    advice = advised(8)
    assert advice.options["recompute"] and advice.options["micro_batch_size"] > 1, advice
    assert 4 < advice.peak_mb <= 8 and max(peaks) < 12, (advice, peaks)
    assert (advice := advised(500)).options == {} and not dispatch._compiled
    assert "where stock Keras needs about" in " ".join(str(advice).split())
    with pytest.raises(ValueError, match=r"Not even one row.*needs about.*batch\.$"):
        advised(1)
    with pytest.raises(ValueError, match=r"Not even one row.*`loss_splits=True`"):
        advised(1, lambda y_true, y_pred: (y_true - y_pred) ** 2)
    assert advised_pairs(500, replicas=4).peak_mb > 32


@pytest.mark.slow
def test_the_advice_keeps_to_its_budget():
    h.run_python("-m", "tests.measuring.test_advise_memory", TF_CPU_ALLOCATOR_USE_BFC="true")


def test_memory_that_is_not_counted_is_an_error(monkeypatch):
    def refuse(_):
        raise ValueError("Allocator stats not available")

    monkeypatch.setattr(fitting.tf.config.experimental, "reset_memory_stats", refuse)
    with pytest.raises(ValueError, match="TF_CPU_ALLOCATOR_USE_BFC"):
        advised(100)


@pytest.mark.parametrize(("budget", "expected"), [(1000, 100), (70, 50), (10.5, 0)])
def test_trials_grow_along_a_line_and_never_far_beyond_the_budget(budget, expected):
    line = Line(lambda rows: Peak(10, (3 + rows) / 1.12 * 60 / 53))
    assert line.grow(1, 100, budget) in (expected, expected - 1)
    assert max(peak.total for peak in line.peaks.values()) < max(1.1 * budget, 15)


def test_trials_allow_for_a_peak_that_grows_with_the_square_of_the_rows():
    grown, run = (Line(lambda rows: Peak(0, (rows / 100) ** 2)) for _ in range(2))
    assert grown.grow(2, 5000, 100) == pytest.approx(945, rel=0.1)
    assert run.run_up_to(2, 5000, 100).with_room > 100
    assert max(peak.total for line in (grown, run) for peak in line.peaks.values()) <= 125


def test_a_budget_below_every_trial_still_gives_many_rows():
    line = Line(lambda rows: Peak(10, rows / 112))
    assert line.grow(1000, 2000, 20) == 1000 and line.estimated_rows(19) in (899, 900)


def test_a_chance_rise_in_the_peak_of_pieces_refuses_nothing():
    line = Line(lambda rows: Peak(0, 13 if rows < 80 else 17))
    assert line.run_up_to(40, 4000, 20).step == 17 and not line.is_bent


def test_two_close_trials_with_one_peak_allow_no_leap():
    line = Line(lambda rows: Peak(4, 2 ** np.ceil(np.log2(rows / 3))))
    assert line.grow(42, 256, 24) < 64 and max(line.peaks) < 64
    level = Line(lambda rows: Peak(3.5, 2 ** np.ceil(np.log2(rows / 4))))
    assert 42 < level.grow(42, 256, 24) < 128
    assert len(level.peaks) > 2 and max(level.peaks) <= 128


def test_scratch_space_on_few_rows_is_not_taken_for_theirs():
    line = Line(lambda rows: Peak(0, (64 if rows < 4 else 32) + rows))
    assert line.grow(2, 64, 50 * 1.12) in (17, 18)
    assert line.total_at(64) < 100 and max(peak.step for peak in line.peaks.values()) < 70


if __name__ == "__main__":
    work()
