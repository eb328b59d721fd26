"""How far a ratio of quantiles would move by chance, also at a like mix of lengths.

`docs/compare.md` gives the reasons.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.stats import BLOCKS, Array, Estimate, difference_interval, mean_interval, sorted_quantile, t_critical

_FINE_BLOCKS, _LEAST_IN_FINE_BLOCK = 16, 5
_SHARED_TREND = 0.6  # the correlation of two runs' fine blocks
_LEAST_OVERLAP = 0.3  # of the two length distributions, for a like mix to exist
_NEAR = 1.15  # a ratio within which two lengths are alike


class Series(NamedTuple):
    """One run's values in time order, perhaps with weights."""

    values: Array
    weights: Array | None = None

    def quantile(self, q: float) -> float:
        if self.weights is None:
            return sorted_quantile(np.sort(self.values), q)
        if not self.weights.any():
            return math.nan
        return float(np.quantile(self.values, q, method="inverted_cdf", weights=self.weights))

    def blocks(self, count: int, q: float) -> Array:
        parts = np.array_split(np.arange(len(self.values)), count)
        weights = self.weights
        return np.array([Series(self.values[at], None if weights is None else weights[at]).quantile(q) for at in parts])


class Noise(NamedTuple):
    """With `matched`, each block is set against the other run's, so what both share cancels.

    With `pooled`, the runs are taken to be equally noisy, as they are if nothing changed.
    """

    blocks: int = BLOCKS
    matched: bool = False
    widening: float = 1.0
    pooled: bool = False

    def interval(self, before: Array, after: Array, level: float = 0.95) -> Estimate:
        """For the mean of `after` less that of `before`."""
        if self.matched:
            change = mean_interval(after - before, level)
        else:
            change = difference_interval(before, after, level, pooled=self.pooled)
        return change.widened(self.widening)


def noise_between(before: Sequence[Series], after: Sequence[Series], paired_blocks: int = 0) -> Noise:
    """The longer that bursts last, the more neighbouring blocks are alike, and the wider the interval must be."""
    if len(before) > 1 or len(after) > 1:
        return Noise()
    runs, plain = (before[0].values, after[0].values), Noise(paired_blocks or BLOCKS, bool(paired_blocks))
    if min(map(len, runs)) < _FINE_BLOCKS * _LEAST_IN_FINE_BLOCK:
        return plain
    x, y = (np.log(np.maximum(Series(run).blocks(_FINE_BLOCKS, 0.5), 1e-9)) for run in runs)
    if paired_blocks > BLOCKS:
        return plain._replace(widening=1 + _persistence(y - x))
    if paired_blocks or (np.ptp(x) and np.ptp(y) and np.corrcoef(x, y)[0, 1] > _SHARED_TREND):
        return Noise(matched=True, widening=1 + _persistence(y - x) / 2)
    return Noise(widening=1 + (_persistence(x) + _persistence(y)) / 3, pooled=True)


def ratio_of(
    before: Sequence[Series], after: Sequence[Series], q: float, noise: Noise | None, level: float
) -> Estimate:
    """Of a quantile. A side's units are its runs, or the blocks of its only run. With no `noise`, no interval."""
    wholes = [np.array([run.quantile(q) for run in side]) for side in (before, after)]
    was, became = (float(whole.mean()) for whole in wholes)
    if was == became == 0:
        return Estimate(1, 1, 1) if noise else Estimate(1)
    ratio = became / was if was else math.nan
    if noise is None:
        return Estimate(ratio)
    sides = zip((before, after), wholes, strict=True)
    units = [whole if len(side) > 1 else side[0].blocks(noise.blocks, q) for side, whole in sides]
    if not (np.concatenate(units) > 0).all():
        return Estimate(ratio)
    _, low, high = np.exp(noise.interval(np.log(units[0]), np.log(units[1]), level)).tolist()
    return Estimate(ratio, min(low, ratio), max(high, ratio))


def with_unpaired(of_pairs: Estimate, pairs: list[Array], others: list[Array], q: float, level: float) -> Estimate:
    """The ratio of whole runs of which only some requests are paired, as in a stratified sample.

    The pairs give their own error. That of the others is how far the ratio moves if their level is off by its error,
    and the number of them below the quantile by its binomial error.
    """
    error = _level_error(pairs, others, level) / max(sum(len(rest) > 0 for rest in others), 1)

    def quantile(side: int, way: int) -> float:
        values = np.r_[pairs[side], others[side] * math.exp(way * error)]
        by_chance = t_critical(len(values), level) * math.sqrt(q * (1 - q) * len(others[side])) / len(values)
        return Series(values).quantile(min(max(q + way * by_chance, 0), 1))

    lower, value, higher = (quantile(1, way) / quantile(0, -way) for way in (-1, 0, 1))
    low, high = (
        math.hypot(math.log(of_pairs.high / of_pairs.low) / 2, math.log(end / value)) for end in (lower, higher)
    )
    return Estimate(value, value * math.exp(-low), value * math.exp(high))


def _level_error(pairs: list[Array], others: list[Array], level: float) -> float:
    """Of the log ratio of the two sides' other requests.

    Where only one side has those, the pairs are a stretch of its run, and may differ from the rest as any does.
    """
    longer = max(others, key=len)
    if min(map(len, others)) < 2 * BLOCKS <= len(longer):
        stretches = np.log(Series(longer).blocks(max(len(longer) // len(pairs[0]), BLOCKS), 0.5) + 1e-9)
        usual = mean_interval(stretches, level)
        return (usual.high - usual.value) * math.sqrt(len(stretches) + 1)
    before, after = (
        [Series(rest if len(rest) >= 2 * BLOCKS else np.r_[paired, rest])]
        for paired, rest in zip(pairs, others, strict=True)
    )
    apart = ratio_of(before, after, 0.5, Noise(), level)
    return math.log(apart.high / apart.low) / 2


def ratio_beyond_doubt(before: Array, after: Array, value: float) -> Estimate:
    """For too few requests to measure noise: an interval only if the two sides lie far apart."""
    if min(len(before), len(after)) < BLOCKS + 1 or not min(before.min(), after.min()) > 0:
        return Estimate(value)
    low, high = after.min() / before.max(), after.max() / before.min()
    return Estimate(value, float(low), float(high)) if low > 1.5 or high < 1 / 1.5 else Estimate(value)


def _persistence(series: Array) -> float:
    """The correlation of each value with the next, or 0 if that is negative."""
    centred = series - series.mean()
    return max(float(centred[1:] @ centred[:-1]) / (float(centred @ centred) + 1e-12), 0.0)


def like_mix_weights(samples: list[list[pd.DataFrame]]) -> list[list[Array]] | None:
    """Weights that give every run the mix of input lengths that all runs have in common."""
    lengths = [[run["length"].where(run["length"] > 0).to_numpy() for run in side] for side in samples]
    runs = [run for side in lengths for run in side]
    if any(np.isnan(run).all() for run in runs):
        return None
    # A wide bin would otherwise pair lengths that have nothing in common.
    if max(np.nanmin(run) for run in runs) > _NEAR * min(np.nanmax(run) for run in runs):
        return None
    levels = np.linspace(0, 1, int(np.clip(min(map(len, runs)) // 25, 4, 40)) + 1)
    edges = np.unique(np.nanquantile(np.concatenate(runs), levels, method="lower"))
    edges = np.unique(np.r_[edges[:-1], edges[-1] if len(edges) < 4 else np.inf, np.inf])

    def shares(run: Array) -> Array:
        return np.bincount(edges.searchsorted(run, "right"), minlength=len(edges) + 1) / len(run)

    common = np.min([shares(run) for run in runs], axis=0)
    if common.sum() < _LEAST_OVERLAP:
        return None
    return [
        [(common / np.maximum(shares(run), 1e-12))[edges.searchsorted(run, "right")] for run in side]
        for side in lengths
    ]
