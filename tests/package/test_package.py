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
def test_the_demo_shows_the_difference():
    # It makes virtual devices after importing the package, so the import starts none.
    printed = h.run_python("-m", "keras_syncbn.demo", "--epochs=3", "--accumulate=2")
    assert "accumulated=True)" in printed
    accuracy, memory, mean, variance = (
        [float(cell.rstrip("%")) for cell in line.split()[-2:]]
        for line in printed.splitlines()[-4:]
    )
    large = float(re.search(r"not split, it reaches (\S+)%", printed).group(1))
    assert accuracy[1] - accuracy[0] > (large - accuracy[0]) / 2 > 3
    assert memory[0] > memory[1] * 2
    assert max(mean[1], variance[1]) < 1e-5
    # Keras 2 averages the replicas' statistics, so only its variance is off.
    assert min(mean[0], variance[0]) > 1e-2 if h.KERAS_3 else mean[0] < 1e-5 < 1e-4 < variance[0]


@pytest.mark.slow
@h.keras_3_only
def test_the_readme_shows_what_its_code_prints(capsys):
    code, shown = re.findall(
        r"^```\w+\n(.*?)^```", (h.ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE
    )
    exec(code, {})
    printed = capsys.readouterr().out
    assert printed.splitlines()[:-1] == shown.splitlines()[:-1]
    accuracies = [int(re.search(r"(\d+)%", text).group(1)) for text in (printed, shown)]
    assert accuracies[0] == pytest.approx(accuracies[1], abs=3)
