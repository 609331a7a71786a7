"""`advise`: it runs the pieces of some batches one by one, and compares their moments."""

import itertools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from keras_syncbn import _arguments, _compat, _step
from keras_syncbn._compat import Layer, Model, Nest, keras
from keras_syncbn._layer import layer_search
from keras_syncbn._losses.hooks import LossHooks
from keras_syncbn._measuring import batches, probes
from keras_syncbn._measuring.advice import HARMFUL_NOISE, Advice, LayerNoise, Split
from keras_syncbn._sizes import Size
from keras_syncbn._statistics.moments import Moments

# By default it takes this many batches, or fewer if they would make more pieces than that.
_MOST_BATCHES, _MOST_PIECES = 8, 64


def advise(
    model: Model,
    data: Nest,
    *,
    batch_size: int,
    micro_batch_size: int | None = None,
    replicas: int = 1,
    steps: int | None = None,
    verbose: int | str = "auto",
) -> Advice:
    """Tells before any training whether a split of the batch hurts, and what to write.

    It makes one training-mode forward pass over a few batches, a piece at a time. It takes stock
    models, needs no strategy, and changes nothing.

    Args:
        model: A built model. If it is compiled and `data` has targets, its loss is checked too.
        data: Arrays, a dataset or a generator, as for `fit`. The rows are taken in their order.
        batch_size: The rows of one update.
        micro_batch_size: The rows that a replica takes at a time. By default it takes all its own.
        replicas: Each takes an equal run of a batch's rows.
        steps: The number of batches. By default it is at most 8.
        verbose: 0 for no progress bar.

    Example:
        >>> model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
        >>> x = np.random.default_rng(0).normal(size=(64, 3))
        >>> advise(model, x, batch_size=32, micro_batch_size=2, verbose=0).options
        {'accumulated': True}
    """
    layer_search.check_built("advise", model)
    probes.check_callable("advise", model)
    split = _split_of(batch_size, micro_batch_size, replicas)
    steps = _arguments.optional_count("steps", steps)
    if tf.distribute.has_strategy():
        raise ValueError("`advise` runs on one device. Call it outside the strategy's scope.")
    wanted = steps or max(1, min(_MOST_BATCHES, _MOST_PIECES // split.pieces))
    runner, progress = _PieceRunner(model), probes.progress_bar(wanted * split.pieces, verbose)
    moments: list[list[np.ndarray]] = []
    loss_splits = []
    with probes.attached(model, runner.probes):
        for pieces in _batches(model, data, split, wanted, least=steps or 1):
            outputs = []
            for piece in pieces:
                outputs.append(runner.run(piece))
                progress.update(len(moments) * split.pieces + len(outputs), finalize=False)
            moments.append(runner.take_moments())
            loss_splits.append(_loss_splits(model, pieces, outputs))
    progress.target = len(moments) * split.pieces
    progress.update(progress.target, finalize=True)

    # For each layer these have the axes (batch, replica, micro-batch, moment, channel).
    by_layer = {
        probe.layer: np.reshape(found, (len(moments), split.replicas, split.micro_batches, 3, -1))
        for probe, found in zip(runner.probes, zip(*moments))
        if np.asarray(found)[:, :, 0].any()
    }
    rows = sorted(
        (LayerNoise(layer.name, _noise(layer, found)) for layer, found in by_layer.items()),
        key=lambda row: -row.noise,
    )
    splits = None if None in loss_splits else all(loss_splits)
    return Advice(tuple(rows), _options(rows, by_layer), splits, split, _compat.KERAS_3)


def _split_of(batch_size: int, micro_batch_size: int | None, replicas: int) -> Split:
    batch_size = _arguments.count("batch_size", batch_size)
    replicas = _arguments.count("replicas", replicas)
    rows = _arguments.optional_count("micro_batch_size", micro_batch_size)
    unit = replicas * (rows or 1)
    if batch_size % unit:
        raise ValueError(
            f"`batch_size` is the rows of one update, and must be a multiple of `replicas` times "
            f"`micro_batch_size`, which is {unit}. Received: batch_size={batch_size}. Use "
            f"{-(-batch_size // unit) * unit}, or change the other two."
        )
    return Split(replicas, batch_size // unit if rows else 1, rows or batch_size // replicas)


def _batches(model: Model, data: Nest, split: Split, most: int, least: int) -> Iterator[list[Nest]]:
    """Yields each whole batch as the list of its pieces."""
    size, found = split.rows * split.pieces, 0
    dataset, _ = batches.read(model, data, size, with_targets=True)
    pieces = iter(dataset.unbatch().batch(split.rows, drop_remainder=True))
    while found < most:
        batch = list(itertools.islice(pieces, split.pieces))
        if len(batch) < split.pieces:
            break
        found += 1
        yield batch
    if found < least:
        raise ValueError(
            f"`data` has {found} whole batches of {size} rows, but `advise` needs {least}. Pass "
            f"at least {least * size} rows, or a smaller `batch_size` or `steps`."
        )


class _PieceRunner:
    """Runs pieces through the model, and keeps only their outputs and moments."""

    def __init__(self, model: Model) -> None:
        layers = layer_search.normalizations(model)
        self.probes = [probes.Probe(layer, pools=False) for layer in layers if layer.built]
        self._model = model
        self._moments: list[list[tf.Tensor]] = []
        self._traced = tf.function(self._forward, autograph=False, reduce_retracing=True)

    def _forward(self, piece: Nest) -> Nest:
        outputs = probes.forward(self._model, piece)
        masks = tf.nest.map_structure(_compat.tensors.mask_of, outputs)
        return outputs, masks, [tf.stack(probe.take()[True]) for probe in self.probes]

    def run(self, piece: Nest) -> tuple[Nest, Nest]:
        """Returns the outputs and their masks."""
        outputs, masks, moments = self._traced(piece)
        self._moments.append(moments)
        return outputs, masks

    def take_moments(self) -> list[np.ndarray]:
        """Returns for each layer the moments of the pieces since the last call."""
        pieces, self._moments = self._moments, []
        return [np.stack(each) for each in zip(*pieces)]


def _noise(layer: Layer, pieces: np.ndarray) -> float:
    """Compares the pieces' normalized values with those that the whole batch's moments give."""
    if not np.isfinite(pieces).all():
        raise ValueError(
            f"The input of layer '{layer.name}' is not finite. "
            "Look for NaN or infinity in `data` and in the weights."
        )
    count, mean, squares = np.moveaxis(pieces, 3, 0)
    whole_count, whole_mean, whole_squares = np.moveaxis(_pooled(pieces, (1, 2)), 3, 0)
    variance = squares / np.maximum(count, 1)
    epsilon = max(layer.epsilon, 1e-30)
    own_scale = (variance + epsilon) ** -0.5
    whole_scale = (whole_squares / np.maximum(whole_count, 1) + epsilon) ** -0.5
    errors = variance * (own_scale - whole_scale) ** 2 + ((mean - whole_mean) * whole_scale) ** 2
    return float(np.sqrt(np.average(errors, weights=count)))


def _pooled(pieces: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Merges the pieces' moments along these axes, which are kept with a length of 1."""
    for axis in axes:
        parts = np.moveaxis(pieces, (3, axis), (0, 1))
        merged = np.stack(Moments(*tf.unstack(parts)).merged(), 2)
        pieces = np.expand_dims(merged, axis)
    return pieces


def _options(rows: list[LayerNoise], by_layer: dict[Layer, np.ndarray]) -> dict[str, bool]:
    if not rows or rows[0].noise <= HARMFUL_NOISE:
        return {}
    # Synchronizing joins the replicas' micro-batches, and is exact if that is enough.
    left = max(_noise(layer, _pooled(pieces, (1,))) for layer, pieces in by_layer.items())
    return {"accumulated" if left > HARMFUL_NOISE else "synchronized": True}


def _loss_splits(model: Model, pieces: list[Nest], outputs: list[tuple[Nest, Nest]]) -> bool | None:
    """Compares the loss of the joined outputs with what a wrapped model makes of the pieces'."""
    losses = _compat.losses.spare(model, LossHooks())
    wanted = [keras.utils.unpack_x_y_sample_weight(piece)[1:] for piece in pieces]
    if losses is None or wanted[0][0] is None:
        return None

    def loss_and_weight(
        targets: Nest, weights: Nest, predicted: Nest, masks: Nest
    ) -> tuple[float, float | None]:
        for output, mask in zip(tf.nest.flatten(predicted), tf.nest.flatten(masks)):
            _compat.tensors.set_mask(output, mask)
        size = Size(predicted, has_memory=False)
        with _step.running(_step.Step(size=size)):
            value = float(tf.reduce_sum(losses(targets, predicted, weights)))
        weight = size.weight()
        return value, None if weight is None else float(weight.count)

    each = [(*first, *second) for first, second in zip(wanted, outputs)]
    joined = tf.nest.map_structure(
        lambda *parts: None if parts[0] is None else tf.concat(parts, 0), *each
    )
    values, weights = zip(*itertools.starmap(loss_and_weight, each))
    # A loss that sums has no weights.
    of_pieces = np.average(values, weights=weights) if any(weights) else sum(values)
    return bool(np.isclose(of_pieces, loss_and_weight(*joined)[0], rtol=1e-5, atol=1e-9))
