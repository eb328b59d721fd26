"""TTFT after a change, for one change or for the usual ones in order of what they buy."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..core.findings import Findings, Result
from ..pipeline.levers import Levers
from ..pipeline.link import Link
from ..pipeline.replay.reach import BEFORE_THE_COPY, out_of_reach
from .baseline import Baseline, Match, interval, quantiles

_LEAST_CHANGE = 0.02  # of the median or of p90
_TIMES = ("p50_s", "p50_low_s", "p50_high_s", "p90_s", "p90_low_s", "p90_high_s")


class Prediction(NamedTuple):
    """Times are those that the budget covers, and the baselines are the unchanged replay of the same requests.

    `gain` is the share of the median that is saved.
    """

    lever: str
    change: str
    declined: str = ""
    effect: str = ""  # "better", "worse", "none" or "unsure" for the median, or "tail" if only p90 gains
    p50_s: float = math.nan
    p50_low_s: float = math.nan
    p50_high_s: float = math.nan
    baseline_p50_s: float = math.nan
    gain: float = math.nan
    gain_low: float = math.nan
    gain_high: float = math.nan
    p90_s: float = math.nan
    p90_low_s: float = math.nan
    p90_high_s: float = math.nan
    baseline_p90_s: float = math.nan
    requests_per_s: float = math.nan
    requests_per_s_low: float = math.nan
    requests_per_s_high: float = math.nan
    baseline_requests_per_s: float = math.nan
    utilisation: float = math.nan  # of the busiest resource; from 1 on, the backlog keeps growing
    both_routes: bool = False
    at_best: bool = False  # the transfers have one size, so all their time is taken to shrink with the link


@dataclass(frozen=True)
class WhatIf(Result):
    """What `what_if` found.

    Attributes:
        predictions: One for each change, the lowest median first and the declined ones last.
        match: The replay with nothing changed, beside the run.
        asked: Whether the change was the caller's own, and not one of the usual levers.
        changes: The levers that each prediction pulls, by its `lever`.
    """

    predictions: list[Prediction]
    match: Match
    asked: bool
    label: str
    changes: dict[str, Levers] = field(repr=False)
    findings: Findings = field(default_factory=Findings, repr=False)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each of the `predictions`. Its times are named as in `ttft_p50_s`, or `kv_p50_s` for KV time."""
        names = [f"{self.match.covers}_{name}" if name in _TIMES else name for name in Prediction._fields]
        return pd.DataFrame(self.predictions, columns=names)

    @property
    def made(self) -> list[Prediction]:
        """The predictions that were not declined."""
        return [prediction for prediction in self.predictions if not prediction.declined]

    def to_dict(self) -> dict[str, Any]:
        """The keys that it adds to `servebench explain --json`. Those for KV time are apart from those for TTFT."""
        made, prefix = self.table.head(len(self.made)).to_dict("records"), "kv_" if self.match.covers == "kv" else ""
        declined = [
            {"lever": p.lever, "change": p.change, "reason": p.declined} for p in self.predictions if p.declined
        ]
        return {"replay": self.match.to_dict(), "levers": [], "declined": declined, "what_if": None} | {
            f"{prefix}levers": made,
            f"{prefix}what_if": made[0] if self.asked and made else None,
        }

    def shown(self) -> tuple[Findings, pd.DataFrame]:
        p50, p50_low, p50_high, p90 = (f"{self.match.covers}_{name}" for name in _TIMES[:4])
        columns = ["change", "baseline_p50_s", p50, p50_low, p50_high, "baseline_p90_s", p90]
        return self.findings, self.table[columns].head(len(self.made))


def usual_levers(baseline: Baseline) -> list[Levers]:
    """Twice the speed or the room, or a quarter more workers."""
    twin, link = baseline.twin, baseline.twin.stage(Link)
    levers = [Levers(prefill_speed=2), Levers(link_speed=2), Levers(decode_memory=2)]
    for name in ("prefill_workers", "decode_workers"):
        if count := getattr(twin, name):
            levers.append(Levers()._replace(**{name: count + math.ceil(count / 4)}))
    if link and not link.uncached:
        levers.append(Levers(skip_cached=True))
    if link and link.slow:
        levers.append(Levers(mend_slow_worker=True))
    return [each for each in levers if twin.covers == "ttft" or not BEFORE_THE_COPY & set(each.pulled)]


def predict_all(baseline: Baseline | None, match: Match, changes: list[Levers]) -> list[Prediction]:
    predictions = []
    for levers in changes:
        named = Prediction(levers.key, match.describe(levers))
        if baseline and not (declined := out_of_reach(baseline.twin, levers)):
            predictions.append(_predict(baseline, levers, named))
        else:
            predictions.append(named._replace(declined=declined if baseline else match.declined))
    return sorted(predictions, key=lambda p: (math.inf, 0) if p.declined else (p.p50_s, p.p90_s))


def _predict(baseline: Baseline, levers: Levers, named: Prediction) -> Prediction:
    """A threshold moves requests between the routes, so it is judged on the requests of both."""
    traffic, both_routes = baseline.twin.traffic, levers.offload_above is not None
    among, outcomes = traffic.succeeded if both_routes else traffic.scored, baseline.twin.replays(levers)
    before = {q: quantiles(baseline.outcomes, among, q) for q in (0.5, 0.9)}
    paired = {q: quantiles(outcomes, among, q) / before[q] for q in before}
    ratio, tail = (interval(draws, math.log(draws[0])) for draws in paired.values())
    rates, rate_before = np.array([each.requests_per_s for each in outcomes]), baseline.outcomes[0].requests_per_s
    rate = interval(rates, math.log(rates[0] / rate_before) if traffic.clients else 0)
    p50, p90 = (baseline.time(outcomes, among, q) for q in before)
    effect = "unsure"  # the draws' gains can differ widely because their baselines do, and still all be gains
    if ratio.high < 1 or (p50.high < before[0.5][0] and paired[0.5].max() < 1):
        effect = "better"
    elif ratio.low > 1 or (p50.low > before[0.5][0] and paired[0.5].min() > 1):
        effect = "worse"
    if abs(ratio.value - 1) < _LEAST_CHANGE:
        effect = "tail" if tail.high < 1 - _LEAST_CHANGE else "none"
    return named._replace(
        effect=effect,
        p50_s=p50.value,
        p50_low_s=p50.low,
        p50_high_s=p50.high,
        baseline_p50_s=float(before[0.5][0]),
        gain=1 - ratio.value,
        gain_low=1 - ratio.high,
        gain_high=1 - ratio.low,
        p90_s=p90.value,
        p90_low_s=p90.low,
        p90_high_s=p90.high,
        baseline_p90_s=float(before[0.9][0]),
        requests_per_s=rate.value,
        requests_per_s_low=rate.low,
        requests_per_s_high=rate.high,
        baseline_requests_per_s=rate_before,
        utilisation=max(outcomes[0].utilisation.values(), default=math.nan),
        both_routes=both_routes,
        at_best=baseline.twin.at_best(levers),
    )
