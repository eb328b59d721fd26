"""Disaggregate or not: the same engines as replicas, and as prefill and decode workers with links between."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..core.results import Findings, Result
from ..core.stats import Estimate, interval_of_draws
from ..core.watch import Tasks
from ..engine.system import Link, Pool
from ..pipeline.draws import Draw
from ..pipeline.model import Model
from .baseline import MODEL_ERROR
from .deployments import MOST_SIMULATED
from .levers import Levers
from .plans import Plan, capacity_of
from .sustained import Slo, most_traffic, sustained

LINK_EFFICIENCY, SETUP_S = 0.8, 0.005  # assumed of each decode worker's link


@dataclass(frozen=True)
class Layouts(Result):
    """What `layouts` found. All of it is simulated.

    Attributes:
        table: A row a layout, the replicas first, with the sustained rates within the SLOs.
        gain: The best split's rate over that of the replicas.
        better: "disaggregated", "replicas", or None if the simulation cannot tell.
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
        return "disaggregated" if self.gain.low > 1 else "replicas" if self.gain.high < 1 else None

    def to_dict(self) -> dict[str, Any]:
        """The key `layouts` of `servebench plan --json`."""
        keys = ("engines", "link_gbps", "kv_bytes_per_token", "table", "gain", "better", "declined")
        assumed = {"simulated": True, "link_efficiency": LINK_EFFICIENCY, "setup_s": SETUP_S}
        return {name: getattr(self, name) for name in keys} | assumed


def compare_layouts(asked: Layouts, tasks: Tasks) -> Layouts:
    plan, count = asked.plan, min(asked.engines, MOST_SIMULATED)
    model, slo, scale = plan.baseline.model, plan.slo, asked.engines / count
    assert model
    per_token_s = asked.kv_bytes_per_token / (asked.link_gbps * 1e9 / 8 * LINK_EFFICIENCY)
    link = Link(SETUP_S, per_token_s=per_token_s, sharing="fcfs", per="decode worker")
    near = (plan.max_traffic.value if plan.max_traffic.value > 0 else 1) * count / (model.system.decode.count or 1)
    whole, at_limit = capacity_of(model, slo, Levers(replicas=count), tasks, near)
    splits = [_split(model, prefill, count - prefill, link) for prefill in range(1, count)]
    limits = tasks.map(partial(_limit, slo, whole[0] or 1), splits)
    best = int(np.argmax([traffic for traffic, _ in limits]))
    apart = capacity_of(splits[best], slo, Levers(replicas=count - best - 1), tasks, limits[best][0] or 1)[0]
    rows = []
    for prefill, (traffic, point) in enumerate([(whole[0], at_limit), *limits]):
        workers = min(max(round(prefill * scale), bool(prefill)), asked.engines - 1)
        rates = np.array(point[:2]) * scale * bool(traffic)
        name = f"{workers} prefill + {asked.engines - workers} decode" if prefill else f"{asked.engines} replicas"
        cost = plan.cost(count, point) if traffic else np.nan
        rows.append((name, workers, asked.engines - workers, traffic * scale, *rates, cost))
    names = ["layout", "prefill_workers", "decode_workers", "max_traffic", "requests_per_s", "output_tokens_per_s"]
    gain = Estimate(*[np.inf if apart[0] else 0.0] * 3) if bool(apart[0]) != bool(whole[0]) else Estimate()
    if all([*apart, *whole]):
        gain = interval_of_draws(np.divide(apart, whole), MODEL_ERROR)
    return replace(asked, table=pd.DataFrame(rows, columns=[*names, "cost_per_million_tokens"]), gain=gain)


def _limit(slo: Slo, near: float, model: Model) -> tuple[float, Any]:
    levers = Levers(replicas=model.system.decode.count)
    traffic = most_traffic(model, slo, levers, 0, near)
    return traffic, sustained(model, levers._replace(traffic=traffic or 1), slo.q)


def _split(model: Model, prefill: int, decode: int, link: Link) -> Model:
    """Both kinds of worker are the fitted engine, with its costs and its settings."""

    def apart(draw: Draw) -> Draw:
        engine, count = draw.system.decode.engine, len(draw.workload)
        system = replace(draw.system, prefill=Pool(engine, prefill, "tokens"), decode=Pool(engine, decode), link=link)
        unrouted = np.full(count, -1)
        workload = replace(
            draw.workload, offloaded=np.ones(count, bool), prefill_worker=unrouted, decode_worker=unrouted
        )
        return Draw(system, workload)

    return replace(model, draws=list(map(apart, model.draws)))
