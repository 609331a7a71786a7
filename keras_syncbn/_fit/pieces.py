"""The option `micro_batch_size`: which models can take it, and what they are warned of."""

from collections.abc import Collection

import tensorflow as tf

from keras_syncbn import _compat, _step, _warnings
from keras_syncbn._compat import Layer, Model, Optimizer, tf_internals
from keras_syncbn._fit import holdings
from keras_syncbn._layer import layer_search

_SIZE, _WARNED = "_syncbn_micro_batch_size", "_syncbn_warned_of_pieces"
_MOST_NAMED = 5


def size_of(model: Layer) -> int | None:
    return vars(model).get(_SIZE)


def set_size(model: Layer, size: int | None) -> None:
    if size is None:
        vars(model).pop(_SIZE, None)
    else:
        vars(model)[_SIZE] = size


def check_model(model: Model) -> None:
    """Raises if the model ties its rows to their places in the batch."""
    for layer in layer_search.all_layers(model):
        if isinstance(layer, _compat.keras.layers.RNN) and layer.stateful:
            raise ValueError(
                f"`micro_batch_size` cannot split the batches of the stateful layer "
                f"'{layer.name}', which keeps a state for each row. Pass `stateful=False`, or "
                "`recompute=True` in place of `micro_batch_size`."
            )
    for given in _compat.models.given_inputs(model):
        if len(given.shape) and given.shape[0] is not None:
            raise ValueError(
                f"`micro_batch_size` cannot split the batches of model '{model.name}', whose input "
                f"has the fixed batch size {given.shape[0]}. Give `Input` no `batch_size`."
            )


def warn_if_trained_whole(model: Model, training: object) -> None:
    """Is given the `training` of each call of the model."""
    step = _step.current()
    is_inside = bool(step.updaters) or _compat.layers.is_in_call()
    trains = training is True or (training is None and is_inside)
    if trains and step.piece is None and model.trainable and tf_internals.tape_is_recording():
        warn_of_whole_batch(model)


def warn_of_whole_batch(model: Model) -> None:
    _warn_once(
        model,
        "whole",
        f"Model '{model.name}' has `micro_batch_size`, but it trains inside another model or in a "
        "loop of your own, where its batches are not split. Give the option to the model whose "
        "`fit` or `train_on_batch` you call.",
    )


def warn_of_own_step(
    model: Model, optimizers: Collection[Optimizer], assigned: Collection[tf.Tensor]
) -> None:
    """`assigned` has the handles of the variables that one piece has assigned."""
    message = (
        f"Model '{model.name}' has its own `train_step` or `compute_loss`, which now runs once for "
        "each piece of a batch. The update takes the mean of the pieces by their rows. So a loss "
        "that mixes rows must be in `WholeBatchLoss`, and one of plain ops must be a mean. Check "
        "your step with `keras_syncbn.verify`."
    )
    if len(optimizers) > 1:
        names = ", ".join(type(optimizer).__name__ for optimizer in optimizers)
        message += (
            f" Its optimizers ({names}) no longer alternate: all of them update after the last "
            "piece, so the second optimizer's gradients do not see the first one's update."
        )
    named = [name for name, v in holdings.variables_of(model) if holdings.is_among(v, assigned)]
    if named:
        more = f" and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
        message += (
            f" It assigns {', '.join(named[:_MOST_NAMED])}{more} for each piece, and before the "
            "update. Do that in a callback's `on_train_batch_end` instead."
        )
    _warn_once(model, "own step", message)


def refuse_stock_optimizer(optimizer: Optimizer, *_: object) -> None:
    """Is called if an optimizer is about to update within a piece."""
    raise ValueError(
        f"The step applies the optimizer {type(optimizer).__name__}, which is not wrapped, and so "
        "would update for each piece of a batch. Pass it to `keras_syncbn.wrap_optimizer` first."
    )


def _warn_once(model: Model, kind: str, message: str) -> None:
    if kind not in (given := vars(model).get(_WARNED, ())):
        vars(model)[_WARNED] = (*given, kind)
        _warnings.warn(message)
