"""What happens when any model that holds one of our layers is fit, whether it is wrapped or not.

`convert` cannot reach such a model, as Keras does not link a layer to the models that hold it.
"""

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import Model
from keras_syncbn._conversion import serialization
from keras_syncbn._fit import wrapped_model
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._statistics import ownership


def on_fit(layer: BatchNormReplica, model: Model) -> None:
    """Runs at the start and at the end of each epoch."""
    if layer._wraps_model and _would_be_refused(layer, model):
        serialization.wrap(model)  # It is a clone of a wrapped model, or holds one.
        model.make_train_function(force=True)
    if (holders := vars(layer).get("_holders")) is not None and model not in holders:
        # The model may have traced its step before the layer was converted.
        if _would_be_refused(layer, model) and tf.convert_to_tensor(model.optimizer.iterations):
            ownership.refuse_stock_optimizer(layer.name)
        model.make_train_function(force=True)
        holders.add(model)
    updaters = wrapped_model.updaters_of(model)
    for updater in updaters:
        # Keras builds a new optimizer only after the first forward pass has read the memory.
        is_new = not updater.variables and len(updaters) == 1
        if layer.accumulated and (is_new or layer in ownership.owners(updater.variables)):
            updater.take_up([layer])
        if updater.alarm:
            updater.alarm.report()  # A step under XLA could not, and no callback has saved yet.


def _would_be_refused(layer: BatchNormReplica, model: Model) -> bool:
    emits = layer.trainable and layer.updates == "optimizer"
    stock_step = type(model).train_step is _compat.keras.Model.train_step
    return emits and stock_step and not _compat.optimizers.may_intercept(model.optimizer)


BatchNormReplica.on_fit = on_fit
