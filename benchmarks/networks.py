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


def training_step(strategy, model, optimizer, batch, known=True):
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
    function = tf.function(lambda x: strategy.run(step, (x,)), signature, autograph=False)
    return lambda: function(shards)
