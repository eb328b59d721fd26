"""Balancedness of loads given as steps × ranks."""

import math

import numpy as np
from numpy.typing import ArrayLike

from ..core.errors import InputError
from ..core.stats import Array


def mean_and_max(loads: ArrayLike) -> tuple[Array, Array]:
    values = np.asarray(loads, float)
    values = values.reshape(0, 0) if values.shape == (0,) else values
    if values.ndim != 2 or not (values >= 0).all():
        raise InputError(f"loads of shape {values.shape}: expected steps × ranks, none missing or negative")
    return values.sum(axis=1) / max(values.shape[1], 1), values.max(axis=1, initial=0)


def balancedness(loads: ArrayLike) -> Array:
    """Each step's mean load over its maximum.

    Args:
        loads: An array with a row a step and a column a rank.

    Returns:
        A value a step; 1.0 when no rank has any load.

    Example:
        >>> import servebench_lib as sb
        >>> sb.balance.balancedness([[4, 4], [6, 0], [0, 0]]).tolist()
        [1.0, 0.5, 1.0]
    """
    return _ratios(*mean_and_max(loads))


def _ratios(mean: Array, top: Array) -> Array:
    ratio: Array = np.divide(mean, top, out=np.ones(len(top)), where=top > 0)
    return ratio


def work_weighted(loads: ArrayLike) -> float:
    """Balancedness over a whole run, in which idle steps count for nothing.

    Args:
        loads: An array with a row a step and a column a rank.

    Returns:
        The sum of the steps' means over the sum of their maxima.

    Example:
        >>> import servebench_lib as sb
        >>> sb.balance.work_weighted([[4, 4], [6, 0], [0, 0]])
        0.7
    """
    return _weighted(*mean_and_max(loads))


def _weighted(mean: Array, top: Array) -> float:
    return float(mean.sum() / top.sum()) if top.any() else math.nan


def summarise(loads: ArrayLike, name: str = "balancedness") -> dict[str, float]:
    """All the figures of balancedness over a run.

    Args:
        loads: An array with a row a step and a column a rank.
        name: What the keys start with.

    Returns:
        The `_mean`, `_min` and `_max` of all steps, as SGLang's recorders give them; `_p10`, `_p50` and `_p90` of
        the steps with work; `_work_weighted`; and `_waiting_share`, of rank time if a step lasts as long as its
        fullest rank.

    Example:
        >>> import servebench_lib as sb
        >>> sb.balance.summarise([[4, 4], [6, 0]])["balancedness_mean"]
        0.75
    """
    return summarise_steps(*mean_and_max(loads), name)


def summarise_steps(mean: Array, top: Array, name: str) -> dict[str, float]:
    """`summarise`, from each step's mean and maximum."""
    steps, busy = _ratios(mean, top), top > 0
    if not len(steps):
        return {f"{name}_mean": 0.0}
    weighted = _weighted(mean, top)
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
