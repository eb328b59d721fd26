"""Balancedness: of an array of steps × ranks, and step by step behind the recorders of SGLang's simulator."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..core.errors import InputError
from ..core.stats import Array

BATCH, ATTENTION = "batch_size_balancedness", "attention_compute_balancedness"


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


class MetricRecorder(ABC):
    """Each of `gpu_states` has `batch_size()` and `total_attention_compute()`."""

    @abstractmethod
    def on_step_end(self, step: int, gpu_states: Sequence[Any]) -> None: ...

    @abstractmethod
    def get_summary(self) -> dict[str, Any]: ...


class BalancednessRecorder(MetricRecorder):
    """Mean, minimum and maximum over steps of mean(value) / max(value) over ranks."""

    def __init__(self, name: str, value_fn: Callable[[Any], float]) -> None:
        self._name, self._value_fn = name, value_fn
        self._steps, self._total, self._min, self._max = 0, 0.0, math.inf, -math.inf

    def on_step_end(self, step: int, gpu_states: Sequence[Any]) -> None:
        loads = list(map(self._value_fn, gpu_states))
        top = max(loads, default=0)
        ratio = sum(loads) / len(loads) / top if top > 0 else 1.0
        self._steps, self._total = self._steps + 1, self._total + ratio
        self._min, self._max = min(self._min, ratio), max(self._max, ratio)

    def get_summary(self) -> dict[str, Any]:
        values = (
            {"mean": self._total / self._steps, "min": self._min, "max": self._max} if self._steps else {"mean": 0.0}
        )
        return {f"{self._name}_{key}": value for key, value in values.items()}


class BatchSizeBalancednessRecorder(BalancednessRecorder):
    def __init__(self) -> None:
        super().__init__(BATCH, methodcaller("batch_size"))


class AttentionComputeBalancednessRecorder(BalancednessRecorder):
    def __init__(self) -> None:
        super().__init__(ATTENTION, methodcaller("total_attention_compute"))


class AvgBatchSizeRecorder(MetricRecorder):
    def __init__(self) -> None:
        self._requests = self._rank_steps = 0

    def on_step_end(self, step: int, gpu_states: Sequence[Any]) -> None:
        self._requests += sum(state.batch_size() for state in gpu_states)
        self._rank_steps += len(gpu_states)

    def get_summary(self) -> dict[str, Any]:
        return {"avg_batch_size": self._requests / max(self._rank_steps, 1)}
