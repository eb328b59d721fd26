"""TTFT, TPOT and throughput after a change, each with its interval and beside the simulation of no change."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from ..core.results import Findings, Result
from ..core.stats import Array, Estimate, alike, interval_of_draws
from ..pipeline.model import Model
from ..pipeline.settings import LOWER_BOUND
from ..readers.limits import KV_CACHE
from .actions import describe, relative_gpus, server_flags
from .baseline import MODEL_ERROR, Baseline
from .evidence import no_arrival_rate
from .levers import Levers, effective
from .outcomes import outcome, outcomes, pooled
from .sustained import Slo
from .unseen import chunk_cost_ends, small_batch_end, widened_by

_LEAST_CHANGE = 0.02
_MORE_MISSES = 1.2
_TIMES = ("p50_s", "p90_s", "p99_s", "tpot_p50_s", "tpot_p90_s", "tpot_p99_s", "session_p50_s", "makespan_s")
RATES = ("requests_per_s", "output_tokens_per_s")
KV_RESOURCES = ("used_link", "used_kv_cache")  # the utilisation of each, at its busiest worker


def with_ends(name: str) -> tuple[str, str, str]:
    """Return the columns of a number and of its interval's ends. A time keeps its unit last."""
    if name in (*RATES, "gain", "hit_rate"):
        return name, f"{name}_low", f"{name}_high"
    stem = name.removesuffix("_s")
    return name, f"{stem}_low_s", f"{stem}_high_s"


_NUMBERS = [column for name in (*_TIMES, *RATES, "hit_rate") for column in (*with_ends(name), f"baseline_{name}")]
_BLANK = {
    **dict.fromkeys(["lever", "change", "flags", "declined", "effect", "tpot_effect", "only_if"], ""),
    **dict.fromkeys([*_NUMBERS, *with_ends("gain"), "gpus", "utilisation", *KV_RESOURCES, "past_busiest"], math.nan),
    "slo_ratio": math.nan,
    "meets_slo": None,
    **dict.fromkeys(["better", "worse"], ()),
    **dict.fromkeys(["both_routes", "at_best", "at_worst"], False),
}


@dataclass(frozen=True)
class WhatIf(Result):
    """What `what_if` found.

    Attributes:
        rows: One for each change, the best first and the declined ones last. `p50_s`, `p90_s` and `p99_s` are of the
            time that the budget covers, and `gain` is the share of that median which is saved. Each `baseline_` is the
            simulation with nothing changed. `better` and `worse` name the columns that clearly change. `effect` and
            `tpot_effect` are "better", "worse", "none" or "unsure" for the median, or "tail" if only p90 gains. `gpus`
            is a multiple of today's. `past_busiest` is the most sequences that decode at once, over the run's most.
            `at_best` marks a gain that the run cannot promise: it comes `only_if` something else holds.
            `at_worst` marks a prediction for the least KV cache that the run allows; its interval holds any larger one.
        asked: Whether the change was the caller's own, and not one of the usual changes.
        changes: The change that each prediction makes, by its `lever`.
        optimize: What the changes are ranked by: "ttft", "tpot" or "throughput".
        advice: The `lever` of the change to try, or None.
        swept: The changes that were given as lists. Each row then has its values, under the names of the changes.
        slo: With one, `slo_ratio` is a row's worst latency over its limit, and `meets_slo` also takes no overload.
        healthy: Whether the usual changes were tried, and nothing is wrong with the run.
    """

    rows: pd.DataFrame
    baseline: Baseline = field(repr=False)
    asked: bool
    label: str
    changes: dict[str, Levers] = field(repr=False)
    optimize: str = "ttft"
    advice: str | None = None
    healthy: bool = False
    swept: tuple[str, ...] = ()
    slo: Slo | None = None
    findings: Findings = field(default_factory=Findings, repr=False)

    @property
    def table(self) -> pd.DataFrame:
        """The `rows`, with their times named as in `ttft_p50_s`, or `kv_p50_s` for KV time."""
        table = self.rows.rename(columns=self._named)
        for column in ("better", "worse"):
            table[column] = [[self._named(name) for name in names] for names in table[column]]
        return table

    @cached_property
    def predictions(self) -> list[Any]:
        """The `rows` as named tuples."""
        return list(self.rows.itertuples(index=False, name="Prediction"))

    @property
    def made(self) -> list[Any]:
        """The predictions that were not declined."""
        return [prediction for prediction in self.predictions if not prediction.declined]

    @property
    def leading(self) -> Any:
        """The prediction that was asked for or is advised, or None."""
        alone = self.asked and not self.swept
        return next((each for each in self.made if alone or each.lever == self.advice), None)

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that it adds to `servebench explain --json`. Those of KV time have a prefix."""
        made = self.table.query("declined == ''").to_dict("records")
        leading = next(
            (row for row in made if self.asked and self.leading and row["lever"] == self.leading.lever), None
        )
        declined = self.rows.loc[self.rows["declined"] != "", ["lever", "change", "declined"]]
        prefix = "kv_" if self.baseline.covers == "kv" else ""
        keys = {
            "replay": self.baseline.to_dict(),
            "optimize": self.optimize,
            "advice": self.advice,
            "healthy": self.healthy,
            "levers": [],
            "declined": declined.rename(columns={"declined": "reason"}).to_dict("records"),
            "what_if": None,
            "sweep": self.table.to_dict("records") if self.swept else None,
        }
        return keys | {f"{prefix}levers": made, f"{prefix}what_if": leading}

    def _named(self, column: str) -> str:
        return f"{self.baseline.covers}_{column}" if column.startswith(("p50", "p90", "p99")) else column


def predict(
    baseline: Baseline, changes: Sequence[Levers], *, usual: bool = False, also: Sequence[str] = ()
) -> pd.DataFrame:
    """Return a row of a `WhatIf` for each change, in the same order.

    Of the `usual` changes, one that moves nothing in the fit itself is simulated only once. `also` names further times
    of the `outcomes`, such as "kv_p99_s", to give with their intervals.
    """
    rows = []
    simulated: dict[Levers, dict[str, Any]] = {}
    for asked in changes:
        levers = effective(baseline.model, asked) if baseline.model else asked
        row = _BLANK | {
            "lever": asked.key,
            "change": describe(baseline.model, levers, as_advice=usual),
            "declined": baseline.declines(levers),
        }
        if not row["declined"] and levers.traffic != 1:
            row["declined"] = no_arrival_rate(baseline.model)
        if not row["declined"]:
            if levers not in simulated:
                simulated[levers] = _predicted(baseline, levers, usual, also)
            row |= simulated[levers]
        rows.append(row)
    return pd.DataFrame(rows, columns=[*_BLANK, *(column for name in also for column in with_ends(name))])


def _predicted(baseline: Baseline, levers: Levers, usual: bool, also: Sequence[str]) -> dict[str, Any]:
    """Return the numbers of one change. A threshold moves requests between routes, so it is judged on both."""
    model = baseline.model
    assert model
    both_routes = levers.offload_above is not None
    among = baseline.among(both_routes)
    run = baseline.measured(both_routes=both_routes)
    keys = {name: name if name in run else f"{baseline.covers}_{name}" for name in (*_TIMES, *RATES, *also)}
    before = baseline.unchanged(both_routes=both_routes)
    first = outcome(model, levers, 0, among)
    unlimited = _with_unlimited_cache(model, levers, first)
    moved = (pd.Series(first) / baseline.unchanged_draws(both_routes=both_routes).iloc[0]).fillna(1)
    ends = pd.DataFrame(columns=before.columns, dtype=float)
    if usual and all(abs(moved[key] - 1) < _LEAST_CHANGE for key in keys.values()):
        after = before * moved
    else:
        refits = outcomes(model, levers, among, baseline.executor, first=1)
        after = pooled(pd.concat([pd.DataFrame([first]), refits]))
        ends = _at_chunk_cost_ends(model, levers, among, first)

    row: dict[str, Any] = {}
    effects = {}
    small_batch = small_batch_end(model, after["mean_batch"][0] / before["mean_batch"][0])
    for name, key in keys.items():
        estimate = _reaching(baseline.estimate(key, after, both_routes=both_routes), unlimited.get(key))
        has_steps = name.startswith("tpot") or (model.colocated and name not in RATES)
        estimate = widened_by(estimate, [*ends[key], small_batch if has_steps else 1])
        row |= dict(zip(with_ends(name), estimate, strict=True))
        row[f"baseline_{name}"] = before[key][0]
        effects[name] = _effect(
            before[key], after[key], ends[key] * estimate.value, estimate, higher_is_better=name in RATES
        )
    missed = _reaching(baseline.estimate("miss_rate", after), unlimited.get("miss_rate")).clipped(0, 1)
    row |= dict(zip(with_ends("hit_rate"), (1 - missed.value, 1 - missed.high, 1 - missed.low), strict=True))
    row["baseline_hit_rate"] = 1 - before["miss_rate"][0]
    p50 = _ratio(before[keys["p50_s"]], after[keys["p50_s"]])
    p90 = _ratio(before[keys["p90_s"]], after[keys["p90_s"]])
    only_tail = effects["p50_s"] == "none" and p90.high < 1 - _LEAST_CHANGE
    only_if = _taken_for_granted(model, levers)
    return row | {
        "flags": server_flags(model, levers),
        "gpus": relative_gpus(model, levers),
        "both_routes": both_routes,
        "at_best": bool(only_if),
        "at_worst": bool(unlimited),
        "only_if": only_if,
        "gain": 1 - p50.value,
        "gain_low": 1 - p50.high,
        "gain_high": 1 - p50.low,
        "effect": "tail" if only_tail else effects["p50_s"],
        "tpot_effect": effects["tpot_p50_s"],
        "better": tuple(name for name in keys if effects[name] == "better"),
        "worse": tuple(name for name in keys if effects[name] == "worse"),
        "utilisation": after["utilisation"][0],
        "past_busiest": after["most_decoding"][0] / run["most_decoding"],
        **{name: after[name][0] for name in KV_RESOURCES if name in first},
    }


def _at_chunk_cost_ends(model: Model, levers: Levers, among: Array, fitted: dict[str, float]) -> pd.DataFrame:
    """Return the outcome at each of the `chunk_cost_ends`, as a ratio to that with the `fitted` costs."""
    ends = [outcome(model, each, 0, among) for each in chunk_cost_ends(model, levers)]
    return pd.DataFrame(ends, columns=list(fitted), dtype=float) / pd.Series(fitted)


def _with_unlimited_cache(model: Model, levers: Levers, bounded: dict[str, float]) -> dict[str, float]:
    """Return a change's outcome if nothing is evicted, where it needs more cache than the run showed."""
    if model.known.get(KV_CACHE) != LOWER_BOUND or levers.kv_cache_tokens:
        return {}
    unlimited = outcome(model, levers._replace(decode_memory=math.inf))
    return unlimited if bounded["miss_rate"] > _MORE_MISSES * unlimited["miss_rate"] else {}


def _reaching(estimate: Estimate, other: float | None) -> Estimate:
    """Return the estimate with an interval that also holds another outcome and that one's own error."""
    if other is None:
        return estimate
    error = math.exp(2 * MODEL_ERROR)
    return Estimate(estimate.value, min(estimate.low, other / error), max(estimate.high, other * error))


def _taken_for_granted(model: Model, levers: Levers) -> str:
    """Return what a gain from the link depends on, if the run does not show that."""
    rows = model.traffic.rows
    if levers.link_speed > 1 and alike(rows.size[rows.offloaded]):
        return "no setup cost hides in transfers of one size"
    if (levers.link_speed > 1 or levers.skip_cached) and not model.link_shown:
        return "that time is the link's, not the decode worker's"
    return ""


def _ratio(before: "pd.Series[float]", after: "pd.Series[float]") -> Estimate:
    """Return the ratio of a number after a change to that before it, from paired draws."""
    paired = (after / before).to_numpy()
    return interval_of_draws(paired, MODEL_ERROR * math.log(paired[0]))


def _effect(
    before: "pd.Series[float]",
    after: "pd.Series[float]",
    ends: "pd.Series[float]",
    estimate: Estimate,
    *,
    higher_is_better: bool,
) -> str:
    """Return "better", "worse", "none" or "unsure", or "" for a number that the run does not have.

    The draws' gains can differ widely because their baselines do, and still all be gains. An effect must also hold
    at the `ends` of what the run allows.
    """
    ratio = _ratio(before, after)
    if math.isnan(ratio.value):
        return ""
    if abs(ratio.value - 1) < _LEAST_CHANGE:
        return "none"
    falls = ratio.high < 1 or (estimate.high < before[0] and (after < before).all())
    rises = ratio.low > 1 or (estimate.low > before[0] and (after > before).all())
    if not ((falls and (ends < before[0]).all()) or (rises and (ends > before[0]).all())):
        return "unsure"
    return "better" if rises == higher_is_better else "worse"
