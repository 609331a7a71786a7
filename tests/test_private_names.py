"""Every private name that the package relies on exists.

A new Keras that renamed a private method would otherwise just skip our override of it.
"""

import ast
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops.parallel_for import control_flow_ops

from keras_syncbn import _compat
from tests import harness as h
from tests.harness import keras

# These belong to this package or to Python, end public names, or are attributes of ops.
NOT_THEIRS = """
    _aggregate _build_on _build_once _intercept _look_for_scaler _pair_adder _replace _was_refused
    _first_shard _register_xla_kernels _taking_nones _with_nones
    _constraint _initializer _regularizer _noinline _gradient_op_type
"""


def stock_objects():
    """Pairs each stock object with the private names that are used on it."""
    accumulating = {"gradient_accumulation_steps": 2} if h.KERAS_3 else {}
    optimizer = keras.optimizers.SGD(use_ema=True, **accumulating)
    layer = keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input((1, 1, 1)), layer])
    model.compile(optimizer, "mse", run_eagerly=True)
    model.train_on_batch(*np.ones((2, 2, 1, 1, 1)))
    with h.scope(2):
        component = tf.Variable(0.0).values[0]
    yield component, "_distribute_strategy"
    yield ops.gradient_registry, "_registry"
    yield tf.function(tf.sin).get_concrete_function(1.0).outputs[0].op, "_gradient_function"
    yield control_flow_ops, "_pfor_impl"
    yield keras.layers.Masking()(tf.ones((1, 1, 1))), "_keras_mask"
    yield keras.activations.sigmoid(tf.ones(1)), "_keras_logits"
    if h.KERAS_3:
        yield layer, "_build_shapes_dict _delete_tracking _flatten_layers _reduction_axes"
        yield layer, "_losses _track_variable _untrack_variable _tracker"
        yield layer.gamma, "_initialize _path _value"
        yield optimizer, "_accumulated_gradients _all_reduce_sum_gradients _distribution_strategy"
        yield optimizer, "_iterations _learning_rate _model_variables_moving_average"
        yield optimizer, "_track_variable _untrack_variable _trainable_variables"
        yield optimizer, "_trainable_variables_indices _variables"
        yield model, "_compile_config _compile_loss _compile_metrics _distribute_strategy"
        yield model, "_get_metrics_result_or_logs _loss_tracker _make_function"
        yield model, "_maybe_symbolic_build"
        yield model._compile_loss, "_flat_losses"
        yield tf.type_spec_from_value(h.distribute(2, [1.0, 2.0])), "_value_specs"
        yield model, "_jit_compile"
        trainer = _compat.selection.internal("backend.tensorflow.trainer")
        yield trainer.TFEpochIterator, "_get_iterator"
    else:
        legacy = keras.optimizers.legacy.SGD()
        for inner in (optimizer, legacy):
            keras.mixed_precision.LossScaleOptimizer(inner)
            yield inner, "_is_wrapped_by_loss_scale_optimizer"
        yield layer, "_data_format _flatten_layers _get_training_value _param_shape"
        yield layer, "_trainable_weights _non_trainable_weights _eager_losses"
        yield optimizer, "_built _variables"
        yield legacy, "_aggregate_gradients _compute_gradients _create_all_weights"
        yield legacy, "_track_trackable _weights"
        yield model, "_compile_config _is_compiled _reset_compile_cache _steps_per_execution"
        yield model, "_validate_and_get_metrics_result _jit_compile"
        yield model.compiled_loss, "_losses"


def names_in_source():
    root = Path(_compat.__file__).parent
    for path in (*root.glob("*.py"), *root.glob("keras3/*.py" if h.KERAS_3 else "keras2/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            for field in ("attr", "name", "value"):
                name = getattr(node, field, None)
                if isinstance(name, str) and name.isidentifier() and name[:1] == "_":
                    yield name


def test_every_private_name_exists_and_is_listed_here():
    listed = [(owner, name) for owner, names in stock_objects() for name in names.split()]
    assert [name for owner, name in listed if not hasattr(owner, name)] == []
    used = {n for n in names_in_source() if n[1:2].islower() and not n.startswith("_syncbn")}
    # Older versions lack this one, and it is only deleted where it exists.
    unlisted = used - {name for _, name in listed} - set(NOT_THEIRS.split())
    assert unlisted <= {"_compiled_trainable_state"}
