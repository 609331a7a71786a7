"""Lets convolutional networks run on a replica without rows under oneDNN, a default on many CPUs.

There a convolution returns an empty input as it is, with the input's channels and size. A reshape,
which copies nothing, mends that. Two of oneDNN's gradients fail too: that of max pooling, and the
one that it merges from a filter's and a bias's. It uses neither if a reshape hides their source.
"""

import tensorflow as tf
from tensorflow.python.util import _pywrap_util_port

from keras_syncbn._compat import graphs

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
# For each of those gradients, this is the place of the input whose source is to be hidden.
_HIDDEN_INPUTS = {"BiasAddGrad": 0, "MaxPoolGrad": 1, "MaxPool3DGrad": 1}


def allow_empty_replicas() -> None:
    """Mends the graph that is being traced, once it has all its ops."""
    if tf.inside_function() and _pywrap_util_port.IsMklEnabled():
        graph = tf.compat.v1.get_default_graph()
        graphs.when_traced(lambda: _mend(graph))


def _mend(graph: tf.Graph) -> None:
    for operation in graph.get_operations():
        if operation.type not in (*_CONVOLUTIONS, *_HIDDEN_INPUTS) or "CPU" not in operation.device:
            continue
        place = _HIDDEN_INPUTS.get(operation.type, 0)
        given = operation.inputs[place]
        if (given.shape.rank or 0) < 4 or given.shape[0]:
            continue
        with tf.device(operation.device):
            if operation.type in _HIDDEN_INPUTS:
                graphs.replace_input(operation, place, _reshaped(given, tf.shape(given)))
            else:
                _reshape_output(operation)


def _reshape_output(convolution: tf.Operation) -> None:
    (output,) = convolution.outputs
    readers = output.consumers()
    mended = _reshaped(output, _output_shape(convolution))
    for reader in readers:
        for place in [place for place, given in enumerate(reader.inputs) if given is output]:
            graphs.replace_input(reader, place, mended)


def _reshaped(tensor: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    # Grappler believes that the shape is right already, so it would remove a single reshape.
    return tf.reshape(tf.ensure_shape(tf.reshape(tensor, [-1]), [None]), shape)


def _output_shape(convolution: tf.Operation) -> tf.Tensor:
    sizes, kernel = (tf.unstack(tf.shape(given)) for given in convolution.inputs)
    setting = convolution.get_attr
    channels = 1 if setting("data_format").startswith(b"NC") else len(sizes) - 1
    axes = [axis for axis in range(1, len(sizes)) if axis != channels]
    for axis, width in zip(axes, kernel):
        if setting("padding") == b"EXPLICIT":
            sizes[axis] += sum(setting("explicit_paddings")[2 * axis : 2 * axis + 2])
        if setting("padding") != b"SAME":
            sizes[axis] -= (width - 1) * setting("dilations")[axis]
        sizes[axis] = -(-sizes[axis] // setting("strides")[axis])
    is_depthwise = convolution.type == "DepthwiseConv2dNative"
    sizes[channels] = kernel[-2] * kernel[-1] if is_depthwise else kernel[-1]
    known = convolution.outputs[0].shape
    return tf.stack([size if fixed is None else fixed for size, fixed in zip(sizes, known)])
