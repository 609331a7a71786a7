"""`verify`: it makes the two models, has them compared, and draws the conclusion."""

import contextlib
from typing import Any

import tensorflow as tf

from keras_syncbn import _arguments, _collectives, _compat
from keras_syncbn._compat import Model, Nest, keras
from keras_syncbn._layer import layer_search
from keras_syncbn._layer.options import NAMES, LayerOptions
from keras_syncbn._measuring import batches, probes
from keras_syncbn._verifying import builds, layer_modes, setting_up, workers
from keras_syncbn._verifying.comparison import Comparison, Distance
from keras_syncbn._verifying.experiment import Experiment
from keras_syncbn._verifying.verification import (
    Cause,
    Difference,
    Findings,
    Kind,
    Setting,
    Verification,
)

# The progress bar counts making the models, an update of each, and the rest of the comparison.
_STAGES = 5


def verify(
    build: builds.Build,
    data: Nest,
    *,
    batch_size: int,
    strategy: tf.distribute.Strategy | None = None,
    verbose: int | str = "auto",
    **options: Any,
) -> Verification:
    """Checks on your own model that a split batch gives stock Keras's update on the whole batch.

    It takes one real update of `prepare(build(), **options)` under `strategy`, and one of `build()`
    on one device. Both start from the same weights and see the same rows, with Keras's random
    layers off. It compares the gradients that reach the optimizers, and the change in all other
    variables.

    Args:
        build: A function that makes and compiles a new stock model, outside any strategy.
        data: Arrays, a dataset or a generator, as for `fit`. Its first rows are taken.
        batch_size: The rows of one batch, of which a few are enough. If the optimizer has
            `gradient_accumulation_steps`, the update has that many batches.
        strategy: The strategy that you will train with. Every worker must make this call.
        verbose: 0 for no progress bar.
        **options: What you will pass to `prepare`. A `micro_batch_size` is lowered if need be, so
            that there are two pieces.

    Example:
        >>> def build():
        ...     model = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization()])
        ...     model.compile("sgd", "mse")
        ...     return model
        >>> x = tf.constant([[0.0, 1.0], [2.0, 5.0], [3.0, 4.0]])
        >>> verify(build, (x, x), batch_size=3, verbose=0).equal
        True
    """
    builds.check_function("verify", build)
    batch_size = _arguments.count("batch_size", batch_size)
    strategy = _checked(strategy)
    own_rows = -(-batch_size // strategy.num_replicas_in_sync)
    if size := _arguments.optional_count("micro_batch_size", options.get("micro_batch_size")):
        size = size if size < own_rows else -(-own_rows // 2)  # This makes two pieces at least.
    progress = probes.progress_bar(_STAGES, verbose)
    progress.update(0)
    with contextlib.ExitStack() as stack:
        warned = stack.enter_context(setting_up.apart_from_the_process())
        stock, ours = setting_up.two_models("verify", build, strategy)
        steps = setting_up.stop_accumulating(stock)
        rows, is_fixed = batches.first_rows("verify", stock, data, batch_size * steps)
        _check_targets(stock, rows)
        rows = workers.of_the_first(strategy, rows)
        used = options | ({"micro_batch_size": size} if size else {})
        experiment = stack.enter_context(
            setting_up.experiment(stock, ours, rows, batch_size, steps, is_fixed, used)
        )
        changes = _layer_changes(stock, ours)
        progress.add(1)

        found = experiment.as_it_trains(lambda: progress.add(1))
        progress.add(1)
        is_random = not found.is_sharp and experiment.is_random()
        is_blurred = not (found.can_tell or found.gradients_differ or found.differing_state())
        finer = None
        if experiment.has_16_bits and _collectives.on_any_worker(
            strategy, is_blurred and not is_random
        ):
            finer = experiment.in_float32()
        found = finer or found
        setting = Setting(
            options,
            batch_size * steps,
            strategy.num_replicas_in_sync,
            steps,
            -(-own_rows // (size or own_rows)),
            changes,
            is_size_lowered=size != options.get("micro_batch_size"),
            is_synchronized=all(layer.synchronized for layer in layer_search.normalizations(ours)),
            has_own_step=not _compat.has_keras_training(type(stock)),
            has_added_loss=any(map(_compat.models.added_losses, layer_search.all_layers(stock))),
            own_layers=_own_layers(stock),
            blending=tuple(
                x.name for x in layer_search.all_layers(stock) if layer_modes.blends_rows(x)
            ),
            pads_text=any(map(_pads_text, layer_search.all_layers(stock))),
            cannot_repeat=getattr(ours.train_function, "takes_whole_loss", False)
            and not all(map(_compat.experiments.can_repeat, layer_search.all_layers(stock))),
            pooled=tuple(layer.name for layer in experiment.pooled),
            has_sparse_gradient=experiment.stock.has_sparse_gradient,
            is_random=is_random,
            is_widened=finer is not None,
            warnings=tuple(dict.fromkeys(warned)),
        )
        # A high floor may hide a fault of the step. With moving statistics it is mostly low.
        of_step = found
        if experiment.has_live_normalization and _collectives.on_any_worker(
            strategy, not found.is_sharp
        ):
            of_step = experiment.with_moving_statistics()
    progress.add(1)
    return _conclusion(experiment, found, of_step, setting)


def _checked(strategy: tf.distribute.Strategy | None) -> tf.distribute.Strategy:
    if tf.distribute.has_strategy():
        raise ValueError(
            "`verify` also runs a model without any strategy. Call it outside the strategy's "
            "scope, and pass the strategy as `strategy`."
        )
    if strategy is None or strategy is tf.distribute.get_strategy():
        return tf.distribute.get_strategy()
    if not isinstance(strategy, tf.distribute.Strategy):
        raise TypeError(f"`strategy` must be a `tf.distribute.Strategy`. Received: {strategy!r}")
    return strategy


def _check_targets(model: Model, rows: Nest) -> None:
    needs_targets = _compat.has_keras_training(type(model)) and model.loss
    if needs_targets and keras.utils.unpack_x_y_sample_weight(rows)[1] is None:
        raise ValueError(
            "The model is compiled with a loss, but `data` has no targets. Pass the tuple "
            "`(x, y)`, or batches of such tuples."
        )


def _layer_changes(stock: Model, ours: Model) -> frozenset[str]:
    pairs = zip(*(map(LayerOptions.of, layer_search.normalizations(m)) for m in (stock, ours)))
    return frozenset(n for old, new in pairs for n in NAMES if getattr(old, n) != getattr(new, n))


def _pads_text(layer: keras.layers.Layer) -> bool:
    config = layer.get_config() if isinstance(layer, keras.layers.TextVectorization) else {}
    return config.get("output_mode") == "int" and not (
        config["output_sequence_length"] or config["ragged"]
    )


def _own_layers(model: Model) -> tuple[str, ...]:
    """Names the layers that run code of the user's."""
    return tuple(each.name for each in layer_search.all_layers(model) if layer_modes.is_users(each))


def _conclusion(
    experiment: Experiment, found: Comparison, of_step: Comparison, setting: Setting
) -> Verification:
    def listed(distances: dict[int, Distance], places: list[int], kind: Kind) -> list[Difference]:
        return [Difference(names[place], kind, distances[place].relative) for place in places]

    names = experiment.stock.names
    cause: Cause | None
    if of_step.gradients_differ:
        cause, rows = "step", listed(of_step.gradients, of_step.differing_gradients(), "gradient")
        # State that a step assigns for each piece, or on each replica, changes the gradients too.
        rows[3:3] = listed(of_step.state, of_step.differing_state(), "change")[:2]
    elif found.gradients_differ:
        # Other normalization changes the statistics too, so only the rest of the state says more.
        cause, rows = "normalization", listed(of_step.state, of_step.differing_state(), "change")
        rows += listed(found.gradients, found.differing_gradients(), "gradient")
    else:
        rows = listed(found.state, found.differing_state(), "change")
        rows += [Difference(names[place], "change", None) for place in experiment.unexplained]
        cause = "state" if rows else None
    equal = False if cause else True if found.can_tell else None
    findings = Findings(tuple(rows), of_step.factor, of_step.can_tell)
    return Verification(found.error, found.floor, equal, cause, setting, findings)
