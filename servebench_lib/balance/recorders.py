"""Balancedness step by step, behind the recorder interface of SGLang's schedule simulator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import methodcaller
from statistics import fmean
from typing import Any, NamedTuple

from .metrics import ATTENTION, BATCH


class RankState(NamedTuple):
    """What the simulator shows a recorder of one rank."""

    gpu_id: int
    running: int
    tokens: int

    def batch_size(self) -> int:
        """Return the number of running requests."""
        return self.running

    def total_attention_compute(self) -> int:
        """Return the sum of the running requests' lengths."""
        return self.tokens


class MetricRecorder(ABC):
    """The base class of recorders."""

    @abstractmethod
    def on_step_end(self, step: int, gpu_states: Sequence[Any]) -> None:
        """Record one step. Each of `gpu_states` has `batch_size()` and `total_attention_compute()`."""

    @abstractmethod
    def get_summary(self) -> dict[str, Any]:
        """Return the metrics of the steps so far."""


class BalancednessRecorder(MetricRecorder):
    """Records the mean of `value_fn` over the ranks, divided by its maximum."""

    def __init__(self, name: str, value_fn: Callable[[Any], float]) -> None:
        self._name = name
        self._value_fn = value_fn
        self._ratios: list[float] = []

    def on_step_end(self, step: int, gpu_states: Sequence[Any]) -> None:
        loads = list(map(self._value_fn, gpu_states))
        top = max(loads, default=0)
        self._ratios.append(fmean(loads) / top if top > 0 else 1.0)

    def get_summary(self) -> dict[str, Any]:
        if not self._ratios:
            return {f"{self._name}_mean": 0.0}
        return {
            f"{self._name}_mean": fmean(self._ratios),
            f"{self._name}_min": min(self._ratios),
            f"{self._name}_max": max(self._ratios),
        }


class BatchSizeBalancednessRecorder(BalancednessRecorder):
    """Records the balancedness of the batch sizes."""

    def __init__(self) -> None:
        super().__init__(BATCH, methodcaller("batch_size"))


class AttentionComputeBalancednessRecorder(BalancednessRecorder):
    """Records the balancedness of the running requests' tokens."""

    def __init__(self) -> None:
        super().__init__(ATTENTION, methodcaller("total_attention_compute"))


class AvgBatchSizeRecorder(MetricRecorder):
    """Records the mean batch size over every rank of every step."""

    def __init__(self) -> None:
        self._requests = 0
        self._rank_steps = 0

    def on_step_end(self, step: int, gpu_states: Sequence[Any]) -> None:
        self._requests += sum(state.batch_size() for state in gpu_states)
        self._rank_steps += len(gpu_states)

    def get_summary(self) -> dict[str, Any]:
        return {"avg_batch_size": self._requests / max(self._rank_steps, 1)}
