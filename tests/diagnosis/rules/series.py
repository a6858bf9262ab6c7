"""Simulated losses of many ranks, and the ways in which scripts smooth them. Each has a row for each step."""

import numpy as np


def trend(shape):
    return 1 + 2 * np.exp(-np.arange(shape[0])[:, None] / 150)


NOISES = {
    "constant": lambda draw, shape: np.ones(shape),
    "calm": lambda draw, shape: trend(shape) * draw.lognormal(0, 0.03, shape),
    "noisy": lambda draw, shape: trend(shape) * draw.lognormal(0, 0.2, shape),
    "very noisy": lambda draw, shape: trend(shape) * draw.lognormal(0, 0.5, shape),
    "lognormal": lambda draw, shape: draw.lognormal(0, 1.2, shape),
    "pareto": lambda draw, shape: 1 + draw.pareto(1.2, shape),
    "spiky": lambda draw, shape: NOISES["calm"](draw, shape) + 200 * (draw.random(shape) < 0.002),
    "tiny": lambda draw, shape: draw.lognormal(-20, 3, shape),
    "around zero": lambda draw, shape: draw.normal(0.2, 1, shape),
    "coin": lambda draw, shape: 1.0 * (draw.random(shape) < 0.6),
    "rare": lambda draw, shape: 1.0 * (draw.random(shape) < 0.03),
    "accuracy": lambda draw, shape: draw.binomial(8, 0.9, shape) / 8,
}


def cumulative(values, epoch=None):
    epochs = np.split(values, range(epoch, len(values), epoch)) if epoch else [values]
    return np.concatenate([part.cumsum(0) / np.arange(1, len(part) + 1)[:, None] for part in epochs])


def exponential(values, decay):
    means = values.copy()
    for step in range(1, len(values)):
        means[step] += decay * (means[step - 1] - values[step])
    return means


def windowed(values, width):
    sums = values.cumsum(0)
    sums[width:] = sums[width:] - sums[:-width]
    return sums / np.arange(1, len(values) + 1).clip(max=width)[:, None]


def windowed_median(values, width):
    first = [np.median(values[: step + 1], axis=0) for step in range(width - 1)]
    windows = np.lib.stride_tricks.sliding_window_view(values, width, axis=0)
    return np.concatenate([first, np.sort(windows)[..., (width - 1) // 2]])


SMOOTHINGS = {
    "raw": lambda values: values,
    "cumulative": cumulative,
    "by epoch": lambda values: cumulative(values, epoch=130),
    "ema 0.9": lambda values: exponential(values, 0.9),
    "ema 0.99": lambda values: exponential(values, 0.99),
    "mean of 5": lambda values: windowed(values, 5),
    "mean of 20": lambda values: windowed(values, 20),
    "mean of 100": lambda values: windowed(values, 100),
    "median of 20": lambda values: windowed_median(values, 20),
}
