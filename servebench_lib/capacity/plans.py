"""How much traffic a system holds within an SLO, and the smallest changes that meet one."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..core.findings import Findings, Result
from ..core.stats import Estimate, interval_of_draws
from ..core.watch import progress_bar
from ..engine.simulation import simulate
from ..pipeline.model import Model
from .baseline import MODEL_ERROR, Baseline
from .evidence import out_of_reach
from .levers import Levers, changed
from .outcomes import latencies, outcome, summed_up

_LEAST_TRAFFIC, MOST_TRAFFIC = 1 / 32, 32.0
FACTORS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16)
_BISECTIONS = 9  # which leave about 1% between the ends
COUNTS, _SCALES = ("prefill_workers", "decode_workers"), ("link_speed", "decode_memory")
_JUST_PAST = 1.02
_KEYS = (
    "slo_ttft_s",
    "percentile",
    "traffic",
    "slo_assumed",
    "gives_out",
    "saturates_first",
    "today",
    "unchanged",
    "options",
    "best_s",
    "tried",
    "most_factor",
    "untried",
    "curve",
    "declined",
)


class Goal(NamedTuple):
    model: Model
    slo_s: float
    q: float

    def point(self, levers: Levers, draw: int = 0) -> tuple[float, float]:
        """TTFT, and the use of the busiest resource. That is 0 for a closed loop, which builds no backlog."""
        system, workload, rows = changed(self.model, levers, draw)
        stamps = simulate(system, workload)
        ttft_s = latencies(self.model, stamps, workload, rows)["ttft"][self.model.scored[rows]]
        used = 0.0 if workload.clients else summed_up(self.model, stamps, workload, rows)["utilisation"]
        return float(np.quantile(ttft_s, self.q)), used

    def excess(self, levers: Levers, draw: int = 0) -> float:
        """At most 1 where the SLO is met, and not only because the run ends before its backlog has grown."""
        ttft_s, used = self.point(levers, draw)
        return max(ttft_s / self.slo_s, used)


def most_traffic(goal: Goal, draw: int) -> float:
    """A closed loop holds a whole number of clients."""
    clients = goal.model.traffic.clients
    low, high = 1 / clients if clients else _LEAST_TRAFFIC, MOST_TRAFFIC
    if goal.excess(Levers(), draw) <= 1:
        low = 1
    elif goal.excess(Levers(traffic=low), draw) <= 1:
        high = 1
    else:
        return 0.0
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if goal.excess(Levers(traffic=middle), draw) <= 1 else (low, middle)
    return Levers(traffic=low).clients_of(goal.model) / clients if clients else low


def first_to_give_out(goal: Goal, limit: float) -> str | None:
    """The busiest resource at the limit."""
    found = outcome(goal.model, Levers(traffic=limit or 1))
    parts = {"prefill": "prefill_wait", "link": "link_wait", "kv_cache": "memory_wait", "max_num_seqs": "slot_wait"}
    return parts[max(parts, key=lambda name: found.get(f"used_{name}", 0))] if limit else None


def grids_of(baseline: Baseline) -> tuple[dict[str, list[Any]], dict[str, str]]:
    """Each lever's settings from today's upwards, and the reasons for the levers that have none."""
    grids: dict[str, list[Any]] = {name: list(FACTORS) for name in _SCALES}
    for name in COUNTS:
        count = baseline.today[name] or 1
        steps = np.geomspace(count, count * FACTORS[-1], 26)
        grids[name] = np.unique(steps.round().astype(int)).tolist()
    reasons = {name: baseline.declines(Levers()._replace(**{name: grid[-1]})) for name, grid in grids.items()}
    return {name: grids[name] for name in grids if not reasons[name]}, {k: v for k, v in reasons.items() if v}


def smallest_change(goal: Goal, start: Levers, grids: dict[str, list[Any]]) -> Levers | None:
    """Raise whichever lever gains most for its step, then lower each wherever the SLO allows."""
    excess = cache(goal.excess)

    def levers(places: dict[str, int]) -> Levers:
        return start._replace(**{name: grids[name][place] for name, place in places.items() if place})

    def meets(places: dict[str, int]) -> bool:
        return excess(levers(places), 0) <= 1 and excess(levers(places), 1) <= 1

    def worth(step: tuple[str, int]) -> float:
        name, place = step
        gain = math.log(excess(levers(places), 0) / excess(levers(places | {name: place}), 0))
        return gain / math.log(grids[name][place] / grids[name][places[name]])

    places, top = dict.fromkeys(grids, 0), {name: len(grid) - 1 for name, grid in grids.items()}
    if not meets(places) and not meets(top):
        return None
    while not meets(places):
        name, place = max(((name, place + 1) for name, place in places.items() if place < top[name]), key=worth)
        places[name] = place
    for name in sorted(places, key=lambda name: -grids[name][places[name]] / grids[name][0]):
        if meets(places | {name: 0}):
            places[name] = 0
        while places[name] and meets(places | {name: places[name] - 1}):
            places[name] -= 1
    return levers(places)


class Deployment(NamedTuple):
    """Workers are counts, or None if the run does not show them. `size` is the product of the four factors."""

    change: str
    prefill_workers: int | None
    decode_workers: int | None
    link_speed: float
    decode_memory: float
    ttft_s: float
    ttft_low_s: float
    ttft_high_s: float
    size: float


@dataclass(frozen=True)
class Plan(Result):
    """What `plan` found. Every TTFT is at `percentile`.

    Attributes:
        max_traffic: The factor of today's traffic that today's system holds within the SLO. It is 0 if no traffic
            is light enough, and NaN if the run cannot tell.
        gives_out: The part whose queue ends it.
        saturates_first: Whether it ends because a resource is busy all the time, while TTFT is still within the SLO.
        today: TTFT of the simulation of no change. `unchanged` is that of today's system at `traffic`.
        options: A row for each way to meet the SLO at `traffic`, the smallest change first.
        best_s: TTFT with every lever of `tried` at `most_factor` times today's.
        untried: The levers that the run gives no evidence on, with the reason.
        curve: TTFT against traffic, for today's system and for the first option.
        declined: Why more traffic, or any other, cannot be predicted.
    """

    slo_ttft_s: float
    percentile: float
    traffic: float
    baseline: Baseline
    label: str
    slo_assumed: bool
    max_traffic: Estimate = field(default_factory=Estimate)
    gives_out: str | None = None
    saturates_first: bool = False
    today: Estimate = field(default_factory=Estimate)
    unchanged: Estimate = field(default_factory=Estimate)
    options: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=list(Deployment._fields)))
    best_s: float = math.nan
    tried: list[str] = field(default_factory=list)
    most_factor: float = FACTORS[-1]
    untried: dict[str, str] = field(default_factory=dict)
    curve: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    declined: str = ""
    findings: Findings = field(default_factory=Findings, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The keys of `servebench plan --json`."""
        own = {name: getattr(self, name) for name in _KEYS}
        ends = zip(("max_traffic", "max_traffic_low", "max_traffic_high"), self.max_traffic, strict=True)
        return own | dict(ends) | {"replay": self.baseline.to_dict()}

    def shown(self) -> tuple[Findings, pd.DataFrame]:
        return self.findings, self.options.drop(columns=["change", "size"])


def make_plan(baseline: Baseline, asked: Plan, executor: Executor | None, progress: bool) -> Plan:
    model = baseline.model
    assert model
    goal, at_traffic = Goal(model, asked.slo_ttft_s, asked.percentile / 100), Levers(traffic=asked.traffic)
    each = executor.map if executor else map

    def ttft(levers: Levers) -> Estimate:
        draws = np.array([goal.point(levers, draw)[0] for draw in range(len(model.draws))])
        return interval_of_draws(draws, MODEL_ERROR * math.log(draws[0] / goal.point(Levers())[0]))

    def tracked(task: Callable[[Any], Any], cases: list[Any], name: str) -> list[Any]:
        with progress_bar(len(cases), name, progress and bool(cases)) as bar:
            results = []
            for result in each(task, cases):
                results.append(result)
                bar.update()
        return results

    plan = replace(asked, today=ttft(Levers()))
    beyond = baseline.declines(Levers(traffic=2 if goal.excess(Levers()) <= 1 else 0.5))
    if not beyond:
        limits = tracked(partial(most_traffic, goal), list(range(len(model.draws))), "Traffic")
        plan = replace(plan, max_traffic=_limit(limits), gives_out=first_to_give_out(goal, limits[0]))
        if limits[0]:
            ttft_s, used = goal.point(Levers(traffic=limits[0] * _JUST_PAST))
            plan = replace(plan, saturates_first=used > 1 and ttft_s <= goal.slo_s)
    if reason := baseline.declines(at_traffic):
        return replace(plan, declined=reason)
    grids, untried = grids_of(baseline)
    top = at_traffic._replace(**{name: grid[-1] for name, grid in grids.items()})
    search = partial(smallest_change, goal, at_traffic)
    found = tracked(search, [grids], "Smallest change")
    others = [{k: v for k, v in grids.items() if k != name} for name in grids if found[0] and name in found[0].pulled]
    found += tracked(search, others, "Other ways")
    options = {_option(levers, plan.baseline, ttft(levers)): levers for levers in dict.fromkeys(found) if levers}
    ranked = sorted(options, key=lambda option: (option.size, option.ttft_s))
    systems = {"today's system": Levers()} | {o.change: options[o] for o in ranked[:1] if o.size > 1}
    return replace(
        plan,
        unchanged=ttft(at_traffic),
        options=pd.DataFrame(ranked, columns=list(Deployment._fields)),
        best_s=goal.point(top)[0],
        tried=list(grids),
        untried=untried,
        curve=_curve(goal, systems, plan),
        declined=beyond,
    )


def _limit(draws: list[float]) -> Estimate:
    if not all(draws):
        return Estimate(draws[0], 0.0, max(draws))
    return interval_of_draws(np.array(draws), MODEL_ERROR * math.log(draws[0]))


def _option(levers: Levers, today: Baseline, ttft: Estimate) -> Deployment:
    prefill, decode = (getattr(levers, name) or today.today[name] for name in COUNTS)
    size = math.prod(getattr(levers, name) / (today.today[name] or 1) for name in COUNTS if getattr(levers, name))
    change, scales = today.describe(levers._replace(traffic=1)), (float(levers.link_speed), float(levers.decode_memory))
    return Deployment(change, prefill, decode, *scales, *ttft, size * math.prod(scales))


def _curve(goal: Goal, systems: dict[str, Levers], plan: Plan) -> pd.DataFrame:
    marks = [1, plan.traffic, *([plan.max_traffic.value] if plan.max_traffic.value > 0 else [])]
    factors = np.r_[np.linspace(min(marks) / 2, max(marks) * 1.3, 8), marks]
    if clients := goal.model.traffic.clients:
        factors = np.maximum((factors * clients).round(), 1) / clients
    changes = {
        (name, factor): levers._replace(traffic=factor)
        for name, levers in systems.items()
        for factor in np.unique(factors).tolist()
    }
    rows = [(*at, *goal.point(levers)) for at, levers in changes.items() if not out_of_reach(goal.model, levers)]
    curve = pd.DataFrame(rows, columns=["system", "traffic", "ttft_s", "saturated"])
    return curve.assign(saturated=curve["saturated"] > 1)
