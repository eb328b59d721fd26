"""Tests on a timeline that need no model of the link."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ..stats import Array, Estimate, jackknife
from .candidates import labels
from .scoring import Fit, fit_line, log_ratio


class Bunching(NamedTuple):
    """The shares of transfers that end, or start, within `window_s` of another on their worker."""

    window_s: float
    ends: float
    starts: float
    by_chance: float
    significant: bool
    members: Array


def rank_correlation(x: Array, y: Array) -> float:
    if np.ptp(x) == 0 or np.ptp(y) == 0:
        return math.nan
    return float(np.corrcoef(pd.Series(x).rank(), pd.Series(y).rank())[0, 1])


def crowding(timeline: pd.DataFrame, size_only: Fit) -> Estimate:
    """Rank correlation of a transfer's slowness with the size of the others that start near it.

    Counting the transfers that it overlaps would be biased: a slow one overlaps more.
    """
    moving = timeline[timeline["moving"]]
    start, size, scored = (moving[name].to_numpy() for name in ("start", "size", "scored"))
    window_s, total = 2 * np.median(size_only.time), np.r_[0, size.cumsum()]
    nearby = total[start.searchsorted(start + window_s)] - total[start.searchsorted(start - window_s)]
    return jackknife(rank_correlation, (nearby - size)[scored], size_only.residual)[0].clipped(-1, 1)


def bunching(timeline: pd.DataFrame) -> Bunching:
    """The clearest bunching of ends over a few windows, against starts and shuffled durations."""
    moving = timeline[timeline["moving"]]
    start, end, scored = (moving[name].to_numpy() for name in ("start", "end", "scored"))
    shift, duration = labels(moving, "decode_worker") * (end.max() + 1e3), end - start
    rng = np.random.default_rng(0)

    def nearest(moments: Array) -> Array:
        order = (moments + shift).argsort()
        gaps = np.r_[np.inf, np.diff((moments + shift)[order]), np.inf]
        distance = np.empty(len(order))
        distance[order] = np.minimum(gaps[:-1], gaps[1:])
        return distance[scored]

    ends, starts = nearest(end), nearest(start)
    shuffled = np.concatenate([nearest(start + rng.permutation(duration)) for _ in range(10)])
    results, n = [], len(ends)
    for window_s in np.median(duration[scored]) * np.array([0.003, 0.01, 0.03, 0.1]):
        close = ends <= window_s
        shares = [float(np.mean(gaps <= window_s)) for gaps in (ends, starts, shuffled)]
        expected = max(*shares[1:], 1 / n)
        p_value = special.bdtrc(close.sum() // 2 - 1, n // 2, min(expected, 1))  # ends pair up
        significant = bool(p_value < 1e-3 and shares[0] > max(3 * expected, 0.05))
        results.append(Bunching(float(window_s), shares[0], shares[1], shares[2], significant, close))
    return max(results, key=lambda r: (r.significant, r.ends - 2 * max(r.starts, r.by_chance)))


def unhindered(fit: Fit) -> Fit | None:
    """The line along the lower edge of the times, if enough transfers lie on one."""
    predicted = np.quantile(fit.time / np.maximum(fit.size, 1), 0.15) * fit.size
    width = 0.25
    for _ in range(4):
        near = np.abs(log_ratio(fit.time, predicted)) < width
        if near.sum() < max(10, len(near) // 10):
            return None
        edge = fit_line(fit.time[near], fit.size[near])
        predicted, width = edge.setup_s + edge.slopes[0] * fit.size, min(3 * edge.scatter, 0.25)
    return edge if edge.scatter < 0.12 else None  # any wider, and it only fills the band
