"""An engine that both prefills and decodes: its limits, what lies outside it, and what each request waited for.

While requests wait for a limit, the sequences running or the tokens held stay pinned at it. Such a candidate, the
token budget and the overhead are then judged by simulating the run (the method of simulated moments).
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import inf
from typing import Any

import numpy as np
import pandas as pd

from ..core.stats import Array
from ..engine.simulation import simulate
from ..engine.system import Engine, Pool, StepCost, System
from ..readers.limits import BUDGET, CAP
from .costs import Regression
from .run import DECODE_WORKER
from .settings import LIMITS, RanWith
from .steps import Batches, StepFit
from .thresholds import MIN_REQUESTS, WORTH_NAMING
from .traffic import Traffic

DEFAULT_BUDGET, _DEFAULT_CAPS = 2048, (256, 1024, inf)  # vLLM's
_BUDGETS = (256, 512, 1024, 2048, 4096, 8192, 16384)
SGLANG_OUTPUT_RESERVE = 4096  # SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION
_PINNED = 0.9  # of a limit: slots that were just freed take a step or two to fill
_CLEARLY_BETTER = 0.03  # in the mean log error of the quantiles of TTFT, beyond a third of that error up to as much
_JITTER = 0.02
_QUANTILES = np.linspace(0.025, 0.975, 20)
_LEAST_DELAY = 0.3
_API_SERVER_S = 0.05  # may pass for the tokens' cost, since it tokenises them, and if all prompts have one length
_NOISE = 0.25  # of a request's own cost


@dataclass(frozen=True)
class EngineFit:
    """The system that one-server traffic ran on.

    Attributes:
        system: Engines that the run does not tell apart are one in it, with the sum of their limits.
        known: For each setting that is not assumed, whether it was "given" or "inferred".
        rival: The system with the other kind of scheduling, if the run does not rule that out.
    """

    steps: StepFit
    system: System
    known: dict[str, str]
    ran_with: RanWith
    rival: System | None = None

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

    @cached_property
    def occupancy(self) -> "Occupancy":
        return Occupancy(self.steps, self.engine)

    @cached_property
    def limit_waits(self) -> dict[str, Array]:
        """Each request's seconds of waiting at each of `LIMITS`, in the order of `steps.batches.rows`."""
        start, held = self.steps.batches.start, self.occupancy
        demand = {"max_num_seqs": held.running, "kv_cache": held.committed + held.next_prompt}
        free, waits = np.ones(len(held.times) - 1, bool), {}
        for limit, setting in LIMITS.items():
            full = free & (demand[limit] >= _PINNED * getattr(self.engine, setting)) & (setting in self.known)
            so_far = np.r_[0, (np.diff(held.times) * full).cumsum()]
            waits[limit] = np.interp(held.admitted, held.times, so_far) - np.interp(start, held.times, so_far)
            free &= ~full
        return waits

    @cached_property
    def limit(self) -> str | None:
        """The one that requests waited for longest, if that was more than their wait for the next step."""
        batches, step_s = self.steps.batches, self.steps.step_s(self.steps.batches.start)
        waited_s = {
            limit: float(np.maximum(wait_s - 2 * step_s, 0).sum()) for limit, wait_s in self.limit_waits.items()
        }
        limit = max(waited_s, key=waited_s.__getitem__)
        return limit if waited_s[limit] > WORTH_NAMING * (batches.first - batches.start).sum() else None

    def over_time(self, moments: int) -> tuple[pd.DataFrame, str]:
        """What the engine with the most requests held at evenly spaced times, and its name if there are several."""
        batches, held, rows = self.steps.batches, self.occupancy, self.steps.batches.rows
        worker = np.bincount(rows.workers[DECODE_WORKER]).argmax()
        own = rows.workers[DECODE_WORKER] == worker
        times = np.linspace(batches.start[own].min(), batches.done[own].max(), moments)
        at = np.clip(held.times.searchsorted(times, "right") - 1, 0, len(held.running) - 1)
        levels = {
            "running": held.running,
            "waiting": held.count(batches.start, held.admitted),
            "kv_tokens": held.tokens,
        }
        table = pd.DataFrame(
            {"time_s": times - (batches.first - rows.first)[own][0]} | {k: v[at] for k, v in levels.items()}
        )
        return table, rows.names[DECODE_WORKER][worker] if DECODE_WORKER in rows.roles else ""

    def seconds(self) -> dict[str, Array]:
        """Each request's time from reaching the server to its first token, by part. What they leave is unexplained."""
        batches, system, rows = self.steps.batches, self.system, self.steps.batches.rows
        total_s, step_s = batches.first - batches.start, self.steps.step_s(batches.first - 1e-9)
        in_engine_s = _prefill_s(self.steps, self.engine, rows.prefill_terms, batches.first)
        own_s = np.minimum(system.overhead_s + system.overhead_per_token_s * rows.size + in_engine_s, total_s)
        stamped = (rows.prefill_start <= rows.first) & (rows.first - rows.prefill_start <= total_s)
        own_s = np.where(stamped, rows.first - rows.prefill_start, own_s)
        limits = {limit: wait_s * (self.limit is not None) for limit, wait_s in self.limit_waits.items()}
        bounds = {
            "slot_wait": limits["max_num_seqs"],
            "memory_wait": limits["kv_cache"],
            "prefill_wait": np.where(stamped, inf, (1 + _NOISE) * self._behind_prompts_s(in_engine_s)),
            "worker_wait": (1 + self.engine.async_scheduling) * step_s * (batches.at(batches.start)[0] > 0),
            "prefill": _NOISE * own_s,
        }
        parts, left_s = {}, total_s - own_s
        for part, most_s in bounds.items():
            parts[part] = np.minimum(most_s, left_s)
            left_s = left_s - parts[part]
        return parts | {"prefill": parts["prefill"] + own_s}

    def _behind_prompts_s(self, own_s: Array) -> Array:
        """The time of the steps with other prompts in them, from each request's arrival to its first token."""
        batches, prefills = self.steps.batches, self.steps.batches.prefills
        work_s = _prefill_s(self.steps, self.engine, prefills.terms, prefills.end)
        begin = np.maximum(prefills.end - work_s, prefills.begin)
        ahead = prefills.so_far(work_s, batches.first, begin) - prefills.so_far(work_s, batches.start, begin)
        behind_s: Array = np.maximum(ahead - own_s, 0)
        return behind_s


def _prefill_s(steps: StepFit, engine: Engine, terms: Array, end: Array) -> Array:
    """The time of the steps that prefill these prompts, a row of `Prefills.terms` each, and that `end` then."""
    chunks, before = np.ceil(terms[:, 0] / engine.max_num_batched_tokens).clip(1), end - steps.batches.step_s / 4
    free = np.minimum(np.maximum(engine.free_tokens - steps.batches.at(before)[0], 0) * chunks, terms[:, 0])
    return np.asarray(chunks * steps.step_s(before) + terms @ engine.cost[3:] - free * engine.cost.per_prefill_token_s)


class Occupancy:
    """What the engine held between each two `times`, on the clock of `Batches`.

    Attributes:
        admitted: When each request's prefill began, at the latest.
        running: The requests that were admitted and not done. `tokens` are theirs.
        committed: Those tokens, and the memory that the engine keeps free for their outputs.
        next_prompt: The memory that the request which was admitted next needed.
    """

    def __init__(self, steps: StepFit, engine: Engine) -> None:
        batches, prefills, size = steps.batches, steps.batches.prefills, steps.batches.rows.size
        began = np.maximum(prefills.end - _prefill_s(steps, engine, prefills.terms, prefills.end), prefills.begin)
        self.admitted = np.maximum(began[prefills.step_of], batches.start).clip(max=batches.first)
        self.times = np.unique(np.r_[batches.times, batches.start, self.admitted])
        self._middle, order = (self.times[1:] + self.times[:-1]) / 2, self.admitted.argsort(kind="stable")
        decoding, context = batches.at(self._middle)
        self.running = decoding + self.count(self.admitted, batches.first)
        self.tokens = context + self.count(self.admitted, batches.first, size)
        self.committed = self.tokens + self._kept_free(batches, engine.output_reserve)
        needed = size + np.minimum(batches.steps, engine.output_reserve)
        self.next_prompt = np.r_[needed[order], 0][self.admitted[order].searchsorted(self._middle)]

    def _kept_free(self, batches: Batches, reserve: float) -> Array:
        """Return the sum of the running requests' remaining outputs, each up to `reserve` tokens."""
        if not reserve:
            return np.zeros(len(self._middle))
        kept = np.minimum(batches.steps, reserve)
        shrinks_from = np.clip(batches.done - kept * batches.tpot_s, batches.first, batches.done)
        rate = np.divide(1, batches.tpot_s, out=np.zeros(len(kept)), where=batches.tpot_s > 0)
        shrinking = self.count(shrinks_from, batches.done, rate * batches.done)
        shrinking -= self._middle * self.count(shrinks_from, batches.done, rate)
        return self.count(self.admitted, shrinks_from, kept) + shrinking

    def count(self, since: Array, until: Array, amount: Array | None = None) -> Array:
        """How many of these intervals are open between each two `times`, or the sum of their amounts."""
        opened, closed = (np.bincount(self.times.searchsorted(at), amount, len(self.times)) for at in (since, until))
        counts: Array = (opened - closed).cumsum()[:-1]
        return counts


def delays_decoding(steps: StepFit) -> bool:
    """Whether the requests that decode lose a fair share of the time that others' prompt tokens take."""
    terms = steps.batches.prefills.terms
    return bool((terms @ steps.cost[3:]).mean() > _LEAST_DELAY * (terms[:, :2] @ steps.alone_s[1:]).mean())


def prefills_elsewhere(steps: StepFit) -> bool:
    """Whether prompts' tokens take many steps, and yet hardly delay the requests that decode meanwhile.

    A fixed cost is no sign of that: beside a small model's steps, the network and the API server take many.
    """
    terms = steps.batches.prefills.terms
    tokens_s, delays_s = (terms[:, :2] @ steps.alone_s[1:]).mean(), (terms @ steps.cost[3:]).mean()
    return bool(tokens_s > max(2 * steps.batches.step_s, _API_SERVER_S, delays_s / _LEAST_DELAY))


def fit_engine(steps: StepFit, traffic: Traffic, ran_with: RanWith) -> EngineFit:
    """Return the engine with the settings that are given, those that the run shows, and defaults for the others."""
    shown = _shown_by_gaps(steps, ran_with.given)
    known = dict.fromkeys(ran_with.given, "given") | dict.fromkeys(shown, "inferred")
    engine = _assumed(steps, ran_with, shown)
    calibrated = cache(_Judge(traffic).calibrated)
    best, miss = calibrated(engine)
    choices: dict[str, Iterable[Any]] = {name: [value] for name, value in _pinned(steps, engine).items()}
    if engine.chunked_prefill and not engine.prefill_first:
        choices[BUDGET] = [budget * ran_with.engines for budget in _BUDGETS]
    for name, values in choices.items():
        if name not in known and min(miss, calibrated(_synchronous(best))[1]) > _CLEARLY_BETTER:
            tried = [calibrated(replace(best.decode.engine, **{name: value})) for value in values]
            system, its_miss = min(tried, key=lambda each: each[1])
            if its_miss < miss - _CLEARLY_BETTER - min(miss / 3, _CLEARLY_BETTER):
                best, miss, known = system, its_miss, known | {name: "inferred"}
    synchronous, its_miss = calibrated(_synchronous(best))
    if "max_num_seqs" not in known:
        cap = _assumed_cap(best.decode.engine, ran_with.engines, steps.batches.running.max())
        best, synchronous = best.with_decode(max_num_seqs=cap), synchronous.with_decode(max_num_seqs=cap)
    likelier, other = (synchronous, best) if its_miss < miss else (best, synchronous)
    rival = other if max(miss, its_miss) < 1.5 * min(miss, its_miss) else None
    return EngineFit(steps, likelier, known, ran_with, rival)


def assumed_budget(ran_with: RanWith) -> int:
    """Return the summed token budget that is given, or else the default of an engine with the other settings."""
    default = ran_with.accepted_budget(DEFAULT_BUDGET, ran_with.per_engine.get(CAP, 0))
    return ran_with.summed.get(BUDGET, default * ran_with.engines)


def _assumed_cap(engine: Engine, engines: int, most_running: float) -> float:
    """Return the lowest of vLLM's defaults that the run does not exceed. vLLM lowers its default to the budget."""
    most = inf if engine.prefill_first else engine.max_num_batched_tokens
    caps = (min(cap * engines, most) for cap in _DEFAULT_CAPS)
    return next((cap for cap in caps if cap >= most_running), inf)


def _synchronous(system: System) -> Engine:
    """Engines of today fix a step while the one before runs. Older ones do not, and a light run fits both."""
    return replace(system.decode.engine, async_scheduling=False)


def _assumed(steps: StepFit, ran_with: RanWith, shown: Mapping[str, Any]) -> Engine:
    """Return the engine with the default token budget, and no other limit that is not given or `shown`."""
    settings = {BUDGET: assumed_budget(ran_with), **shown, **ran_with.given}
    sglang = settings.pop("scheduler", None) == "sglang"
    prefill_first = sglang and ran_with.engines == 1  # of several engines, the others go on decoding
    return Engine(
        in_engine(steps.cost, prefill_first),
        steps.free_tokens,
        chunked_prefill=ran_with.rules.chunked_prefill,
        prefill_first=prefill_first,
        async_scheduling=True,
        output_reserve=SGLANG_OUTPUT_RESERVE if sglang else 0,
        **settings,
    )


def in_engine(cost: StepCost, prefill_first: bool) -> StepCost:
    """Where a prompt's step decodes nothing, the fit took that step's fixed time for the prompt's."""
    return cost._replace(per_prompt_s=max(cost.per_prompt_s - cost.step_s * prefill_first, 0))


def _shown_by_gaps(steps: StepFit, ran_with: Mapping[str, Any]) -> dict[str, Any]:
    """The longest gaps between tokens are the steps that are full of prompt, or else whole prompts that go first."""
    rows, cost = steps.batches.rows, steps.cost
    gaps_s = rows.longest_gap_s[np.isfinite(rows.longest_gap_s)]
    if (
        len(gaps_s) < MIN_REQUESTS
        or not cost.per_prefill_token_s
        or {"scheduler", "max_num_batched_tokens"} & set(ran_with)
    ):
        return {}
    size = np.linspace(0, 4 * rows.uncached.max(), 257)
    stall_s = np.quantile(gaps_s, 0.9) - steps.batches.step_s + steps.free_tokens * cost.per_prefill_token_s
    tokens = float(np.interp(stall_s, cost.prefill_s(size, size), size))
    if 1.5 * _BUDGETS[-1] < tokens < size[-1]:
        return {"scheduler": "sglang"}
    if tokens < np.quantile(rows.uncached, 0.9) / 1.5:  # so the prompts were cut
        return {"max_num_batched_tokens": min(_BUDGETS, key=lambda budget: abs(math.log(budget / max(tokens, 1))))}
    return {}


def _pinned(steps: StepFit, engine: Engine) -> dict[str, float]:
    """The limit at which the run would be, if the engine stayed at one level whenever requests waited long."""
    batches, held = steps.batches, Occupancy(steps, engine)
    long = held.admitted - batches.start > steps.cost.prefill_s(batches.rows.size, batches.rows.uncached)
    long &= held.admitted - batches.start > 4 * steps.step_s(batches.first)
    stalled_s = np.diff(held.times) * (held.count(batches.start[long], held.admitted[long]) > 0)
    stalled_s *= held.count(held.admitted, batches.first) == 0  # while it prefills, compute is what they wait for
    if long.sum() < 3 or not stalled_s.any():
        return {}
    spread: dict[str, tuple[float, float]] = {}
    for name, level in {"max_num_seqs": held.running, "kv_cache_tokens": held.committed + held.next_prompt / 2}.items():
        low, high, top = np.quantile(level, [0.3, 0.9, 0.98], weights=stalled_s, method="inverted_cdf")
        # Preempted requests pass for held. There are none just after an admission, since they are resumed first.
        after = level[np.minimum(held.times.searchsorted(batches.first[long]), len(level) - 1)]
        after = after[after >= _PINNED**2 * low]
        spread[name] = 1 - low / max(high, 1), top if name == "max_num_seqs" or not len(after) else np.median(after)
    beyond_s = np.diff(batches.times)[batches.running > spread["max_num_seqs"][1] * (1 + _JITTER)].sum()
    if beyond_s > _JITTER * stalled_s.sum():  # no cap is ever exceeded, but for the jitter of a client's timestamps
        del spread["max_num_seqs"]
    name, (varies, value) = min(spread.items(), key=lambda item: item[1][0])
    return {name: round(value)} if varies < 2 * (1 - _PINNED) and value >= 1 else {}


class _Judge:
    """Simulates the run's own traffic on an engine."""

    def __init__(self, traffic: Traffic) -> None:
        self._workload, self._count = traffic.workload(), max(len(traffic.rows.named(DECODE_WORKER)), 1)
        self._workload = replace(self._workload, offloaded=np.zeros(len(self._workload), bool))
        self._rows = np.isfinite(traffic.rows.first)
        self._ttft_s = np.maximum(traffic.first - traffic.start, 1e-6)[self._rows]

    def calibrated(self, engine: Engine) -> tuple[System, float]:
        """What the engine leaves of TTFT is overhead: a constant and a cost a prompt token. Also gives the misfit."""
        system = System(Pool(engine, self._count))
        stamps = simulate(system, self._workload)
        inside_s = np.maximum(stamps.first - stamps.arrived, 1e-6)[self._rows]
        design, left_s = (
            np.column_stack([np.ones(len(inside_s)), self._workload.prompt[self._rows]]),
            self._ttft_s - inside_s,
        )
        weight = scale = np.maximum(inside_s, self._ttft_s) ** -2.0
        for _ in range(6):
            overhead = Regression(design, left_s, weight, np.zeros(2), np.full(2, inf)).solve()
            squares = (left_s - design @ overhead) ** 2 * scale
            weight = scale * 5 / (4 + squares / (2.2 * np.median(squares) + 1e-12))
        # It is a cost that even the quickest requests paid, and no wait.
        overhead *= min(
            1,
            np.quantile(np.maximum(self._ttft_s - engine.cost.step_s, 0) / np.maximum(design @ overhead, 1e-12), 0.02),
        )
        errors = np.quantile(inside_s + design @ overhead, _QUANTILES) / np.quantile(self._ttft_s, _QUANTILES)
        system = replace(system, overhead_s=float(overhead[0]), overhead_per_token_s=float(overhead[1]))
        return system, float(np.abs(np.log(errors)).mean())
