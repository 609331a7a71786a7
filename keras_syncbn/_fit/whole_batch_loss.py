"""`WholeBatchLoss`."""

import functools
import weakref

import tensorflow as tf

from keras_syncbn import _collectives, _compat, _step, _warnings
from keras_syncbn._compat import Config, Nest, keras, tf_internals


@keras.utils.register_keras_serializable(package="keras_syncbn")
class WholeBatchLoss(keras.losses.Loss):
    """Applies a loss that mixes rows, such as Dice or a contrastive one, to all replicas' rows.

    It gathers the targets, outputs, masks and sample weights of all replicas, which may have any
    numbers of rows. Each replica returns an equal part of the whole loss, so their values and their
    gradients add up to those of one device. A loss that is not reduced returns the replica's rows.

    It cannot reach across micro-batches, and warns once if the optimizer accumulates.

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
        self.loss, self._given = _compat.models.loss_object(loss), loss
        self._warned = False
        # With this reduction, Keras adds up the replicas' values without scaling them.
        super().__init__(name=name or self.loss.name, reduction="sum")

    @tf_internals.unconverted
    def __call__(self, y_true: Nest, y_pred: Nest, sample_weight: Nest = None) -> tf.Tensor:
        if tf_internals.tape_is_recording():
            graph = weakref.ref(tf_internals.enclosing_function())
            _step.current().warn_if_accumulated = functools.partial(
                self._warn_of_accumulation, graph
            )
        replicas = _collectives.replica_count()
        if replicas == 1:
            with tf_internals.as_on_one_device():
                return self.loss(y_true, y_pred, sample_weight=sample_weight)
        rows = _collectives.Rows(_compat.tensors.count_rows(y_pred, default=0.0))
        whole = tf.nest.map_structure(
            lambda part: _gathered(rows, part), (y_true, y_pred, sample_weight)
        )
        with tf_internals.as_on_one_device():
            value = self.loss(*whole[:2], sample_weight=whole[2])
        return rows.own(value) if value.shape.rank else value / replicas

    def call(self, y_true: Nest, y_pred: Nest) -> tf.Tensor:
        return self(y_true, y_pred)

    def _warn_of_accumulation(self, graph: weakref.ref[tf.Graph]) -> None:
        # An optimizer in another graph belongs to another step.
        if not self._warned and graph() is tf_internals.enclosing_function():
            self._warned = True
            _warnings.warn(
                f"`WholeBatchLoss` cannot reach across micro-batches, so '{self.name}' is taken on "
                "each of them alone. For the whole batch's loss, stop accumulating "
                "and make the batch fit with `prepare(model, recompute=True)`."
            )

    def get_config(self) -> Config:
        return {"loss": keras.utils.serialize_keras_object(self._given), "name": self.name}

    @classmethod
    def from_config(cls, config: Config) -> "WholeBatchLoss":
        loss = config["loss"]
        return cls(
            keras.utils.deserialize_keras_object(loss) if isinstance(loss, dict) else loss,
            name=config["name"],
        )


def _gathered(rows: _collectives.Rows, part: Nest) -> tf.Tensor | None:
    """Gathers a tensor with the mask and the logits that Keras has attached to it."""
    if isinstance(part, tf.RaggedTensor | tf.SparseTensor):
        raise TypeError(
            "`WholeBatchLoss` cannot gather a ragged or sparse tensor. Pad it, and add a mask."
        )
    if part is None or (tensor := tf.convert_to_tensor(part)).shape.rank == 0:
        return part
    whole, marks = rows.gather(tensor), _compat.tensors.marks_of(part)
    _compat.tensors.set_marks(whole, {name: rows.gather(mark) for name, mark in marks.items()})
    return whole
