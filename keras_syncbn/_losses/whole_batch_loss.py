"""`WholeBatchLoss`."""

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step
from keras_syncbn._compat import Config, Nest, keras, tf_internals
from keras_syncbn._losses import calls, direct_calls, in_step, parts  # noqa: F401


@keras.utils.register_keras_serializable(package="keras_syncbn")
class WholeBatchLoss(keras.losses.Loss):
    """Applies a loss that mixes rows, such as Dice or a contrastive one, to all replicas' rows.

    A wrapped model does that by itself for its compiled losses. This is for a loss that a step, a
    layer or a metric computes itself, and for your own loop. It gathers the targets, outputs, masks
    and sample weights of all replicas, which may have any numbers of rows.

    Each replica returns an equal part of the whole loss, so their values and their gradients add
    up to those of one device. As a metric, in a larger loss and in a wrapped model's logs, it
    counts whole. A loss that is not reduced returns the replica's rows.

    It cannot reach across accumulated batches, and warns once if the optimizer accumulates.

    Args:
        loss: A Keras loss, its name, or a function of the targets and the outputs.

    Example:
        >>> float(WholeBatchLoss("mae")(tf.constant([[1.0], [3.0]]), tf.zeros((2, 1))))
        2.0
    """

    def __init__(self, loss: keras.losses.Loss | str, *, name: str | None = None) -> None:
        if not (isinstance(loss, str | dict) or (callable(loss) and not isinstance(loss, type))):
            raise TypeError(
                f"`loss` must be a Keras loss, its name or a function. Received: {loss!r}"
            )
        self.loss, self._given = _compat.losses.as_object(loss), loss
        # With this reduction, Keras adds up the replicas' values without scaling them.
        super().__init__(name=name or self.loss.name, reduction="sum")

    def __call__(self, y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
        return self._take(y_true, y_pred, sample_weight)

    @tf_internals.unconverted
    def _take(self, *arguments: Nest) -> tf.Tensor:
        call = calls.LossCall(self.loss, calls.Arguments(*arguments))
        parts.warn_if_accumulated(self.loss)
        if (outer := calls.enclosing()) and not outer.is_metric:
            outer.needs_all_rows = True
            return call.run_as_on_one_device().value
        part = parts.of_all_rows(call)
        if not part.has_all_rows or outer or part.value.shape.rank:
            return part.value
        if size := _step.current().size:
            return in_step.value_for_caller(call, part, size)
        return part.value / _collectives.replica_count()

    def call(self, y_true: Nest, y_pred: Nest) -> tf.Tensor:
        return self(y_true, y_pred)

    def get_config(self) -> Config:
        return {"loss": keras.utils.serialize_keras_object(self._given), "name": self.name}

    @classmethod
    def from_config(cls, config: Config) -> "WholeBatchLoss":
        loss = config["loss"]
        return cls(
            keras.utils.deserialize_keras_object(loss) if isinstance(loss, dict) else loss,
            name=config["name"],
        )
