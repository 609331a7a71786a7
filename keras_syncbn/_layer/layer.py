"""The Keras layer."""

import numbers
from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_syncbn import _collectives, _compat
from keras_syncbn._compat import Config, Initializer, Variable, keras
from keras_syncbn._kernels import layout
from keras_syncbn._layer import destinations, weights
from keras_syncbn._layer.options import LayerOptions
from keras_syncbn._layer.training import TrainingCall
from keras_syncbn._statistics import ownership, waiting
from keras_syncbn._statistics.delivery import Delivery
from keras_syncbn._statistics.moments import work_dtype


@keras.utils.register_keras_serializable(package="keras_syncbn")
class BatchNormReplica(_compat.layers.LayerBase, keras.layers.BatchNormalization):
    """Batch normalization whose moving statistics are those of the whole batch.

    The layer hands its moments to the optimizer as the gradients of its statistics, so it must be
    trained by one from `wrap_optimizer`. That optimizer pools, by count, the unmasked values of all
    the training-mode calls whose gradients reach it in one update, on all replicas and in all
    micro-batches. With N of them per channel, and their mean and biased variance, it sets:

        moving_mean     = momentum * moving_mean     + (1 - momentum) * mean
        moving_variance = momentum * moving_variance + (1 - momentum) * variance * N / (N - 1)

    If N is 0, or a moment is not finite, the statistics stay as they were. With `renorm=True`,
    Keras's formulas for renormalization take the same pooled moments. If no optimizer takes the
    layer's gradients, as for a teacher, each training-mode call moves the statistics in this way.

    It takes the arguments of `keras.layers.BatchNormalization`, and:

    Args:
        synchronized: Normalize with the moments of all replicas, not each with its own.
        group_size: With `synchronized`, only among each run of this many replicas.
        weighting: With `synchronized`, `"equal"` gives each non-empty replica the same weight in
            a call, in the moving statistics too. `"count"` weighs by the number of values.
        virtual_batch_size: Without `synchronized`, normalize each run of this many rows alone.
        unbiased: Whether to apply N / (N - 1), which is 1 when N is 1.
        updates: With `"call"`, each training-mode call updates the statistics itself, pooled over
            the replicas. The weights are then the stock layer's, and any optimizer will do.
        accumulated: Normalize each micro-batch together with a decaying memory of the earlier
            ones, on all replicas. This approximates one batch of all the optimizer's
            `gradient_accumulation_steps` micro-batches.
        fuse: In a traced training step, run the following activation inside this layer's kernels.
            Set it through `convert`, which also readies the model's activation layers.
        momentum_warmup: If the statistics still have their initial values when an optimizer first
            updates them, the update after t finished ones uses min(momentum, t / (t + 9)), so that
            they do not lag early in a run. Trained or loaded ones move at the plain momentum.
        trainable_statistics: With False, the moving statistics are not trainable, as in Keras, and
            the carrier alone takes their pseudo-gradient. So a loop that clips or decays all
            trainable variables leaves them alone.

    Example:
        >>> from keras_syncbn import wrap_optimizer
        >>> model = keras.Sequential([keras.Input((1,)), BatchNormReplica(momentum=0.0)])
        >>> SGD = wrap_optimizer(keras.optimizers.SGD)
        >>> model.compile(SGD(gradient_accumulation_steps=2), "mse")
        >>> x = np.array([[1.0], [2.0], [3.0], [6.0]])
        >>> _ = model.fit(x, x, batch_size=2, verbose=0)
        >>> model.layers[0].moving_mean.numpy().tolist()
        [3.0]
    """

    updates = "optimizer"  # This hides a deprecated property of Keras 2.
    held_memory: ownership.HeldMemory | None = None
    # A layer of a wrapped model passes this on to its clones, as Keras clones only the layers.
    _wraps_model = False
    # Each conversion gives the layer a new number, by which a model sees that its trace is old.
    conversion = 0

    def __init__(
        self,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Initializer = "zeros",
        gamma_initializer: Initializer = "ones",
        moving_mean_initializer: Initializer = "zeros",
        moving_variance_initializer: Initializer = "ones",
        beta_regularizer: keras.regularizers.Regularizer | str | None = None,
        gamma_regularizer: keras.regularizers.Regularizer | str | None = None,
        beta_constraint: keras.constraints.Constraint | str | None = None,
        gamma_constraint: keras.constraints.Constraint | str | None = None,
        renorm: bool = False,
        renorm_clipping: dict[str, float] | None = None,
        renorm_momentum: float = 0.99,
        synchronized: bool = False,
        *,
        group_size: int | None = None,
        weighting: str = "count",
        virtual_batch_size: int | None = None,
        unbiased: bool = True,
        updates: str = "optimizer",
        accumulated: bool = False,
        fuse: bool = False,
        momentum_warmup: bool = False,
        trainable_statistics: bool = True,
        **kwargs: Any,
    ) -> None:
        options = LayerOptions(
            momentum=momentum,
            epsilon=epsilon,
            synchronized=synchronized,
            group_size=group_size,
            weighting=weighting,
            virtual_batch_size=virtual_batch_size,
            unbiased=unbiased,
            updates=updates,
            accumulated=accumulated,
            fuse=fuse,
            momentum_warmup=momentum_warmup,
            trainable_statistics=trainable_statistics,
            renorm=renorm,
            renorm_clipping=renorm_clipping,
            renorm_momentum=renorm_momentum,
        )
        wraps_model = kwargs.pop("wraps_model", False)
        refuse_adjustment(kwargs.get("adjustment"))
        super().__init__(
            axis=single_axis(axis),
            center=center,
            scale=scale,
            beta_initializer=beta_initializer,
            gamma_initializer=gamma_initializer,
            moving_mean_initializer=moving_mean_initializer,
            moving_variance_initializer=moving_variance_initializer,
            beta_regularizer=beta_regularizer,
            gamma_regularizer=gamma_regularizer,
            beta_constraint=beta_constraint,
            gamma_constraint=gamma_constraint,
            **kwargs,
        )
        options.apply_to(self)
        self._wraps_model = wraps_model

    @property
    def delivery(self) -> Delivery:
        # It is made on demand, because a converted layer has never run this class's `__init__`.
        return vars(self).get("_delivery") or self.__dict__.setdefault("_delivery", Delivery())

    def build(self, input_shape: Sequence[int | None]) -> None:
        _collectives.check_strategy()
        shape = tuple(input_shape)
        if len(shape) < 2 or not -len(shape) <= self.axis < len(shape):
            raise ValueError(
                f"Layer '{self.name}' needs an input of rank 2 or more that has its `axis`. "
                f"Received: axis={self.axis} and an input of shape {shape}."
            )
        channels = shape[self.axis]
        if channels is None:
            raise ValueError(
                f"Layer '{self.name}' needs the size of its channel `axis`, but axis={self.axis} "
                f"of the input shape {shape} is unknown. Fix that size, or name another axis."
            )
        LayerOptions.of(self).check_axis(self.axis % len(shape))
        self.gamma = _compat.layers.add_parameter(self, "gamma", channels) if self.scale else None
        self.beta = _compat.layers.add_parameter(self, "beta", channels) if self.center else None
        weights.add_statistics(self, channels)
        self.input_spec = keras.layers.InputSpec(ndim=len(shape), axes={self.axis: channels})
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def call(
        self, inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        carried, inputs = _compat.tensors.mask_of(inputs), tf.convert_to_tensor(inputs)
        if not inputs.dtype.is_floating:
            inputs = tf.cast(inputs, self.compute_dtype)
        axis = self.axis % inputs.shape.rank
        # The input spec lets an unknown channel size through once the layer is built.
        inputs.set_shape(self._channel_shape(inputs, axis, None))
        training = _compat.layers.in_training(self, training)
        if mask is not None and (tf.is_tensor(training) or training):
            mask = tf.convert_to_tensor(mask)
            layout.check_not_keras_mask(mask, carried, inputs, axis)
            layout.check_mask(mask, inputs, axis)
        if tf.is_tensor(training):
            outputs = tf.cond(
                tf.cast(training, tf.bool),
                lambda: self._train(inputs, mask, axis),
                lambda: self._infer(inputs, axis),
            )
        else:
            outputs = self._train(inputs, mask, axis) if training else self._infer(inputs, axis)
        return tf.cast(outputs, self.compute_dtype)

    def _train(self, inputs: tf.Tensor, mask: tf.Tensor | None, axis: int) -> tf.Tensor:
        _collectives.check_strategy()
        channels, dtype = inputs.shape[axis], self.moving_mean.dtype
        gamma, beta = (
            None if weight is None else _compat.layers.value_of(weight)
            for weight in (self.gamma, self.beta)
        )
        if gamma is None:
            gamma = tf.ones(channels, dtype if beta is None else beta.dtype)
        if beta is None:
            beta = tf.zeros_like(gamma)
        return TrainingCall(self, inputs, mask, axis).normalize(gamma, beta, self._destination())

    def _destination(self) -> destinations.Destination:
        return destinations.usual(self)

    def _infer(self, inputs: tf.Tensor, axis: int) -> tf.Tensor:
        """Uses plain ops, like the stock layer, so that exporters and converters can fold them."""
        waiting.finish_before_reading(self)
        dtype = work_dtype(inputs.dtype)

        def read(weight: Variable | None) -> tf.Tensor | None:
            if weight is None:
                return None
            value = tf.cast(_compat.layers.value_of(weight), dtype)
            if ownership.is_statistic(weight):
                value = tf.stop_gradient(value)
            if axis == inputs.shape.rank - 1:
                return value
            return tf.reshape(value, self._channel_shape(inputs, axis, 1))

        values = map(read, (self.moving_mean, self.moving_variance, self.beta, self.gamma))
        outputs = tf.nn.batch_normalization(tf.cast(inputs, dtype), *values, self.epsilon)
        return tf.cast(outputs, inputs.dtype)

    def _channel_shape(self, inputs: tf.Tensor, axis: int, other: int | None) -> list[int | None]:
        channels = self.moving_mean.shape[0]
        return [channels if i == axis else other for i in range(inputs.shape.rank)]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        """Takes this layer's list of weights, or a stock layer's, which lacks the carrier."""
        if hasattr(self, "carrier") and len(weights) == len(self.weights) - 1:
            given = iter(weights)
            weights = [w.numpy() if w is self.carrier else next(given) for w in self.weights]
        super().set_weights(weights)

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        for index, weight in enumerate(weights.saved_weights(self)):
            store[str(index)] = weight.numpy()

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        expected, found = weights.saved_weights(self), len(store.keys())
        if found != len(expected):
            raise ValueError(
                f"Layer '{self.name}' has {len(expected)} weights to load, but the file holds "
                f"{found} for it. Build the model first, with the layers and the `renorm` of the "
                "one that was saved."
            )
        for index, weight in enumerate(expected):
            _compat.assign_quietly(weight, np.asarray(store[str(index)]))
        # A memory that came with the file's optimizer fits these weights, and no other does.
        if self.held_memory and not _compat.optimizers.was_just_loaded(self.held_memory.variable):
            self.held_memory.clear()

    def get_config(self) -> Config:
        config = super().get_config() | LayerOptions.of(self).to_config()
        return config | {"wraps_model": True} if self._wraps_model else config


def single_axis(axis: object) -> int:
    """Returns the axis as an integer. Keras 2 spells it as a list of one."""
    if isinstance(axis, Sequence) and len(axis) == 1:
        axis = axis[0]
    if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
        raise TypeError(f"`axis` must be one integer, the channel axis. Received: axis={axis!r}")
    return int(axis)


def refuse_adjustment(adjustment: object) -> None:
    if adjustment is not None:
        raise ValueError(
            "BatchNormReplica does not support `adjustment`. Drop it, or keep the stock layer."
        )
