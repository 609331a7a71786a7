"""The networks of the accumulation study. `norm` makes a normalization layer."""

import keras
from keras import layers


def _convolved(x, norm, filters, size, stride=1):
    return norm()(layers.Conv2D(filters, size, stride, "same", use_bias=False)(x))


def _classifier(inputs, x):
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def _stem(norm, activation):
    inputs = keras.Input((28, 28, 1))
    return inputs, layers.Activation(activation)(_convolved(inputs, norm, 16, 4, 4))


def dense(norm, depth=3):
    stack = [keras.Input((28, 28, 1)), layers.Flatten()]
    for _ in range(depth):
        stack += [layers.Dense(64, use_bias=False), norm(), layers.ReLU()]
    return keras.Sequential([*stack, layers.Dense(10)])


def residual(norm):
    """Has four blocks, and 10 normalization layers."""
    inputs, x = _stem(norm, "relu")
    for filters in (16, 32):
        for _ in range(2):
            stride = filters // x.shape[-1]
            y = _convolved(layers.ReLU()(_convolved(x, norm, filters, 3, stride)), norm, filters, 3)
            y += x if stride == 1 else _convolved(x, norm, filters, 1, stride)
            x = layers.ReLU()(y)
    return _classifier(inputs, x)


def inverted_residual(norm):
    """Has three blocks as in EfficientNet, with swish, and 10 normalization layers."""
    inputs, x = _stem(norm, "swish")
    for filters, stride in ((16, 1), (24, 2), (24, 1)):
        y = layers.Activation("swish")(_convolved(x, norm, 3 * x.shape[-1], 1))
        y = norm()(layers.DepthwiseConv2D(3, stride, "same", use_bias=False)(y))
        y = _convolved(layers.Activation("swish")(y), norm, filters, 1)
        x = x + y if stride == 1 else y
    return _classifier(inputs, x)


def pretrained_resnet18(norm):
    """Is timm's `resnet18.a1_in1k` with a new head, on images that are padded to 32 x 32."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    saved = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def unit(x, convolution_name, norm_name, stride=1):
        kernel = saved[f"{convolution_name}.weight"].transpose(2, 3, 1, 0)
        padding, size = len(kernel) // 2, x.shape[1]
        if size <= stride:
            # The output is one pixel. Taps that meet only padding have no effect, and cost most.
            kernel, padding = kernel[padding : padding + size, padding : padding + size], 0
        convolution = layers.Conv2D(kernel.shape[-1], len(kernel), stride, use_bias=False)
        normalization = norm(epsilon=1e-5)
        y = normalization(convolution(layers.ZeroPadding2D(padding)(x)))
        convolution.set_weights([kernel])
        names = "weight", "bias", "running_mean", "running_var"
        normalization.set_weights([saved[f"{norm_name}.{name}"] for name in names])
        return y

    inputs = keras.Input((28, 28, 1))
    x = layers.Concatenate()([layers.ZeroPadding2D(2)(inputs)] * 3)
    x = layers.Normalization(mean=[0.485, 0.456, 0.406], variance=[0.0524, 0.0502, 0.0506])(x)
    x = layers.ReLU()(unit(x, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage in range(1, 5):
        for block in range(2):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            y = layers.ReLU()(unit(x, f"{name}.conv1", f"{name}.bn1", stride))
            y = unit(y, f"{name}.conv2", f"{name}.bn2")
            if stride == 2:
                x = unit(x, f"{name}.downsample.0", f"{name}.downsample.1", 2)
            x = layers.ReLU()(x + y)
    return _classifier(inputs, x)


def plain_convolutions(norm):
    """Has three convolutions without any skip."""
    inputs, x = _stem(norm, "relu")
    for filters in (24, 32):
        x = layers.ReLU()(_convolved(x, norm, filters, 3, 2))
    return keras.Model(inputs, layers.Dense(10)(layers.Flatten()(x)))


def dense_head(norm):
    """Has one convolution, and then a dense layer that is normalized too."""
    inputs, x = _stem(norm, "relu")
    x = layers.ReLU()(norm()(layers.Dense(48, use_bias=False)(layers.Flatten()(x))))
    return keras.Model(inputs, layers.Dense(10)(x))


def row_sequence(norm):
    """Reads an image as a sequence of rows, with three one-dimensional convolutions."""
    inputs = keras.Input((28, 28, 1))
    x = layers.Reshape((28, 28))(inputs)
    for stride in (1, 2, 1):
        x = layers.ReLU()(norm()(layers.Conv1D(24, 3, stride, "same", use_bias=False)(x)))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))
