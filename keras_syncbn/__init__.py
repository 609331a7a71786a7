"""Batch normalization whose moving statistics are those of the whole batch, however it is split."""

from keras_syncbn._checks import SyncBNWarning
from keras_syncbn._collectives import all_reduce
from keras_syncbn._layer.dispatch import use_xla
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._models.auditing import Audit, LayerAudit, audit
from keras_syncbn._models.conversion import convert, revert, wrap_model
from keras_syncbn._models.precise_bn import PreciseBN
from keras_syncbn._models.recalibration import recalibrate
from keras_syncbn._optimizer.wrapper import wrap_optimizer
from keras_syncbn._statistics.ownership import is_statistic

__version__ = "0.2.0"
__all__ = [
    "Audit",
    "BatchNormReplica",
    "LayerAudit",
    "PreciseBN",
    "SyncBNWarning",
    "all_reduce",
    "audit",
    "convert",
    "is_statistic",
    "recalibrate",
    "revert",
    "use_xla",
    "wrap_model",
    "wrap_optimizer",
]
