"""The training of the check's network in float64 NumPy. It shares no code with the layer.

The network is a 1 x 1 convolution, batch normalization and swish, trained by SGD on the mean
squared error. So every pixel is one row here.
"""

from typing import Any

import numpy as np

from keras_syncbn._trial import TrueStatistics

MOMENTUM, EPSILON, LEARNING_RATE = 0.5, 1e-3, 1.0


class Reference:
    """Each micro-batch is normalized in `groups` equal parts, and an update has `steps` of them.

    With more than one step it follows `accumulated=True`. With one, the memories decay to nothing.
    """

    def __init__(self, kernel: np.ndarray, groups: int, steps: int) -> None:
        channels = kernel.shape[-1]
        kernel = kernel.reshape(-1, channels).astype(np.float64)
        self.weights = [kernel, np.ones(channels), np.zeros(channels)]
        self.statistics = TrueStatistics(MOMENTUM)
        self._groups, self._steps = groups, steps
        self._forward: Any = 0.0
        self._backward: Any = 0.0

    def update(self, images: np.ndarray, targets: np.ndarray) -> None:
        x, wanted = (a.reshape(-1, a.shape[-1]).astype(np.float64) for a in (images, targets))
        self.statistics.update(x @ self.weights[0])
        parts = self._steps * self._groups
        gradients = list(map(self._gradients, np.split(x, parts), np.split(wanted, parts)))
        for weight, each in zip(self.weights, zip(*gradients)):
            weight -= LEARNING_RATE * np.mean(each, 0)

    def _gradients(self, x: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
        kernel, gamma, beta = self.weights
        values = x @ kernel
        ones = np.ones_like(values)
        self._forward *= 1 - 1 / (2 * self._steps - 1)
        self._forward += np.sum([ones, values, values**2], 1)
        _, mean, square = self._forward / self._forward[0]
        std = np.sqrt(square - mean**2 + EPSILON)
        unit = (values - mean) / std

        y = gamma * unit + beta
        gate = 1 / (1 + np.exp(-y))
        dy = 2 * (y * gate - wanted) / wanted.size * gate * (1 + y * (1 - gate))
        sums = np.sum([ones, dy, dy * unit], 1)
        self._backward = self._backward * (1 - 1 / self._steps) + sums
        _, shift, slope = self._backward / self._backward[0]
        return [x.T @ (gamma / std * (dy - shift - unit * slope)), sums[2], sums[1]]
