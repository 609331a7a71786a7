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
