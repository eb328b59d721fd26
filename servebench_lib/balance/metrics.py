"""The balancedness of an array of steps × ranks."""

import numpy as np
from numpy.typing import ArrayLike

from ..core.errors import InputError
from ..core.stats import Array

BATCH = "batch_size_balancedness"
ATTENTION = "attention_compute_balancedness"


def balancedness(loads: ArrayLike) -> Array:
    """Return each step's mean load divided by its maximum.

    Args:
        loads: An array with a row for each step and a column for each rank.

    Returns:
        A value for each step, which is 1.0 when no rank has any load.

    Example:
        >>> import servebench_lib as sb
        >>> sb.balance.balancedness([[4, 4], [6, 0], [0, 0]]).tolist()
        [1.0, 0.5, 1.0]
    """
    return _ratios(*mean_and_max(loads))


def work_weighted(loads: ArrayLike) -> float:
    """Return the balancedness of a whole run, in which idle steps count for nothing.

    Args:
        loads: An array with a row for each step and a column for each rank.

    Returns:
        The sum of the steps' means divided by the sum of their maxima.

    Example:
        >>> import servebench_lib as sb
        >>> sb.balance.work_weighted([[4, 4], [6, 0], [0, 0]])
        0.7
    """
    return _weighted(*mean_and_max(loads))


def summarise(loads: ArrayLike, name: str = "balancedness") -> dict[str, float]:
    """Return all the balancedness metrics of a run.

    Args:
        loads: An array with a row for each step and a column for each rank.
        name: What the keys start with.

    Returns:
        The `_mean`, `_min` and `_max` of all steps, as SGLang's recorders give them; `_p10`, `_p50` and `_p90` of
        the steps with work; `_work_weighted`; and `_waiting_share`, the share of rank time spent waiting if a step
        lasts as long as its fullest rank.

    Example:
        >>> import servebench_lib as sb
        >>> sb.balance.summarise([[4, 4], [6, 0]])["balancedness_mean"]
        0.75
    """
    return summarise_steps(*mean_and_max(loads), name)


def mean_and_max(loads: ArrayLike) -> tuple[Array, Array]:
    """Return each step's mean and maximum over the ranks."""
    values = np.asarray(loads, float)
    if values.shape == (0,):
        return values, values
    if values.ndim != 2 or not (values >= 0).all():
        raise InputError(f"loads of shape {values.shape}: expected steps × ranks, none missing or negative")
    return values.sum(axis=1) / max(values.shape[1], 1), values.max(axis=1, initial=0)


def summarise_steps(mean: Array, top: Array, name: str) -> dict[str, float]:
    """Return the metrics of `summarise`, from each step's mean and maximum."""
    if not len(top):
        return {f"{name}_mean": 0.0}
    ratios = _ratios(mean, top)
    weighted = _weighted(mean, top)
    p10, p50, p90 = np.quantile(ratios[top > 0], [0.1, 0.5, 0.9]) if top.any() else [np.nan] * 3
    values = {
        "mean": ratios.mean(),
        "min": ratios.min(),
        "max": ratios.max(),
        "p10": p10,
        "p50": p50,
        "p90": p90,
        "work_weighted": weighted,
        "waiting_share": 1 - weighted,
    }
    return {f"{name}_{key}": float(value) for key, value in values.items()}


def _ratios(mean: Array, top: Array) -> Array:
    ratios: Array = np.divide(mean, top, out=np.ones(len(top)), where=top > 0)
    return ratios


def _weighted(mean: Array, top: Array) -> float:
    return float(mean.sum() / (top.sum() or np.nan))
