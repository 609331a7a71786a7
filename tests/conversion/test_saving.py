"""Nothing is lost in a file, and served models need nothing of this package."""

import functools
import pickle

import h5py
import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import models, saved
from tests.helpers.harness import keras
from tests.helpers.models import X, randomized
from tests.helpers.optimizers import Handmade
from tests.helpers.saved import BATCHES, STOP

FIXTURES, GENERATION = h.ROOT / "tests" / "fixtures", "keras3" if h.KERAS_3 else "keras2"
RELEASES = {
    "0.1.1": (FIXTURES / GENERATION, saved.start),
    "0.2.0": (FIXTURES / "0.2.0" / GENERATION, saved.start_with_every_mode),
    "0.3.0": (FIXTURES / "0.3.0" / GENERATION, saved.start_prepared),
    "0.4.0": (FIXTURES / "0.4.0" / GENERATION, saved.start_in_pieces),
}


@functools.cache
def unbroken():
    return saved.train(saved.start(0), BATCHES).get_weights()


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stopped")
    saved.write(directory, 2)
    return directory


def resume(directory, kind, replicas):
    return saved.train(saved.read_files(directory, kind, replicas), BATCHES[STOP:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "replicas"), [("keras", 4), ("keras", 0), ("weights", 2), ("checkpoint", 4)]
)
def test_resuming_mid_update_on_any_number_of_replicas(stopped, kind, replicas):
    h.assert_close(resume(stopped, kind, replicas).get_weights(), unbroken())


@pytest.mark.parametrize("kind", ["keras", "weights", "checkpoint"])
@pytest.mark.parametrize("release", RELEASES)
def test_files_of_every_release_open(release, kind):
    directory, start = RELEASES[release]
    model = saved.train(saved.read_files(directory, kind, 0, start), BATCHES[STOP:])
    h.assert_close(model.get_weights(), list(np.load(directory / "final.npz").values()))


def test_a_released_checkpoint_lacks_nothing_that_the_optimizer_expects():
    model = saved.start_prepared(0)
    model.optimizer.build(model.trainable_weights)
    status = tf.train.Checkpoint(model=model).read(str(RELEASES["0.3.0"][0] / "checkpoint"))
    status.expect_partial().assert_existing_objects_matched()


def test_a_stock_file_after_a_released_checkpoint_ends_the_warm_up(tmp_path):
    stock = ksb.revert(saved.start_prepared(0))
    stock.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
    saved.train(stock, BATCHES[:2]).save_weights(tmp_path / "stock.weights.h5")
    model = saved.read_files(RELEASES["0.3.0"][0], "checkpoint", 0, saved.start_prepared)
    model.load_weights(tmp_path / "stock.weights.h5")
    means = [saved.train(each, BATCHES[2:3]).layers[1].moving_mean for each in (model, stock)]
    h.assert_close(*([mean.numpy()] for mean in means))


@h.keras_3_only
def test_a_pickle_of_an_earlier_release_opens():
    directory, _ = RELEASES["0.2.0"]
    model = saved.train(pickle.loads((directory / "model.pickle").read_bytes()), BATCHES[STOP:])
    h.assert_close(model.get_weights(), list(np.load(directory / "final.npz").values()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "base", [keras.optimizers.Adam] + ([] if h.KERAS_3 else [keras.optimizers.legacy.Adam])
)
def test_backup_and_restore(base, tmp_path):
    x = np.concatenate(BATCHES[:2])

    def fit(model, *callbacks):
        model.fit(x, x[:, :2], 8, 3, 0, list(callbacks), shuffle=False)
        return model.get_weights()

    def crash(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    backup = functools.partial(keras.callbacks.BackupAndRestore, str(tmp_path / "backup"))
    with pytest.raises(KeyboardInterrupt):
        fit(saved.start(2, base), backup(), keras.callbacks.LambdaCallback(on_epoch_begin=crash))
    h.assert_close(fit(saved.start(4, base), backup()), fit(saved.start(0, base)))


def test_a_checkpoint_can_be_read_before_the_optimizer_is_built(stopped):
    model = saved.start(0)
    tf.train.Checkpoint(model=model).read(str(stopped / "checkpoint")).expect_partial()
    h.assert_close(saved.train(model, BATCHES[STOP:]).get_weights(), unbroken())


def test_keras_files_hold_only_the_stock_weights(stopped):
    with h5py.File(stopped / "model.weights.h5") as file:
        shapes = [value.shape for value in file["layers/batch_normalization/vars"].values()]
    assert shapes == [(3,)] * 4


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("base", [keras.optimizers.AdamW, Handmade])
def test_optimizer_configs_round_trip(base, scaled):
    options = {"gradient_accumulation_steps": 3, "accumulation_reduction": "sum"}
    optimizer = ksb.wrap_optimizer(base, bn_momentum=0.5)(sync_after_accumulate=False, **options)
    if scaled:
        optimizer = ksb.wrap_optimizer(keras.mixed_precision.LossScaleOptimizer(optimizer))
    config = optimizer.get_config()
    assert config.items() >= {**options, "bn_momentum": 0.5}.items()
    with keras.utils.custom_object_scope({"Handmade": Handmade}):
        copies = [
            type(optimizer).from_config(optimizer.get_config()),
            keras.optimizers.deserialize(keras.optimizers.serialize(optimizer)),
        ]
    for copy in copies:
        assert copy.get_config() == config
        assert isinstance(getattr(copy, "inner_optimizer", copy), base)


@pytest.mark.slow
def test_a_new_process_goes_on(stopped, tmp_path):
    model = ksb.wrap_model(ksb.convert(randomized(models.subclassed())))
    model.compile("adam", "mse")
    saved.train(model, BATCHES[:1]).save(tmp_path / "net.keras")
    # Adam magnifies rounding in gradients that are nearly 0, so both processes must round alike.
    h.run_python(
        "-c",
        f"""
import numpy as np, tensorflow as tf, keras_syncbn, {keras.__name__} as keras
tf.config.optimizer.set_experimental_options({tf.config.optimizer.get_experimental_options()})
first = keras.models.load_model({str(stopped / "model.keras")!r})
from tests.helpers import models, saved
second = keras.models.load_model({str(tmp_path / "net.keras")!r})
results = [saved.train(m, saved.BATCHES[saved.STOP:]).get_weights() for m in (first, second)]
np.savez({str(tmp_path / "out.npz")!r}, *results[0], *results[1])
""",
    )
    expected = unbroken() + saved.train(model, BATCHES[STOP:]).get_weights()
    h.assert_close(list(np.load(tmp_path / "out.npz").values()), expected)


@pytest.mark.slow
def test_serving_without_the_package(tmp_path, caplog):
    model = ksb.wrap_model(ksb.convert(randomized(models.sequential())))
    model.compile("adam", "mse")
    expected = saved.train(model, BATCHES[:1])(X)
    model.export(str(tmp_path / "exported"))
    ksb.revert(model).save(tmp_path / "reverted.keras")
    np.save(tmp_path / "x.npy", X)
    printed = h.run_python(
        "-c",
        f"""
import sys; sys.modules["keras_syncbn"] = None
import numpy as np, tensorflow as tf, {keras.__name__} as keras
x, exported = np.load("x.npy"), tf.saved_model.load("exported")
np.save("y.npy", [exported.serve(x), keras.models.load_model("reverted.keras")(x)])
""",
        cwd=tmp_path,
    )
    h.assert_close(np.load(tmp_path / "y.npy"), [expected] * 2, 1e-6)
    assert "custom gradient" not in (printed + caplog.text).lower().replace("_", " ")


@h.keras_2_only
def test_a_saved_model_with_training_traces_needs_no_memory(tmp_path):
    model = randomized(h.dense_model(accumulated=True))
    model.save(tmp_path / "saved")
    h.assert_close([tf.saved_model.load(str(tmp_path / "saved"))(X)], [model(X)], 1e-6)


@pytest.mark.slow
def test_tensorflow_lite_folds_the_layer():
    def lite_ops(model):
        content = tf.lite.TFLiteConverter.from_keras_model(model).convert()
        interpreter = tf.lite.Interpreter(model_content=content)
        (inputs,) = interpreter.get_signature_list()["serving_default"]["inputs"]
        ops = [op["op_name"] for op in interpreter._get_ops_details()]
        (y,) = interpreter.get_signature_runner()(**{inputs: x}).values()
        h.assert_close([y], [model(x)])
        return ops

    (x,) = h.pieces([(1, 5, 5, 3)])
    layers = [keras.Input((5, 5, 3)), keras.layers.Conv2D(4, 3), models.Norm(), keras.layers.ReLU()]
    model = randomized(keras.Sequential(layers))
    assert lite_ops(model) == lite_ops(ksb.convert(model)) == ["CONV_2D"]
