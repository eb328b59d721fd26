"""The ways in which TPOT can depend on something that the costs of a step do not hold.

Each pattern is one more column of the regression of TPOT, and its coefficient is its size. A pattern says what it
usually is, and how a simulation gets it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from ..core.errors import Option
from ..core.stats import Array
from ..core.words import in_words, number, percent, seconds, times
from ..engine.stalls import Stalls
from ..engine.system import StepCost, System
from .anomaly import Anomaly
from .thresholds import SLOW_WORKER

Rows = Array | slice
_MOST_NAMED = 3
_SLOWDOWN = "as when speculative acceptance falls or a GPU throttles"
_CHECK_SLOWDOWN = "Check speculative acceptance, GPU clocks and other load."


@dataclass(frozen=True, eq=False)
class Pattern:
    """A candidate.

    Attributes:
        exposure_of: Returns how far the requests at some indices are affected. Screening asks only for a sample.
        scales: Whether it multiplies TPOT by `1 + size * exposure`. Otherwise it adds `size * exposure`.
        per_window: Whether the exposure is an amount during the request's decoding over its steps, which a slow
            request has more of for any reason.
        removable: Whether the run can be predicted without it.
    """

    exposure_of: Callable[[Rows], Array]
    scales: ClassVar[bool] = True
    per_window: ClassVar[bool] = False
    removable: ClassVar[bool] = True

    @cached_property
    def exposure(self) -> Array:
        """That of every request."""
        return self.exposure_of(slice(None))

    def column(self, healthy_s: Array, rows: Rows = slice(None)) -> Array:
        """Return what a size of 1 adds to the TPOT of these requests, which would otherwise be `healthy_s`."""
        return np.asarray(self.exposure[rows] * (healthy_s if self.scales else 1))

    def prior_sd(self, step_s: float) -> float:
        """Return a size that is larger than any likely one."""
        return 10.0 if self.scales else 10 * step_s / float(self.exposure.max())

    def matters(self, size: float, cost: StepCost) -> bool:
        """Return whether this size is a fault, and not the roughness of the model."""
        return 1 + size >= SLOW_WORKER

    def describe(self, size: float) -> Anomaly:
        """Return the finding, still without its shares."""
        raise NotImplementedError

    def added_to(self, system: System, size: float) -> System | None:
        """Return the system with this fault, or None if it is simulated by slowing the requests that it affects."""
        return None


@dataclass(frozen=True, eq=False)
class SlowWorkers(Pattern):
    """Some named workers, by their numbers, are slower than the others."""

    names: dict[int, str]

    def describe(self, size: float) -> Anomaly:
        names = list(self.names.values())
        listed = in_words(names) if len(names) <= _MOST_NAMED else f"{names[0]} and {len(names) - 1} other workers"
        label = f"Steps on {listed} take {times(1 + size)} as long as on the other workers"
        return Anomaly("worker", label, f"Restart or drain {listed}.", f"restarting {listed}", {"factor": 1 + size})

    def added_to(self, system: System, size: float) -> System:
        slowness = {**system.decode.slowness, **dict.fromkeys(self.names, 1 + size)}
        return replace(system, decode=replace(system.decode, slowness=slowness))


@dataclass(frozen=True, eq=False)
class SlowGroup(Pattern):
    """Some requests are slower than others at the same time, and nothing in the file tells them apart."""

    def describe(self, size: float) -> Anomaly:
        share = float(self.exposure.mean())
        label = f"{percent(share)} of requests have {times(1 + size)} the TPOT of the rest, as on a slow replica"
        action = "Log each request's replica as decode_worker to find it."
        fix = "restarting that replica"
        return Anomaly("worker", label, action, fix, {"factor": 1 + size, "share_of_requests": share})


@dataclass(frozen=True, eq=False)
class SlowValues(Pattern):
    """The requests with some values of a user's column are slower. `value` is the slowest."""

    name: str
    value: str
    removable = False

    def describe(self, size: float) -> Anomaly:
        label = f"Requests with some values of {self.name} have {times(1 + size)} the TPOT of the rest"
        action = f"Group by {self.name} ({Option.BY}) to see which."
        return Anomaly("column", label, action, "", {"factor": 1 + size}, column=self.name, value=self.value)


@dataclass(frozen=True, eq=False)
class Drift(Pattern):
    """TPOT changes evenly from the start of the run to its end."""

    rising: bool

    def describe(self, size: float) -> Anomaly:
        if self.rising:
            label = f"TPOT drifts up by {times(1 + size)} at equal load, {_SLOWDOWN}"
        else:
            label = f"TPOT starts at {times(1 + size)} its final value at equal load, and drifts down"
        return Anomaly("time", label, _CHECK_SLOWDOWN, "removing the drift", {"factor": 1 + size})


@dataclass(frozen=True, eq=False)
class SlowPeriod(Pattern):
    """TPOT is higher for one stretch of the run."""

    from_s: float
    to_s: float

    def describe(self, size: float) -> Anomaly:
        period = f"From about {number(self.from_s)} to {number(self.to_s)} s into the run"
        label = f"{period}, TPOT is {times(1 + size)} its usual value at equal load"
        facts = {"factor": 1 + size, "from_s": self.from_s, "to_s": self.to_s}
        return Anomaly("time", label, _CHECK_SLOWDOWN, "removing that slowdown", facts)


@dataclass(frozen=True, eq=False)
class Cliff(Pattern):
    """A step with more than `batch` sequences takes longer by a fixed time."""

    batch: int
    scales = False

    def matters(self, size: float, cost: StepCost) -> bool:
        return size >= cost.step_s  # smaller stairs come from padding to the next CUDA graph

    def describe(self, size: float) -> Anomaly:
        label = (
            f"Steps take {seconds(size)} longer above about {self.batch} sequences, as beyond the largest CUDA graph"
        )
        action = "Raise --max-cudagraph-capture-size or --cuda-graph-max-bs-decode."
        facts = {"batch_size": self.batch, "added_s": size}
        return Anomaly("batch_size", label, action, "capturing larger CUDA graphs", facts)

    def added_to(self, system: System, size: float) -> System:
        return system.with_decode(cliff_batch=self.batch, cliff_s=size)


@dataclass(frozen=True, eq=False)
class CommonStalls(Pattern):
    """At times no request gets a token. The exposure is those seconds over the request's steps."""

    stalls: Stalls
    scales = False
    per_window = True

    def matters(self, size: float, cost: StepCost) -> bool:
        return size > 0.5

    def describe(self, size: float) -> Anomaly:
        length_s = float(np.median(self.stalls.end - self.stalls.start)) * min(size, 1)
        facts = {"count": len(self.stalls.start), "length_s": length_s}
        label = f"Every stream stalls once, for {seconds(length_s)}"
        if len(self.stalls.start) > 1:
            facts["period_s"] = float(np.median(np.diff(self.stalls.start)))
            label = f"Every stream stalls for about {seconds(length_s)} every {seconds(facts['period_s'])}"
        label += ", as in garbage collection or a weight update"
        return Anomaly(
            "stalls", label, "Match the stalls to the GC and weight-update logs.", "removing the stalls", facts
        )

    def added_to(self, system: System, size: float) -> System:
        start, end, cycle_s = self.stalls
        return replace(system, stalls=Stalls(start, start + (end - start) * min(size, 1), cycle_s))


@dataclass(frozen=True, eq=False)
class Lockstep(Pattern):
    """Prompts on other workers delay decoding too. The exposure is their tokens over the request's steps."""

    scales = False
    per_window = True

    def matters(self, size: float, cost: StepCost) -> bool:
        return 0.4 * cost.per_prefill_token_s < size < 2 * cost.per_prefill_token_s

    def describe(self, size: float) -> Anomaly:
        label = "A prompt on one worker stalls decoding on all, as data-parallel ranks in lockstep do"
        return Anomaly("stalls", label, "Run independent replicas, or disaggregate prefill.", "independent replicas")

    def added_to(self, system: System, size: float) -> System:
        return replace(system, decode=replace(system.decode, lockstep=True))
