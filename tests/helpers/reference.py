"""Batch normalization in float64 NumPy. It shares no code with the package."""

import numpy as np


def rows(x, axis=-1, mask=None):
    """The unmasked values of an array, one column per channel."""
    x = np.moveaxis(np.asarray(x).astype(np.float64), axis, -1)
    if mask is None:
        return x.reshape(-1, x.shape[-1])
    mask = np.reshape(mask, mask.shape + (1,) * (x.ndim - 1 - mask.ndim))
    return x[np.broadcast_to(mask, x.shape[:-1])]


def moments(pieces, axis=-1, masks=None, unbiased=True):
    masks = [None] * len(pieces) if masks is None else masks
    values = np.concatenate([rows(x, axis, mask) for x, mask in zip(pieces, masks)])
    return values.mean(0), values.var(0, ddof=int(unbiased and len(values) > 1))


def moving(pieces, momentum, mean=0.0, variance=1.0, **options):
    new_mean, new_variance = moments(pieces, **options)
    return (
        momentum * mean + (1 - momentum) * new_mean,
        momentum * variance + (1 - momentum) * new_variance,
    )


def normalize(x, dy, gamma, beta, weights=None, epsilon=1e-3):
    """Outputs and the gradients of x, gamma and beta, for rows that have these weights."""
    weights = np.ones(len(x)) if weights is None else np.asarray(weights, np.float64)
    w = (weights / weights.sum())[:, None]
    mean = (w * x).sum(0)
    std = np.sqrt((w * (x - mean) ** 2).sum(0) + epsilon)
    unit = (x - mean) / std
    dbeta, dgamma = dy.sum(0), (dy * unit).sum(0)
    return unit * gamma + beta, gamma / std * (dy - w * (dbeta + unit * dgamma)), dgamma, dbeta


def slope(function, x, step=1e-5):
    """The gradient of a scalar function, by central differences."""
    result = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        bump = np.zeros(x.shape)
        bump[index] = step
        result[index] = (function(x + bump) - function(x - bump)) / (2 * step)
    return result


class Memory:
    """The formulas of `accumulated=True`. Each value is kept with its decayed weight."""

    def __init__(self, steps, gamma, beta, epsilon=1e-3):
        self.decays = 1 - 1 / (2 * steps - 1), 1 - 1 / steps
        self.gamma, self.beta, self.epsilon = gamma, beta, epsilon
        self.values, self.weights, self.backward = np.zeros((0, len(gamma))), np.zeros(0), 0

    def micro_batch(self, calls, weight=1.0):
        """Takes (x, dy) for each call of the layer, and returns (y, dx, dgamma, dbeta) for each."""
        self.weights, self.backward = self.weights * self.decays[0], self.backward * self.decays[1]
        results, sums = zip(*(self._call(x, dy, weight) for x, dy in calls))
        self.values = np.concatenate([self.values, *(x for x, _ in calls)])
        self.weights = np.append(self.weights, np.ones(len(self.values) - len(self.weights)))
        self.backward = self.backward + sum(sums)
        return results

    def _call(self, x, dy, weight):
        values, weights = np.concatenate([self.values, x]), np.append(self.weights, np.ones(len(x)))
        mean = np.average(values, 0, weights)
        std = np.sqrt(np.average((values - mean) ** 2, 0, weights) + self.epsilon)
        unit = (x - mean) / std
        dbeta, dgamma = dy.sum(0), (dy * unit).sum(0)
        sums = np.stack([np.full(dbeta.shape, len(x)), weight * dbeta, weight * dgamma])
        count, plain, product = self.backward + sums
        dx = self.gamma / std * (dy - (plain + unit * product) / count / weight)
        return (unit * self.gamma + self.beta, dx, dgamma, dbeta), sums


def renormalize(x, dy, gamma, beta, state, rmin=0, rmax=np.inf, dmax=np.inf, epsilon=1e-3):
    """Works like `normalize`, with the corrections towards the last two arrays of `state`."""
    mean, stddev = state[-2:]
    r = np.clip(np.sqrt(x.var(0) + epsilon) / stddev, rmin, rmax)
    d = np.clip((x.mean(0) - mean) / stddev, -dmax, dmax)
    y, dx, dgamma, dbeta = normalize(x, dy, gamma * r, beta + gamma * d, epsilon=epsilon)
    return y, dx, dgamma * r + dbeta * d, dbeta


def renorm_state(pieces, state, momentum, renorm_momentum, unbiased=True, epsilon=1e-3):
    """The five statistics of renormalization after one update."""
    mean, variance = moments(pieces, unbiased=unbiased)
    stddev = np.sqrt(variance + epsilon)
    momenta = [momentum] * 3 + [renorm_momentum] * 2
    new = [m * a + (1 - m) * b for m, a, b in zip(momenta, state, (mean, 0, stddev, mean, stddev))]
    new[1] = new[2] ** 2 - epsilon
    return new
