"""Finds out whether a model's loss treats each row alone."""

import itertools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat, _rows, _step
from keras_syncbn._compat import Model, Nest, keras
from keras_syncbn._layer import layer_search
from keras_syncbn._losses.hooks import LossHooks
from keras_syncbn._sizes import Size
from keras_syncbn._verifying import builds, layer_modes, setting_up


class OfStep(NamedTuple):
    """What trials of the real step have shown. None means that they could not tell."""

    splits: bool | None = None
    # Something mixes rows that a prepared model does not take on the whole batch by itself.
    mixes_elsewhere: bool = False


def of_step(build: builds.Build, rows: Nest, count: int) -> OfStep:
    """Compares the step's gradient on these rows with that in small pieces, as `verify` does."""

    def trial(loss_splits: bool) -> tuple[bool | None, bool]:
        options = {"micro_batch_size": min(2, count // 2), "loss_splits": loss_splits}
        stock, ours = setting_up.two_models("advise", build, tf.distribute.get_strategy())
        for model in (stock, ours):
            setting_up.stop_accumulating(model)
        with setting_up.experiment(stock, ours, rows, count, 1, False, options) as experiment:
            found = experiment.with_moving_statistics()
        is_equal = False if found.gradients_differ else True if found.can_tell else None
        return is_equal, getattr(ours.train_function, "takes_whole_loss", False)

    is_equal, takes_whole_loss = trial(loss_splits=True)
    if is_equal is False:
        return OfStep(False, mixes_elsewhere=trial(loss_splits=False)[0] is False)
    return OfStep(False if takes_whole_loss else is_equal)


def has_layer_that_mixes(model: Model, batch: Nest) -> bool:
    """Whether the first row's outputs depend on the second, apart from batch normalization."""
    if not any(map(layer_modes.is_users, layer_search.all_layers(model))):
        return False
    inputs = keras.utils.unpack_x_y_sample_weight(batch)[0]
    alone, together = (
        _rows.between(model(_rows.between(inputs, 0, count), training=False), 0, 1)
        for count in (1, 2)
    )
    pairs = zip(*map(_compat.tf_internals.tensors_among, (alone, together)))
    return any(
        first.shape != second.shape or not _is_close(first, second)
        for first, second in pairs
        if first.dtype.is_floating
    )


def _is_close(first: tf.Tensor, second: tf.Tensor) -> bool:
    one, other = first.numpy().astype(float), second.numpy().astype(float)
    return bool(
        np.linalg.norm(one - other)
        <= (1e-4 if first.dtype.size > 2 else 0.02) * np.linalg.norm(one)
    )


def of_compiled_loss(model: Model, pieces: list[tuple[Nest, ...]]) -> bool | None:
    """Compares the loss of the joined outputs with what a wrapped model makes of the pieces'.

    Each piece comes with its outputs and their masks.
    """
    if (
        len(pieces) == 1
        and len(counts := _rows.known_counts(pieces[0])) == 1
        and (rows := min(counts)) > 1
    ):
        pieces = [_rows.between(pieces[0], *each) for each in ((0, rows // 2), (rows // 2, rows))]
    losses = _compat.losses.spare(model, LossHooks())
    wanted = [keras.utils.unpack_x_y_sample_weight(piece)[1:] for piece, *_ in pieces]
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

    each = [(*first, *second[1:]) for first, second in zip(wanted, pieces)]
    joined = _rows.joined(each, pads=True)
    values, weights = zip(*itertools.starmap(loss_and_weight, each))
    # A loss that sums has no weights.
    of_pieces = np.average(values, weights=weights) if any(weights) else sum(values)
    return bool(np.isclose(of_pieces, loss_and_weight(*joined)[0], rtol=1e-5, atol=1e-9))
