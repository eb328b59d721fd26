"""Balancedness of loads given as steps × ranks."""

import math

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..stats import Array


def mean_and_max(loads: ArrayLike) -> tuple[Array, Array]:
    values = np.asarray(loads, float)
    values = values.reshape(0, 0) if values.shape == (0,) else values
    if values.ndim != 2 or not (values >= 0).all():
        raise InputError(f"loads of shape {values.shape}: expected steps × ranks, none missing or negative")
    return values.sum(axis=1) / max(values.shape[1], 1), values.max(axis=1, initial=0)


def balancedness(loads: ArrayLike) -> Array:
    """Each step's mean over its maximum; 1.0 when no rank has any load."""
    mean, top = mean_and_max(loads)
    ratio: Array = np.divide(mean, top, out=np.ones(len(top)), where=top > 0)
    return ratio


def work_weighted(loads: ArrayLike) -> float:
    """The sum of the steps' means over the sum of their maxima, so idle steps count for nothing."""
    mean, top = mean_and_max(loads)
    return float(mean.sum() / top.sum()) if top.any() else math.nan


def summarise(loads: ArrayLike, name: str = "balancedness") -> dict[str, float]:
    """The recorders' keys, the work-weighted figure, and percentiles over the steps with work.

    `waiting_share` is of rank time, if a step lasts as long as its most loaded rank.
    """
    steps, busy = balancedness(loads), mean_and_max(loads)[1] > 0
    if not len(steps):
        return {f"{name}_mean": 0.0}
    weighted = work_weighted(loads)
    p10, p50, p90 = np.quantile(steps[busy], [0.1, 0.5, 0.9]) if busy.any() else [math.nan] * 3
    values = {
        "mean": steps.mean(),
        "min": steps.min(),
        "max": steps.max(),
        "p10": p10,
        "p50": p50,
        "p90": p90,
        "work_weighted": weighted,
        "waiting_share": 1 - weighted,
    }
    return {f"{name}_{key}": float(value) for key, value in values.items()}
