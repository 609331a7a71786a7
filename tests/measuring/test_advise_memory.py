"""`advise` with `memory_mb`. TensorFlow counts memory only if it is told before it starts."""

import contextlib
import gc

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from keras_syncbn._advising import lines
from keras_syncbn._advising.advice import Split
from keras_syncbn._advising.fitting import Fitter
from keras_syncbn._advising.lines import Peak
from keras_syncbn._advising.trials import Trials
from keras_syncbn._kernels import dispatch
from tests.helpers import harness as h
from tests.helpers.harness import keras

X = np.random.default_rng(0).normal(size=(64, 32, 32, 4)).astype("float32")


def build(loss, **compiled):
    stack = [keras.layers.Dense(32, "tanh") for _ in range(8)]
    last = keras.layers.GlobalAveragePooling2D(), keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input(X.shape[1:]), *stack, *last])
    model.compile("sgd", loss, **compiled)
    return model


def advised(budget, loss="mse", **compiled):
    data = X, np.zeros((64, 32))
    return ksb.advise(
        lambda: build(loss, **compiled), data, batch_size=64, memory_mb=budget, verbose=0
    )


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


def check_that_a_loss_has_its_exact_shapes_as_in_training():
    shapes = []

    def noting(y_true, y_pred):
        shapes.extend([y_pred.shape[0]] * tf.inside_function())
        return pairing(y_true, y_pred)

    assert "micro_batch_size" in advised(8, noting).options
    assert 64 in shapes, shapes


def check_that_a_wide_batch_counts_once():
    def shallow():
        model = keras.Sequential([keras.Input((4096,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    data = np.ones((1024, 4096), "float32"), np.ones((1024, 1), "float32")
    advice = ksb.advise(shallow, data, batch_size=1024, memory_mb=24, steps=1, verbose=0)
    assert advice.options == {} and 16 < advice.peak_mb < 20, advice


def work():
    check_accumulation_without_recomputing()
    check_that_a_wide_batch_counts_once()
    check_that_a_loss_has_its_exact_shapes_as_in_training()
    with pytest.raises(ValueError, match=r"A step on 2 of the batch's 64 rows.*`tf.shape`"):
        advised(100, lambda y_true, y_pred: tf.math.top_k(y_pred[:, 0], 8).values)
    with pytest.raises(ValueError, match=r"A step on ([3-9]|\d\d) of the batch's 64 rows"):
        advised(12, lambda y_true, y_pred: tf.ensure_shape(tf.squeeze(y_pred[::2, 0], 0), []))
    assert list(advised(40, run_eagerly=True).options) == ["micro_batch_size"]
    peaks, measure = [], Trials._peak_of
    Trials._peak_of = lambda *given: peaks.append(measure(*given)) or peaks[-1]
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
    with pytest.raises(ValueError, match=r"Not even one row.*may need more still"):
        advised_pairs(10, replicas=1)


@pytest.mark.slow
def test_the_advice_keeps_to_its_budget():
    h.run_python("-m", "tests.measuring.test_advise_memory", TF_CPU_ALLOCATOR_USE_BFC="true")


def test_memory_that_is_not_counted_is_an_error(monkeypatch):
    def refuse(_):
        raise ValueError("Allocator stats not available")

    monkeypatch.setattr(tf.config.experimental, "reset_memory_stats", refuse)
    with pytest.raises(ValueError, match="TF_CPU_ALLOCATOR_USE_BFC"):
        advised(100)


class Imagined:
    """Stands in for `Trials`. Stock holds 10 MB, and a step takes `network(n) + loss(rows)`."""

    weights_mb, holds_whole_loss, poor_saving = 0, False, None

    def __init__(self, network, loss=lambda rows: 0, noise=0.0, seed=0):
        self.network, self.loss, self.totals, self.sizes = network, loss, [], []
        self.noise, self.rng = noise, np.random.default_rng(seed)

    def step(self, options, rows):
        options = options or {}
        at_once = min(rows, options.get("micro_batch_size", rows))
        return self.network(at_once) / (4 if options.get("recompute") else 1) + self.loss(rows)

    @contextlib.contextmanager
    def of(self, options, any_rows):
        def measure(rows):
            peak = Peak(10, self.step(options, rows) * (1 - self.noise * self.rng.random()))
            self.totals.append(peak.total)
            return peak

        self.sizes += [options["micro_batch_size"]] if "micro_batch_size" in (options or {}) else []
        yield measure

    def fitter(self, rows, budget):
        return Fitter(self, Split(rows, 1, None), budget)


NETWORKS = {
    "a line": lambda rows: rows,
    "a line with a high start": lambda rows: 60 + rows / 2,
    "level at first": lambda rows: max(60, rows),
}


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
@pytest.mark.parametrize("loss_mb", [0, 40], ids=["no loss", "a loss that pairs rows"])
@pytest.mark.parametrize("rows", [50, 200, 700, 5000])
def test_the_search_keeps_to_the_budget_and_uses_half_of_it(network, loss_mb, rows):
    for seed in range(20):
        trials = Imagined(network, lambda n: loss_mb * (n / rows) ** 2, 0.1, seed)
        options, _ = trials.fitter(rows, 100).first_that_fits()
        needed = 10 + trials.step(options, rows)
        assert needed <= 100 and max(trials.totals) < 150
        assert len(trials.sizes) <= (5 if loss_mb else 2)
        assert needed > 50 or "micro_batch_size" not in options
        for earlier in ({}, {"recompute": True})[: len(options)]:
            assert 10 + trials.step(earlier, rows) > 85


@pytest.mark.parametrize("per_row", [0, 0.1, 1, 10])
def test_a_loss_that_cannot_fit_is_refused_before_it_takes_much_more(per_row):
    trials = Imagined(lambda rows: per_row * rows, lambda rows: (rows / 100) ** 2)
    with pytest.raises(ValueError, match="Not even one row"):
        trials.fitter(5000, 100).first_that_fits()
    assert max(trials.totals) < 145 and len(trials.sizes) <= 7


def test_a_peak_that_rises_in_steps_still_gives_large_pieces():
    for budget in range(30, 130, 7):
        trials = Imagined(lambda rows: 2 ** np.ceil(np.log2(rows)))
        options, peak = trials.fitter(4000, budget).first_that_fits()
        assert (budget - 10) / 3 < peak.step < budget - 10, (budget, options)


@pytest.mark.parametrize("rows", [260, 290, 310])
def test_the_step_of_fit_decides_whether_the_whole_batch_fits(rows):
    class HigherOnAnyRows(Imagined):
        @contextlib.contextmanager
        def of(self, options, any_rows):
            with super().of(options, any_rows) as measure:
                yield lambda n: Peak(10, measure(n).step * (1.3 if any_rows else 1))

    options, _ = HigherOnAnyRows(lambda rows: rows).fitter(rows, 100).first_that_fits()
    assert options == {"recompute": True}


def test_pieces_are_all_of_one_size_if_that_is_near():
    for rows, size in ((3000, 250), (2816, 256)):
        options, _ = Imagined(lambda rows: rows).fitter(rows, 100).first_that_fits()
        assert options["micro_batch_size"] == size


def test_pieces_have_the_peak_that_shows_only_in_many_steps_of_one_piece():
    _, peak = lines.of_pieces(lambda rows: Peak(0, 90 if rows == 4 else 60), 4, 4, 64, 200)
    assert peak.step == 90


def test_there_is_room_for_one_more_copy_of_the_largest_weight():
    peak = Peak(held=70, step=50, largest_weight=12)
    assert peak.with_room == pytest.approx(138) and peak.spare(194) == pytest.approx(2)


def test_stocks_need_is_extrapolated_only_from_trials_that_have_grown():
    assert Imagined(lambda rows: 5 + rows).fitter(5000, 100).stock_mb() == pytest.approx(5015)
    assert Imagined(lambda rows: 70 + rows).fitter(5000, 100).stock_mb() is None


def test_scratch_space_on_few_rows_is_not_taken_for_theirs():
    line = lines.of_rows_at_once(lambda rows: Peak(0, (64 if rows < 4 else 32) + rows), 2, 64, 56)
    assert 17 <= line.rows_within(56) <= 18 and line.total_at(64) < 100
    assert max(peak.step for peak in line.values()) < 70


if __name__ == "__main__":
    work()
