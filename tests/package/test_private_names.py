"""Every private name that the package relies on exists.

A new Keras that renamed a private method would otherwise just skip our override of it.
"""

import ast
import functools
import importlib
import re
import types
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute import mirrored_run
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import attributes
from tensorflow.python.framework import ops
from tensorflow.python.ops import cond_v2

from keras_syncbn import _compat
from tests.helpers import harness as h
from tests.helpers.harness import keras

SOURCE = Path(_compat.__file__).parents[1]
OTHER_KERAS = "keras2" if h.KERAS_3 else "keras3"
MODULES = {
    path: ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
    if OTHER_KERAS not in path.parts
}
# These belong to Python or to this package, or end public names.
NOT_THEIRS = """
    _asdict _fields _replace _JIT _constraint _initializer _regularizer
    _aggregate _build_on _earlier_sum _intercept _look_for_scaler _protect _sharded_paths
    _copied _copy _given _operations _traced _values _wanted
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
    yield component, "_distribute_strategy _handle"
    yield h.strategy(2).extended, "_use_merge_call"
    yield tf.distribute.get_replica_context(), "_merge_call"
    yield context.context(), "_rng _seed _thread_local_data"
    yield context.context().zeros_cache(), "_data"
    yield tf.ones(1), "_id"
    yield tf.type_spec_from_value(h.distribute(2, [1.0, 2.0])), "_value_specs"
    yield tf.__internal__.tracking.Trackable(), "_lookup_dependency _track_trackable"
    yield tf.__internal__.tracking.Trackable(), "_trackable_children"
    (restored := tf.Variable(0))._maybe_initialize_trackable()
    yield restored, "_self_update_uid"
    saving = _compat.selection.internal("saving.saving_lib")
    yield saving, "_load_container_state _load_state _save_container_state _save_state"
    yield mirrored_run, "_call_for_each_replica"
    h5 = "legacy.saving.legacy_h5_format" if h.KERAS_3 else "saving.legacy.hdf5_format"
    yield _compat.selection.internal(h5), "_legacy_weights"
    traced = tf.function(tf.custom_gradient(lambda x: (x, lambda dy: dy))).get_concrete_function(
        tf.ones(1)
    )
    (custom,) = (op for op in traced.graph.get_operations() if op.type == "IdentityN")
    yield custom, "_add_control_inputs _is_stateful _update_input"
    yield traced.graph, "_add_function_recursive _create_op_internal _functions _get_function"
    yield traced.graph, "_add_scope_exit_callback"
    yield traced, "_call_flat"
    yield cond_v2, "_grad_fn"
    chooses = tf.function(lambda x: tf.cond(x, lambda: x, lambda: x)).get_concrete_function(
        tf.constant(True)
    )
    (chooser,) = (op for op in chooses.graph.get_operations() if op.type.endswith("If"))
    yield cond_v2.get_func_graphs(chooser)[0], "_forward_cond"
    yield cond_v2._CondGradFuncGraph("name", traced.graph), "_indirect_captures"
    yield cond_v2._CondGradFuncGraph("name", traced.graph), "_wrapped_intermediates"
    yield (
        types.SimpleNamespace(_XlaCompile=attributes.XLA_COMPILE_OPTIONAL),
        attributes.XLA_COMPILE_OPTIONAL,
    )
    cloning = _compat.selection.internal("models.cloning")
    yield cloning, "_clone_functional_model _clone_sequential_model"
    yield types.SimpleNamespace(**custom.node_def.attr), "_gradient_op_type"
    yield types.SimpleNamespace(**{attributes.NO_INLINE: True}), "_noinline"
    yield ops.gradient_registry, "_registry"
    yield tf.function(tf.sin).get_concrete_function(1.0).outputs[0].op, "_gradient_function"
    yield keras.layers.Masking()(tf.ones((1, 1, 1))), "_keras_mask"
    yield keras.activations.sigmoid(tf.ones(1)), "_keras_logits"
    if h.KERAS_3:
        yield layer, "_build_shapes_dict _delete_tracking _flatten_layers _reduction_axes"
        yield layer, "_get_call_context _losses _track_variable _untrack_variable _tracker"
        yield layer.gamma, "_initialize _path _trainable _value"
        yield optimizer, "_accumulated_gradients _all_reduce_sum_gradients _distribution_strategy"
        yield optimizer, "_iterations _learning_rate _model_variables_moving_average"
        yield optimizer, "_track_variable _tracker _trainable_variables"
        yield optimizer, "_get_current_learning_rate _trainable_variables_indices _variables"
        yield model, "_compile_config _compile_loss _compile_metrics _distribute_strategy"
        yield model, "_compute_loss _loss_tracker"
        yield model, "_maybe_symbolic_build"
        yield model._compile_loss, "_flat_losses _user_loss _user_loss_weights"
        yield keras.losses.Dice(), "_fn_kwargs"
        yield keras.callbacks.SwapEMAWeights(), "_ema_weights_in_model _swap_variables"
        yield model, "_jit_compile"
        trainer = _compat.selection.internal("backend.tensorflow.trainer")
        yield trainer.TFEpochIterator, "_get_iterator"
    else:
        legacy = keras.optimizers.legacy.SGD()
        for inner in (optimizer, legacy):
            keras.mixed_precision.LossScaleOptimizer(inner)
            yield inner, "_is_wrapped_by_loss_scale_optimizer"
        yield layer, "_data_format _flatten_layers _get_training_value _param_shape"
        yield layer, "_non_trainable_weights _trainable_weights _eager_losses _get_input_masks"
        yield layer, "_set_dtype_policy"
        yield optimizer, "_built _learning_rate _variables"
        yield _compat.selection.internal("backend"), "_SEED_GENERATOR"
        yield legacy, "_aggregate_gradients _create_all_weights"
        yield legacy, "_track_trackable _weights"
        yield tf.Module(), "_delete_tracking"
        yield model, "_has_explicit_input_shape"
        yield model, "_compile_config _is_compiled _steps_per_execution"
        yield model, "_jit_compile _predict_counter _test_counter _train_counter"
        yield model.compiled_loss, "_losses _output_names"
        yield keras.losses.Huber(), "_fn_kwargs _get_reduction"
        yield model.compiled_loss, "_user_losses _user_loss_weights"


def private_names(tree, fields=("attr", "name", "value")):
    names = (getattr(node, field, None) for node in ast.walk(tree) for field in fields)
    return {n for n in names if isinstance(n, str) and re.fullmatch(r"_(?!_|syncbn)\w+", n)}


@functools.cache
def their_names():
    """Returns all private names of the stock objects, whether the package uses them or not."""
    found = {name for owner, _ in stock_objects() for name in dir(owner)}
    return {name for name in found if re.fullmatch(r"_(?!_)\w+", name)}


def foreign_uses(trees):
    """Returns the private names that this code may be using on an object of Keras or TensorFlow.

    Any name is safe on the `self` of a class that has no Keras base. Elsewhere, the code must
    define it in a class of its own, and no stock object may have it.
    """
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    defined, safe = {cls.name for cls in classes} | {"_asked_synchronized", "_delivery"}, set()
    owned = {}
    for cls in sorted(classes, key=lambda cls: bool(cls.bases)):
        on_self = [
            node
            for node in ast.walk(cls)
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
        ]
        members = [each for node in cls.body for each in (node, *ast.iter_child_nodes(node))]
        own = {node.attr for node in on_self if isinstance(node.ctx, ast.Store)}
        own |= {getattr(node, "name", getattr(node, "id", None)) for node in members}
        owned[cls.name] = own = own.union(*(owned.get(ast.unparse(b), ()) for b in cls.bases))
        defined |= own
        if not any(re.search("keras|_compat", ast.unparse(base)) for base in cls.bases):
            safe |= {node for node in on_self if node.attr in own}
    used = set()
    for node in (node for tree in trees for node in ast.walk(tree) if node not in safe):
        if isinstance(node, ast.Attribute | ast.Constant):
            used.add(node.attr if isinstance(node, ast.Attribute) else node.value)
    private = {n for n in used if isinstance(n, str) and re.fullmatch(r"_(?!_|syncbn)\w+", n)}
    return private - (defined - their_names()) - {"_asdict", "_fields", "_replace"}


def test_every_private_name_exists_and_is_listed_here():
    listed = [(owner, name) for owner, names in stock_objects() for name in names.split()]
    assert [name for owner, name in listed if not hasattr(owner, name)] == []
    unlisted = set()
    for tree in (tree for path, tree in MODULES.items() if "_compat" in path.parts):
        own = {getattr(node, "name", None) for node in tree.body}
        imported = {node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
        unlisted |= private_names(tree) - own - imported
    assert unlisted - {name for _, name in listed} - set(NOT_THEIRS.split()) == set()


def uses_of_private_modules(tree):
    """Yields each expression that starts from a private module of TensorFlow or Keras."""
    imports = [
        n
        for n in ast.walk(tree)
        if isinstance(n, ast.ImportFrom) and re.match(r"tensorflow\.|keras\.src", n.module)
    ]
    roots = [
        r"tf\.__internal__",
        r"(selection\.)?internal\('[\w.]+'\)",
        *(a.name for n in imports for a in n.names),
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and re.fullmatch(
            rf"({'|'.join(roots)})(\.\w+)+", ast.unparse(node)
        ):
            yield ast.unparse(node)


def test_all_that_is_taken_from_private_modules_exists():
    uses = [(path, use) for path, tree in MODULES.items() for use in uses_of_private_modules(tree)]
    assert len(uses) > 20 and all("_compat" in path.parts for path, _ in uses)
    for path, use in uses:
        module = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
        assert eval(use, vars(importlib.import_module(module))) is not None


def test_only_compat_touches_private_names():
    others = [tree for path, tree in MODULES.items() if "_compat" not in path.parts]
    assert foreign_uses(others) == set()


@pytest.mark.parametrize(
    "code",
    [
        "model._compile_config = None",
        "vars(model)['_compile_config']",
        "layer._unheard_of = 1",
        "class Ours(_compat.Mixin):\n def f(self): self._compile_config = None",
        "class Ours:\n def f(self, model): self._compile_config = model._compile_config",
    ],
)
def test_a_use_outside_compat_is_seen(code):
    assert foreign_uses([ast.parse(code)])


def test_the_stack_is_read_and_objects_are_patched_only_where_the_docs_say():
    def callers(name):
        calls = [
            (path.name, ast.unparse(node.func).rpartition(".")[2])
            for path, tree in MODULES.items()
            for node in ast.walk(tree)
            if isinstance(node, ast.Call)
        ]
        return sorted(file for file, called in calls if called == name)

    assert callers("currentframe") + callers("_getframe") == ["call_stack.py"]
    patching = "base_step experiments graphs hooks one_device process_state pruning tf_internals"
    patching += " tracing"
    assert set(callers("patched")) == {f"{name}.py" for name in patching.split()}


def test_imports_point_down():
    order = [
        "_commands",
        "_advising",
        "_verifying",
        "_measuring",
        "_conversion",
        "_fit",
        "_recomputing",
        "_losses",
        "_optimizer",
        "_layer",
        "_kernels",
        "_statistics",
        "_turns",
        "_compat",
    ]
    for path, tree in MODULES.items():
        if (folder := path.relative_to(SOURCE).parts[0]) in order:
            imports = (
                ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)
            )
            assert not set(re.findall(r"\b_\w+", " ".join(imports))) & set(
                order[: order.index(folder)]
            ), path
