"""What happens when any model that holds one of our layers is fit, whether it is wrapped or not.

`convert` cannot reach such a model, as Keras does not link a layer to the models that hold it.
"""

import tensorflow as tf

from keras_syncbn import _compat
from keras_syncbn._compat import Model
from keras_syncbn._conversion import serialization
from keras_syncbn._fit import wrapped_model
from keras_syncbn._layer import layer_search
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._statistics import ownership


def on_fit(layer: BatchNormReplica, model: Model) -> None:
    """Runs at the start and at the end of each epoch."""
    holders = vars(layer).get("_holders")
    is_new = holders is not None and model not in holders
    needs_wrapping = layer._wraps_model and _has_stock_step(model)
    # A callback of that `fit` may be evaluating quite another model.
    if (is_new or needs_wrapping) and not layer_search.holds(model, [layer]):
        return
    if needs_wrapping:
        # It holds a wrapped model, or is a clone or a SavedModel of one.
        serialization.wrap(model)
        model.make_train_function(force=True)
    if holders is not None and is_new:
        # The model may have traced its step before the layer was converted.
        if _would_be_refused(layer, model) and tf.convert_to_tensor(model.optimizer.iterations):
            ownership.refuse_stock_optimizer(layer.name)
        model.make_train_function(force=True)
        holders.add(model)
    updaters = wrapped_model.updaters_of(model)
    for updater in updaters:
        # Keras builds a new optimizer only after the first forward pass has read the memory.
        is_unbuilt = not updater.variables and len(updaters) == 1
        if layer.accumulated and (is_unbuilt or layer in ownership.owners(updater.variables)):
            updater.take_up([layer])
        if updater.alarm:
            updater.alarm.report()  # A step under XLA could not, and no callback has saved yet.


def _would_be_refused(layer: BatchNormReplica, model: Model) -> bool:
    emits = layer.trainable and layer.updates == "optimizer"
    return (
        emits and _has_stock_step(model) and not _compat.optimizers.may_intercept(model.optimizer)
    )


def _has_stock_step(model: Model) -> bool:
    return type(model).train_step is _compat.keras.Model.train_step


BatchNormReplica.on_fit = on_fit
