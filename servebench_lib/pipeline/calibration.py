"""Find an engine's settings, and what lies outside it, by simulating the run (the method of simulated moments).

Each candidate is kept only if it reproduces the quantiles of TTFT clearly better.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np

from ..core.stats import Array, Estimate, rank_correlation
from ..engine.simulation import simulate
from ..engine.system import PREFILL, Engine, Pool, StepCost, System
from ..readers.limits import BUDGET, CAP, KV_CACHE
from .colocated import EngineFit, with_faults, workload_on
from .costs import Regression
from .occupancy import PINNED, Occupancy, prefill_s
from .run import DECODE_WORKER
from .session_cache import CacheFit
from .settings import LOWER_BOUND, SETTINGS, RanWith
from .steps import INDEPENDENT, StepFit, solve
from .thresholds import CAPACITY_ERROR, CLEARLY_MORE, MIN_REQUESTS
from .traffic import Traffic
from .ttft_patterns import late_workers, overtaken_s, serial_cost

DEFAULT_BUDGET = 2048  # vLLM's, as are the caps
_DEFAULT_CAPS = (256, 1024, inf)
_LARGE_GPU_BUDGET = 8192  # its default from 70 GiB on
_MISS_PER_LOG_ODDS = 0.01
_RULED_OUT = 6  # in log odds
_BUDGETS = (64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
SGLANG_OUTPUT_RESERVE = 4096  # SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION
_CLEARLY_BETTER = 0.03  # in the mean log error of the quantiles of TTFT, beyond a third of that error up to as much
_EXPLAINED = 0.1  # in that error
_SAME_ORDER = 0.7  # a rank correlation, which explains half of the variance
_QUANTILES = np.linspace(0.025, 0.975, 20)
_OVERHEAD_SPREADS: list[float] = np.linspace(0, 1, 11).tolist()
_WIDEST_OWN_WORK = 0.5  # a time with a wider spread may as well be a wait in a queue that the file does not show
_QUICKEST = 0.02  # of the requests
_LUCKS = 15  # evenly spaced quantiles, which stand for a normal distribution
_LEAST_DELAY = 0.3  # of the time that a prompt's tokens take, which the decoding requests lose on one engine
_API_SERVER_S = 0.05  # may pass for the tokens' cost, since it tokenises them, and if all prompts have one length
_SLACK = 1.25  # by which a budget may make a lone prompt slower than the run shows it to be


class _Trial(NamedTuple):
    """A system with its overhead fitted, and the mean log error of the quantiles of TTFT that it gives.

    Attributes:
        inside_s: Each request's simulated TTFT without that overhead.
        overhead_spread: The log-normal spread of the overhead from request to request.
    """

    system: System
    miss: float
    inside_s: Array
    overhead_spread: float = 0.0

    def beats(self, other: "_Trial") -> bool:
        return self.miss < other.miss - _CLEARLY_BETTER - min(other.miss / 3, _CLEARLY_BETTER)


def prompt_times_s(steps: StepFit) -> tuple[float, float]:
    """Return what the mean prompt's tokens add to its own TTFT, and what the prompt adds to the steps of others."""
    prefills = steps.batches.prefills
    terms = np.column_stack([prefills.terms, prefills.chunks(steps.problem.token_budget)]).mean(axis=0)
    return float(terms[:2] @ steps.alone_s[1:]), float(terms @ steps.cost[PREFILL])


def delays_decoding(steps: StepFit) -> bool:
    """Return whether the requests that decode lose a fair share of the time that others' prompt tokens take."""
    tokens_s, delay_s = prompt_times_s(steps)
    return delay_s > _LEAST_DELAY * tokens_s


def is_one_engine(fit: EngineFit) -> bool:
    """Return False if prompts' tokens take many steps and yet hardly delay decoding, and nothing else explains that.

    A fixed cost is no sign of remote prefill: beside a small model's steps, the network and the API server take many.
    """
    steps = fit.steps
    timed_by_engine = np.isfinite(steps.batches.rows.prefill_start).mean() > 0.5
    if fit.ran_with.given or fit.limit or timed_by_engine or delays_decoding(steps):
        return True
    tokens_s, _ = prompt_times_s(steps)
    if tokens_s <= max(2 * steps.batches.step_s, _API_SERVER_S):
        return True
    # A slow front end makes prompts take long too, but on one engine they still account for most changes in TPOT.
    return solve(steps.problem._replace(with_prefill=False)).scatter > 3 * steps.scatter


def assumed_budget(ran_with: RanWith) -> int:
    """Return the summed token budget that is given, or else the default of an engine with the other settings."""
    default = ran_with.accepted_budget(DEFAULT_BUDGET, ran_with.per_engine.get(CAP, 0))
    return ran_with.summed.get(BUDGET, default * ran_with.engines)


def in_engine(cost: StepCost, prefill_first: bool) -> StepCost:
    """Return the costs to simulate. Where a prompt's step decodes nothing, the fit took its time for a prompt's."""
    if not prefill_first:
        return cost
    fixed_s = cost.per_prompt_s + cost.per_prefill_step_s
    kept = max(1 - cost.step_s / (fixed_s or inf), 0)
    return cost._replace(per_prompt_s=cost.per_prompt_s * kept, per_prefill_step_s=cost.per_prefill_step_s * kept)


def fit_engine(steps: StepFit, traffic: Traffic, ran_with: RanWith, cache: CacheFit | None = None) -> EngineFit:
    """Return the engine with the settings that are given, those that the run shows, and defaults for the others.

    A given setting that the run contradicts is not used, and is listed among the `conflicts`.
    """
    fit = _search(steps, traffic, ran_with, cache)
    exceeded = _exceeded(fit)
    pinned = fit.occupancy.pinned() if ran_with.per_engine and not fit.limit else {}
    below = [name for name, level in pinned.items() if level < PINNED**2 * ran_with.summed.get(name, 0)]
    if not (exceeded or below):
        return fit
    kept = {name: value for name, value in ran_with.per_engine.items() if name not in (*exceeded, *below)}
    free = _search(steps, traffic, replace(ran_with, per_engine=kept), cache)
    seen = exceeded | {name: getattr(free.engine, name) for name in (*exceeded, *below) if name in free.known}
    conflicts = {
        name: {"given": ran_with.per_engine[name], "seen": round(level / ran_with.engines)}
        for name, level in seen.items()
    }
    return replace(free, conflicts=conflicts) if conflicts else fit


def _exceeded(fit: EngineFit) -> dict[str, float]:
    """Return the run's usual peak for each given limit that it went far beyond."""
    batches = fit.steps.batches
    decoding, context = batches.at(batches.first)
    held = {CAP: np.quantile(decoding, 0.9)}
    if (batches.rows.uncached == batches.rows.size).all():  # otherwise a shared prefix may be held only once
        held[KV_CACHE] = np.quantile(context, 0.9)
    return {name: held[name] for name in held if held[name] > CLEARLY_MORE * fit.ran_with.summed.get(name, inf)}


def _search(steps: StepFit, traffic: Traffic, ran_with: RanWith, cache: CacheFit | None) -> EngineFit:
    shown = _shown_by_gaps(steps, ran_with)
    if cache and not cache.only_lower_bound and KV_CACHE not in ran_with.given:
        shown[KV_CACHE] = cache.tokens.value
    known = dict.fromkeys(ran_with.given, "given") | dict.fromkeys(shown, "inferred")
    if BUDGET in shown:
        steps = solve(steps.problem._replace(token_budget=shown[BUDGET]))
    judge = _Judge(steps, traffic, cache.distances.shared if cache else None)
    if cache and cache.vague and KV_CACHE in shown:
        shown[KV_CACHE] = judge.likeliest_size(_assumed(steps, ran_with, shown), cache.tokens)
    other_budget = None
    if BUDGET not in known:
        judge, other_budget = _likelier_default(judge, ran_with, shown)
        steps = judge.steps
    best = judge.trial(_assumed(steps, ran_with, shown))
    for name, alternatives in _ALTERNATIVES.items():
        if min(best.miss, judge.trial(_synchronous(best.system)).miss) <= _CLEARLY_BETTER:
            break
        tried = [] if name in known else [judge.trial(each) for each in alternatives(best.system, steps, ran_with)]
        challenger = min(tried, key=lambda trial: trial.miss, default=best)
        # A small budget has no sign of its own, and can give any hidden delay its quantiles.
        if challenger.beats(best) and (name != BUDGET or judge.delays_the_same(challenger)):
            best = challenger
            if name in SETTINGS:
                known[name] = "inferred"
            if name == "front_end" and BUDGET not in (*ran_with.given, *shown):
                known.pop(BUDGET, None)

    trials = _both_schedulings(judge, best)
    likelier, other = (trial.system for trial in trials)
    unseen = {}
    if CAP not in known:
        unseen[CAP] = _assumed_cap(likelier.decode.engine, ran_with.engines, steps.batches.running.max())
    if cache and KV_CACHE not in known:
        unseen[KV_CACHE] = cache.tokens.low
        known[KV_CACHE] = LOWER_BOUND
    rival = other.with_decode(**unseen) if trials[1].miss < 1.5 * trials[0].miss else None
    other_budget = None if BUDGET in known else other_budget
    system = likelier.with_decode(**unseen)
    return EngineFit(steps, system, known, ran_with, rival, other_budget, trials[0].overhead_spread)


def _both_schedulings(judge: "_Judge", asynchronous: _Trial) -> list[_Trial]:
    """Return the trial with either kind of scheduling and an overhead that varies, the likelier first."""
    synchronous = judge.trial(_synchronous(asynchronous.system))
    trials = [judge.with_spread(asynchronous), judge.with_spread(synchronous)]
    lead = trials[0].miss - trials[1].miss
    if abs(lead) < _MISS_PER_LOG_ODDS:  # a spread can stand in for either, so the fits without one decide
        lead = asynchronous.miss - synchronous.miss
    # A closed loop's requests come just as a step ends, and miss the next under either scheduling. That is a tie.
    return trials[::-1] if lead > -_CLEARLY_BETTER * bool(judge.traffic.clients) else trials


def _likelier_default(small: "_Judge", ran_with: RanWith, shown: dict[str, Any]) -> tuple["_Judge", float | None]:
    """Return the fit with the default token budget that suits the run better, and the other unless it is ruled out."""
    problem = small.steps.problem
    budget = _LARGE_GPU_BUDGET * ran_with.engines
    if budget <= problem.token_budget or problem.batches.prefills.terms[:, 0].max() <= problem.token_budget:
        return small, max(budget, problem.token_budget)
    large = _Judge(solve(problem._replace(token_budget=budget)), small.traffic, small.shared_tokens)
    small_miss, large_miss = (each.trial(_assumed(each.steps, ran_with, shown)).miss for each in (small, large))
    log_odds = INDEPENDENT * math.log(small.steps.scatter / large.steps.scatter)
    log_odds += (small_miss - large_miss) / _MISS_PER_LOG_ODDS
    likelier, other = (large, small) if log_odds > 1 else (small, large)
    return likelier, other.steps.problem.token_budget if abs(log_odds) < _RULED_OUT else None


def _at_limit(name: str, system: System, steps: StepFit, _: RanWith) -> Iterator[System]:
    """Yield the system with this limit, if the run stays pinned at it while requests wait."""
    pinned = Occupancy(steps, system.decode.engine).pinned()
    level = pinned.get(name)
    # Requests of one length fill either limit alike. A sequence limit is set by hand, so it is a round number.
    if level and not (name == CAP and KV_CACHE in pinned and level > 2 and level % 4 and level % 10):
        yield system.with_decode(**{name: level})


def _cached_first(system: System, steps: StepFit, _: RanWith) -> Iterator[System]:
    """Yield the system that serves the longest cached prefix first, if requests overtake each other."""
    batches = steps.batches
    if (batches.rows.uncached < batches.rows.size).any() and overtaken_s(batches, _own_s(system, steps)).any():
        yield system.with_decode(cached_first=True)


def _other_budgets(system: System, steps: StepFit, ran_with: RanWith) -> Iterator[System]:
    """Yield the system with each token budget that the batches, the gaps and the prompts' own times allow."""
    engine = system.decode.engine
    if engine.prefill_first or not engine.chunked_prefill:
        return
    least = max(_longest_chunk(steps) / 2, steps.batches.running.max())
    tokens = steps.batches.prefills.terms[:, 0].mean()
    tokens_s, _ = prompt_times_s(steps)
    for budget in (each * ran_with.engines for each in _BUDGETS):
        takes_s = (tokens / budget - 1) * engine.cost.step_s + tokens * engine.cost.per_prefill_token_s
        if budget >= least and (takes_s <= _SLACK * tokens_s or budget >= steps.problem.token_budget):
            yield with_budget(system, steps, budget)


def _behind_front_end(system: System, steps: StepFit, _: RanWith) -> Iterator[System]:
    """Yield the system behind one process, in place of a small budget, if requests seem to have queued for one."""
    batches = steps.batches
    system = with_budget(system, steps, max(system.decode.engine.max_num_batched_tokens, steps.problem.token_budget))
    left = batches.rows.first - _own_s(system, steps) - batches.step_s
    cost = serial_cost(batches.start - batches.offsets, left, batches.rows.size)
    if cost is not None and np.isnan(batches.rows.prefill_start).all():
        yield replace(system.with_overhead([*cost, 0]), front_end_queues=True)


_ALTERNATIVES: dict[str, Callable[[System, StepFit, RanWith], Iterator[System]]] = {
    CAP: partial(_at_limit, CAP),
    KV_CACHE: partial(_at_limit, KV_CACHE),
    "cached_first": _cached_first,
    BUDGET: _other_budgets,
    "front_end": _behind_front_end,
}


def _own_s(system: System, steps: StepFit) -> Array:
    return prefill_s(steps, system.decode.engine, steps.batches.rows.prefill_terms, steps.batches.first)


def with_budget(system: System, steps: StepFit, budget: float) -> System:
    """Return the system with this token budget. What was fitted to prompts' steps is spread over the new ones."""
    chunks = steps.batches.prefills.chunks
    cost = in_engine(steps.cost, system.decode.engine.prefill_first)
    per_step_s = cost.per_prefill_step_s * chunks(steps.problem.token_budget).sum() / chunks(budget).sum()
    return system.with_decode(max_num_batched_tokens=budget, cost=cost._replace(per_prefill_step_s=per_step_s))


def _assumed_cap(engine: Engine, engines: int, most_running: float) -> float:
    """Return the lowest of vLLM's defaults that the run does not exceed. vLLM lowers its default to the budget."""
    most = inf if engine.prefill_first else engine.max_num_batched_tokens
    caps = (min(cap * engines, most) for cap in _DEFAULT_CAPS)
    return next((cap for cap in caps if cap >= most_running), inf)


def _synchronous(system: System) -> System:
    """Return the system as an older engine, which does not fix a step while the one before runs."""
    return system.with_decode(async_scheduling=False)


def _assumed(steps: StepFit, ran_with: RanWith, shown: dict[str, Any]) -> System:
    """Return the system with the token budget of the fit, and no other limit that is not given or `shown`."""
    settings = {BUDGET: steps.problem.token_budget, **shown, **ran_with.given}
    sglang = settings.pop("scheduler", None) == "sglang"
    prefill_first = sglang and ran_with.engines == 1  # of several engines, the others go on decoding
    engine = Engine(
        in_engine(steps.cost, prefill_first),
        steps.free_tokens,
        chunked_prefill=ran_with.rules.chunked_prefill,
        prefill_first=prefill_first,
        async_scheduling=True,
        output_reserve=SGLANG_OUTPUT_RESERVE if sglang else 0,
        **settings,
    )
    rows = steps.batches.rows
    pool = Pool(engine, max(len(rows.named(DECODE_WORKER)), 1), ready_s=late_workers(rows))
    return with_faults(System(pool), steps)


def _longest_chunk(steps: StepFit) -> float:
    """Return the prompt tokens in the steps that make the longest gaps between tokens, or 0 if the run does not say."""
    rows = steps.batches.rows
    cost = steps.cost
    gaps_s = rows.longest_gap_s[np.isfinite(rows.longest_gap_s)]
    if len(gaps_s) < MIN_REQUESTS or not cost.per_prefill_token_s or steps.problem.patterns:
        return 0.0
    size = np.linspace(0, 4 * rows.uncached.max(), 257)
    stall_s = np.quantile(gaps_s, 0.9) - steps.batches.step_s + steps.free_tokens * cost.per_prefill_token_s
    tokens = np.interp(stall_s, cost.prefill_s(size, size) + cost.per_prefill_step_s, size, left=1, right=0)
    return float(tokens)


def _shown_by_gaps(steps: StepFit, ran_with: RanWith) -> dict[str, Any]:
    """Return the token budget if the longest gaps are steps that are full of prompt, or SGLang if they are prompts."""
    tokens = _longest_chunk(steps)
    if not tokens or {"scheduler", BUDGET} & set(ran_with.given):
        return {}
    if tokens > 1.5 * _BUDGETS[-1]:
        return {"scheduler": "sglang"}
    if tokens < np.quantile(steps.batches.rows.uncached, 0.9) / 1.5:  # so the prompts were cut
        return {BUDGET: min(_BUDGETS[2:], key=lambda budget: abs(math.log(budget / max(tokens, 1))))}
    return {}


class _Judge:
    """Simulates the run's own arrivals and cache hits on a system. A prefix of `shared_tokens` is held once."""

    def __init__(self, steps: StepFit, traffic: Traffic, shared_tokens: float | None) -> None:
        self.shared_tokens = shared_tokens
        self.steps = steps
        self.traffic = traffic
        self._rows = np.isfinite(traffic.rows.first)
        self._ttft_s = np.maximum(traffic.first - traffic.start, 1e-6)[self._rows]
        self._quantiles_s = np.quantile(self._ttft_s, _QUANTILES)
        self._design = workload_on(System(Pool(Engine(steps.cost))), steps, traffic).overhead_terms()[self._rows]
        self._trials: dict[tuple[Engine, bool], _Trial] = {}

    def trial(self, system: System) -> _Trial:
        """Return the system with what it leaves of TTFT as its overhead, unless it has a front end that queues."""
        key = system.decode.engine, system.front_end_queues
        if key not in self._trials:
            self._trials[key] = self._simulate(system)
        return self._trials[key]

    def _simulate(self, system: System) -> _Trial:
        if not system.front_end_queues:
            system = system.with_overhead(np.zeros_like(system.overhead))
        workload = replace(workload_on(system, self.steps, self.traffic), shared_tokens=self.shared_tokens)
        stamps = simulate(system, workload)
        ttft_s = np.maximum(stamps.first - stamps.arrived, 1e-6)[self._rows]
        if system.front_end_queues:
            return _Trial(system, self._miss(ttft_s), ttft_s)
        overhead = self._paid_by_all(self._overhead(ttft_s, self._ttft_s))
        return _Trial(system.with_overhead(overhead), self._miss(ttft_s + self._design @ overhead), ttft_s)

    def likeliest_size(self, system: System, tokens: Estimate) -> float:
        """Return the size of KV cache in this interval whose waits are clearly most like the run's, or its value."""
        from scipy.optimize import minimize_scalar

        def miss(log_size: float) -> float:
            trial = self.trial(system.with_decode(kv_cache_tokens=round(math.exp(log_size))))
            return self._miss(trial.inside_s)  # an overhead would make up for waits that are too short

        bounds = math.log(tokens.low), math.log(tokens.high)
        best = minimize_scalar(miss, bounds=bounds, options={"xatol": CAPACITY_ERROR})
        return round(math.exp(best.x)) if best.fun < miss(math.log(tokens.value)) - _CLEARLY_BETTER else tokens.value

    def delays_the_same(self, trial: _Trial) -> bool:
        """Return whether the trial's slow requests are the run's. A closed loop's drift apart, and cannot tell."""
        return bool(self.traffic.clients) or rank_correlation(trial.inside_s, self._ttft_s) > _SAME_ORDER

    def with_spread(self, trial: _Trial) -> _Trial:
        """Return the trial with an overhead that varies between requests as much as suits the run best.

        If that still does not reproduce the run, something else varies, and must not pass for overhead.
        """
        from scipy.special import ndtri

        if trial.system.front_end_queues:
            return trial
        inside_s = trial.inside_s
        # Weights by the measured times favour the quick requests, so the median takes weights by the fitted ones.
        median = self._overhead(inside_s, inside_s + self._design @ self._overhead(inside_s, self._ttft_s))
        luck = ndtri((np.arange(_LUCKS) + 0.5) / _LUCKS)[:, None]  # each request gets all, so chance plays no part

        def overhead(spread: float) -> Array:
            return self._paid_by_all(median, least=math.exp(min(spread, _WIDEST_OWN_WORK) * ndtri(_QUICKEST)))

        def ttft_s(spread: float) -> Array:
            return np.asarray(inside_s + self._design @ overhead(spread) * np.exp(spread * luck))

        # The spread shows in the few outer quantiles, which count for more in squared errors.
        spread = min(_OVERHEAD_SPREADS, key=lambda spread: (self._errors(ttft_s(spread)) ** 2).sum())
        varying = _Trial(trial.system.with_overhead(overhead(spread)), self._miss(ttft_s(spread)), inside_s, spread)
        return varying if varying.miss < _EXPLAINED else trial

    def _errors(self, ttft_s: Array) -> Array:
        return np.asarray(np.log(np.quantile(ttft_s, _QUANTILES) / self._quantiles_s))

    def _miss(self, ttft_s: Array) -> float:
        return float(np.abs(self._errors(ttft_s)).mean())

    def _overhead(self, inside_s: Array, relative_to_s: Array) -> Array:
        """Return the costs of the overhead, which is what the engine leaves of TTFT.

        In a long queue that is mostly the model's error, so more than an API server takes must clearly improve the fit.
        """
        left_s = self._ttft_s - inside_s
        scale_s = np.maximum(inside_s, relative_to_s)
        costs = self._design.shape[1]
        regression = Regression(self._design, left_s, scale_s**-2, np.zeros(costs), np.full(costs, inf))
        overhead = regression.solve_robustly(lambda cost: (left_s - self._design @ cost) / scale_s)
        overhead_s = self._design @ overhead
        if self._miss(inside_s + overhead_s) < self._miss(inside_s) - _CLEARLY_BETTER:
            return overhead
        return np.asarray(overhead * _API_SERVER_S / max(np.median(overhead_s), _API_SERVER_S))

    def _paid_by_all(self, overhead: Array, least: float = 1.0) -> Array:
        """Return as much of an overhead as is no wait: even the quickest requests paid `least` times that."""
        paid_s = np.maximum(self._design @ overhead * least, 1e-12)
        room = np.maximum(self._ttft_s - self.steps.cost.step_s, 0) / paid_s
        return np.asarray(overhead * min(1, np.quantile(room, _QUICKEST)))
