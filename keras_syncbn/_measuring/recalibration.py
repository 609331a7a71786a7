"""`recalibrate`."""

import numpy as np
import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import Nest, keras
from keras_syncbn._layer.weights import values_for
from keras_syncbn._measuring.meter import Measurement, MomentMeter
from keras_syncbn._measuring.probes import snapshot


def recalibrate(
    model: keras.Model,
    data: Nest,
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
) -> keras.Model:
    """Replaces the moving statistics with the exact moments of a data set ("precise BN").

    It makes one training-mode forward pass over `data`, and pools each layer's unmasked input by
    count over all batches and replicas. The variance has the factor N / (N - 1) where the layer
    is `unbiased`, which a stock layer is not. Layers need no gradient, but those that stay in
    inference mode are left alone. No other weight changes, and after an error none does.

    A layer with `accumulated` or `renorm` is normalized by the moments so far in the pass, and
    all the statistics of renormalization are set.

    Args:
        model: A built model, converted or not.
        data: Arrays, a dataset or a generator, as for `fit`. Any targets are ignored.
        steps: The most batches to use. Without it, a generator is read until it ends.
        batch_size: For arrays; 32 by default. Use the batch size of training.
        verbose: 0 for no progress bar.

    Returns:
        The model.

    Example:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
        >>> recalibrate(model, np.arange(5.0)[:, None], batch_size=2, verbose=0).get_weights()[2:]
        [array([2.], dtype=float32), array([2.], dtype=float32)]
    """
    set_statistics(model, MomentMeter("recalibrate", model, data, steps, batch_size).run(verbose))
    return model


def set_statistics(model: keras.Model, measurements: list[Measurement]) -> None:
    """Gives the layers that ran in training mode their measured moments, all of them or none."""
    trained = [found for found in measurements if found.trains]
    if not trained:
        raise ValueError(
            f"No normalization layer of model '{model.name}' runs in training mode, so there is "
            "nothing to recalibrate. Set `trainable = True`, and do not call them with "
            "`training=False`."
        )
    if spoiled := [f.layer.name for f in trained if not np.isfinite([f.mean, f.variance]).all()]:
        raise ValueError(
            f"The moments of the layers {spoiled} are not finite, so the model is left as it was. "
            "Look for NaN or infinity in `data` and in the weights."
        )
    updates = [
        (getattr(found.layer, name), value)
        for found in trained
        for name, value in values_for(found.layer, found.mean, found.variance).items()
    ]
    restore = snapshot([variable for variable, _ in updates])
    try:
        for variable, value in updates:
            for copy in _compat.components(_compat.layers.raw(variable)):
                _compat.assign_quietly(copy, tf.cast(value.reshape(copy.shape), copy.dtype))
    except BaseException:
        restore()
        raise
