"""An engine that both prefills and decodes, as it was fitted: its limits, and what each request waited for."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from ..core.stats import Array
from ..engine.system import Engine, System, Workload
from ..readers.limits import BUDGET
from .occupancy import PINNED, Occupancy, prefill_s
from .run import DECODE_WORKER
from .settings import LIMITS, LOWER_BOUND, RanWith
from .steps import StepFit
from .thresholds import WORTH_NAMING
from .traffic import Traffic
from .ttft_patterns import serial_service

_NOISE = 0.25  # of a request's own cost
_MANY_CHUNKS = 3
_WAITS = {"max_num_seqs": "slot_wait", "kv_cache": "memory_wait"}


@dataclass(frozen=True)
class EngineFit:
    """The system that one-server traffic ran on.

    Attributes:
        system: Engines that the run does not tell apart are one in it, with the sum of their limits.
        known: For each setting that is not assumed, whether it was "given" or "inferred", or is a "lower bound".
        rival: The system with the other kind of scheduling, if the run does not rule that out.
        other_budget: Another default token budget that the run does not rule out.
        overhead_spread: The log-normal spread of the system's overhead from request to request.
        conflicts: The given settings that the run contradicts, each with the `given` value and the one `seen`.
    """

    steps: StepFit
    system: System
    known: dict[str, str]
    ran_with: RanWith
    rival: System | None = None
    other_budget: float | None = None
    overhead_spread: float = 0.0
    conflicts: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def engine(self) -> Engine:
        return self.system.decode.engine

    def per_engine(self, setting: str) -> int:
        """Return one engine's share of a limit that is known."""
        return round(float(getattr(self.engine, setting)) / self.ran_with.engines)

    @property
    def scheduler(self) -> str | None:
        """The engine whose scheduler this is, if that is known."""
        if "scheduler" not in self.known:
            return None
        return self.ran_with.scheduler or ("sglang" if self.engine.prefill_first else "vllm")

    @property
    def steps_per_prompt(self) -> int | None:
        """The steps of a typical prompt, if a known token budget cuts it into many that are mostly fixed cost."""
        engine = self.engine
        tokens = engine.max_num_batched_tokens
        steps = math.ceil(np.median(self.steps.batches.rows.uncached) / tokens)
        mostly_fixed = tokens * engine.cost.per_prefill_token_s <= engine.cost.step_s
        return (
            steps
            if BUDGET in self.known and engine.chunked_prefill and steps >= _MANY_CHUNKS and mostly_fixed
            else None
        )

    @cached_property
    def occupancy(self) -> Occupancy:
        return Occupancy(self.steps, self.engine)

    @cached_property
    def limit_waits(self) -> dict[str, Array]:
        """Each request's seconds of waiting at each of `LIMITS`, in the order of `steps.batches.rows`."""
        held = self.occupancy
        demand = {"max_num_seqs": held.running, "kv_cache": held.committed + held.next_prompt}
        free = np.ones(len(held.times) - 1, bool)
        waits = {}
        for limit, setting in LIMITS.items():
            is_known = self.known.get(setting, LOWER_BOUND) != LOWER_BOUND
            full = free & (demand[limit] >= PINNED * getattr(self.engine, setting)) & is_known
            waits[limit] = held.waited_s(full)
            free &= ~full
        return waits

    @cached_property
    def limit(self) -> str | None:
        """The limit that requests waited for longest, if that was more than their wait for the next step."""
        batches = self.steps.batches
        step_s = self.steps.step_s(batches.start)
        waited_s = {limit: np.maximum(wait_s - 2 * step_s, 0).sum() for limit, wait_s in self.limit_waits.items()}
        limit = max(waited_s, key=waited_s.__getitem__)
        return limit if waited_s[limit] > WORTH_NAMING * (batches.first - batches.start).sum() else None

    @cached_property
    def opening_s(self) -> float:
        """The time from the first arrival during which requests from before the file may still have been running."""
        batches = self.steps.batches
        return float(np.quantile(batches.done - batches.start, 0.95))

    def over_time(self, moments: int) -> tuple[pd.DataFrame, str]:
        """Return what the engine with the most requests held at evenly spaced times, and its name if it has peers."""
        batches = self.steps.batches
        held = self.occupancy
        workers = batches.rows.workers[DECODE_WORKER]
        worker = np.bincount(workers).argmax()
        own = workers == worker
        times = np.linspace(batches.start[own].min(), batches.done[own].max(), moments)
        at = np.clip(held.times.searchsorted(times, "right") - 1, 0, len(held.running) - 1)
        table = pd.DataFrame(
            {
                "time_s": times - batches.offsets[own][0],
                "running": held.running[at],
                "waiting": held.count(batches.start, held.admitted)[at],
                "kv_tokens": held.tokens[at],
            }
        )
        return table, batches.rows.names[DECODE_WORKER][worker] if DECODE_WORKER in batches.rows.roles else ""

    @cached_property
    def own_s(self) -> Array:
        """The time of the steps that prefilled each request's prompt."""
        batches = self.steps.batches
        slowness = np.minimum(self.steps.predicted_s / self.steps.healthy_s, 10)
        return np.asarray(prefill_s(self.steps, self.engine, batches.rows.prefill_terms, batches.first) * slowness)

    def seconds(self) -> dict[str, Array]:
        """Return each request's time from reaching the server to its first token, by part. The rest is unexplained."""
        batches = self.steps.batches
        system = self.system
        rows = batches.rows
        total_s = batches.first - batches.start
        overhead_s = system.overhead_s + system.overhead_per_token_s * rows.size
        own_s = np.minimum(self.own_s + overhead_s * (not system.front_end_queues), total_s)
        stamped = (rows.prefill_start <= rows.first) & (rows.first - rows.prefill_start <= total_s)
        own_s = np.where(stamped, rows.first - rows.prefill_start, own_s)
        step_s = self.steps.step_s(batches.first - 1e-9) + self.steps.predicted_s - self.steps.healthy_s
        limit_s = {part: self.limit_waits[limit] * (self.limit is not None) for limit, part in _WAITS.items()}
        bounds = {
            "queue": self._front_end_s(overhead_s),
            **limit_s,
            "prefill_wait": (1 + _NOISE) * self._behind_prompts_s(stamped, own_s),
            "worker_wait": (1 + self.engine.async_scheduling) * step_s * (batches.at(batches.start)[0] > 0),
            "prefill": _NOISE * own_s * ~stamped,
        }
        bounds["worker_wait"] += self._stalled_s()
        parts = {}
        left_s = total_s - own_s
        for part, most_s in bounds.items():
            parts[part] = np.minimum(most_s, left_s)
            left_s = left_s - parts[part]
        # At the start, requests from before the file may have held the engine. Others' prompts were then not the cause.
        held_up = (batches.start - batches.offsets < self.opening_s) & (left_s > step_s + _NOISE * own_s)
        if self.limit:
            parts[_WAITS[self.limit]] += (left_s + parts["prefill_wait"]) * held_up
        parts["prefill_wait"] *= ~held_up
        return parts | {"prefill": parts["prefill"] + own_s}

    def _front_end_s(self, overhead_s: Array) -> Array:
        """Return each request's time in a front end that serves one at a time."""
        if not self.system.front_end_queues:
            return np.zeros(len(overhead_s))
        batches = self.steps.batches
        arrived = batches.start - batches.offsets
        left = batches.rows.first - self.own_s - batches.step_s
        service_s = serial_service(arrived, left)
        return np.asarray(np.maximum(left - arrived - service_s, 0) + np.minimum(service_s, (1 + _NOISE) * overhead_s))

    def _stalled_s(self) -> Array | float:
        stalls = self.system.stalls
        if stalls is None:
            return 0.0
        batches = self.steps.batches
        since, until = (stalls.working_time(at - batches.offsets) for at in (batches.start, batches.first))
        return np.asarray(np.maximum(batches.first - batches.start - (until - since), 0))

    def _behind_prompts_s(self, stamped: Array, own_s: Array) -> Array:
        """Return the time of the steps with other prompts in them, from each request's arrival to its first token."""
        batches = self.steps.batches
        prefills = batches.prefills
        work_s = prefill_s(self.steps, self.engine, prefills.terms, prefills.end)
        np.maximum.at(work_s, prefills.step_of[stamped], own_s[stamped])
        work_s = np.where(stamped.any(), np.minimum(work_s, prefills.end - prefills.begin), work_s)
        until = np.where(stamped, batches.first - own_s, batches.first)
        [ahead_s] = prefills.so_far([work_s], until, work_s) - prefills.so_far([work_s], batches.start, work_s)
        return np.asarray(np.maximum(ahead_s - self.own_s * ~stamped, 0))


def with_faults(system: System, steps: StepFit) -> System:
    """Return the system with the faults that its engines showed."""
    for pattern, size in steps.faults:
        system = pattern.added_to(system, size) or system
    return system


def workload_on(system: System, steps: StepFit, traffic: Traffic) -> Workload:
    """Return the run's requests, slowed by the faults that the system itself does not hold."""
    workload = traffic.workload()
    places = pd.Index(steps.batches.rows.position).get_indexer(pd.Index(traffic.rows.position))
    factors = {True: np.ones(len(workload)), False: np.ones(len(workload))}
    for (pattern, size), added_s in zip(steps.faults, steps.fault_s, strict=True):
        if pattern.added_to(system, size) is None:
            factors[pattern.removable] += np.r_[added_s / steps.healthy_s, 0][places]
    workers = workload.decode_worker.copy()
    turn = np.arange(len(workload)) % (system.decode.count or 1)
    for late, ready_s in system.decode.ready_s.items():  # it would have had its share from the start
        workers[(turn == late) & (traffic.start < ready_s)] = late
    return replace(
        workload,
        offloaded=np.zeros(len(workload), bool),
        steps=np.rint(workload.steps * factors[False]).astype(int),
        slowness=factors[True],
        decode_worker=workers,
    )
