"""A robust line through time against size, and the rule for when one line beats another.

Errors are relative, and are taken to follow Student's t, so that a few stray transfers neither
bend the line nor decide a comparison.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..stats import Array

_DOF = 4
_T_SCALE_OF_NORMAL = 0.83  # the t scale of normal errors, over their standard deviation
_LEAST_SCALE = 0.004  # differences between fits that are tighter than this mean nothing
TINY_S = 1e-9


@dataclass(frozen=True)
class Fit:
    """`time` ≈ `setup_s` + `slopes[group]` × `size`."""

    time: Array
    size: Array
    group: Array
    setup_s: float
    slopes: Array
    scale: float

    @cached_property
    def predicted(self) -> Array:
        return np.asarray(self.setup_s + self.slopes[self.group] * self.size).clip(TINY_S)

    @cached_property
    def residual(self) -> Array:
        return log_ratio(self.time, self.predicted)

    @cached_property
    def loss(self) -> Array:
        """Each transfer's negative log-likelihood."""
        tail: Array = np.log1p((self.residual / self.scale) ** 2 / _DOF)
        return math.log(self.scale) + (_DOF + 1) / 2 * tail

    @property
    def scatter(self) -> float:
        """The relative spread about the line, on the scale of a standard deviation."""
        return self.scale / _T_SCALE_OF_NORMAL

    @cached_property
    def late(self) -> Array:
        """The transfers that took far longer than the bulk of the others allows for."""
        centred = self.residual - np.median(self.residual)
        late: Array = centred > max(3.5 * 1.48 * np.median(np.abs(centred)), math.log(1.5))
        return late


def log_ratio(time: Array, predicted: Array) -> Array:
    ratio: Array = np.log(np.clip(time / np.maximum(predicted, TINY_S), 0.02, 200))
    return ratio


def fit_line(time: Array, size: Array, group: Array | None = None) -> Fit:
    """Reweighted least squares on log time, with no negative cost."""
    group = np.zeros(len(time), int) if group is None else group
    time, typical = np.maximum(time, TINY_S), max(float(size.mean()), 1.0)
    members = group[:, None] == np.arange(group.max() + 1)
    # With one size there is no telling setup from slope, so setup is left at zero.
    design = np.c_[np.full(len(time), float(np.ptp(size) > 0)), members * size[:, None] / typical]
    predicted = np.full(len(time), np.median(time))
    scale = max(float(np.median(np.abs(log_ratio(time, predicted)))), _LEAST_SCALE)
    for _ in range(15):
        residual = log_ratio(time, predicted)
        for _ in range(3):
            weight = (_DOF + 1) / (_DOF + (residual / scale) ** 2)
            scale = max(math.sqrt(weight @ residual**2 / weight.sum()), _LEAST_SCALE)
        relative = design / predicted[:, None]
        gram, target = (relative.T @ (relative * weight[:, None]), relative.T @ (weight * (1 + residual)))
        free, costs = np.diag(gram) > 0, np.zeros(design.shape[1])
        while free.any():
            costs[:] = 0
            costs[free] = np.linalg.lstsq(gram[np.ix_(free, free)], target[free])[0]
            if costs.min() >= 0:
                break
            free[costs.argmin()] = False
        before, predicted = predicted, np.clip(design @ costs, predicted / 3, predicted * 3)
        if np.abs(predicted / before - 1).max() < 1e-4:
            break
    costs = np.maximum(costs, 0)
    return Fit(time, size, group, float(costs[0]), costs[1:] / typical, scale)


def rough_loss(time: Array, size: Array) -> float:
    """How far `time` is from a multiple of `size`; quick enough for a search."""
    slope = np.median(time / np.maximum(size, 1))
    return float(np.log1p((log_ratio(time, slope * size) / 0.05) ** 2).mean())


def clearly_better(fit: Fit, other: Fit, penalty: float, least_gain: float = 0.05) -> bool:
    """Whether `fit` wins by more than `penalty`, than chance, and than is too small to matter."""
    gains = other.loss - fit.loss
    chance = 2 * float(gains.std()) * math.sqrt(len(gains))
    return float(gains.sum()) - penalty > max(3, chance) and gains.mean() > least_gain
