"""The public names, the docs' code and the demo."""

import doctest
import inspect
import re
import runpy
import sys

import pytest

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras

DATA = "(model, data, *, steps=None, batch_size=None, verbose='auto')"
SIGNATURES = {
    "BatchNormReplica": (
        "(axis=-1, momentum=0.99, epsilon=0.001, center=True, scale=True, "
        "beta_initializer='zeros', gamma_initializer='ones', moving_mean_initializer='zeros', "
        "moving_variance_initializer='ones', beta_regularizer=None, gamma_regularizer=None, "
        "beta_constraint=None, gamma_constraint=None, renorm=False, renorm_clipping=None, "
        "renorm_momentum=0.99, synchronized=False, *, group_size=None, weighting='count', "
        "virtual_batch_size=None, unbiased=True, updates='optimizer', accumulated=False, "
        "fuse=False, momentum_warmup=False, trainable_statistics=True, **kwargs)"
    ),
    "PreciseBN": "(data, *, steps=None, batch_size=None, every=1)",
    "all_reduce": "(tensor, *, group_size=None)",
    "audit": DATA,
    "convert": "(model, **layer_options)",
    "is_statistic": "(variable)",
    "recalibrate": DATA,
    "prepare": "(model, *, loss_splits=None, micro_batch_size=<kept>, **options)",
    "revert": "(model, *, copy=False)",
    "stock_weights": "(model)",
    "WholeBatchLoss": "(loss, *, name=None)",
    "advise": "(model, data, *, batch_size, micro_batch_size=None, memory_mb=None, replicas=1, "
    "steps=None, verbose='auto')",
    "verify": "(build, data, *, batch_size, strategy=None, verbose='auto', **options)",
    "use_xla": "(enabled)",
    "wrap_model": "(model, *, loss_splits=None, micro_batch_size=<kept>)",
    "wrap_optimizer": "(optimizer_class, *, bn_momentum=None)",
}
PAGES = [p for p in h.ROOT.glob("docs/*.md") if "```python" in p.read_text()]


def signature(public):
    is_class = inspect.isclass(public)
    parameters = list(
        inspect.signature(public.__init__ if is_class else public).parameters.values()
    )
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters[is_class:]]))


def test_public_names_and_signatures():
    assert set(ksb.__all__) == {
        *SIGNATURES,
        "Advice",
        "Audit",
        "LayerAudit",
        "SyncBNWarning",
        "Verification",
    }
    assert {name: signature(getattr(ksb, name)) for name in SIGNATURES} == SIGNATURES


def test_the_version_heads_the_changelog():
    releases = re.findall(r"^## (\S+)", (h.ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert ksb.__version__ == next(name for name in releases if name != "Unreleased")


@h.keras_3_only
def test_the_layer_takes_every_stock_argument():
    stock = inspect.signature(keras.layers.BatchNormalization.__init__).parameters
    ours = inspect.signature(ksb.BatchNormReplica.__init__).parameters
    assert [(n, p.default) for n, p in ours.items() if n in stock] == [
        (n, p.default) for n, p in stock.items()
    ]


def test_docstring_examples():
    modules = {sys.modules[getattr(ksb, name).__module__] for name in ksb.__all__}
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 15
    assert not any(result.failed for result in results)


@pytest.mark.slow
@h.keras_3_only
@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    program = tmp_path / "example.py"
    program.write_text("\n".join(blocks))
    if "Strategy()" in program.read_text():
        # Its devices must be its own.
        assert "SyncBNWarning" not in h.run_python(program, cwd=tmp_path)
    else:
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(program))


@pytest.mark.slow
def test_the_demo_keeps_the_accuracy_in_less_memory():
    printed = h.run_python("-m", "keras_syncbn.demo")
    assert "recompute=True)" in printed and "Equal:" in printed and "Warning" not in printed
    stock, ours = (
        [float(cell.rstrip("%")) for cell in line.split()[-2:]]
        for line in printed.splitlines()[-4:-2]
    )
    assert ours[0] > max(stock[0] - 2, 80) and ours[1] < 26 < stock[1]


@pytest.mark.slow
@h.keras_3_only
@pytest.mark.parametrize("example", [0, 1])
def test_the_readme_shows_what_its_code_prints(example):
    def words(text):
        """Megabytes, rounding errors and the accuracy vary a little."""
        return re.sub(r"(need|about|by|accuracy:) [\d.e-]+", r"\1", " ".join(text.split()))

    blocks = re.findall(r"^```\w+\n(.*?)^```", (h.ROOT / "README.md").read_text(), re.S | re.M)
    code, shown = blocks[2 * example : 2 * example + 2]
    printed = h.run_python("-c", code)
    assert words(shown) in words(printed)
    accuracies = [list(map(int, re.findall(r"(\d+)%", text))) for text in (printed, shown)]
    assert accuracies[0] == pytest.approx(accuracies[1], abs=4)
