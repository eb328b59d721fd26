"""Disaggregate or not: the same engines as replicas, and as prefill and decode workers with links between."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..core.results import Findings, Result
from ..core.stats import Estimate, interval_of_draws
from ..core.watch import Tasks
from ..pipeline.model import Model
from ..readers.limits import BUDGET, CAP
from .actions import server_flags
from .baseline import MODEL_ERROR
from .deployments import MOST_SIMULATED, budgets_near, caps_near
from .flags import accepted
from .levers import LINK_EFFICIENCY, LINK_SETUP_S, Levers
from .plans import Plan, capacity_of
from .sustained import Point, Slo, most_traffic, sustained

_WORTH_TUNING = 1.05  # times the traffic that a layout holds
_LIGHT_TRAFFIC = 0.25  # of today's, at which to try other settings where none so far meets the SLOs


@dataclass(frozen=True)
class Layouts(Result):
    """What `layouts` found. All of it is simulated.

    Attributes:
        table: A row for each layout, the replicas first, with the sustained rates within the SLOs. `flags` has the
            settings of its replicas or decode workers that differ from today's.
        gain: The best split's rate over that of the replicas.
    """

    plan: Plan = field(repr=False)
    engines: int
    link_gbps: float
    kv_bytes_per_token: float
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    gain: Estimate = field(default_factory=Estimate)
    declined: str = ""
    findings: Findings = field(default_factory=Findings, repr=False)

    @property
    def better(self) -> str | None:
        """The layout that serves more: "disaggregated", "replicas", or None if the simulation cannot tell."""
        if self.gain.low > 1:
            return "disaggregated"
        return "replicas" if self.gain.high < 1 else None

    def to_dict(self) -> dict[str, Any]:
        """Return the key `layouts` of `servebench plan --json`."""
        keys = ("engines", "link_gbps", "kv_bytes_per_token", "table", "gain", "better", "declined")
        assumed = {"simulated": True, "link_efficiency": LINK_EFFICIENCY, "setup_s": LINK_SETUP_S}
        return {name: getattr(self, name) for name in keys} | assumed


class _Tuned(NamedTuple):
    """A layout with its best settings, the most traffic that it then holds, and the system at that traffic."""

    levers: Levers
    traffic: float
    point: Point


def compare_layouts(asked: Layouts, tasks: Tasks) -> Layouts:
    """Return the rate of each layout with its own best settings, and the best split's gain over the replicas."""
    plan = asked.plan
    model = replace(plan.model, kv_bytes_per_token=asked.kv_bytes_per_token)
    count = min(asked.engines, MOST_SIMULATED)
    today = plan.max_traffic.value if plan.max_traffic.value > 0 else 1
    guess = today * count / (model.system.decode.count or 1)
    split = Levers(offload_above=-1, link_gbps=asked.link_gbps)
    layouts = [Levers(replicas=count)]
    layouts += [split._replace(prefill_workers=prefill, replicas=count - prefill) for prefill in range(1, count)]
    tuned = tasks.map(partial(_tuned, model, plan.slo, guess), layouts)

    def draws(place: int) -> list[float]:
        return capacity_of(model, plan.slo, tuned[place].levers, tasks, tuned[place].traffic or 1)[0]

    best_split = max(range(1, count), key=lambda place: tuned[place].traffic)
    table = pd.DataFrame([_row(asked, prefill, count, each) for prefill, each in enumerate(tuned)])
    return replace(asked, table=table, gain=_gain(draws(best_split), draws(0)))


def _tuned(model: Model, slo: Slo, guess: float, layout: Levers) -> _Tuned:
    """Return a layout with the settings of its engines that decode, changed for as long as it then holds more."""
    best = layout
    traffic = most_traffic(model, slo, best, 0, guess)
    tried = {best}
    untried = _neighbours(model, best)
    while untried:
        levers = untried.pop()
        tried.add(levers)
        more = traffic * _WORTH_TUNING or _LIGHT_TRAFFIC
        if sustained(model, levers._replace(traffic=more), slo.q, 0, slo).excess(slo) > 1:
            continue
        holds = most_traffic(model, slo, levers, 0, more)
        if holds > traffic:
            best = levers
            traffic = holds
            untried = [each for each in _neighbours(model, best) if each not in tried]
    return _Tuned(best, traffic, sustained(model, best._replace(traffic=traffic or 1), slo.q))


def _neighbours(model: Model, levers: Levers) -> list[Levers]:
    """Return the settings next to these, the likeliest last. A decode worker's token budget holds no prompts."""
    caps = caps_near(levers.max_num_seqs or model.per_engine(CAP))
    budgets = budgets_near(model, levers.max_num_batched_tokens or model.per_engine(BUDGET))
    changes = []
    if budgets and not levers.prefill_workers:
        changes.append(levers._replace(max_num_seqs=max(caps), max_num_batched_tokens=max(budgets)))
        changes += [levers._replace(max_num_batched_tokens=budget) for budget in budgets]
    changes += [levers._replace(max_num_seqs=cap) for cap in caps[:2]]
    return [_without_todays(model, accepted(model, change)) for change in changes]


def _without_todays(model: Model, levers: Levers) -> Levers:
    """Return the change without a sequence limit that is today's, which may only be assumed."""
    return levers._replace(max_num_seqs=None) if levers.max_num_seqs == model.per_engine(CAP) else levers


def _gain(split: list[float], replicas: list[float]) -> Estimate:
    """Return the ratio of the traffic that two layouts hold, from that of each draw."""
    if all(split) and all(replicas):
        return interval_of_draws(np.divide(split, replicas), MODEL_ERROR)
    if bool(split[0]) == bool(replicas[0]):
        return Estimate()
    gain = math.inf if split[0] else 0.0
    return Estimate(gain, gain, gain)


def _row(asked: Layouts, prefill: int, simulated: int, tuned: _Tuned) -> dict[str, Any]:
    """Return a row of the table, scaled from the engines that were simulated to those that were asked for."""
    scale = asked.engines / simulated
    name = f"{asked.engines} replicas"
    if prefill:
        prefill = min(round(prefill * scale), asked.engines - 1)
        name = f"{prefill} prefill + {asked.engines - prefill} decode"
    serving = scale if tuned.traffic else 0
    return {
        "layout": name,
        "prefill_workers": prefill,
        "decode_workers": asked.engines - prefill,
        "max_traffic": tuned.traffic * scale,
        "requests_per_s": tuned.point.requests_per_s * serving,
        "output_tokens_per_s": tuned.point.output_tokens_per_s * serving,
        "cost_per_million_tokens": asked.plan.cost(simulated, tuned.point) if tuned.traffic else math.nan,
        "flags": server_flags(asked.plan.model, tuned.levers),
    }
