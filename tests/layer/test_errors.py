"""What must fail loudly."""

import numpy as np
import pytest
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers import reference
from tests.helpers.harness import keras

(X,) = h.pieces([(8, 3)])


@pytest.mark.parametrize(
    ("replicas", "options"),
    [(0, {}), (0, {"run_eagerly": True}), (0, {"jit_compile": True}), (2, {})],
)
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_fit_refuses_a_stock_optimizer_and_can_go_on(replicas, options, policy):
    keras.mixed_precision.set_global_policy(policy)
    with h.scope(replicas):
        model = h.dense_model()
        model.compile(keras.optimizers.Adam(use_ema=True), "mse", **options)
    before = model.get_weights()
    # XLA may skip the rounding to float16, so these values need none.
    x = X.astype("float16").astype("float32")
    # Small enough for the first loss scale.
    target = model(x, training=True).numpy() + 0.01
    model.set_weights(before)
    with pytest.raises(ValueError, match="wrap_optimizer"):
        model.fit(x, target, verbose=0)
    found = model.get_weights()
    if options.get("run_eagerly"):
        # The call has moved the statistics by then. The optimizer below takes that move back.
        found[2:4] = before[2:4]
    h.assert_close(found, before, 0)
    with h.scope(replicas):
        model.compile(ksb.wrap_optimizer(model.optimizer), "mse", **options)
    model.fit(x, target, verbose=0)
    h.assert_statistics(model.layers[0], reference.moving([x], 0.5))


def test_vectorized_map_is_refused_in_training_only():
    layer = h.built_layer((None, 3))
    with pytest.raises(ValueError, match=r"vectorized_map.*directly"):
        tf.vectorized_map(lambda x: layer(x, training=True), tf.ones((2, 4, 3)))
    traced = tf.function(lambda x: layer(x, training=True))
    traced(X[:4])
    with pytest.raises(ValueError, match="vectorized_map"):
        tf.vectorized_map(traced, tf.ones((2, 4, 3)))
    h.assert_close([tf.vectorized_map(layer, X[None])[0]], [layer(X)])


@h.keras_3_only
def test_time_distributed_over_an_unknown_axis_is_refused():
    model = keras.Sequential(
        [keras.Input((None, 3)), keras.layers.TimeDistributed(ksb.BatchNormReplica())]
    )
    with pytest.raises(ValueError, match="TimeDistributed"):
        tf.function(lambda x: model(x, training=True)).get_concrete_function(
            tf.TensorSpec((None, None, 3))
        )


@pytest.mark.parametrize("dropped", [2, 3, 4])
def test_some_of_the_statistics_are_refused(dropped):
    layer = h.built_layer((None, 3), name="lonely")
    train = h.trainer(0, layer, h.SGD(), "eager", edit=lambda p: p[:dropped] + p[dropped + 1 :])
    with pytest.raises(ValueError, match="lonely"):
        train([X])


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 1.5},
        {"momentum": float("nan")},
        {"momentum": "high"},
        {"epsilon": -1.0},
        {"updates": "never"},
        {"accumulated": 1},
        {"renorm_clipping": {"most": 3}, "renorm": True},
        {"renorm_clipping": {"rmin": 2, "rmax": 1}, "renorm": True},
        {"renorm_momentum": 2, "renorm": True},
        {"axis": [1, 2]},
        {"axis": 2},
        {"unbiased": "yes"},
        {"group_size": 2},
        {"group_size": 0, "synchronized": True},
        {"weighting": "equal"},
        {"weighting": "size", "synchronized": True},
        {"renorm": "False"},
        {"virtual_batch_size": 2.5},
        {"virtual_batch_size": 2, "synchronized": True},
        {"virtual_batch_size": 2, "axis": 0},
    ],
    ids=str,
)
def test_bad_layer_arguments_are_named(options):
    with pytest.raises((ValueError, TypeError), match=f"`{next(iter(options))}"):
        h.built_layer((4, 3), **options)


@pytest.mark.parametrize(
    "options",
    [
        *({"gradient_accumulation_steps": steps} for steps in (0, -1, 2.0, True, "2")),
        {"accumulation_reduction": "max"},
        {"sync_after_accumulate": None},
    ],
    ids=str,
)
def test_bad_optimizer_arguments_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        h.SGD(**options)


def test_bad_arguments_of_wrap_optimizer():
    with pytest.raises(ValueError, match="bn_momentum"):
        ksb.wrap_optimizer(keras.optimizers.SGD, bn_momentum=2)
    with pytest.raises(TypeError, match=r"keras\.optimizers\.get"):
        ksb.wrap_optimizer("adam")


def test_an_unknown_channel_size_is_refused():
    with pytest.raises(ValueError, match=r"`axis`.*unknown"):
        ksb.BatchNormReplica()(keras.Input((4, None)))


@pytest.mark.parametrize("shape", [(8, 3), (7,)])
def test_a_mask_of_the_wrong_shape_is_refused(shape):
    with pytest.raises(ValueError, match="`mask`"):
        ksb.BatchNormReplica()(X, training=True, mask=np.ones(shape, bool))


def test_central_storage_is_refused():
    strategy = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with strategy.scope(), pytest.raises(ValueError, match="CentralStorageStrategy"):
        h.built_layer((None, 3))


@pytest.mark.parametrize(
    "other",
    [
        {"group_size": 2},
        {"weighting": "equal"},
        {"virtual_batch_size": 2},
        {"renorm": True},
        {"updates": "call"},
    ],
    ids=str,
)
def test_arguments_that_exclude_each_other_are_both_named(other):
    with pytest.raises(ValueError, match=f"`{next(iter(other))}=.*`accumulated=True`"):
        ksb.BatchNormReplica(accumulated=True, **other)


def test_calls_in_the_wrong_context_are_refused():
    layer, optimizer = h.setup(2, (None, 3), {"gradient_accumulation_steps": 2})
    with pytest.raises(ValueError, match=r"outside `strategy\.run`"):
        h.strategy(2).run(optimizer.flush)
    with h.scope(2), pytest.raises(ValueError, match=r"inside `strategy\.run`"):
        optimizer.apply_gradients([(tf.ones(3), layer.gamma)])
    with h.scope(2), pytest.raises(ValueError, match=r"inside `strategy\.run`"):
        ksb.all_reduce(1.0)


@pytest.mark.slow
def test_another_backend_is_refused():
    program = (
        f"import {keras.__name__} as k; k.backend.backend = lambda: 'jax'\n"
        "try: import keras_syncbn\nexcept ValueError as error: print(error)"
    )
    assert "Keras uses 'jax'" in h.run_python("-c", program)


@h.keras_3_only
def test_an_optimizer_that_assigns_through_a_helper_is_refused_too():
    class Indirect(keras.optimizers.SGD):
        def apply(self, gradients, variables):
            list(map(lambda pair: pair[0].assign(pair[1]), zip(variables, gradients)))  # noqa: C417

    layer = h.built_layer((None, 3))
    with pytest.raises(ValueError, match="wrap_optimizer"):
        Indirect().apply([tf.ones(3)], [layer.moving_mean])


@h.keras_3_only
def test_losses_that_cannot_be_hooked_are_refused():
    model = h.dense_model()
    model.compile("sgd", "mse")
    model._compile_loss.__class__ = type("Renamed", (type(model._compile_loss),), {})
    with pytest.raises(RuntimeError, match="Renamed"):
        ksb.wrap_model(model)
