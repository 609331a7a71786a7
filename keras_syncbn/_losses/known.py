"""Which of Keras's own losses treat each row alone."""

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import keras
from keras_syncbn._losses.calls import LossCall


def _functions(names: str) -> list[object]:
    return [getattr(keras.losses, name) for name in names.split() if hasattr(keras.losses, name)]


# These take each value alone, and then average over an axis.
_BY_VALUE = _functions(
    """
    binary_crossentropy binary_focal_crossentropy hinge huber kl_divergence log_cosh
    mean_absolute_error mean_absolute_percentage_error mean_squared_error
    mean_squared_logarithmic_error poisson squared_hinge
    """
)
# These mix the values along one axis, which by default is the last.
_ALONG_AXIS = _functions(
    """
    categorical_crossentropy categorical_focal_crossentropy categorical_generalized_cross_entropy
    categorical_hinge cosine_similarity ctc sparse_categorical_crossentropy
    sparse_categorical_focal_crossentropy
    """
)
# These mix all values, unless they are given an axis.
_ALONG_ALL_AXES = _functions("circle dice tversky")


def treats_rows_alone(call: LossCall) -> bool | None:
    """Returns None unless the loss is one of Keras's own."""
    function, options = _compat.losses.function_of(call.loss)
    if not any(function is known for known in (*_BY_VALUE, *_ALONG_AXIS, *_ALONG_ALL_AXES)):
        return None
    axes = options.get("axis", None if function in _ALONG_ALL_AXES else -1)
    if axes is None:
        return False
    _, y_pred, weights = call.arguments
    rank = y_pred.shape.rank if tf.is_tensor(y_pred) else None
    if all(axis != 0 and -axis != rank for axis in tf.nest.flatten(axes)):
        return True
    # An average over the rows still splits, unless something weighs them afterwards.
    is_weighted = weights is not None or _compat.tensors.mask_of(y_pred) is not None
    is_mean = call.averages and function is not keras.losses.kl_divergence
    return function in _BY_VALUE and is_mean and not is_weighted
