"""The networks and training steps that are timed. `K` is the Keras module to build with."""

import numpy as np
import tensorflow as tf


def resnet(K, norm, blocks=3):
    """ResNet-20 for 32 x 32 images, with 3 blocks a stage. `norm` makes a layer, or is None."""

    def unit(x, filters, size, stride):
        x = K.layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)
        return norm()(x) if norm else x

    inputs = K.Input((32, 32, 3))
    x = K.layers.ReLU()(unit(inputs, 16, 3, 1))
    for filters in (16, 32, 64):
        for _ in range(blocks):
            stride = filters // x.shape[-1]
            y = unit(K.layers.ReLU()(unit(x, filters, 3, stride)), filters, 3, 1)
            x = K.layers.ReLU()(y + (x if stride == 1 else unit(x, filters, 1, stride)))
    return K.Model(inputs, K.layers.Dense(10)(K.layers.GlobalAveragePooling2D()(x)))


def inverted_residuals(K, norm):
    """Six blocks as in EfficientNet, with swish and sixfold expansion, for 32 x 32 images."""

    def unit(x, convolution, activation="swish"):
        x = norm()(convolution(x)) if norm else convolution(x)
        return K.layers.Activation(activation)(x) if activation else x

    inputs = K.Input((32, 32, 3))
    x = unit(inputs, K.layers.Conv2D(16, 3, padding="same", use_bias=False))
    for filters, stride in ((16, 1), (24, 2), (24, 1), (40, 2), (40, 1), (40, 1)):
        y = unit(x, K.layers.Conv2D(6 * x.shape[-1], 1, use_bias=False))
        y = unit(y, K.layers.DepthwiseConv2D(3, stride, "same", use_bias=False))
        y = unit(y, K.layers.Conv2D(filters, 1, use_bias=False), None)
        x = x + y if stride == 1 else y
    return K.Model(inputs, K.layers.Dense(10)(K.layers.GlobalAveragePooling2D()(x)))


def efficientnet(K, norm):
    """Keras's `EfficientNetB0` for 128 x 128 images."""
    model = K.applications.EfficientNetB0(
        weights=None, input_shape=(128, 128, 3), classes=10, classifier_activation=None
    )

    def replace(layer):
        if not isinstance(layer, K.layers.BatchNormalization):
            return layer
        return norm() if norm else K.layers.Identity()

    return K.models.clone_model(model, clone_function=replace)


def training_step(strategy, model, optimizer, batch, known=True, jit=False):
    """A function that takes one traced step on a fixed random batch, of `known` size or not."""
    shape = (batch // strategy.num_replicas_in_sync, *model.input_shape[1:])
    random = np.random.default_rng(0)
    shards = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant(random.normal(size=shape), tf.float32)
    )
    with strategy.scope():
        optimizer.build(model.trainable_weights)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.softmax(model(x, training=True))[:, 0])
        variables = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    signature = None if known else [tf.TensorSpec(model.input_shape)]
    function = tf.function(
        lambda x: strategy.run(step, (x,)), signature, autograph=False, jit_compile=jit
    )
    return lambda: function(shards)
