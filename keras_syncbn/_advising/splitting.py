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
from keras_syncbn._statistics.moments import work_dtype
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

    Each piece comes with its outputs and their masks. The gradients are compared too, since a fresh
    model may have the same loss for every row, however those are weighted.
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
    ) -> tuple[tf.Tensor, float]:
        for output, mask in zip(tf.nest.flatten(predicted), tf.nest.flatten(masks)):
            _compat.tensors.set_mask(output, mask)
        size = Size(predicted, has_memory=False)
        with _step.running(_step.Step(size=size)):
            value = tf.cast(tf.reduce_sum(losses(targets, predicted, weights)), tf.float64)
        return value, float(weight.count) if (weight := size.weight()) else 0.0

    # The outputs are copied, because Keras would take the loss from logits that they carry.
    each = [
        (*first, tf.nest.map_structure(_fresh_copy, predicted, expand_composites=True), masks)
        for first, (_, predicted, masks) in zip(wanted, pieces)
    ]
    outputs = _compat.tf_internals.tensors_among([predicted for *_, predicted, _ in each])
    outputs = [output for output in outputs if output.dtype.is_floating]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(outputs)
        whole = loss_and_weight(*_rows.joined(each, pads=True))[0]
        try:
            values, weights = zip(*itertools.starmap(loss_and_weight, each))
        except (tf.errors.InvalidArgumentError, ValueError):
            return False  # It takes the whole batch but no piece, as one of the hardest rows does.
        # A loss that sums has no weights.
        shares = np.divide(weights, sum(weights)) if any(weights) else np.ones(len(weights))
        of_pieces = tf.reduce_sum(tf.stack(values) * shares)

    def gradient(loss: tf.Tensor) -> tf.Tensor:
        parts = tape.gradient(loss, outputs, unconnected_gradients="zero")
        return tf.concat([tf.cast(tf.reshape(part, [-1]), tf.float64) for part in parts], 0)

    is_close = bool(np.isclose(of_pieces, whole, rtol=1e-5, atol=1e-9))
    return is_close and (not outputs or _is_close(gradient(whole), gradient(of_pieces)))


def _fresh_copy(output: Nest) -> Nest:
    if not isinstance(output, tf.Tensor) or not output.dtype.is_floating:
        return output
    return tf.identity(tf.cast(output, work_dtype(output.dtype)))
