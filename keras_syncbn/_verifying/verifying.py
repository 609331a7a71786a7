"""`verify`: it makes the two models, has them compared, and draws the conclusion."""

import contextlib
from typing import Any

import tensorflow as tf

from keras_syncbn import _arguments, _compat, _rows, _warnings
from keras_syncbn._compat import Model, Nest, experiments, keras
from keras_syncbn._conversion import conversion
from keras_syncbn._layer import layer_search
from keras_syncbn._layer.options import NAMES, LayerOptions
from keras_syncbn._measuring import batches, probes
from keras_syncbn._verifying import builds, layer_modes, workers
from keras_syncbn._verifying.comparison import Comparison, Distance
from keras_syncbn._verifying.experiment import Experiment, check_alike
from keras_syncbn._verifying.runs import Run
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
        **options: What you will pass to `prepare`.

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
    progress = probes.progress_bar(_STAGES, verbose)
    progress.update(0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(builds.leaving_no_trace())
        stack.enter_context(_compat.process_state.without_tensor_float_32())
        warned = stack.enter_context(_warnings.collected())
        stock = builds.made_by("verify", build, tf.distribute.get_strategy())
        ours = builds.made_by("verify", build, strategy)
        builds.check_apart(stock, ours)
        steps = _stop_accumulating(stock)
        rows, is_fixed = batches.first_rows("verify", stock, data, batch_size * steps)
        rows = workers.of_the_first(strategy, rows)
        runs = (
            Run(stock, _as_dataset(rows, 1, batch_size * steps, is_fixed)),
            Run(ours, _as_dataset(rows, steps, batch_size, is_fixed)),
        )
        check_alike(*runs)
        stack.callback(probes.snapshot(_shared(*runs)))
        conversion.prepare(ours, **options)
        changes = _layer_changes(stock, ours)
        progress.add(1)

        experiment = Experiment(*runs)
        found = experiment.as_it_trains(lambda: progress.add(1))
        progress.add(1)
        is_random = not found.is_sharp and experiment.is_random()
        is_blurred = not (found.can_tell or found.gradients_differ or found.differing_state())
        finer = None
        if experiment.has_16_bits and workers.on_any(strategy, is_blurred and not is_random):
            finer = experiment.in_float32()
        found = finer or found
        setting = Setting(
            options,
            batch_size * steps,
            strategy.num_replicas_in_sync,
            steps,
            changes,
            is_synchronized=all(layer.synchronized for layer in layer_search.normalizations(ours)),
            has_own_step=not _compat.has_keras_training(type(stock)),
            has_added_loss=any(map(_compat.models.added_losses, layer_search.all_layers(stock))),
            own_layers=_own_layers(stock),
            pooled=tuple(layer.name for layer in experiment.pooled),
            is_random=is_random,
            is_widened=finer is not None,
            warnings=tuple(dict.fromkeys(warned)),
        )
        # A high floor may hide a fault of the step. With moving statistics it is mostly low.
        of_step = found
        if experiment.has_live_normalization and workers.on_any(strategy, not found.is_sharp):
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


def _stop_accumulating(stock: Model) -> int:
    """Returns the number of batches in the update, which the stock model will take as one."""
    inner = (getattr(each, "inner_optimizer", each) for each in builds.optimizers_in(stock))
    used = {id(each): each for each in inner}.values()
    steps = set(map(experiments.stop_accumulating, used))
    # A trainer's own `compile` may leave it with a default optimizer that it never uses.
    if len(steps - {1}) > 1:
        raise ValueError(
            f"The model's optimizers accumulate different numbers of batches, {sorted(steps)}, so "
            "no one batch stands for their update. Give them the same "
            "`gradient_accumulation_steps`."
        )
    return max(steps, default=1)


def _as_dataset(rows: Nest, count: int, size: int, is_fixed: bool) -> tf.data.Dataset:
    """Returns `count` batches of `size` rows. With `is_fixed`, a step knows that while tracing."""

    def batch(number: tf.Tensor) -> Nest:
        if count == 1 and len(set(map(int, sizes))) > 1:
            return rows
        cut = _rows.between(rows, number * size, (number + 1) * size)
        for part in tf.nest.flatten(cut) if is_fixed else ():
            if isinstance(part, tf.Tensor) and part.shape.rank:
                part.set_shape([size, *part.shape[1:]])
        return cut

    sizes, options = _rows.counts(rows), tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    options.autotune.enabled = False
    numbers = tf.data.Dataset.range(count, output_type=tf.int32)
    return numbers.map(tf.autograph.experimental.do_not_convert(batch)).with_options(options)


def _shared(first: Run, second: Run) -> list[tf.Variable]:
    """Returns the variables that the user has made outside `build`, such as an adapted layer's."""
    return [one for one, other in zip(first.variables, second.variables) if one is other]


def _layer_changes(stock: Model, ours: Model) -> frozenset[str]:
    pairs = zip(*(map(LayerOptions.of, layer_search.normalizations(m)) for m in (stock, ours)))
    return frozenset(n for old, new in pairs for n in NAMES if getattr(old, n) != getattr(new, n))


def _own_layers(model: Model) -> tuple[str, ...]:
    """Names the layers that run code of the user's."""
    return tuple(
        layer.name
        for layer in layer_search.all_layers(model)
        if isinstance(layer, keras.layers.Lambda) or not layer_modes.is_keras_own(layer)
    )


def _conclusion(
    experiment: Experiment, found: Comparison, of_step: Comparison, setting: Setting
) -> Verification:
    def listed(distances: dict[int, Distance], places: list[int], kind: Kind) -> list[Difference]:
        return [Difference(names[place], kind, distances[place].relative) for place in places]

    names = experiment.stock.names
    cause: Cause | None
    if of_step.gradients_differ:
        cause, rows = "step", listed(of_step.gradients, of_step.differing_gradients(), "gradient")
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
