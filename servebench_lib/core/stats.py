"""Estimates with 95% intervals for samples whose neighbours in time are alike.

Slow requests come in bursts, so a run holds far fewer independent observations than records.
Intervals here come from a few consecutive blocks of a sample that is in time order. scipy is
imported where it is used, since loading it takes longer than most commands do.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
BLOCKS = 4  # more blocks are shorter than a burst, and their intervals come out too narrow
_LEAST_SCALE = 1e-6  # for a fit that most values match exactly


class Estimate(NamedTuple):
    """A value and its 95% interval. What the data cannot give is NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def scaled(self, factor: float) -> "Estimate":
        return Estimate(*(part * factor for part in self))

    def widened(self, factor: float) -> "Estimate":
        return Estimate(*(self.value + (end - self.value) * factor for end in self))

    def minus(self, other: "Estimate") -> "Estimate":
        """Return the difference from an independent estimate. Both intervals must be symmetric."""
        value = self.value - other.value
        half = math.hypot(self.high - self.value, other.high - other.value)
        return Estimate(value, value - half, value + half)

    def clipped(self, low: float, high: float = math.inf) -> "Estimate":
        return Estimate(*(float(part) for part in np.clip(self, low, high)))


def t_critical(dof: float, level: float = 0.95) -> float:
    from scipy import special

    return float(special.stdtrit(dof, (1 + level) / 2))


def t_density(z: Array) -> Array:
    """Student's t with 4 degrees of freedom. Its closed forms are several times as fast as scipy's."""
    tail = 1 + z * z / 4
    density: Array = 0.375 / (tail * tail * np.sqrt(tail))
    return density


def t_cdf(z: Array) -> Array:
    x = z / np.sqrt(1 + z * z / 4)
    cdf: Array = 0.5 + 0.375 * x * (1 - x * x / 12)
    return cdf


def t_weights(errors: Array, scale: Array | float | None = None) -> Array:
    """Return the weights with which reweighted least squares fits errors that follow t with 4 degrees of freedom.

    An error of one `scale` has a weight of 1. By default the scale is `robust_sd(errors)`.
    """
    if scale is None:
        scale = max(robust_sd(errors), _LEAST_SCALE)
    weights: Array = 5 / (4 + (errors / scale) ** 2)
    return weights


def mean_interval(values: ArrayLike, level: float = 0.95) -> Estimate:
    """Student's interval for the mean of independent values."""
    sample = np.asarray(values, float)
    if len(sample) < 2:
        return Estimate(*sample.tolist())
    return _t_interval(sample.mean(), sample.var(ddof=1) / len(sample), len(sample) - 1, level)


def difference_interval(before: Array, after: Array, level: float = 0.95, *, pooled: bool = False) -> Estimate:
    """Return Welch's interval of mean(after) − mean(before), or Student's if the variances are `pooled`."""
    counts = np.array([len(before), len(after)])
    squares = counts * np.array([before.var(), after.var()])
    value = after.mean() - before.mean()
    with np.errstate(invalid="ignore", divide="ignore"):  # too few values give NaN
        if pooled:
            dof = counts.sum() - 2
            return _t_interval(value, squares.sum() / dof * (1 / counts).sum() if squares.any() else 0, dof, level)
        variances = squares / (counts - 1) / counts
        dof = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
        return _t_interval(value, variances.sum() if squares.any() else 0, dof, level)


def _t_interval(value: float, variance: float, dof: float, level: float) -> Estimate:
    half = t_critical(dof, level) * math.sqrt(variance) if variance else 0
    return Estimate(float(value), float(value - half), float(value + half))


def jackknife(statistic: Callable[..., ArrayLike], *columns: Array, blocks: int = BLOCKS) -> list[Estimate]:
    """Intervals for the values of a smooth statistic, leaving out one block at a time."""
    values = np.atleast_1d(np.asarray(statistic(*columns), float))
    n = len(columns[0])
    if n < 2 * blocks:
        return [Estimate(float(value)) for value in values]
    cuts = [slice(n * i // blocks, n * (i + 1) // blocks) for i in range(blocks)]
    others = [np.atleast_1d(statistic(*(np.delete(c, cut, 0) for c in columns))) for cut in cuts]
    halves = t_critical(blocks - 1) * np.std(others, axis=0) * math.sqrt(blocks - 1)
    return [Estimate(v, v - h, v + h) for v, h in zip(values.tolist(), halves.tolist(), strict=True)]


def share_interval(part: Array, whole: Array) -> Estimate:
    """sum(part) / sum(whole)."""
    share = jackknife(lambda p, w: p.sum() / w.sum() if w.any() else math.nan, part, whole)
    return share[0].clipped(0, 1)


def binomial_interval(hits: int, n: int) -> tuple[float, float]:
    """Clopper and Pearson's interval for a share of independent trials."""
    from scipy import special

    low = special.betaincinv(hits, n - hits + 1, 0.025) if hits else 0
    high = special.betaincinv(hits + 1, n - hits, 0.975) if hits < n else 1
    return float(low), float(high)


def robust_sd(errors: Array) -> float:
    """Return the standard deviation of normal errors about zero, from their median size."""
    return 1.48 * float(np.median(np.abs(errors)))


def alike(sizes: Array) -> bool:
    """Return whether all are within a twentieth of the largest, so that a line through them means nothing."""
    return bool(len(sizes) and np.ptp(sizes) < sizes.max() / 20)


def line(x: Array, y: Array) -> tuple[float, float, float]:
    """Least squares: intercept, slope and R². NaN unless x varies over three points or more."""
    if len(x) < 3 or np.ptp(x) == 0:
        return math.nan, math.nan, math.nan
    (xx, xy), (_, yy) = np.cov(x, y).tolist()
    slope = xy / xx
    r2 = min(slope * xy / yy, 1) if np.ptp(y) else math.nan
    return float(np.mean(y) - slope * np.mean(x)), slope, r2


def rank_correlation(x: Array, y: Array) -> float:
    """Spearman's, over the pairs that have both values. NaN unless both vary."""
    known = ~(np.isnan(x) | np.isnan(y))
    varies = known.any() and np.ptp(x[known]) > 0 and np.ptp(y[known]) > 0
    return float(pd.Series(x[known]).rank().corr(pd.Series(y[known]).rank())) if varies else math.nan


def sorted_quantile(ordered: Array, q: float) -> float:
    """numpy's linear quantile of sorted values, but infinity where that would give NaN."""
    position = q * (len(ordered) - 1)
    low = float(ordered[math.floor(position)])
    high = float(ordered[math.ceil(position)])
    return high if math.isinf(high) else low + (high - low) * (position % 1)


def quantile_interval(values: Array, q: float) -> Estimate:
    """Return a quantile, between the exact order-statistic bounds or the blocks' bounds if wider.

    An end that the sample is too small to bound is 0 or infinity: values are durations.
    """
    from scipy import special

    n = len(values)
    if n == 0:
        return Estimate()
    ordered = np.sort(values)
    value = sorted_quantile(ordered, q)
    low, high = (bisect_left(range(n), tail, key=lambda k: float(special.bdtr(k, n, q))) for tail in (0.025, 0.975))
    low -= 1
    if n >= 5 * BLOCKS:
        below = mean_interval([part.mean() for part in np.array_split(values <= value, BLOCKS)])
        half = below.high - below.value
        low = min(low, max(0, math.floor((q - half) * n)))
        high = max(high, min(n - 1, math.ceil((q + half) * n) - 1))
    return Estimate(value, float(ordered[low]) if low >= 0 else 0.0, float(ordered[high]) if high < n else math.inf)


def interval_of_draws(draws: Array, *log_errors: float) -> Estimate:
    """Return the first of the positive `draws`, within the others' scatter and any further errors of its log."""
    scatter = math.sqrt(np.mean(np.log(draws[1:] / draws[0]) ** 2))
    half = math.hypot(t_critical(len(draws) - 1) * scatter, *log_errors)
    return Estimate(1, math.exp(-half), math.exp(half)).scaled(float(draws[0]))
