"""The budget: each part's share of TTFT, for all requests, for the slowest, and without short episodes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..core.findings import Findings, Result
from ..core.source import Source, count_records
from ..core.stats import Array, Estimate, jackknife, share_interval
from ..core.table import is_outlier, queue_share
from .attribution import Effect, Pipeline, Scope, effects_of
from .causes import PARTS, TPOT_PARTS
from .covariates import columns_followed
from .settings import SETTINGS
from .thresholds import WORTH_NAMING
from .worker_names import pipeline_of

_MOST_EPISODES = 3
_LEAST_REQUESTS, _LEAST_SHARE = 10, 0.08
_SLOWER = 1.8  # times the mean of the rest
_STANDS_OUT = 10.0  # times the excess of the run's next worst stretch


@dataclass(frozen=True)
class Budget(Result):
    """What `explain` found. The time is TTFT, or KV time if `covers` is "kv".

    Attributes:
        pipeline: The run and its fitted stages, which the diagnosis and the what-if use too.
        parts: A row a part, with its `share`, the 95% interval `low` to `high`, `mean_s` and `basis`.
        slowest_parts: The same for the slowest tenth of the requests.
        requests: A row a request, in order of arrival, with its seconds in each part. They add up to `total_s`.
        time: `mean_s`, `p50_s`, `p90_s`, and the slowest tenth's `slowest_mean_s`.
        largest: The name of the largest part, or None if there is nothing to split.
        lead: Its share less the next one's.
        episodes: A row each: `start_s` and `end_s` from the first request, `requests`, `share` and `largest`.
        without_episodes: The budget of the other requests, if there are episodes.
        follows: The table's own columns that the unexplained time follows.
    """

    pipeline: Pipeline = field(repr=False)
    parts: pd.DataFrame
    slowest_parts: pd.DataFrame = field(repr=False)
    requests: pd.DataFrame = field(repr=False)
    time: dict[str, float]
    largest: str | None
    lead: Estimate
    episodes: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    without_episodes: "Budget | None" = field(default=None, repr=False)
    follows: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    findings: Findings = field(default_factory=Findings, repr=False)

    @property
    def covers(self) -> Scope:
        return self.pipeline.scope

    @property
    def client_only(self) -> bool:
        return self.pipeline.client_only

    @property
    def offloaded_only(self) -> bool:
        return bool(len(self.requests) and self.pipeline.run.offloaded[self.pipeline.covered].all())

    @property
    def source(self) -> Source:
        return Source.of(self.pipeline.requests)

    @property
    def label(self) -> str:
        return self.source.label

    @property
    def ttft(self) -> dict[str, float]:
        return {key: self.time[key] if self.covers == "ttft" else math.nan for key in ("mean_s", "p50_s", "p90_s")}

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """A row for each success with a second token, by arrival: `tpot_s`, and the parts that add up to it."""
        pipeline, seconds = self.pipeline, self.pipeline.decode_seconds
        rows = np.flatnonzero(sum(seconds.values()))
        parts = {f"{part}_s": each[rows] / (pipeline.run.output[rows] - 1) for part, each in seconds.items()}
        table = pipeline.identities.take(rows).assign(tpot_s=sum(parts.values()), **parts)
        return table.sort_values("start_s", kind="stable")

    @property
    def tpot(self) -> dict[str, float]:
        """The time per output token, after the first."""
        return {"p50_s": self.tokens["tpot_s"].median(), "p90_s": self.tokens["tpot_s"].quantile(0.9)}

    @cached_property
    def tpot_parts(self) -> pd.DataFrame:
        """As `parts`, for the mean time per token. The intervals also hold what the fit cannot tell apart."""
        if not (steps := self.pipeline.steps):
            return pd.DataFrame()
        table = _shares(self.tokens.rename(columns={"tpot_s": "total_s"}), dict.fromkeys(TPOT_PARTS, "inferred"))
        doubt = pd.Series(steps.share_errors()).reindex(table.index, fill_value=0)
        half = np.hypot(np.fmax(table["high"] - table["share"], table["share"] - table["low"]), doubt)
        return table.assign(low=(table["share"] - half).clip(0), high=(table["share"] + half).clip(upper=1))

    @property
    def limit(self) -> str | None:
        """What requests waited for: "max_num_seqs", "kv_cache", or None for neither."""
        return self.pipeline.limit

    @property
    def engine(self) -> dict[str, Any] | None:
        """The costs of a step, and the settings that were given or that the run shows. The others are None."""
        steps, fit = self.pipeline.steps, self.pipeline.engine
        if not steps:
            return None
        known, cost = fit.known if fit else {}, fit.engine.cost if fit else steps.cost
        return (
            cost._asdict()
            | {"free_tokens": steps.free_tokens}
            | {name: getattr(fit.engine, name) if fit and name in known else None for name in SETTINGS}
            | {"overhead_s": fit.system.overhead_s if fit else None}
            | {"basis": {name: known.get(name, "assumed") for name in SETTINGS}}
        )

    @cached_property
    def effects(self) -> list[Effect]:
        return effects_of(self.pipeline.regimes, self.requests["total_s"].sum())

    @cached_property
    def left_out(self) -> int:
        """Requests that failed or have no first token, and so are not in the budget."""
        asked = self.pipeline.requests["skip_reason"].isna().to_numpy() & ~is_outlier(self.pipeline.requests)
        return int((asked & (self.pipeline.run.offloaded | (not self.offloaded_only))).sum()) - len(self.requests)

    @cached_property
    def failed_share(self) -> float:
        """Of all the used requests, on either route."""
        return float(
            1 - self.pipeline.succeeded.sum() / (self.pipeline.requests["skip_reason"].isna().sum() or math.nan)
        )

    @cached_property
    def to_log(self) -> list[str]:
        """Fields that the file lacks and that would settle what is unexplained."""
        pipeline = self.pipeline
        in_kv_s = -1 if self.client_only else pipeline.kv_seconds(pipeline.covered, "part")["unexplained"].sum()
        return pipeline.fields_to_log(in_kv=self.covers == "kv" or in_kv_s >= self.requests["unexplained_s"].sum() / 2)

    def to_dict(self) -> dict[str, Any]:
        """The keys of `servebench explain --json`."""
        return self._shares() | {
            "tpot": self.tpot,
            "tpot_parts": None if self.tpot_parts.empty else self.tpot_parts.to_dict("index"),
            "engine": self.engine,
            "limit": self.limit,
            "episodes": self.episodes,
            "without_episodes": self.without_episodes._shares() if self.without_episodes else None,
            "stages": [effect.to_dict(self.pipeline.run) for effect in self.effects],
            "follows": self.follows,
            "to_log": self.to_log,
            "left_out": self.left_out,
            "failed_share": self.failed_share,
            "queue_share": queue_share(self.pipeline.requests),
            "records": count_records(self.pipeline.requests),
        }

    def _shares(self) -> dict[str, Any]:
        return {
            "covers": self.covers,
            "requests": len(self.requests),
            "ttft": self.ttft,
            "time": self.time,
            "parts": self.parts.to_dict("index"),
            "slowest_parts": self.slowest_parts.to_dict("index"),
            "largest": self.largest,
        }

    def shown(self) -> tuple[Findings, pd.DataFrame]:
        return self.findings, self.parts.reset_index()


def budget_of(requests: pd.DataFrame, ran_with: Mapping[str, Any] | None = None) -> Budget:
    """The budget, still without its `findings`."""
    pipeline = pipeline_of(requests, ran_with)
    start = pipeline.identities["start_s"].to_numpy()
    rows = np.flatnonzero(pipeline.covered)
    rows = rows[start[rows].argsort(kind="stable")]
    table = pipeline.identities.take(rows).assign(total_s=pipeline.total_s[rows])
    table = table.assign(**{f"{part}_s": seconds[rows] for part, seconds in pipeline.seconds.items()})
    basis = {
        part: "measured" if pipeline.measured_s.get(part, -1) >= (1 - WORTH_NAMING) * seconds.sum() else "inferred"
        for part, seconds in pipeline.seconds.items()
    }
    stretches, calm = find_episodes(start[rows], pipeline.total_s[rows]), np.ones(len(rows), bool)
    for stretch in stretches:
        calm[stretch] = False
    return Budget(
        pipeline,
        **_summary(table, basis),
        episodes=_episodes(table, stretches),
        without_episodes=Budget(pipeline, **_summary(table[calm], basis)) if stretches else None,
        follows=columns_followed(requests, pipeline.regimes),
    )


def _seconds(table: pd.DataFrame) -> Array:
    return table[[f"{part}_s" for part in PARTS]].to_numpy()


def _summary(table: pd.DataFrame, basis: dict[str, str]) -> dict[str, Any]:
    total_s, seconds = table["total_s"], _seconds(table)
    second, first = seconds.sum(axis=0).argsort()[-2:]
    lead, slowest = Estimate(), table[total_s >= total_s.quantile(0.9)]
    if total_s.any():
        ahead_s = seconds[:, first] - seconds[:, second]
        lead = jackknife(lambda ahead, all_s: ahead.sum() / (all_s.sum() or math.nan), ahead_s, total_s.to_numpy())[0]
    return {
        "parts": _shares(table, basis),
        "slowest_parts": _shares(slowest, basis),
        "requests": table,
        "time": {
            "mean_s": total_s.mean(),
            "p50_s": total_s.median(),
            "p90_s": total_s.quantile(0.9),
            "slowest_mean_s": slowest["total_s"].mean(),
        },
        "largest": list(PARTS)[first] if total_s.any() else None,
        "lead": lead,
    }


def _shares(table: pd.DataFrame, basis: dict[str, str]) -> pd.DataFrame:
    total_s = table["total_s"].to_numpy()
    rows = [
        (*share_interval(table[f"{part}_s"].to_numpy(), total_s), table[f"{part}_s"].mean(), basis[part])
        for part in basis
    ]
    return pd.DataFrame(rows, pd.Index(list(basis), name="part"), ["share", "low", "high", "mean_s", "basis"])


def _episodes(table: pd.DataFrame, stretches: list[slice]) -> pd.DataFrame:
    rows = [
        (
            inside["start_s"].iloc[0],
            inside["start_s"].iloc[-1],
            len(inside),
            inside["total_s"].sum() / table["total_s"].sum(),
            list(PARTS)[_seconds(inside).sum(axis=0).argmax()],
        )
        for inside in (table.iloc[stretch] for stretch in stretches)
    ]
    return pd.DataFrame(rows, columns=["start_s", "end_s", "requests", "share", "largest"])


def find_episodes(start: Array, seconds: Array) -> list[slice]:
    """Short stretches that hold far more of the time than their requests and the run's own burstiness explain.

    They are slices of the requests, which are in order of `start`.
    """
    if len(start) < 3 * _LEAST_REQUESTS or not start[-1] > start[0] or not seconds.any():
        return []
    rest, found = np.ones(len(start), bool), []
    for _ in range(_MOST_EPISODES + 1):
        found.append(stretch := _worst_stretch(start, seconds, rest))
        rest[stretch] = False
        if not rest.any():
            return []
    usual_s = float(seconds[rest].mean())
    excess = {index: float((seconds[stretch] - usual_s).sum()) for index, stretch in enumerate(found)}
    ranked = sorted(excess, key=excess.__getitem__, reverse=True)
    for count in range(_MOST_EPISODES, 0, -1):
        chosen = [found[index] for index in ranked[:count]]
        stands_out = excess[ranked[count - 1]] > count * _STANDS_OUT * excess[ranked[count]]
        if stands_out and all(_is_episode(start, seconds, stretch, usual_s) for stretch in chosen):
            return sorted(chosen, key=lambda stretch: stretch.start)
    return []


def _is_episode(start: Array, seconds: Array, stretch: slice, usual_s: float) -> bool:
    inside = seconds[stretch]
    if not _LEAST_REQUESTS <= len(inside) <= len(seconds) / 2:
        return False
    short = np.ptp(start[stretch]) <= np.ptp(start) / 5
    slow = min(inside.mean(), 2 * np.median(inside)) >= _SLOWER * usual_s
    return bool(short and slow and inside.sum() >= _LEAST_SHARE * seconds.sum())


def _worst_stretch(start: Array, seconds: Array, free: Array) -> slice:
    """The consecutive `free` requests whose time most exceeds a level between theirs and the others'."""
    gaps = np.diff(start, prepend=start[0]) / (np.ptp(start) / len(start))
    idle = np.maximum(gaps - 4, 0)  # a long pause costs as much as the quick requests that it could have held
    level_s = 1.25 * float(seconds[free].mean())
    for _ in range(3):
        gain = np.where(free, seconds - level_s, -seconds.sum())
        through = (gain - idle * level_s).cumsum()
        before = through - gain
        last = int((through - np.minimum.accumulate(before)).argmax())
        stretch = slice(int(before[: last + 1].argmin()), last + 1)
        inside_s, others = float(seconds[stretch].mean()), free.copy()
        others[stretch] = False
        outside_s = float(seconds[others].mean()) if others.any() else 0.0
        if not inside_s > outside_s > 0:
            break
        # The time at which a request is as likely inside as outside, were both exponential.
        level_s = math.log(inside_s / outside_s) / (1 / outside_s - 1 / inside_s)
    return stretch
