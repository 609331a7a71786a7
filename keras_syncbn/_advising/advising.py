"""`advise`: it chooses a split that fits, and measures what that does to layers and loss."""

import contextlib
import itertools

import tensorflow as tf

from keras_syncbn import _arguments, _compat, _rows
from keras_syncbn._advising import splitting
from keras_syncbn._advising.advice import Advice, Circumstances, Memory, Split
from keras_syncbn._advising.fitting import Fitter
from keras_syncbn._advising.noise import PieceRunner
from keras_syncbn._advising.trials import Trials
from keras_syncbn._compat import Config, Model, Nest, keras
from keras_syncbn._conversion import serialization
from keras_syncbn._fit import holdings, pieces
from keras_syncbn._layer import layer_search
from keras_syncbn._measuring import batches, probes
from keras_syncbn._verifying import builds, setting_up

# By default it takes this many batches, or fewer if they would make more pieces than that.
_MOST_BATCHES, _MOST_PIECES = 8, 64
# The real step is tried on this many rows. With fewer, a term that mixes them may not show.
_TRIED_ROWS = 16


def advise(
    model: Model | builds.Build,
    data: Nest,
    *,
    batch_size: int,
    micro_batch_size: int | None = None,
    memory_mb: float | None = None,
    replicas: int = 1,
    steps: int | None = None,
    verbose: int | str = "auto",
) -> Advice:
    """Tells before any training how a batch fits, whether its split hurts, and what to write.

    It makes one training-mode forward pass over a few batches, a piece at a time. Given a function,
    it also tries real steps. It needs no strategy, and changes nothing.

    Args:
        model: A function that makes and compiles a new stock model, or else a built model.
        data: Arrays, a dataset or a generator, as for `fit`. The rows are taken in their order.
        batch_size: The rows of one batch, as for `fit`. If the optimizer has
            `gradient_accumulation_steps`, an update has that many batches.
        micro_batch_size: The rows that a replica takes at a time. By default that is the size
            that the model was prepared with, or else all the replica's rows.
        memory_mb: What one device may hold: the weights, the optimizer, the batch and the step's
            peak. The options are then chosen to fit. It needs the function.
        replicas: Each takes an equal run of a batch's rows.
        steps: The number of batches. By default it is at most 8.
        verbose: 0 for no progress bar.

    Example:
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
        >>> x = tf.random.stateless_normal((64, 3), (0, 0))
        >>> advise(model, x, batch_size=32, micro_batch_size=2, verbose=0).options
        {'micro_batch_size': 2, 'accumulated': True}
    """
    build = model if callable(model) and not isinstance(model, keras.layers.Layer) else None
    batch_size = _arguments.count("batch_size", batch_size)
    replicas = _arguments.count("replicas", replicas)
    size = _arguments.optional_count("micro_batch_size", micro_batch_size)
    steps = _arguments.optional_count("steps", steps)
    budget = _checked_budget(memory_mb, size, build)
    if tf.distribute.has_strategy():
        raise ValueError("`advise` runs on one device. Call it outside the strategy's scope.")
    with setting_up.apart_from_the_process() if build else contextlib.nullcontext():
        tried = _model_from(model, build)
        size = size or pieces.size_of(tried)
        accumulated = _batches_in_update(tried, batch_size, replicas, size)
        whole = Split(batch_size, replicas, None, accumulated)
        dataset, _ = batches.read(tried, data, whole.update_rows, with_targets=True)
        stream = batches.with_rows("advise", dataset, whole.update_rows, least=steps or 1)
        shapes_vary = budget is not None and _may_vary(dataset)
        seen = list(itertools.islice(stream, (steps or _MOST_BATCHES) if shapes_vary else 1))
        options: Config = {"micro_batch_size": size} if size else {}
        memory = None
        if build and budget:
            fitter = Fitter(Trials(build, max(seen, key=_values_in), whole), whole, budget)
            options, peak = fitter.first_that_fits()
            varied = len(set(map(_values_in, seen))) > 1
            memory = Memory(budget, peak.total, fitter.stock_mb(), varied)

        split = Split(batch_size, replicas, options.get("micro_batch_size"), accumulated)
        wanted = steps or max(1, min(_MOST_BATCHES, _MOST_PIECES // split.pieces))
        seen += itertools.islice(stream, max(0, wanted - len(seen)))
        runner, splits = _run(tried, seen[:wanted], split, build is not None, verbose)
        rows, against_noise = runner.judged()

        is_more = _has_more_than_compiled_loss(tried, runner, seen[0])
        of_step = splitting.OfStep()
        if build and whole.update_rows > 1 and is_more:
            # Stock Keras takes these rows at once, which within a budget must be few.
            count = min(
                whole.update_rows, _TRIED_ROWS, max(2, split.rows // 4) if budget else _TRIED_ROWS
            )
            of_step = splitting.of_step(build, _rows.between(seen[0], 0, count), count)
        if is_more:
            splits = False if build and splits is False else of_step.splits
    circumstances = Circumstances(
        split,
        memory,
        needs_function=is_more and not build,
        mixes_elsewhere=of_step.mixes_elsewhere,
        frozen=sum(not layer.trainable for layer in layer_search.normalizations(tried)),
    )
    return Advice(tuple(rows), options | against_noise, splits, circumstances)


def _checked_budget(
    memory_mb: object, size: int | None, build: builds.Build | None
) -> float | None:
    if memory_mb is None:
        return None
    if size is not None:
        raise ValueError(
            "`memory_mb` and `micro_batch_size` exclude each other, as the first has the second "
            "found for you. Drop one of them."
        )
    if build is None:
        raise ValueError(
            "`memory_mb` takes real steps, so it needs a function that makes and compiles a new "
            "model. Pass that function in place of the model."
        )
    if not (budget := _arguments.number("memory_mb", memory_mb, 1e12)) > 0:
        raise ValueError(f"`memory_mb` must be positive. Received: memory_mb={memory_mb!r}")
    return budget


def _model_from(given: Model | builds.Build, build: builds.Build | None) -> Model:
    if build:
        return setting_up.two_models("advise", build, tf.distribute.get_strategy())[0]
    layer_search.check_built("advise", given)
    probes.check_callable("advise", given)
    return given


def _batches_in_update(model: Model, batch_size: int, replicas: int, size: int | None) -> int:
    """Returns the optimizer's K, unless the given batch consists of K micro-batches already."""
    inner = holdings.inner_optimizers_in(model)
    steps = max((getattr(each, "gradient_accumulation_steps", 1) or 1 for each in inner), default=1)
    return 1 if size and steps * size * replicas == batch_size else steps


def _may_vary(dataset: tf.data.Dataset) -> bool:
    shapes = (getattr(spec, "shape", None) for spec in tf.nest.flatten(dataset.element_spec))
    return any(
        shape is not None and shape.rank != 0 and not shape[1:].is_fully_defined()
        for shape in shapes
    )


def _values_in(batch: Nest) -> int:
    return sum(part.shape.num_elements() for part in _compat.tf_internals.tensors_among(batch))


def _run(
    model: Model, seen: list[Nest], split: Split, may_step: bool, verbose: int | str
) -> tuple[PieceRunner, bool | None]:
    """Runs the batches in pieces. Also returns whether the compiled loss splits."""
    by_step = may_step and type(model).train_step is not keras.Model.train_step
    runner, splits = PieceRunner(model, split, by_step), []
    progress = probes.progress_bar(len(seen) * len(split.bounds()), verbose)
    with probes.attached(model, runner.probes):
        for batch in seen:
            outputs = runner.run(batch, progress)
            splits.append(None if by_step else splitting.of_compiled_loss(model, outputs))
    return runner, None if None in splits else all(splits)


def _has_more_than_compiled_loss(model: Model, runner: PieceRunner, batch: Nest) -> bool:
    """Whether anything else may tie the rows together."""
    if runner.adds_losses or not _compat.has_keras_training(serialization.base_class(model)):
        return True
    return len(_rows.known_counts(batch)) == 1 and splitting.has_layer_that_mixes(model, batch)
