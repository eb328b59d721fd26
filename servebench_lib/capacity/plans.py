"""How much traffic a system holds within an SLO, and the smallest changes that meet one."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..core.findings import Findings, Result
from ..core.progress import progress_bar
from ..core.stats import Estimate
from ..pipeline.levers import Levers
from ..pipeline.replay.reach import out_of_reach
from .baseline import Baseline, Match, interval
from .search import COUNTS, FACTORS, Goal, first_to_give_out, ladders_of, most_traffic, smallest_change

_JUST_PAST = 1.02


class Option(NamedTuple):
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
        today: TTFT of the unchanged replay. `unchanged` is that of today's system at `traffic`.
        options: A row for each way to meet the SLO at `traffic`, the smallest change first.
        best_s: TTFT with every lever of `tried` at `most_factor` times today's.
        untried: The levers that the run gives no evidence on, with the reason.
        curve: TTFT against traffic, for today's system and for the first option.
        declined: Why more traffic, or any other, cannot be predicted.
    """

    slo_ttft_s: float
    percentile: float
    traffic: float
    match: Match
    label: str
    slo_assumed: bool
    max_traffic: Estimate = field(default_factory=Estimate)
    gives_out: str | None = None
    saturates_first: bool = False
    today: Estimate = field(default_factory=Estimate)
    unchanged: Estimate = field(default_factory=Estimate)
    options: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=list(Option._fields)))
    best_s: float = math.nan
    tried: list[str] = field(default_factory=list)
    most_factor: float = FACTORS[-1]
    untried: dict[str, str] = field(default_factory=dict)
    curve: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    declined: str = ""
    findings: Findings = field(default_factory=Findings, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The keys of `servebench plan --json`."""
        own = {name: value for name, value in vars(self).items() if name not in ("findings", "match", "label")}
        ends = zip(("max_traffic", "max_traffic_low", "max_traffic_high"), self.max_traffic, strict=True)
        return own | dict(ends) | {"replay": self.match}

    def shown(self) -> tuple[Findings, pd.DataFrame]:
        return self.findings, self.options.drop(columns=["change", "size"])


def make_plan(baseline: Baseline, asked: Plan, executor: Executor | None, progress: bool) -> Plan:
    goal, at_traffic = Goal(baseline.twin, asked.slo_ttft_s, asked.percentile / 100), Levers(traffic=asked.traffic)
    twin, each = goal.twin, executor.map if executor else map

    def ttft(levers: Levers) -> Estimate:
        return baseline.time(twin.replays(levers), twin.traffic.scored, goal.q)

    def tracked(task: Callable[[Any], Any], cases: list[Any], name: str) -> list[Any]:
        with progress_bar(len(cases), name, progress and bool(cases)) as bar:
            results = []
            for result in each(task, cases):
                results.append(result)
                bar.update()
        return results

    plan = replace(asked, today=baseline.time(baseline.outcomes, twin.traffic.scored, goal.q))
    beyond = out_of_reach(twin, Levers(traffic=2 if goal.excess(Levers()) <= 1 else 0.5))
    if not beyond:
        limits = tracked(partial(most_traffic, goal), list(range(twin.draws + 1)), "Traffic")
        plan = replace(plan, max_traffic=_limit(limits), gives_out=first_to_give_out(goal, limits[0]))
        if limits[0]:
            ttft_s, used = goal.point(Levers(traffic=limits[0] * _JUST_PAST))
            plan = replace(plan, saturates_first=used > 1 and ttft_s <= goal.slo_s)
    if reason := out_of_reach(twin, at_traffic):
        return replace(plan, declined=reason)
    ladders, untried = ladders_of(twin)
    top = at_traffic._replace(**{name: ladder[-1] for name, ladder in ladders.items()})
    search = partial(smallest_change, goal, at_traffic)
    found = tracked(search, [ladders], "Smallest change")
    others = [
        {k: v for k, v in ladders.items() if k != name} for name in ladders if found[0] and name in found[0].pulled
    ]
    found += tracked(search, others, "Other ways")
    options = {_option(levers, plan.match, ttft(levers)): levers for levers in dict.fromkeys(found) if levers}
    ranked = sorted(options, key=lambda option: (option.size, option.ttft_s))
    systems = {"today's system": Levers()} | {o.change: options[o] for o in ranked[:1] if o.size > 1}
    return replace(
        plan,
        unchanged=ttft(at_traffic),
        options=pd.DataFrame(ranked, columns=list(Option._fields)),
        best_s=goal.point(top)[0],
        tried=list(ladders),
        untried=untried,
        curve=_curve(goal, systems, plan),
        declined=beyond,
    )


def _limit(draws: list[float]) -> Estimate:
    if not all(draws):
        return Estimate(draws[0], 0.0, max(draws))
    return interval(np.array(draws), math.log(draws[0]))


def _option(levers: Levers, today: Match, ttft: Estimate) -> Option:
    prefill, decode = (getattr(levers, name) or getattr(today, name) for name in COUNTS)
    size = math.prod(getattr(levers, name) / getattr(today, name) for name in COUNTS if getattr(levers, name))
    change, scales = today.describe(levers._replace(traffic=1)), (float(levers.link_speed), float(levers.decode_memory))
    return Option(change, prefill, decode, *scales, *ttft, size * math.prod(scales))


def _curve(goal: Goal, systems: dict[str, Levers], plan: Plan) -> pd.DataFrame:
    marks = [1, plan.traffic, *([plan.max_traffic.value] if plan.max_traffic.value > 0 else [])]
    factors = np.r_[np.linspace(min(marks) / 2, max(marks) * 1.3, 8), marks]
    if clients := goal.twin.traffic.clients:
        factors = np.maximum((factors * clients).round(), 1) / clients
    changes = {
        (name, factor): levers._replace(traffic=factor)
        for name, levers in systems.items()
        for factor in np.unique(factors).tolist()
    }
    rows = [(*at, *goal.point(levers)) for at, levers in changes.items() if not out_of_reach(goal.twin, levers)]
    curve = pd.DataFrame(rows, columns=["system", "traffic", "ttft_s", "saturated"])
    return curve.assign(saturated=curve["saturated"] > 1)
