"""What bends a transfer's cost away from one straight line: slow workers, and blocks."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from ...core.stats import Array
from ..reading import LOOSE, Reading
from ..run import Run

SLOW_FACTOR = 1.25  # a smaller difference between workers is not worth naming
_ROUND_SIZES = np.unique(
    np.r_[
        np.outer([1, 1.5], 2.0 ** np.arange(4, 40)).ravel(),
        np.outer([1, 2, 2.5, 3, 4, 5, 6, 8], 10.0 ** np.arange(2, 11)).ravel(),
    ]
)


class SlowWorkers(NamedTuple):
    """The slowest comes first. `factors` multiply the cost per token."""

    role: str
    workers: tuple[int, ...]
    factors: tuple[float, ...]

    def of(self, rows: Run) -> Array:
        factors = np.ones(len(rows.names[self.role]))
        factors[list(self.workers)] = self.factors
        chosen: Array = factors[rows.workers[self.role]]
        return chosen

    def name(self, rows: Run) -> str:
        return rows.names[self.role][self.workers[0]]


def slow_workers(reading: Reading, moved: Array) -> SlowWorkers | None:
    """Workers whose transfers steadily cost more per token than the others', beyond what a fleet's size explains."""
    from scipy import special

    rows, seen = reading.span.rows, reading.seen & (moved > 0)
    if not rows.roles or not seen.any():
        return None
    # A fit that a slow worker has bent can take too much for setup.
    fixed_s = min(reading.model.server.cost[0], float(np.quantile(reading.alone.own_s[seen], 0.05)) / 2)
    rate = pd.Series(np.log(np.maximum(reading.alone.own_s - fixed_s, 1e-9)[seen] / moved[seen]))
    found = []
    for role in rows.roles:
        worker = rows.workers[role][seen]
        groups = rate.groupby(worker).agg(["median", "size"])
        deviation = 1.48 * (rate - groups["median"].reindex(worker).to_numpy()).abs()
        groups = groups.assign(scatter=deviation.groupby(worker).median()).query("size >= 3")
        excess = groups["median"] - groups["median"].quantile(0.5, interpolation="lower")
        error = 1.25 * np.maximum(groups["scatter"], deviation.median()) / np.sqrt(groups["size"])
        clear = excess > -special.ndtri(0.005 / max(len(groups), 1)) * error
        slow = excess[clear & (excess > math.log(SLOW_FACTOR)) & (groups["scatter"] < LOOSE)]
        if len(slow):
            slow = slow.sort_values(ascending=False)
            factors = tuple(np.exp(slow).round(2).tolist())
            gain = float((slow**2 * groups["size"]).sum()) / (1 + 0.05 * len(slow))
            found.append((gain, SlowWorkers(role, tuple(slow.index.tolist()), factors)))
    return max(found)[1] if found else None


def best_blocks(reading: Reading, moved: Array) -> list[float]:
    """The power of two, the round block size and the size of any kind whose steps best match the residuals."""
    sizes = _testable(reading, moved)
    if not len(sizes):
        return []
    top = moved[reading.seen].max()
    counts = np.arange(top / np.ptp(moved[reading.seen]), 64, 1 / 8)  # of blocks in the largest transfer
    for width in (1 / 8, 1 / 64):
        counts = counts[_misfits(reading, moved, top / counts).argmin()] + np.linspace(-width, width, 17)
    ranked = sizes[_misfits(reading, moved, sizes).argsort(kind="stable")]
    return [
        *ranked[np.log2(ranked) % 1 == 0][:1].tolist(),
        float(ranked[0]),
        max(float(np.round(top / counts[8])), 1.0),
    ]


def no_steps_from(reading: Reading, moved: Array) -> float | None:
    """The block size from which steps are ruled out, if any is."""
    sizes = _testable(reading, moved)
    if not len(sizes):
        return None
    misfits = _misfits(reading, moved, np.r_[sizes, 1]) + 1e-12
    rejected = reading.seen.sum() / 2 * np.log(misfits[:-1] / misfits[-1]) > 3
    above = sizes[np.logical_and.accumulate(rejected[::-1])[::-1]]
    return float(above[0]) if len(above) and above[0] < np.ptp(moved[reading.seen]) / 2 else None


def _testable(reading: Reading, moved: Array) -> Array:
    sizes = moved[reading.seen]
    if not len(sizes) or np.ptp(sizes) <= sizes.max() / 20:
        return np.empty(0)
    testable: Array = _ROUND_SIZES[(sizes.max() / 512 < _ROUND_SIZES) & (np.ptp(sizes) > _ROUND_SIZES)]
    return testable


def _misfits(reading: Reading, moved: Array, blocks: Array) -> Array:
    """For each block size, the variance of the residuals once its padding is allowed for."""
    rows = np.flatnonzero(reading.seen)[:1000]
    server, residual = reading.model.server, np.log(reading.ratio[rows])
    per_token = (reading.predicted - server.cost[0]) / (reading.predicted + server.delay_s) / np.maximum(moved, 1)
    padding = np.ceil(moved[rows] / blocks[:, None]) * blocks[:, None] - moved[rows]
    padding -= padding.mean(axis=1, keepdims=True)
    limit = 3 * reading.scatter + 1e-3
    misfits: Array = np.clip(residual - per_token[rows] * padding, -limit, limit).var(axis=1)
    return misfits
