"""Keeps the NaN of a replica without rows out of the gradients.

A mean over no rows is NaN. Such a replica's loss counts 0 times, but a weight that multiplies that
mean still gets the gradient 0 times NaN. All that the replica truly adds there is 0.
"""

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step
from keras_syncbn._compat import Model, Nest, experiments
from keras_syncbn._layer import layer_search
from keras_syncbn._losses import choosing


def _without_nan(gradients: Nest, sources: Nest) -> Nest:
    step = _step.current()
    if step.model is None or step.size is None or step.known_rows:
        return gradients
    is_in_step = _collectives.replica_count() > 1 and _collectives.can_communicate()
    if not is_in_step or not _may_take_own_mean(step.model):
        return gradients
    has_rows = step.size.rows_of_batch > 0

    def cleaned(gradient: Nest, source: Nest) -> Nest:
        is_weight = isinstance(source, experiments.VARIABLES) and not _compat.owner_of(source)
        if not is_weight or not isinstance(gradient, tf.Tensor):
            return gradient
        return tf.where(
            has_rows | tf.math.is_finite(gradient), gradient, tf.zeros((), gradient.dtype)
        )

    found = map(cleaned, tf.nest.flatten(gradients), tf.nest.flatten(sources))
    return tf.nest.pack_sequence_as(gradients, list(found))


def _may_take_own_mean(model: Model) -> bool:
    """Keras's own losses and the gathered ones never do, so most steps are spared the check."""
    layers = layer_search.all_layers(model)
    return (
        not _compat.has_keras_training(model._syncbn_base)
        or choosing.loss_splits(model)
        or any(map(_compat.models.added_losses, layers))
    )


_compat.tapes.after_gradient(_without_nan)
