"""`audit`, `recalibrate` and `PreciseBN` take any model, data and callbacks that `fit` takes."""

import numpy as np
import pandas
import pytest
import scipy.sparse
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import programs, reference
from tests.helpers.harness import keras
from tests.helpers.models import first_input, fit, small, values

layers = keras.layers
X = np.concatenate(h.pieces([(8, 3)] * 4)) / 2


def test_a_block_whose_call_is_traced_is_measured_and_trains_on():
    block = programs.Traced()
    model = ksb.prepare(keras.Sequential([keras.Input((3,)), block, layers.Dense(1)]))
    model.compile("sgd", "mse")
    ksb.audit(model, X, verbose=0)
    fit(model, X + 3, 32)
    h.assert_statistics(block.norm, reference.moments([X + 3]))
    fit(model, X + 3, 32, callbacks=[ksb.PreciseBN(X)])
    h.assert_statistics(block.norm, reference.moments([X]))


@h.keras_3_only
@pytest.mark.parametrize("swap_first", [False, True])
@pytest.mark.parametrize(("on_epoch", "validated"), [(False, True), (True, True), (True, False)])
def test_precise_statistics_follow_swapped_weights(swap_first, on_epoch, validated):
    model, seen = ksb.prepare(small()), []
    model.compile(keras.optimizers.SGD(0.5, use_ema=True, ema_momentum=0.7), "mse")

    def check(*_):
        h.assert_close(values(model)[4:6], reference.moments([first_input(model, X)]))
        seen.append(values(model)[0])

    pair = [ksb.PreciseBN(X), keras.callbacks.SwapEMAWeights(swap_on_epoch=on_epoch)]
    look = keras.callbacks.LambdaCallback(on_epoch_end=check, on_test_begin=check)
    callbacks = [*(pair[::-1] if swap_first else pair), look]
    fit(
        model,
        X,
        8,
        epochs=2,
        callbacks=callbacks,
        validation_data=(X, X[:, :1]) if validated else None,
    )
    check()
    assert len(seen) == 3 + 2 * validated
    assert not validated or np.allclose(seen[0], seen[1], atol=1e-5) == on_epoch


class Batches(keras.utils.Sequence):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[8 * index : 8 * index + 8], X[:8, :1]


FORMS = {
    "a generator": lambda: ((x, x[:, :1]) for x in np.split(X, [5, 20])),
    "a generator of inputs": lambda: (x for x in np.split(X, 4)),
    "an iterator": lambda: iter([(x, x[:, :1]) for x in np.split(X, 4)]),
    "a data frame": lambda: (pandas.DataFrame(X), pandas.Series(X[:, 0])),
    "float64 tensors": lambda: tf.constant(X, tf.float64),
    "a sequence": Batches,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data(form):
    model = ksb.prepare(small())
    ksb.recalibrate(model, FORMS[form](), verbose=0)
    h.assert_close(values(model)[4:6], reference.moments([first_input(model, X)]))
    assert ksb.audit(model, FORMS[form](), verbose=0)[0].values == len(X)


def test_precise_bn_reads_a_generator_in_every_epoch():
    model = ksb.prepare(small())
    model.compile("sgd", "mse")
    fit(model, X + 3, 16, epochs=2, callbacks=[ksb.PreciseBN(FORMS["a generator"]())])
    h.assert_close(values(model)[4:6], reference.moments([first_input(model, X)]))


def test_sparse_inputs():
    dense = layers.Dense(6)
    model = keras.Sequential([keras.Input((3,), sparse=True), dense, ksb.BatchNormReplica()])
    ksb.recalibrate(model, scipy.sparse.csr_matrix(X), batch_size=10, verbose=0)
    h.assert_close(values(model)[4:6], reference.moments([first_input(model, X)]))


@pytest.mark.parametrize(
    "tool", [ksb.audit, ksb.recalibrate, lambda m, x: ksb.advise(m, x, batch_size=8)]
)
def test_a_model_without_a_call_says_to_pass_a_part(tool):
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.critic = small()

    model = Pair()
    with pytest.raises(ValueError, match=f"Pass one of its parts.*{model.critic.name}"):
        tool(model, X)


def test_the_audit_ends_with_a_verdict():
    model = small()
    for expected in ("1 of 1 layers do not fit this data. To mend them, run", "need no mending"):
        text = " ".join(str(ksb.audit(model, X + 3, verbose=0)).split())
        assert expected in text and "and not the split" in text
        ksb.recalibrate(model, X + 3, verbose=0)
