"""Whether a transfer's cost rises in steps, because its size is rounded up to whole blocks."""

import numpy as np

from ..core.stats import Array
from .regression import Fit

_ROUND_SIZES = np.union1d(
    np.outer([1, 1.5], 2.0 ** np.arange(4, 40)),
    np.outer([1, 2, 2.5, 3, 4, 5, 6, 8], 10.0 ** np.arange(2, 11)),
)
_MOST_TRANSFERS = 1000
_RULED_OUT = 3  # in log-likelihood, behind a cost with no steps


def rounded_up(size: Array, block: Array | float) -> Array:
    """Return the sizes in whole blocks."""
    rounded: Array = np.ceil(size / block) * block
    return rounded


def best_blocks(fit: Fit, moved: Array) -> list[float]:
    """Return the power of two, the round block size and the size of any kind whose steps best match the residuals."""
    sizes = _testable(moved[fit.observed])
    if not len(sizes):
        return []
    ranked = sizes[_misfits(fit, moved, sizes).argsort(kind="stable")]
    powers_of_two = ranked[np.log2(ranked) % 1 == 0]
    return [*powers_of_two[:1].tolist(), float(ranked[0]), _best_of_any_size(fit, moved)]


def no_steps_from(fit: Fit, moved: Array) -> float | None:
    """Return the block size from which all steps are ruled out, or None if there is no such size."""
    sizes = _testable(moved[fit.observed])
    if not len(sizes):
        return None
    misfits = _misfits(fit, moved, np.r_[sizes, 1]) + 1e-12
    rejected = fit.observed.sum() / 2 * np.log(misfits[:-1] / misfits[-1]) > _RULED_OUT
    ruled_out = sizes[np.logical_and.accumulate(rejected[::-1])[::-1]]  # as is every larger size
    if len(ruled_out) and ruled_out[0] < np.ptp(moved[fit.observed]) / 2:
        return float(ruled_out[0])
    return None


def _testable(moved: Array) -> Array:
    """Return the round block sizes whose steps would show in transfers of these sizes."""
    if not len(moved) or np.ptp(moved) <= moved.max() / 20:
        return np.empty(0)
    testable: Array = _ROUND_SIZES[(moved.max() / 512 < _ROUND_SIZES) & (np.ptp(moved) > _ROUND_SIZES)]
    return testable


def _best_of_any_size(fit: Fit, moved: Array) -> float:
    """Return the block size that a grid search finds for the number of blocks in the largest transfer."""
    largest = moved[fit.observed].max()
    counts = np.arange(largest / np.ptp(moved[fit.observed]), 64, 1 / 8)
    best = counts[_misfits(fit, moved, largest / counts).argmin()]
    counts = best + np.linspace(-1 / 8, 1 / 8, 17)
    best = counts[_misfits(fit, moved, largest / counts).argmin()]
    return max(float(np.round(largest / best)), 1.0)


def _misfits(fit: Fit, moved: Array, blocks: Array) -> Array:
    """Return for each block size the variance of the residuals once its padding is allowed for."""
    rows = np.flatnonzero(fit.observed)[:_MOST_TRANSFERS]
    server = fit.model.server
    share_per_token = (fit.predicted - server.cost[0]) / (fit.predicted + server.delay_s) / np.maximum(moved, 1)
    padding = rounded_up(moved[rows], blocks[:, None]) - moved[rows]
    padding -= padding.mean(axis=1, keepdims=True)
    residual = np.log(fit.ratio[rows]) - share_per_token[rows] * padding
    limit = 3 * fit.scatter + 1e-3
    misfits: Array = np.clip(residual, -limit, limit).var(axis=1)
    return misfits
