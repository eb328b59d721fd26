"""From the fitted stages of a disaggregated run to the simulator's input.

Every draw resamples the residuals, so none matches the run by construction. A refit also redraws the costs.
"""

from dataclasses import replace
from math import inf
from typing import TypeVar

import numpy as np

from ..core.stats import Array
from ..engine.simulation import simulate
from ..engine.system import Engine, Link, Pool, StepCost, System, Workload
from .calibration import DEFAULT_BUDGET
from .decode import EarlySetup, InPlacePrefill, Memory, Poll, Step
from .draws import Draw, Rng, error_factor, or_seeded, picked
from .fitted import FittedRun, Shows
from .link import LinkQueue, Transfer
from .prefill import Prefill
from .regression import Fit, split
from .run import DECODE_WORKER, PREFILL_WORKER, Run
from .selection import Regime
from .stage import Server, Stage
from .thresholds import CAPACITY_ERROR
from .traffic import Traffic

S = TypeVar("S", bound=Stage)
_NEIGHBOURS = 20  # a request takes the residual of one that is within this many places of it by cost
_COST_ERROR = 0.01  # beyond what resampling shows, as is the next
_OVERLAP_ERROR = 0.04
_SHARING_CHUNKS = 64  # that a typical prompt is cut into, where prompts share a worker
_TICK_S = 1e-5  # stands for a step where the run shows none
_MOST_OVERLAP = 0.5
_WAIT_THAT_SHOWS_OVERLAP = 0.1  # of the prefill interval
_BLOCKS = 16


class StagedDraws:
    """The draws of a run whose prompts were prefilled apart from the decode steps.

    Attributes:
        tuned_on: The requests whose simulated times set a parameter, and so cannot test the model.
    """

    def __init__(self, fit: FittedRun, traffic: Traffic, *, kv_only: bool) -> None:
        self._fit = fit
        self._traffic = traffic
        self._rows = traffic.rows
        self._prefill = None if kv_only else fit.prefill[1][0]
        self._queue = self._prefill and _queue_of(self._prefill)
        self._regimes = [regime for regime in fit.kv_regimes if regime.usual]
        self._memory = self._stage(Memory)
        self._overlap = 0.0
        self._refits: dict[int, _Refits] = {}
        self.known = {}
        if self._memory:
            self.known["max_num_seqs" if self._memory.slots else "kv_cache_tokens"] = "inferred"
        self.known |= dict.fromkeys(fit.ran_with.given, "given")
        self.tuned_on = np.zeros(len(self._rows), bool)
        self.workers = {role: len(self._rows.named(role)) or None for role in (PREFILL_WORKER, DECODE_WORKER)}
        queue = self._queue
        if queue and queue.sharing != "none":
            count = self.workers[PREFILL_WORKER] or queue.servers
            self.workers[PREFILL_WORKER] = None if queue.per == DECODE_WORKER else count
        if self._prefill and queue and (queue.overlapping or queue.sharing == "random order"):
            self._fit_overlap(self._prefill)

    def draw(self, rng: Rng) -> Draw:
        """Return the fit itself, or with `rng` what another run might have given."""
        workload = self._traffic.workload()
        if self._fit.shows is Shows.CLIENT:  # all of a request's time until its first token is then the prefill stage
            workload = replace(workload, offloaded=np.ones(len(workload), bool))
        system, workload = self._with_local_prefill(self._with_prefill(self._with_decode(workload, rng), rng), rng)
        link, copy_factor = self._link(rng)
        return Draw(replace(system, link=link), replace(workload, copy_factor=copy_factor, between_s=self._between_s()))

    def _refitted(self, whole: Fit, sample: Fit, rng: Rng) -> tuple[Server, Array]:
        if id(whole) not in self._refits:
            self._refits[id(whole)] = _Refits(whole, sample, self._rows)
        return self._refits[id(whole)].draw(rng)

    def _stage(self, kind: type[S]) -> S | None:
        stages = (stage for regime in self._regimes for stage in regime.model.stages)
        return next((stage for stage in stages if isinstance(stage, kind)), None)

    def _with_decode(self, workload: Workload, rng: Rng) -> Draw:
        """Return the decode workers, and as many steps for each request as make its decoding last as it did."""
        rows = self._rows
        fit = self._fit.steps
        memory = self._memory
        decode_s = self._traffic.done - self._traffic.first
        step_s = float(np.median(rows.step_s)) or _TICK_S
        engine = Engine(StepCost(step_s))
        steps = decode_s / step_s
        if fit:
            drawn = fit.redrawn(rng) if rng else fit
            budget = inf if self._stage(InPlacePrefill) else DEFAULT_BUDGET
            engine = Engine(drawn.cost, drawn.free_tokens, max_num_batched_tokens=budget)
            removable_s = sum(s for (each, _), s in zip(fit.faults, fit.fault_s, strict=True) if each.removable)
            workload = replace(workload, slowness=picked(1 + removable_s / fit.healthy_s, fit.batches.rows, rows, 1))
            steps = decode_s / picked(fit.healthy_s + removable_s, fit.batches.rows, rows, fit.batches.step_s)
            own = picked(fit.ratio, fit.batches.rows, rows, 1)
            steps = steps / own * or_seeded(rng).permutation(own)
        if memory and memory.slots:
            engine = replace(engine, max_num_seqs=round(memory.capacity))
        elif memory:
            engine = replace(engine, kv_cache_tokens=memory.capacity * error_factor(rng, CAPACITY_ERROR))
        engine = replace(engine, memory="prompt" if memory and not memory.holds_output else "prompt and output")
        pool = Pool(engine, self.workers[DECODE_WORKER] or 1).with_engine(**self._fit.ran_with.summed)
        system = System(pool, local_memory=bool(memory and memory.holds_in_place))
        return Draw(system, replace(workload, steps=np.rint(steps).astype(int)))

    def _with_prefill(self, draw: Draw, rng: Rng) -> Draw:
        if not (self._prefill and self._queue):
            return draw
        server, factor = self._refitted(self._prefill.fit, self._prefill.search.best, rng)
        pool, share = _prefill_pool(replace(self._queue, cost=server.cost), self._rows)
        serial = (1 - self._overlap) * error_factor(rng, _OVERLAP_ERROR * bool(self._overlap))
        workload = replace(draw.workload, prefill_factor=factor * share)
        if self._queue.per != PREFILL_WORKER and (pool.count or 0) > 1:
            chosen = workload.decode_worker if self._queue.per else np.full(len(workload), -1)
            workload = replace(workload, prefill_worker=chosen)
        return Draw(replace(draw.system, prefill=replace(pool, overlap=max(1 - serial, 0))), workload)

    def _with_local_prefill(self, draw: Draw, rng: Rng) -> Draw:
        """Return the draw with its colocated requests. With too few of those to fit, each takes as long as it did."""
        system, workload = draw
        fit = self._fit.local_prefill
        pool = None
        factor = np.ones(len(workload))
        in_steps = workload.offloaded.all() or system.decode.engine.cost.per_prefill_token_s
        if fit and not in_steps:
            server, factor = self._refitted(fit, fit, rng)
            assert isinstance(server, Prefill)
            pool, _ = _prefill_pool(server, self._rows)
        elif not in_steps:
            pool = Pool(Engine(StepCost(per_prompt_s=1)), None)
            factor = self._traffic.first - self._traffic.start
        factor = np.where(workload.offloaded, workload.prefill_factor, factor)
        return Draw(replace(system, local_prefill=pool), replace(workload, prefill_factor=factor))

    def _link(self, rng: Rng) -> tuple[Link, Array]:
        """Return the link, and each transfer's time over its cost there."""
        rows = self._rows
        setup = self._stage(EarlySetup)
        poll = self._stage(Poll)
        link = Link(
            handshake_s=setup.setup_s if setup else 0.0,
            reserves_first=not (self._memory and self._memory.after_copy),
            poll_s=poll.period_s if poll else 0.0,
            waits_for_step=self._stage(Step) is not None,
            waits_for_local_prefill=self._stage(InPlacePrefill) is not None,
        )
        regime = self._fit.copy_regime
        if not regime:
            return link, np.ones(len(rows))
        transfer, factor = self._refitted(regime.fit, regime.search.best, rng)
        assert isinstance(transfer, Transfer)
        queue = self._stage(LinkQueue)
        link = replace(
            link,
            setup_s=transfer.delay_s,
            sharing="fcfs" if queue or transfer.sharing == "random order" else transfer.sharing,
            per=queue.per if queue else transfer.per,  # type: ignore[arg-type]
            slow=_slow(transfer, rows),
            sends_cached=not transfer.uncached,
            block_tokens=transfer.block or 1,
        )
        if transfer.computes:  # the simulator's link is linear, so each request's cost is its factor
            return replace(link, fixed_s=1.0), factor * transfer.costs(rows)
        return replace(link, fixed_s=transfer.cost[0], per_token_s=transfer.cost[1]), factor

    def _between_s(self) -> Array:
        """Return the proxy's time between prefill and the transfer, and the fixed costs of handing a request over."""
        rows = self._rows
        between_s: Array = np.nan_to_num(rows.handed - rows.prefill_done) * (self._prefill is not None)
        for regime in self._regimes:
            if regime.interval.is_wait:
                between_s = between_s + picked(regime.seconds.service_s, regime.interval.rows, rows, 0.0)
        return between_s

    def _fit_overlap(self, prefill: Regime) -> None:
        """Find the overlap at which every other block of the run's requests waits as long as it did."""
        from scipy.optimize import brentq

        waited_s = sum(prefill.seconds.waits.values())
        if np.sum(waited_s) < _WAIT_THAT_SHOWS_OVERLAP * prefill.interval.duration.sum():
            return
        system, workload = self.draw(None)
        workload = replace(workload, clients=0, arrival_s=self._traffic.open_arrival_s)
        tuned_on = np.arange(len(workload)) * _BLOCKS // len(workload) % 2 == 0
        took_s = picked(prefill.interval.duration, prefill.interval.rows, self._rows, np.nan)

        def excess_s(overlap: float) -> float:
            assert system.prefill
            stamps = simulate(replace(system, prefill=replace(system.prefill, overlap=overlap)), workload)
            return float(np.nansum((stamps.prefill_done - stamps.arrived - took_s)[tuned_on]))

        if excess_s(0) > 0 > excess_s(_MOST_OVERLAP):
            self._overlap = brentq(excess_s, 0, _MOST_OVERLAP, xtol=0.005)
            self.tuned_on = tuned_on


def _queue_of(prefill: Regime) -> Prefill:
    """Return the prefill stage. Named workers that hardly ever had two prompts are taken to serve one at a time."""
    server = prefill.model.server
    interval = prefill.interval
    assert isinstance(server, Prefill)
    if server.sharing == "none" and interval.rows.named(PREFILL_WORKER) and interval.met_nobody.mean() > 0.9:
        return replace(server, sharing="fcfs", per=PREFILL_WORKER)
    return server


def _prefill_pool(server: Prefill, rows: Run) -> tuple[Pool, Array]:
    """Return the engines that serve prompts in this discipline, and each prompt's cost over what they charge."""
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
    """Return the slow workers' factors, by the numbers of the prefill and the decode worker."""
    if not link.slow:
        return {}
    anyone = [None] * len(rows)
    sources = anyone if link.slow.role == DECODE_WORKER else rows.numbers(PREFILL_WORKER).tolist()
    targets = anyone if link.slow.role == PREFILL_WORKER else rows.numbers(DECODE_WORKER).tolist()
    transfers = zip(sources, targets, link.slow.of(rows).tolist(), strict=True)
    return {(source, target): factor for source, target, factor in transfers if factor != 1}


class _Refits:
    """A stage's server for each draw, and for each of `rows` its service time over that cost.

    The residuals are those of the `whole` fit, and the `sample` gives the cost's error.
    """

    def __init__(self, whole: Fit, sample: Fit, rows: Run) -> None:
        self._server = server = whole.model.server
        self._sample = sample
        costs = np.maximum(server.costs(whole.interval.rows), server.delay_s / 10 + 1e-12)
        ratio = np.maximum(split(whole).service_s - server.delay_s, 0) / costs
        typical = whole.observed & ~whole.late & ~whole.early
        resampled = np.flatnonzero(typical if typical.any() else whole.interval.scored)
        order = resampled[costs[resampled].argsort()]
        self._by_cost = ratio[order]
        self._within = min(_NEIGHBOURS, len(order) // 2)
        self._near = costs[order].searchsorted(server.costs(rows)).clip(self._within, len(order) - 1 - self._within)

    def draw(self, rng: Rng) -> tuple[Server, Array]:
        drawn = self._near + or_seeded(rng).integers(-self._within, self._within + 1, len(self._near))
        factor = self._by_cost.take(drawn, mode="clip")
        sample = self._sample
        cost = sample.regression.redrawn(rng) if rng and sample.observed.any() else self._server.cost
        return replace(self._server, cost=tuple(cost)), factor * error_factor(rng, _COST_ERROR)
