"""How much traffic a system holds within its SLOs, and what to deploy for a target."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..core.results import Findings, Result
from ..core.stats import Estimate, interval_of_draws
from ..core.watch import Tasks
from ..pipeline.model import Model
from . import deployments
from .baseline import MODEL_ERROR, Baseline
from .deployments import COUNTS, FACTORS, point_of
from .evidence import no_arrival_rate
from .flags import flags_of, settings_of
from .levers import Levers
from .sustained import Point, Slo, limit_of, most_traffic

_JUST_PAST, _MOST_OPTIONS = 1.04, 4
_RESOURCES = {"prefill": "prefill_wait", "link": "link_wait", "kv_cache": "memory_wait", "max_num_seqs": "slot_wait"}
_SETTINGS = ("max_num_seqs", "max_num_batched_tokens")
_OPTION_COLUMNS = [
    *("change", "replicas", *_SETTINGS, *COUNTS, "link_speed", "decode_memory"),
    *("ttft_s", "ttft_low_s", "ttft_high_s", "tpot_s", "tpot_low_s", "tpot_high_s"),
    *("gpus", "cost_per_million_tokens", "flags", "size"),
]
_KEYS = (
    *("slo_ttft_s", "slo_tpot_s", "percentile", "traffic", "slo_assumed", "gpus", "gpu_hour_price", "runs"),
    *("gives_out", "saturates_first", "past_busiest", "cost_at_limit", "today", "today_tpot", "unchanged"),
    *("options", "best_s", "tried", "most_factor", "untried", "declined"),
)
TODAY = "today's system"


@dataclass(frozen=True)
class Plan(Result):
    """What `plan` found. Every time is at `percentile`, and every rate is sustained.

    Attributes:
        gpus: Those of one replica or worker.
        max_traffic: The factor of today's traffic that today's system holds within the SLOs. It is 0 if no traffic
            is light enough, and NaN if the run cannot tell. `max_requests_per_s` and the next are the same as rates.
        gives_out: The part whose queue ends it, or "tpot" if it is TPOT.
        saturates_first: Whether it ends because a backlog begins to grow, while the times are still within the SLOs.
        past_busiest: The largest batch at that limit, over the largest that any run had.
        cost_at_limit: Of a million output tokens.
        today: TTFT at today's traffic, beside `today_tpot`. `unchanged` is that of today's system at `traffic`.
        options: A row for each way to meet the SLOs at `traffic`: the fewest GPUs first, then the smallest change.
        best_s: TTFT with every lever of `tried` at `most_factor` times today's.
        untried: The levers that the run gives no evidence on, with the reason.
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
    gives_out: str | None = None
    saturates_first: bool = False
    past_busiest: float = math.nan
    cost_at_limit: float = math.nan
    today: Estimate = field(default_factory=Estimate)
    today_tpot: Estimate = field(default_factory=Estimate)
    unchanged: Estimate = field(default_factory=Estimate)
    options: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=_OPTION_COLUMNS))
    best_s: float = math.nan
    tried: list[str] = field(default_factory=list)
    most_factor: float = FACTORS[-1]
    untried: dict[str, str] = field(default_factory=dict)
    curve: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    declined: str = ""
    findings: Findings = field(default_factory=Findings, repr=False)

    @property
    def slo(self) -> Slo:
        return Slo(self.slo_ttft_s, self.slo_tpot_s, self.percentile / 100)

    @property
    def of_offloaded(self) -> bool:
        """Whether the SLOs cover the offloaded requests alone, though there are others."""
        model = self.baseline.model
        return bool(model and 0 < model.traffic.rows.offloaded[model.succeeded].mean() < 1 and not model.colocated)

    def cost(self, engines: float, point: Point) -> float:
        """Of a million output tokens."""
        an_hour = engines * self.gpus * (self.gpu_hour_price or math.nan)
        return an_hour / 3600 / (point.output_tokens_per_s or math.nan) * 1e6

    def to_dict(self) -> dict[str, Any]:
        """The keys of `servebench plan --json`."""
        found = {name: getattr(self, name) for name in _KEYS}
        for name in ("max_traffic", "max_requests_per_s", "max_output_tokens_per_s"):
            found |= dict(zip((name, f"{name}_low", f"{name}_high"), getattr(self, name), strict=True))
        today = self.curve[self.curve["system"] == TODAY] if len(self.curve) else self.curve
        return found | {"curve": today, "replay": self.baseline.to_dict()}


def make_plan(asked: Plan, tasks: Tasks) -> Plan:
    """Fill in what was `asked`."""
    baseline, model = asked.baseline, _model(asked)
    first, today, today_tpot = _times(asked, tasks, Levers())
    plan = replace(asked, today=today, today_tpot=today_tpot)
    plan = replace(plan, declined=baseline.declines(Levers(traffic=2 if first.excess(plan.slo) <= 1 else 0.5)))
    plan = plan if plan.declined else _with_limit(plan, tasks)
    if reason := no_arrival_rate(model):  # the sustained rates stand, and all that refers to today's traffic goes
        curve = _curve(plan, tasks, {TODAY: Levers()})
        unknown = Estimate()
        return replace(
            plan, max_traffic=unknown, today=unknown, today_tpot=unknown, curve=curve, declined=plan.declined or reason
        )
    if reason := baseline.declines(at_traffic := Levers(traffic=plan.traffic)):
        return replace(plan, declined=reason, curve=_curve(plan, tasks, {TODAY: Levers()}))
    if plan.max_traffic.value >= plan.traffic and (baseline.today["replicas"] or 1) == 1:
        found = [at_traffic]  # nothing smaller is searched for, and nothing larger is needed
    else:
        plan, found = (_replicas if model.colocated else _workers)(plan, tasks)
    rows = {levers: _option(plan, tasks, levers) for levers in dict.fromkeys(found)}
    ranked = sorted(rows, key=lambda levers: (np.nan_to_num(rows[levers]["gpus"]), rows[levers]["size"]))
    systems = {TODAY: Levers()} | {rows[each]["change"]: each for each in ranked[:1] if rows[each]["size"] != 1}
    return replace(
        plan,
        unchanged=today if plan.traffic == 1 else _times(plan, tasks, at_traffic)[1],
        options=pd.DataFrame([rows[levers] for levers in ranked], columns=_OPTION_COLUMNS),
        curve=_curve(plan, tasks, systems),
    )


def _model(plan: Plan) -> Model:
    assert plan.baseline.model
    return plan.baseline.model


def _times(plan: Plan, tasks: Tasks, levers: Levers) -> tuple[Point, Estimate, Estimate]:
    """The best guess, and TTFT and TPOT with their intervals."""
    model = _model(plan)
    points = tasks.map(partial(point_of, model, levers, plan.slo.q), range(len(model.draws)))
    error = MODEL_ERROR * math.hypot(0.5, math.log(np.fmax(points[0].most_decoding / model.most_decoding, 1)))
    ttft, tpot = (
        interval_of_draws(np.array(each), error) for each in zip(*((p.ttft_s, p.tpot_s) for p in points), strict=True)
    )
    return points[0], ttft, tpot


def capacity_of(model: Model, slo: Slo, levers: Levers, tasks: Tasks, near: float = 1.0) -> tuple[list[float], Point]:
    """Each draw's `most_traffic`, and the system at the first of those."""
    best = most_traffic(model, slo, levers, 0, near)
    others = tasks.map(partial(most_traffic, model, slo, levers, near=best * 1.001 or 1), range(1, len(model.draws)))
    return [best, *others], point_of(model, levers._replace(traffic=best or 1), slo.q)


def _with_limit(plan: Plan, tasks: Tasks) -> Plan:
    model, slo = _model(plan), plan.slo
    draws, at_limit = capacity_of(model, slo, Levers(), tasks)
    limit = limit_of(draws, past_busiest := at_limit.most_decoding / model.most_decoding)
    rates = (limit.scaled(rate / (draws[0] or 1)) for rate in at_limit[:2])
    plan = replace(plan, max_traffic=limit, max_requests_per_s=next(rates), max_output_tokens_per_s=next(rates))
    if not draws[0]:
        return plan
    step = max(_JUST_PAST, 1 + 1 / (draws[0] * model.traffic.clients or math.inf))
    past = point_of(model, Levers(traffic=draws[0] * step), slo.q)
    slow_tokens = past.tpot_s / (slo.tpot_s or math.inf) > max(past.ttft_s / (slo.ttft_s or math.inf), past.saturated)
    busiest = max(past.used, key=past.used.__getitem__, default="")
    return replace(
        plan,
        gives_out="tpot"
        if slow_tokens
        else _RESOURCES.get(busiest, "prefill_wait" if model.colocated else "worker_wait"),
        saturates_first=past.saturated and at_limit.excess(slo) < 0.8,
        past_busiest=past_busiest,
        cost_at_limit=plan.cost(plan.baseline.engines(Levers()), at_limit),
    )


def _replicas(plan: Plan, tasks: Tasks) -> tuple[Plan, list[Levers]]:
    """The fewest replicas with today's settings, and the other settings that need fewer."""
    model, slo, today = _model(plan), plan.slo, plan.baseline.today["replicas"] or 1
    guess = math.ceil(today * plan.traffic / (plan.max_traffic.value if plan.max_traffic.value > 0 else 1))
    own, *others = (each._replace(traffic=plan.traffic) for each in deployments.engine_settings(model))
    plain = deployments.fewest_replicas(model, slo, guess, own)
    if plan.max_traffic.value >= plan.traffic and (not plain or (plain.replicas or 1) > today):
        plain = own._replace(replicas=today)
    found = [plain] if plain else []
    if not plain or plain.replicas != 1:
        most = (plain.replicas or 1) - 1 if plain else guess * 4
        found += filter(None, tasks.map(partial(deployments.fewest_replicas, model, slo, most, most=most), others))
    fewest: dict[int | None, Levers] = {}
    for levers in sorted(found, key=lambda each: (each.replicas, len(each.pulled))):
        fewest.setdefault(levers.replicas, levers)
    idle = own._replace(replicas=math.ceil(FACTORS[-1] * plan.traffic) * today)
    plan = replace(plan, tried=["replicas"], best_s=math.nan if found else point_of(model, idle, slo.q).ttft_s)
    return plan, [*list(fewest.values())[: _MOST_OPTIONS - 1], *found[:1]]


def _workers(plan: Plan, tasks: Tasks) -> tuple[Plan, list[Levers]]:
    """The smallest change, and the smallest without each of its levers."""
    model, start, (grids, untried) = _model(plan), Levers(traffic=plan.traffic), deployments.grids_of(plan.baseline)
    search = partial(deployments.smallest_change, model, plan.slo, start)
    [first] = tasks.map(search, [grids])
    without = [{k: v for k, v in grids.items() if k != name} for name in grids if first and name in first.pulled]
    top = start._replace(**{name: grid[-1] for name, grid in grids.items()})
    plan = replace(plan, tried=list(grids), untried=untried, best_s=point_of(model, top, plan.slo.q).ttft_s)
    return plan, [each for each in (first, *tasks.map(search, without)) if each]


def _option(plan: Plan, tasks: Tasks, levers: Levers) -> dict[str, Any]:
    """`size` is the product of the factors by which it differs from today's system."""
    baseline, model, today = plan.baseline, _model(plan), plan.baseline.today
    point, ttft, tpot = _times(plan, tasks, levers)
    settings = settings_of(model, levers)
    counts = {name: getattr(levers, name) or today[name] for name in (("replicas",) if model.colocated else COUNTS)}
    factors = [count / (today[name] or 1) for name, count in counts.items() if count]
    factors += [max(ratio := value / model.per_engine(name), 1 / (ratio or 0.5)) for name, value in settings.items()]
    change = levers._replace(traffic=1, replicas=None if levers.replicas == today["replicas"] else levers.replicas)
    return (
        counts
        | settings
        | dict(zip(_OPTION_COLUMNS[8:14], (*ttft, *tpot), strict=True))
        | {
            "change": baseline.describe(change),
            "link_speed": float(levers.link_speed),
            "decode_memory": float(levers.decode_memory),
            "gpus": plan.gpus * baseline.engines(levers),
            "cost_per_million_tokens": plan.cost(baseline.engines(levers), point),
            "flags": flags_of(model, settings),
            "size": math.prod(factors) * levers.link_speed * levers.decode_memory,
        }
    )


def _curve(plan: Plan, tasks: Tasks, systems: dict[str, Levers]) -> pd.DataFrame:
    model, limit = _model(plan), plan.max_traffic.value
    cases = []
    for name, levers in systems.items():
        mark = plan.traffic if name != TODAY else limit if limit > 0 else 1
        factors = np.r_[mark * np.array([0.2, 0.4, 0.6, 0.8, 0.9, 1, 1.1, 1.25]), min(1, mark * 1.25)]
        if clients := model.traffic.clients:
            factors = np.maximum((factors * clients).round(), 1) / clients
        pulled = (levers._replace(traffic=factor) for factor in np.unique(factors).tolist())
        cases += [(name, each) for each in pulled if not plan.baseline.declines(each)]
    points = tasks.map(partial(point_of, model, q=plan.slo.q), [levers for _, levers in cases])
    rows = [(name, levers.traffic, *point[:5]) for (name, levers), point in zip(cases, points, strict=True)]
    return pd.DataFrame(rows, columns=["system", "traffic", *Point._fields[:5]])
