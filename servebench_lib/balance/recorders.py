"""The metrics step by step, behind the recorder interface of SGLang's schedule simulator."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

BATCH, ATTENTION = "batch_size_balancedness", "attention_compute_balancedness"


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
