"""Losses that mix the rows of a batch, and a `fit` with them."""

import numpy as np
import tensorflow as tf

import keras_syncbn as ksb
from tests.helpers import harness as h
from tests.helpers.harness import keras
from tests.helpers.models import register

MASKS = np.float32(np.arange(16) < np.array([1, 1, 12, 12])[:, None])[..., None]
PIXELS = np.stack(h.pieces([(16, 2)] * 4, mean=-3)) / 2


@register
def dice(y_true, y_pred):
    return 1 - 2 * tf.reduce_sum(y_true * y_pred) / tf.reduce_sum(y_true + y_pred)


def contrastive(y_true, y_pred):
    """Each output must pick its own target from those of all rows."""
    logits = tf.matmul(y_pred[..., 0], y_true[..., 0], transpose_b=True)
    return tf.reduce_logsumexp(logits, 1) - tf.linalg.diag_part(logits)


def train(scope, loss, rows=4, wrap=True, loss_splits=None, batch=None, **compiled):
    with scope or h.scope(0):
        dense = keras.layers.Dense(
            1, "sigmoid", kernel_initializer=keras.initializers.GlorotUniform(1)
        )
        model = keras.Sequential([keras.Input((16, 2)), dense])
        if scope and wrap:
            ksb.wrap_model(model, loss_splits=loss_splits)
        model.compile(keras.optimizers.SGD(0.5), loss, **compiled)
    logs = model.fit(PIXELS[:rows], MASKS[:rows], batch, 2, shuffle=False, verbose=0).history
    return [*model.get_weights(), *(logs[name] for name in sorted(logs))]
