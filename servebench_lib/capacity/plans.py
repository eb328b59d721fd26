"""How much traffic a system holds within its SLOs, and what to deploy for a target."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from ..core.results import Findings, Result
from ..core.stats import Estimate
from ..core.watch import Tasks
from ..pipeline.model import Model
from ..readers.limits import BUDGET, CAP, KV_CACHE
from . import deployments
from .actions import describe, engines, server_flags
from .baseline import Baseline
from .deployments import FACTORS, point_of
from .evidence import no_arrival_rate
from .flags import known_settings
from .levers import CHANGES, Levers, counts
from .plan_intervals import Latencies, latencies_of, with_intervals
from .predictions import with_ends
from .sustained import Point, Slo, limit_of, most_traffic

_JUST_PAST = 1.04  # times the most traffic, to see what gives out
_WELL_WITHIN = 0.8  # of the SLOs
_MOST_TUNED_OPTIONS = 3
_CURVE = np.array([0.2, 0.4, 0.6, 0.8, 0.9, 1, 1.1, 1.25])  # times a system's limit or target
_CURVE_COLUMNS = ["requests_per_s", "output_tokens_per_s", "ttft_s", "tpot_s", "saturated", "hit_rate"]
_RESOURCES = {
    "front_end": "queue",
    "replies": "queue",
    "prefill": "prefill_wait",
    "link": "link_wait",
    "kv_cache": "memory_wait",
    "max_num_seqs": "slot_wait",
}
_OPTION_COLUMNS = [
    *("change", "replicas", CAP, BUDGET, KV_CACHE, "prefill_workers", "decode_workers"),
    *("link_speed", "decode_memory", "fix_faults", "router", *with_ends("ttft_s"), *with_ends("tpot_s")),
    *("gpus", "cost_per_million_tokens", "flags", "size"),
]
_KEYS = (
    *("slo_ttft_s", "slo_tpot_s", "percentile", "traffic", "slo_assumed", "gpus", "gpu_hour_price", "runs"),
    *("gives_out", "saturates_first", "past_busiest", "cost_at_limit", "today", "today_tpot", "unchanged"),
    *("options", "best_s", "tried", "most_factor", "max_sessions", "untried", "declined"),
)
_ESTIMATES = (
    *("max_traffic", "max_requests_per_s", "max_output_tokens_per_s", "max_sessions_per_s"),
    *("thrash_traffic", "thrash_sessions_per_s"),
)
_LIGHT = 0.25  # of the most traffic
_THRASHING = 1.5  # times the prefill of a request under light load
TODAY = "today's system"


@dataclass(frozen=True)
class Plan(Result):
    """What `plan` found. Every time is at `percentile`, and every rate is sustained.

    Attributes:
        gpus: Those of one replica or worker.
        max_traffic: The factor of today's traffic that today's system holds within the SLOs. It is 0 if no traffic
            is light enough, and NaN if the run cannot tell. `max_requests_per_s` and the next are the same as rates.
        max_sessions_per_s: The same in sessions, of which `max_sessions` are then in flight.
        thrash_traffic: The factor from which the prefix cache thrashes, so that half as many tokens again are prefilled
            as under light load. `thrash_sessions_per_s` is the same as a rate. It is NaN if the system saturates first.
        gives_out: The part whose queue ends it, or "tpot" if it is TPOT.
        saturates_first: Whether it ends because a backlog begins to grow, while the times are still within the SLOs.
        past_busiest: The largest batch at that limit, over the largest that any run had.
        cost_at_limit: Of a million output tokens.
        today: TTFT at today's traffic, beside `today_tpot`. `unchanged` is that of today's system at `traffic`.
        options: A row for each way to meet the SLOs at `traffic`: the fewest GPUs first, then the smallest change.
        changes: The change that each of the `options` makes.
        best_s: TTFT with every change of `tried` at `most_factor` times today's.
        untried: The changes that the run gives no evidence on, with the reason.
        curve: The times against traffic, for today's system and for the first option.
        declined: Why more traffic, or any other, cannot be predicted.
    """

    slo_ttft_s: float | None
    slo_tpot_s: float | None
    percentile: float
    traffic: float
    baseline: Baseline
    label: str
    slo_assumed: bool = False
    runs: int = 1
    gpus: float = 1
    gpu_hour_price: float | None = None
    scheduler: str | None = None
    max_traffic: Estimate = field(default_factory=Estimate)
    max_requests_per_s: Estimate = field(default_factory=Estimate)
    max_output_tokens_per_s: Estimate = field(default_factory=Estimate)
    max_sessions_per_s: Estimate = field(default_factory=Estimate)
    max_sessions: float = math.nan
    thrash_traffic: Estimate = field(default_factory=Estimate)
    thrash_sessions_per_s: Estimate = field(default_factory=Estimate)
    gives_out: str | None = None
    saturates_first: bool = False
    past_busiest: float = math.nan
    cost_at_limit: float = math.nan
    today: Estimate = field(default_factory=Estimate)
    today_tpot: Estimate = field(default_factory=Estimate)
    unchanged: Estimate = field(default_factory=Estimate)
    options: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=_OPTION_COLUMNS))
    changes: list[Levers] = field(default_factory=list, repr=False)
    best_s: float = math.nan
    tried: list[str] = field(default_factory=list)
    most_factor: float = FACTORS[-1]
    untried: dict[str, str] = field(default_factory=dict)
    curve: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    declined: str = ""
    findings: Findings = field(default_factory=Findings, repr=False)

    @property
    def model(self) -> Model:
        """The model of a plan that was not declined."""
        assert self.baseline.model
        return self.baseline.model

    @property
    def slo(self) -> Slo:
        """The SLOs, as the searches take them."""
        return Slo(self.slo_ttft_s, self.slo_tpot_s, self.percentile / 100)

    @property
    def of_offloaded(self) -> bool:
        """Whether the SLOs cover the offloaded requests alone, though there are others."""
        model = self.baseline.model
        return bool(model and 0 < model.traffic.rows.offloaded[model.succeeded].mean() < 1 and not model.colocated)

    @cached_property
    def curve_with_intervals(self) -> pd.DataFrame:
        """The `curve` with `ttft_low_s` and the like. That takes a few seconds, since it simulates every refit."""
        systems = dict(zip(self.options["change"], self.changes, strict=True)) | {TODAY: Levers()}
        return with_intervals(self.curve, self.model, self.slo.q, systems)

    def cost(self, engines: float, point: Point) -> float:
        """Return the cost of a million output tokens."""
        an_hour = engines * self.gpus * (self.gpu_hour_price or math.nan)
        return an_hour / 3600 / (point.output_tokens_per_s or math.nan) * 1e6

    def to_dict(self) -> dict[str, Any]:
        """Return the keys of `servebench plan --json`."""
        found = {name: getattr(self, name) for name in _KEYS}
        for name in _ESTIMATES:
            found |= dict(zip((name, f"{name}_low", f"{name}_high"), getattr(self, name), strict=True))
        today = self.curve[self.curve["system"] == TODAY] if len(self.curve) else self.curve
        return found | {"curve": today, "replay": self.baseline.to_dict()}


def make_plan(asked: Plan, tasks: Tasks) -> Plan:
    """Return the plan with its capacity, options and curve filled in."""
    point, ttft, tpot = _latencies(asked, tasks, Levers())
    towards_the_limit = Levers(traffic=2 if point.excess(asked.slo) <= 1 else 0.5)
    plan = replace(asked, today=ttft, today_tpot=tpot, declined=asked.baseline.declines(towards_the_limit))
    if not plan.declined:
        plan = _with_limit(plan, tasks)
    if not plan.declined and plan.model.simulates_sessions_cache:
        plan = _with_thrashing(plan, tasks)
    if no_arrival_rate(plan.model):  # the sustained rates stand, and all that refers to today's traffic goes
        plan = replace(plan, curve=_curve(plan, tasks), declined=plan.declined or no_arrival_rate(plan.model))
        return replace(plan, max_traffic=Estimate(), thrash_traffic=Estimate(), today=Estimate(), today_tpot=Estimate())
    target = Levers(traffic=plan.traffic)
    reason = plan.baseline.declines(target)
    if reason:
        plan = replace(plan, declined=reason)
    else:
        unchanged = ttft if plan.traffic == 1 else _latencies(plan, tasks, target).ttft
        plan = _with_options(replace(plan, unchanged=unchanged), tasks)
    return replace(plan, curve=_curve(plan, tasks))


def capacity_of(model: Model, slo: Slo, levers: Levers, tasks: Tasks, near: float = 1.0) -> tuple[list[float], Point]:
    """Return each draw's `most_traffic`, and the system at the first of those."""
    best = most_traffic(model, slo, levers, 0, near)
    others = tasks.map(partial(most_traffic, model, slo, levers, near=best * 1.001 or 1), range(1, len(model.draws)))
    return [best, *others], point_of(model, levers._replace(traffic=best or 1), slo.q)


def _latencies(plan: Plan, tasks: Tasks, levers: Levers) -> Latencies:
    """Return the best guess, and TTFT and TPOT with their intervals."""
    points = tasks.map(partial(point_of, plan.model, levers, plan.slo.q), range(len(plan.model.draws)))
    return latencies_of(plan.model, plan.slo.q, levers, points)


def _with_limit(plan: Plan, tasks: Tasks) -> Plan:
    """Return the plan with the most traffic that today's system holds, and what ends it."""
    model = plan.model
    draws, at_limit = capacity_of(model, plan.slo, Levers(), tasks)
    most = draws[0]
    past_busiest = at_limit.most_decoding / model.most_decoding
    limit = limit_of(draws, past_busiest)
    plan = replace(
        plan,
        max_traffic=limit,
        max_requests_per_s=limit.scaled(at_limit.requests_per_s / (most or 1)),
        max_output_tokens_per_s=limit.scaled(at_limit.output_tokens_per_s / (most or 1)),
        max_sessions_per_s=limit.scaled(at_limit.sessions_per_s / (most or 1)),
        max_sessions=at_limit.sessions_in_flight if most else math.nan,
    )
    if not most:
        return plan
    one_more_client = 1 + 1 / (most * model.traffic.clients or math.inf)
    past = point_of(model, Levers(traffic=most * max(_JUST_PAST, one_more_client)), plan.slo.q)
    return replace(
        plan,
        gives_out=_bottleneck(plan, past),
        saturates_first=past.saturated and at_limit.excess(plan.slo) < _WELL_WITHIN,
        past_busiest=past_busiest,
        cost_at_limit=plan.cost(engines(model, Levers()), at_limit),
    )


def _with_thrashing(plan: Plan, tasks: Tasks) -> Plan:
    """Return the plan with the traffic from which evictions add much to prefill, whatever the SLOs."""
    model = plan.model
    near = plan.max_traffic.value or 1
    light = point_of(model, Levers(traffic=_LIGHT * min(near, 1)), plan.slo.q)
    slo = Slo(None, None, plan.slo.q, _THRASHING * max(1 - light.hit_rate, 1e-3))
    draws, onset = capacity_of(model, slo, Levers(), tasks, near)
    past = point_of(model, Levers(traffic=draws[0] * _JUST_PAST**2 or 1), slo.q)
    if not draws[0] or past._replace(saturated=False).excess(slo) <= 1:
        return plan
    traffic = limit_of(draws, 1)
    return replace(plan, thrash_traffic=traffic, thrash_sessions_per_s=traffic.scaled(onset.sessions_per_s / draws[0]))


def _bottleneck(plan: Plan, past: Point) -> str:
    """Return "tpot", or the part whose queue misses the SLO just past the limit."""
    ttft_excess = past.ttft_s / (plan.slo_ttft_s or math.inf)
    tpot_excess = past.tpot_s / (plan.slo_tpot_s or math.inf)
    if tpot_excess > max(ttft_excess, past.saturated):
        return "tpot"
    busiest = max(past.used, key=past.used.__getitem__, default="")
    return _RESOURCES.get(busiest, "prefill_wait" if plan.model.colocated else "worker_wait")


def _with_options(plan: Plan, tasks: Tasks) -> Plan:
    """Return the plan with the ways to hold its traffic. The run's faults stay, except where that takes less."""
    model = plan.model
    target = Levers(traffic=plan.traffic)
    if plan.max_traffic.value >= plan.traffic and (counts(model).get("replicas") or 1) == 1:
        found = [target]  # nothing smaller is searched for, and nothing larger is needed
    else:
        search = _replicas if model.colocated else _workers
        plan, found = search(plan, tasks, target)
        if model.fixes():
            _, fixed = search(plan, tasks, target._replace(fix_faults=True))
            dearest = max((_price(model, levers) for levers in found), default=(math.inf, math.inf))
            needed = [levers for levers in fixed if levers._replace(fix_faults=False) not in found]
            found = [levers for levers in needed if _price(model, levers) < dearest] + found
    changes = sorted(dict.fromkeys(found), key=partial(_price, model))
    options = pd.DataFrame([_option(plan, tasks, levers) for levers in changes], columns=_OPTION_COLUMNS)
    return replace(plan, options=options, changes=changes)


def _replicas(plan: Plan, tasks: Tasks, start: Levers) -> tuple[Plan, list[Levers]]:
    """Return the fewest replicas with today's settings, and the other settings that need fewer."""
    model = plan.model
    today = counts(model)["replicas"] or 1
    holds = plan.max_traffic.value if plan.max_traffic.value > 0 else 1
    guess = math.ceil(today * plan.traffic / holds)
    plain = deployments.fewest_replicas(model, plan.slo, guess, start)
    if plan.max_traffic.value >= plan.traffic and (not plain or (plain.replicas or 1) > today):
        plain = start._replace(replicas=today)
    most = (plain.replicas or 1) - 1 if plain else guess * 4
    fewest: dict[int | None, Levers] = {}
    if most:
        settings = [start._replace(**levers.pulled) for levers in deployments.engine_settings(model)[1:]]
        tuned = tasks.map(partial(deployments.fewest_replicas, model, plan.slo, most, most=most), settings)
        for levers in sorted(filter(None, tuned), key=lambda each: (each.replicas, len(each.pulled))):
            fewest.setdefault(levers.replicas, levers)
    found = list(fewest.values())[:_MOST_TUNED_OPTIONS]
    if plain:
        found.append(plain)
    if not found:
        idle = start._replace(replicas=math.ceil(FACTORS[-1] * plan.traffic) * today)
        plan = replace(plan, best_s=point_of(model, idle, plan.slo.q).ttft_s)
    return replace(plan, tried=["replicas"]), found


def _workers(plan: Plan, tasks: Tasks, start: Levers) -> tuple[Plan, list[Levers]]:
    """Return the smallest change to a disaggregated system, and the smallest without each part of it."""
    grids, untried = deployments.grids_of(plan.baseline)
    search = partial(deployments.smallest_change, plan.model, plan.slo, start)
    [first] = tasks.map(search, [grids])
    used = [name for name in grids if first and name in first.pulled]
    others = tasks.map(search, [{name: grid for name, grid in grids.items() if name != left} for left in used])
    largest = start._replace(**{name: grid[-1] for name, grid in grids.items()})
    plan = replace(plan, tried=list(grids), untried=untried, best_s=point_of(plan.model, largest, plan.slo.q).ttft_s)
    return plan, [levers for levers in (first, *others) if levers]


def _size(model: Model, levers: Levers) -> float:
    """Return the product of the factors by which a system differs from today's."""
    today = counts(model)
    factors = [levers.link_speed, levers.decode_memory]
    factors += [count / (today[name] or 1) for name, count in counts(model, levers).items() if count]
    for name, value in levers.pulled.items():
        if CHANGES[name].setting:
            ratio = value / model.per_engine(name) or 0.5  # a limit where there was none counts as a halving
            factors.append(max(ratio, 1 / ratio))
    return math.prod(factors)


def _price(model: Model, levers: Levers) -> tuple[float, float]:
    """Return what options are ranked by: their GPUs where those are known, and then their size."""
    return float(np.nan_to_num(engines(model, levers))), _size(model, levers)


def _change_in(model: Model, levers: Levers) -> Levers:
    """Return what an option changes in today's system."""
    change = levers._replace(traffic=1)
    return change._replace(replicas=None) if levers.replicas == counts(model).get("replicas") else change


def _option(plan: Plan, tasks: Tasks, levers: Levers) -> dict[str, Any]:
    """Return a row of `options`. It leaves out the settings that stay as they are assumed to be."""
    model = plan.model
    latencies = _latencies(plan, tasks, levers)
    change = _change_in(model, levers)
    return {
        **known_settings(model),
        **change.pulled,
        **counts(model, levers),
        **latencies.columns(),
        "change": describe(model, change, as_advice=model.colocated),
        "link_speed": float(levers.link_speed),
        "decode_memory": float(levers.decode_memory),
        "fix_faults": levers.fix_faults,
        "gpus": plan.gpus * engines(model, levers),
        "cost_per_million_tokens": plan.cost(engines(model, levers), latencies.point),
        "flags": option_flags(model, levers),
        "size": _size(model, levers),
    }


def option_flags(model: Model, levers: Levers, scheduler: str | None = None) -> str:
    """Return the flags of an option's engines: those that it changes, and those that the user or a log gave."""
    given: dict[str, Any] = {
        name: value for name, value in known_settings(model).items() if model.known[name] == "given"
    }
    if not model.ran_with.rules.chunked_prefill:  # the budget is then only the longest prompt
        given.pop(BUDGET, None)
    return server_flags(model, Levers(**given | levers.pulled), scheduler)


def _curve(plan: Plan, tasks: Tasks) -> pd.DataFrame:
    """Return the latencies against traffic, for today's system and for the first option if that differs."""
    limit = plan.max_traffic.value if plan.max_traffic.value > 0 else 1
    cases = [(TODAY, Levers(traffic=factor)) for factor in _factors_around(plan.model, limit)]
    if plan.changes and _change_in(plan.model, plan.changes[0]).pulled:
        name = plan.options["change"][0]
        factors = _factors_around(plan.model, plan.traffic)
        cases += [(name, plan.changes[0]._replace(traffic=factor)) for factor in factors]
    cases = [(name, levers) for name, levers in cases if not plan.baseline.declines(levers)]
    points = tasks.map(partial(point_of, plan.model, q=plan.slo.q), [levers for _, levers in cases])
    rows = [
        {"system": name, "traffic": levers.traffic, **point._asdict()}
        for (name, levers), point in zip(cases, points, strict=True)
    ]
    return pd.DataFrame(rows, columns=["system", "traffic", *_CURVE_COLUMNS])


def _factors_around(model: Model, traffic: float) -> list[float]:
    """Return factors of today's traffic around this one. Those of a closed loop give whole clients."""
    factors = np.append(traffic * _CURVE, min(1, traffic * _CURVE[-1]))
    clients = model.traffic.clients
    if clients:
        factors = np.maximum((factors * clients).round(), 1) / clients
    return [float(factor) for factor in np.unique(factors)]
