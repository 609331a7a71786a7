"""Batch normalization whose moving statistics are those of the whole batch, however it is split."""

from keras_syncbn._advising.advice import Advice
from keras_syncbn._advising.advising import advise
from keras_syncbn._collectives import all_reduce
from keras_syncbn._conversion.conversion import convert, prepare, revert, stock_weights, wrap_model
from keras_syncbn._kernels.dispatch import use_xla
from keras_syncbn._layer.layer import BatchNormReplica
from keras_syncbn._losses.whole_batch_loss import WholeBatchLoss
from keras_syncbn._measuring.auditing import Audit, LayerAudit, audit
from keras_syncbn._measuring.precise_bn import PreciseBN
from keras_syncbn._measuring.recalibration import recalibrate
from keras_syncbn._optimizer.wrapper import wrap_optimizer
from keras_syncbn._statistics.ownership import is_statistic
from keras_syncbn._verifying.verification import Verification
from keras_syncbn._verifying.verifying import verify
from keras_syncbn._warnings import SyncBNWarning

__version__ = "0.4.0"
__all__ = [
    "Advice",
    "Audit",
    "BatchNormReplica",
    "LayerAudit",
    "PreciseBN",
    "SyncBNWarning",
    "Verification",
    "WholeBatchLoss",
    "advise",
    "all_reduce",
    "audit",
    "convert",
    "is_statistic",
    "prepare",
    "recalibrate",
    "revert",
    "stock_weights",
    "use_xla",
    "verify",
    "wrap_model",
    "wrap_optimizer",
]
