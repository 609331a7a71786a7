"""What `check` compares with, in float64 NumPy. It shares no code with the layer.

The check's network is a 1 x 1 convolution, batch normalization, swish and a few tanh layers. It is
trained by SGD on the mean squared error. So every pixel is one row here.
"""

import dataclasses
from typing import Any

import numpy as np

from keras_syncbn._compat import Layer

MOMENTUM, EPSILON, LEARNING_RATE = 0.5, 1e-3, 1.0
# These layers give `recompute=True` something to drop.
TANH_LAYERS = 4


@dataclasses.dataclass
class TrueStatistics:
    """A layer's moving statistics in float64, as whole batches give them."""

    momentum: float
    warms_up: bool = False
    updates: int = 0
    mean: Any = 0.0
    variance: Any = 1.0

    def update(self, values: np.ndarray) -> None:
        """Takes one batch, with a column for each channel."""
        variance = values.var(0, ddof=1)
        momentum = min(self.momentum, self.updates / (self.updates + 9) if self.warms_up else 1)
        self.mean = momentum * self.mean + (1 - momentum) * values.mean(0)
        self.variance = momentum * self.variance + (1 - momentum) * variance
        self.updates += 1

    def errors(self, layer: Layer) -> tuple[float, float]:
        """Returns the mean's worst error, in standard deviations, and the variance's, relative."""
        mean = np.abs(layer.moving_mean.numpy() - self.mean) / np.sqrt(self.variance)
        return mean.max(), np.abs(layer.moving_variance.numpy() / self.variance - 1).max()


class Reference:
    """Each micro-batch is normalized in `groups` equal parts, and an update has `steps` of them.

    With more than one step it follows `accumulated=True`. With one, the memories decay to nothing.
    """

    def __init__(self, kernel: np.ndarray, groups: int, steps: int, warms_up: bool) -> None:
        channels = kernel.shape[-1]
        kernel = kernel.reshape(-1, channels).astype(np.float64)
        self.weights = [kernel, np.ones(channels), np.zeros(channels)]
        self.statistics = TrueStatistics(MOMENTUM, warms_up=warms_up)
        self._groups, self._steps = groups, steps
        self._forward: Any = 0.0
        self._backward: Any = 0.0

    def update(self, images: np.ndarray, targets: np.ndarray, learns: bool) -> None:
        x, wanted = (a.reshape(-1, a.shape[-1]).astype(np.float64) for a in (images, targets))
        self.statistics.update(x @ self.weights[0])
        parts = self._steps * self._groups
        gradients = list(map(self._gradients, np.split(x, parts), np.split(wanted, parts)))
        for weight, each in zip(self.weights, zip(*gradients)):
            weight -= learns * LEARNING_RATE * np.mean(each, 0)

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
        outputs, dy = y * gate, gate * (1 + y * (1 - gate))
        for _ in range(TANH_LAYERS):
            outputs = np.tanh(outputs)
            dy = dy * (1 - outputs**2)
        dy *= 2 * (outputs - wanted) / wanted.size
        sums = np.sum([ones, dy, dy * unit], 1)
        self._backward = self._backward * (1 - 1 / self._steps) + sums
        _, shift, slope = self._backward / self._backward[0]
        return [x.T @ (gamma / std * (dy - shift - unit * slope)), sums[2], sums[1]]
