"""From a fit to the simulator's input. Without a random generator that is the fit itself, with each request's own
residuals. With one it is a refit, with resampled residuals.
"""

from dataclasses import replace
from math import inf
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from ..core.stats import Array
from ..core.table import block_size
from ..engine.simulation import simulate
from ..engine.system import Engine, Link, Pool, StepCost, System, Workload
from .attribution import Pipeline
from .colocated import DEFAULT_BUDGET, EngineFit, in_engine
from .decode import EarlySetup, InPlacePrefill, Memory, Poll, Step
from .link import LinkQueue, Transfer
from .prefill import Prefill
from .regression import Fit, split
from .run import DECODE_WORKER, PREFILL_WORKER, Run
from .selection import Regime
from .settings import SETTINGS, RanWith
from .stage import Server, Stage
from .traffic import Traffic

S = TypeVar("S", bound=Stage)
Rng = np.random.Generator | None
_NEIGHBOURS = 20  # a request takes the residual of one that is within this many places of it by cost
_COST_ERROR, _CAPACITY_ERROR, _OVERLAP_ERROR = 0.01, 0.02, 0.04  # beyond what resampling shows
_SHARING_CHUNKS = 64  # that a typical prompt is cut into, where prompts share a worker
_TICK_S = 1e-5  # stands for a step where the run shows none
_MOST_OVERLAP, _WAIT_THAT_SHOWS_OVERLAP, _BLOCKS = 0.5, 0.1, 16


class Draw(NamedTuple):
    system: System
    workload: Workload


class ColocatedDraws:
    """Of a run whose requests were each served by one engine."""

    def __init__(self, fit: EngineFit, traffic: Traffic, requests: pd.DataFrame) -> None:
        self._fit, self._traffic, self.known = fit, traffic, fit.known
        self.workers = {PREFILL_WORKER: None, DECODE_WORKER: (fit.system.decode.count or 1) * fit.ran_with.replicas}
        self.tuned_on = np.zeros(len(traffic.rows), bool)

        self._blocks = _blocks(requests.take(traffic.rows.position))

    def draw(self, rng: Rng) -> Draw:
        fit, workload = self._fit, replace(self._traffic.workload(), **self._blocks)
        ratio = _picked(fit.steps.noise, fit.steps.batches.rows, self._traffic.rows, 1.0)
        ratio = np.minimum(ratio, 1) if fit.limit == "kv_cache" else ratio  # the simulation has its own preemptions
        workload = replace(
            workload, offloaded=np.zeros(len(workload), bool), steps=np.rint(workload.steps * ratio).astype(int)
        )
        if rng is None:
            return Draw(_as_replicas(fit.system, fit.ran_with), workload)
        steps = fit.steps.redrawn(rng)
        capacity = fit.engine.kv_cache_tokens * _error(
            rng, _CAPACITY_ERROR * (fit.known.get("kv_cache_tokens") != "given")
        )
        system = (fit.rival if fit.rival and rng.random() < 1 / 3 else fit.system).with_decode(
            cost=in_engine(steps.cost, fit.engine.prefill_first),
            free_tokens=steps.free_tokens,
            kv_cache_tokens=capacity,
        )
        return Draw(_as_replicas(system, fit.ran_with), workload)


def _as_replicas(system: System, ran_with: RanWith) -> System:
    """Return the separate servers that a fit took for one engine.

    Each has its share of the limits and of the load, so a unit of its own load costs that many times as much. The fit
    counted the rest of a request's own prefill as overhead.
    """
    replicas = ran_with.replicas
    if replicas == 1:
        return system
    engine = system.decode.engine
    pooled = engine.cost
    prefill_first = ran_with.scheduler == "sglang" and ran_with.ranks == 1
    cost = StepCost(pooled.step_s, *(each * replicas for each in pooled[1:]))
    cost = in_engine(cost, prefill_first)
    limits = {name: np.rint(getattr(engine, name) / replicas).item() for name in SETTINGS}
    added_s = cost.per_prompt_s - pooled.per_prompt_s
    added_per_token_s = cost.per_prefill_token_s - pooled.per_prefill_token_s
    return replace(
        system,
        decode=Pool(replace(engine, cost=cost, prefill_first=prefill_first, **limits), replicas),
        overhead_s=max(system.overhead_s - added_s, 0),
        overhead_per_token_s=max(system.overhead_per_token_s - added_per_token_s, 0),
    )


class StagedDraws:
    """Of a run whose prompts were prefilled apart from the decode steps.

    Attributes:
        tuned_on: The requests whose simulated times set a parameter, and so cannot test the model.
    """

    def __init__(self, pipeline: Pipeline, traffic: Traffic, *, kv_only: bool) -> None:
        self._pipeline, self._traffic, self._rows = pipeline, traffic, traffic.rows
        self._prefill = None if kv_only else pipeline.prefill[1][0]
        self._copy = None if pipeline.client_only else pipeline.copy_regime
        self._regimes = [] if pipeline.client_only else [regime for regime in pipeline.kv_regimes if regime.usual]
        self._memory, self._overlap = self._stage(Memory), 0.0
        self.known = {"max_num_seqs" if self._memory.slots else "kv_cache_tokens": "inferred"} if self._memory else {}
        self.known |= dict.fromkeys(pipeline.ran_with.given, "given")
        self.tuned_on = np.zeros(len(self._rows), bool)
        self._queue = self._prefill and _queue_of(self._prefill)
        named = {role: len(self._rows.named(role)) or None for role in (PREFILL_WORKER, DECODE_WORKER)}
        queue = self._queue
        if queue and queue.sharing != "none":
            named[PREFILL_WORKER] = None if queue.per == DECODE_WORKER else named[PREFILL_WORKER] or queue.servers
        self.workers = named
        if self._prefill and queue and (queue.overlapping or queue.sharing == "random order"):
            self._fit_overlap(self._prefill)

    def draw(self, rng: Rng) -> Draw:
        rows, workload = self._rows, self._traffic.workload()
        decode, steps = self._decode(rng)
        system = System(decode, local_memory=bool(self._memory and self._memory.holds_in_place))
        changes: dict[str, Any] = {"steps": steps, "prefill_factor": np.ones(len(rows))}
        if self._pipeline.client_only:
            changes["offloaded"] = np.ones(len(rows), bool)
        if self._prefill and self._queue:
            server, changes["prefill_factor"] = _refitted(self._prefill.fit, self._prefill.search.best, rows, rng)
            pool, copy_share = _prefill_pool(replace(self._queue, cost=server.cost), rows)
            changes["prefill_factor"] *= copy_share
            system = replace(
                system,
                prefill=replace(
                    pool, overlap=max(1 - (1 - self._overlap) * _error(rng, _OVERLAP_ERROR * bool(self._overlap)), 0)
                ),
            )
            if self._queue.per != PREFILL_WORKER and (pool.count or 0) > 1:
                changes["prefill_worker"] = workload.decode_worker if self._queue.per else np.full(len(rows), -1)
        if not (self._pipeline.client_only or rows.offloaded.all() or decode.engine.cost.per_prefill_token_s):
            pool, factor = self._local_prefill(rng)
            system = replace(system, local_prefill=pool)
            changes["prefill_factor"] = np.where(rows.offloaded, changes["prefill_factor"], factor)
        elif not self._pipeline.client_only:
            changes["prefill_factor"] = np.where(rows.offloaded, changes["prefill_factor"], 1)
        link, changes["copy_factor"] = self._link(rng)
        changes["between_s"] = self._between_s()
        return Draw(replace(system, link=link), replace(workload, **changes))

    def _stage(self, kind: type[S]) -> S | None:
        stages = (stage for regime in self._regimes for stage in regime.model.stages)
        return next((stage for stage in stages if isinstance(stage, kind)), None)

    def _decode(self, rng: Rng) -> tuple[Pool, Array]:
        """The decode workers, and as many steps for each request as make its decoding last as long as it did."""
        rows, fit, memory = self._rows, self._pipeline.steps, self._memory
        step_s, decode_s = float(np.median(rows.step_s)) or _TICK_S, self._traffic.done - self._traffic.first
        engine, steps = Engine(StepCost(step_s)), decode_s / step_s
        if fit:
            drawn = fit.redrawn(rng) if rng else fit
            stalls = self._stage(InPlacePrefill) is not None
            engine = Engine(drawn.cost, drawn.free_tokens, max_num_batched_tokens=inf if stalls else DEFAULT_BUDGET)
            steps = decode_s / _picked(fit.predicted_s, fit.batches.rows, rows, fit.batches.step_s)
        if memory and memory.slots:
            engine = replace(engine, max_num_seqs=round(memory.capacity))
        elif memory:
            engine = replace(engine, kv_cache_tokens=memory.capacity * _error(rng, _CAPACITY_ERROR))
        engine = replace(engine, memory="prompt" if memory and not memory.holds_output else "prompt and output")
        given: dict[str, Any] = self._pipeline.ran_with.summed
        engine = replace(engine, **given)
        return Pool(engine, self.workers[DECODE_WORKER] or 1), np.rint(steps).astype(int)

    def _local_prefill(self, rng: Rng) -> tuple[Pool, Array]:
        """With too few such requests to fit, each takes as long as it did."""
        if not (fit := self._pipeline.local_prefill):
            return Pool(Engine(StepCost(per_prompt_s=1)), None), self._traffic.first - self._traffic.start
        server, factor = _refitted(fit, fit, self._rows, rng)
        assert isinstance(server, Prefill)
        return _prefill_pool(server, self._rows)[0], factor

    def _link(self, rng: Rng) -> tuple[Link, Array]:
        rows, setup, queue = self._rows, self._stage(EarlySetup), self._stage(LinkQueue)
        fields: dict[str, Any] = {
            "handshake_s": setup.setup_s if setup else 0.0,
            "reserves_first": not (self._memory and self._memory.after_copy),
            "poll_s": poll.period_s if (poll := self._stage(Poll)) else 0.0,
            "waits_for_step": self._stage(Step) is not None,
            "waits_for_local_prefill": self._stage(InPlacePrefill) is not None,
        }
        if not self._copy:
            return Link(**fields), np.ones(len(rows))
        link, factor = _refitted(self._copy.fit, self._copy.search.best, rows, rng)
        assert isinstance(link, Transfer)
        sharing = "fcfs" if queue or link.sharing == "random order" else link.sharing
        fields |= {"sharing": sharing, "per": queue.per if queue else link.per, "slow": _slow(link, rows)}
        fields |= {"sends_cached": not link.uncached, "block_tokens": link.block or 1}
        if link.computes:  # the simulator's link is linear, so each request's cost is its factor
            return Link(link.delay_s, 1.0, **fields), factor * link.costs(rows)
        return Link(link.delay_s, link.cost[0], link.cost[1], **fields), factor

    def _between_s(self) -> Array:
        """The proxy's time between prefill and the transfer, and the fixed costs of handing a request over."""
        rows = self._rows
        between_s: Array = np.nan_to_num(rows.handed - rows.prefill_done) * (self._prefill is not None)
        for regime in self._regimes:
            if regime.interval.is_wait:
                between_s = between_s + _picked(regime.seconds.service_s, regime.interval.rows, rows, 0.0)
        return between_s

    def _fit_overlap(self, prefill: Regime) -> None:
        """The overlap at which every other block of the run's requests waits as long as it did."""
        from scipy.optimize import brentq

        waited_s = sum(prefill.seconds.waits.values())
        if np.sum(waited_s) < _WAIT_THAT_SHOWS_OVERLAP * prefill.interval.duration.sum():
            return
        traffic, (system, workload) = self._traffic, self.draw(None)
        workload = replace(workload, clients=0, arrival_s=traffic.open_arrival_s)
        tuned_on = np.arange(len(workload)) * _BLOCKS // len(workload) % 2 == 0
        took_s = _picked(prefill.interval.duration, prefill.interval.rows, self._rows, np.nan)

        def excess_s(overlap: float) -> float:
            assert system.prefill
            stamps = simulate(replace(system, prefill=replace(system.prefill, overlap=overlap)), workload)
            return float(np.nansum((stamps.prefill_done - stamps.arrived - took_s)[tuned_on]))

        if excess_s(0) > 0 > excess_s(_MOST_OVERLAP):
            self._overlap, self.tuned_on = brentq(excess_s, 0, _MOST_OVERLAP, xtol=0.005), tuned_on


def _blocks(requests: pd.DataFrame) -> dict[str, Any]:
    """The full blocks of each prompt, if the run has hashes and used its prefix cache."""
    hashed = "hash_ids" in requests and requests["hash_ids"].map(np.ndim).all() and requests["cache_hit"].any()
    if not hashed or not (size := block_size(requests)):
        return {}
    counts = requests["input_length"].fillna(0) // size
    full = [tuple(hashes[: int(count)]) for hashes, count in zip(requests["hash_ids"], counts, strict=True)]
    return {"blocks": np.fromiter(full, object), "block_tokens": size}


def _queue_of(prefill: Regime) -> Prefill:
    """Named workers that hardly ever had two prompts are taken to serve one at a time."""
    server, interval = prefill.model.server, prefill.interval
    assert isinstance(server, Prefill)
    if server.sharing == "none" and interval.rows.named(PREFILL_WORKER) and interval.met_nobody.mean() > 0.9:
        return replace(server, sharing="fcfs", per=PREFILL_WORKER)
    return server


def _prefill_pool(server: Prefill, rows: Run) -> tuple[Pool, Array]:
    """Each discipline is a setting of the step loop. Also gives each prompt's cost over what the engine charges."""
    fixed_s, per_token_s, per_pair_s = server.cost[:3]
    cost = StepCost(per_prefill_token_s=per_token_s, per_prefill_pair_s=per_pair_s, per_prompt_s=max(fixed_s, 1e-9))
    engine = Engine(cost, max_num_seqs=1)
    if server.batch_tokens:
        per_batch = cost._replace(step_s=fixed_s, per_prompt_s=0)
        engine = Engine(per_batch, max_num_batched_tokens=server.batch_tokens, chunked_prefill=False)
    elif server.sharing == "processor sharing":
        engine = Engine(cost, long_prefill_token_threshold=np.median(rows.uncached) // _SHARING_CHUNKS + 1)
    count = max(len(rows.named(server.per)), 1) if server.per else server.servers
    pool = Pool(engine, None if server.sharing == "none" else count, load="seconds")
    return pool, np.maximum(server.costs(rows), 1e-9) / cost.prefill_s(rows.size, rows.uncached)


def _slow(link: Transfer, rows: Run) -> dict[tuple[int | None, int | None], float]:
    """The slow workers' factors, by the numbers of the prefill and the decode worker."""
    if not link.slow:
        return {}
    factors, role = link.slow.of(rows), link.slow.role
    sources = [None] * len(rows) if role == DECODE_WORKER else rows.numbers(PREFILL_WORKER).tolist()
    targets = [None] * len(rows) if role == PREFILL_WORKER else rows.numbers(DECODE_WORKER).tolist()
    return {
        pair: factor
        for pair, factor in zip(zip(sources, targets, strict=True), factors.tolist(), strict=True)
        if factor != 1
    }


def _refitted(whole: Fit, sample: Fit, rows: Run, rng: Rng) -> tuple[Server, Array]:
    """A server, and for each of `rows` its service time over that server's cost. The `sample` gives a cost's error."""
    server, theirs = whole.model.server, whole.interval.rows
    costs = np.maximum(server.costs(theirs), server.delay_s / 10 + 1e-12)
    ratio = np.maximum(split(whole).service_s - server.delay_s, 0) / costs
    typical = np.flatnonzero(whole.observed & ~whole.late & ~whole.early)
    if rng is None or not len(typical):
        return server, _picked(ratio, theirs, rows, 1.0)
    order, within = typical[costs[typical].argsort()], min(_NEIGHBOURS, len(typical) // 2)
    near = np.clip(costs[order].searchsorted(server.costs(rows)), within, len(order) - 1 - within)
    drawn = order[np.clip(near + rng.integers(-within, within + 1, len(rows)), 0, len(order) - 1)]
    cost = sample.regression.redrawn(rng) if sample.observed.any() else server.cost
    return replace(server, cost=tuple(cost)), ratio[drawn] * _error(rng, _COST_ERROR)


def _picked(values: Array, of: Run, rows: Run, missing: float) -> Array:
    """The values `of` some requests, for these `rows`."""
    picked: Array = np.r_[values, missing][pd.Index(of.position).get_indexer(pd.Index(rows.position))]
    return picked


def _error(rng: Rng, spread: float) -> float:
    return rng.lognormal(0, spread) if rng else 1.0
