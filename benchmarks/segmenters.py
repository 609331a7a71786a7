"""Networks that label every pixel. `norm` makes a normalization layer."""

import keras
from keras import layers


def _unit(x, norm, filters, size=3, stride=1):
    return layers.ReLU()(norm()(layers.Conv2D(filters, size, stride, "same", use_bias=False)(x)))


def unet(norm, shape=(96, 96, 3), filters=(16, 32, 64, 128, 256), classes=1, activation="sigmoid"):
    """Has two convolutions on each level, on the way down and on the way up."""
    x = inputs = keras.Input(shape)
    skips = []
    for width in filters:
        x = layers.MaxPooling2D()(x) if skips else x
        x = _unit(_unit(x, norm, width), norm, width)
        skips.append(x)
    for skip in skips[-2::-1]:
        width = skip.shape[-1]
        x = layers.Concatenate()([layers.Conv2DTranspose(width, 2, 2)(x), skip])
        x = _unit(_unit(x, norm, width), norm, width)
    return keras.Model(inputs, layers.Conv2D(classes, 1, activation=activation)(x))


def with_pooling_branch(norm, classes=11):
    """A small U-Net for 14 x 14 pixels. As in DeepLab, one branch sees the mean over the image."""
    inputs = keras.Input((28, 28, 1))
    skip = _unit(inputs, norm, 8, 2, 2)
    x = _unit(_unit(skip, norm, 16, 3, 2), norm, 16)
    pooled = _unit(layers.GlobalAveragePooling2D(keepdims=True)(x), norm, 16, 1)
    x = _unit(x + pooled, norm, 16, 1)
    x = layers.Concatenate()([layers.UpSampling2D(interpolation="bilinear")(x), skip])
    return keras.Model(inputs, layers.Conv2D(classes, 1)(_unit(x, norm, 16, 1)))


def pixel_labels(images, labels):
    """Gives the 14 x 14 pixels of a Fashion-MNIST garment its class, and the others class 10."""
    lit = images.reshape(-1, 14, 2, 14, 2).mean((2, 4)) > 0.1
    return (lit * (labels[:, None, None] - 10) + 10).astype("int32")
