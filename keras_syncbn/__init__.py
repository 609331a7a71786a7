"""Batch normalization whose moving statistics are those of the whole batch, however it is split."""

from keras_syncbn._carrier import is_statistic
from keras_syncbn._collectives import all_reduce
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._models.auditing import audit
from keras_syncbn._models.conversion import convert, revert, wrap_model
from keras_syncbn._models.recalibration import recalibrate
from keras_syncbn._optimizer.factory import wrap_optimizer

__all__ = [
    "BatchNormReplica",
    "all_reduce",
    "audit",
    "convert",
    "is_statistic",
    "recalibrate",
    "revert",
    "wrap_model",
    "wrap_optimizer",
]
