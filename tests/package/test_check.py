"""`python -m keras_syncbn.check`."""

import pytest
import tensorflow as tf

from keras_syncbn import check
from keras_syncbn._layer import fusion
from keras_syncbn._statistics.moments import Moments
from tests.helpers import harness as h


@pytest.mark.slow
def test_every_mode_agrees_where_the_stock_layer_does_not():
    lines = h.run_python("-m", "keras_syncbn.check", CUDA_VISIBLE_DEVICES="").splitlines()
    assert sum(line.endswith("  ok") for line in lines) == len(check.MODES)
    (stock,) = (line.split() for line in lines if line.startswith("stock layer"))
    assert float(stock[2]) > 1e-2 and float(stock[3]) < 1e-4


def test_a_mismatch_and_an_error_are_reported(monkeypatch, capsys):
    monkeypatch.setattr(Moments, "to_sums", lambda self, origin: tf.stack(self))
    monkeypatch.setattr(fusion, "activate", None)
    assert check.report(h.strategy(1), [check.Mode("a", {}), check.Mode("b", {"fuse": True})]) == 1
    printed = capsys.readouterr().out
    assert "MISMATCH" in printed and "FAILED" in printed and "Do not use here: a, b." in printed
