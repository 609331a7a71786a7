"""A layer with weights that are not the defaults, and its gradients."""

import numpy as np
import tensorflow as tf

from tests.helpers import harness as h
from tests.helpers import reference

GAMMA, BETA = np.array([0.5, -1.5, 2.0]), np.array([0.25, 1.0, -2.0])


def make(shape, **options):
    layer = h.built_layer(shape, **options)
    layer.set_weights([GAMMA, BETA, np.array([1.0, 2.0, 3.0]), np.array([4.0, 0.5, 2.0])])
    return layer


def differentiate(layer, x, dy, mask=None):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True, mask=mask)
    return y, *tape.gradient(y, [x, layer.gamma, layer.beta], dy)


def flatten(results, axis=-1):
    y, dx, *rest = results
    return reference.rows(y, axis), reference.rows(dx, axis), *rest
