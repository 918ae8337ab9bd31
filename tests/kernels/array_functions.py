"""NumPy functions whose rows are independent, others whose rows are not, and data to try them on.

Each takes a float array of two dimensions, and must return one row for each of its rows.
"""

import numpy as np


def _weights(x, columns=24):
    return np.random.default_rng(1).normal(size=(x.shape[1], columns)).astype(x.dtype)


def _softmax(x):
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def _z(x, axis=None):
    return (x - np.nanmean(x, axis, keepdims=True)) / (np.nanstd(x, axis, keepdims=True) + 1e-9)


def _distances(x):
    centres = _weights(x).T
    return (x * x).sum(axis=1, keepdims=True) - 2 * x @ centres.T + (centres * centres).sum(axis=1)


def _newton(x):
    x = np.abs(x) + 1
    root = x.copy()
    for _ in range(12):
        root = (root + x / root) / 2
    return root


def _scale_in_place(x):
    x *= 2
    return x


def _cap_in_place(x):
    x[x > 3] -= 1
    return x + 0


INDEPENDENT = {
    "affine": lambda x: 2 * x + 1,
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(0.8 * (x + 0.045 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "clip": lambda x: np.clip(x, -3, 3),
    "log of anything": lambda x: np.log(x),
    "softmax": _softmax,
    "layer norm": lambda x: _z(x, 1),
    "unit rows": lambda x: x / np.linalg.norm(x, axis=1, keepdims=True),
    "row sums": lambda x: x.sum(axis=1),
    "row medians": lambda x: np.median(x, axis=1),
    "row argmax": lambda x: x.argmax(axis=1),
    "row sort": lambda x: np.sort(x, axis=1),
    "row ranks": lambda x: x.argsort(axis=1, kind="stable"),
    "row cumsum": lambda x: x.cumsum(axis=1),
    "row differences": lambda x: np.diff(x, axis=1),
    "row fft": lambda x: np.fft.rfft(x, axis=1),
    "product": lambda x: x @ _weights(x),
    "product with a vector": lambda x: x @ _weights(x)[:, 0],
    "two layers": lambda x: np.maximum(x @ _weights(x), 0) @ np.eye(24, 5),
    "einsum": lambda x: np.einsum("ij,ij->i", x, x),
    "distances": _distances,
    "fixed threshold": lambda x: x > 3.5,
    "fill with a constant": lambda x: np.nan_to_num(x, nan=-1),
    "fill with the row's mean": lambda x: np.where(x != x, np.nanmean(x, 1, keepdims=True), x),
    "row outliers": lambda x: abs(_z(x, 1)) > 3.5,
    "quantize": lambda x: np.nan_to_num(x).clip(-128, 127).astype(np.int8),
    "bins": lambda x: np.digitize(x, [-1, 0, 1, 100]),
    "interpolate": lambda x: np.interp(x, [-2, 0, 5], [1, 3, 2]),
    "newton": _newton,
    "two results": lambda x: (x.min(axis=1), x.max(axis=1)),
    "words": lambda x: np.where(x[:, 0] > 0, "up", "down"),
    "scale in place": _scale_in_place,
    "cap in place": _cap_in_place,
}


def _fill_forward(x):
    rows = np.where(x == x, np.arange(len(x))[:, None], 0)
    return np.take_along_axis(x, np.maximum.accumulate(rows, axis=0), axis=0)


def _fill_in_place(x):
    x[np.isnan(x)] = np.nanmean(x)
    return x


def _first_row_zero(x):
    x = x.copy()
    x[0] = 0
    return x


def _within(x, sigmas):
    mean, spread = np.nanmean(x), sigmas * np.nanstd(x)
    return np.clip(x, mean - spread, mean + spread)


DEPENDENT = {
    "centre": lambda x: x - np.nanmean(x),
    "centre columns": lambda x: x - np.nanmean(x, axis=0),
    "z-score": _z,
    "z-score columns": lambda x: _z(x, 0),
    "over the maximum": lambda x: x / np.nanmax(x),
    "min-max": lambda x: (x - np.nanmin(x, 0)) / (np.nanmax(x, 0) - np.nanmin(x, 0)),
    "share of the total": lambda x: x / np.nansum(abs(x)),
    "less the median": lambda x: x - np.nanmedian(x[:, 0]),
    "above the mean": lambda x: x > np.nanmean(x),
    "cumsum": lambda x: np.nancumsum(x, axis=0),
    "running maximum": lambda x: np.fmax.accumulate(x, axis=0),
    "sort": lambda x: np.sort(x, axis=0),
    "ranks": lambda x: x[:, 0].argsort().argsort(),
    "gradient": lambda x: np.gradient(x, axis=0),
    "differences": lambda x: np.diff(x, axis=0, prepend=x[:1]),
    "moving average": lambda x: np.convolve(x[:, 0], np.ones(3) / 3, "same"),
    "roll": lambda x: np.roll(x, 1, axis=0),
    "flip": lambda x: x[::-1].copy(),
    "fft": lambda x: np.fft.fft(x[:, :2], axis=0),
    "less the first row": lambda x: x - x[0],
    "first row zero": _first_row_zero,
    "row numbers": lambda x: x + np.arange(len(x))[:, None],
    "over the length": lambda x: x / len(x),
    "seeded noise": lambda x: x + np.random.default_rng(0).random(x.shape),
    "labels": lambda x: np.unique(np.nan_to_num(x[:, 0]).round(), return_inverse=True)[1],
    # These touch only rare elements.
    "flag outliers": lambda x: abs(_z(x)) > 4,
    "flag outliers by column": lambda x: abs(_z(x, 0)) > 4,
    "flag rows with outliers": lambda x: (abs(_z(x)) > 4).any(axis=1),
    "flag the maximum": lambda x: x == np.nanmax(x),
    "flag the top thousandth": lambda x: x > np.nanquantile(x, 0.999),
    "zero outliers": lambda x: np.where(abs(_z(x)) > 4, 0, x),
    "clip outliers": lambda x: _within(x, 4),
    "clip outliers and scale": lambda x: _within(x, 4) / 2,
    "fill with the mean": lambda x: np.where(x != x, np.nanmean(x), x),
    "fill with column means": lambda x: np.where(x != x, np.nanmean(x, axis=0), x),
    "fill and scale": lambda x: np.where(x != x, np.nanmean(x), x) / 2,
    "fill a marker": lambda x: np.where(x == -999, np.nanmean(x), x),
    "fill forward": _fill_forward,
    "fill in place": _fill_in_place,
}


def _with(values, x, rng):
    x.flat[rng.integers(x.size, size=len(values))] = values
    return x


DATA = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "float32": lambda rng, shape: rng.normal(size=shape).astype(np.float32),
    "skewed": lambda rng, shape: rng.lognormal(size=shape),
    "counts": lambda rng, shape: rng.poisson(3, shape).astype(float),
    "sparse": lambda rng, shape: rng.random(shape) * (rng.random(shape) < 0.05),
    "drifting": lambda rng, shape: rng.normal(size=shape).cumsum(axis=0) / 30,
    "a few NaNs": lambda rng, shape: _with([np.nan] * 5, rng.normal(size=shape), rng),
    "a few outliers": lambda rng, shape: _with([40, -25, -999], rng.normal(size=shape), rng),
    "by columns": lambda rng, shape: np.asfortranarray(rng.random(shape)),
}
