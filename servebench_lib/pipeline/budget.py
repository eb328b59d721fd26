"""The budget: each part's share of TTFT, for all requests, for the slowest, and without short episodes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..core.columns import groups_of, named_columns, own_columns, with_columns
from ..core.results import Findings, Result
from ..core.source import Source, count_records
from ..core.stats import Array, Estimate, jackknife, share_interval
from ..core.table import failed_share, is_outlier, queue_share
from .anomalies import Check, check_residuals
from .anomaly import Anomaly
from .attribution import Effect, effects_of
from .causes import PART_NAMES, PARTS, RESOURCES, TPOT_PARTS
from .fitted import FittedRun, Scope, Shows
from .periods import find_episodes
from .sessions import Sessions
from .settings import SETTINGS, RanWith
from .thresholds import WORTH_NAMING
from .user_columns import without_unnamed_values
from .worker_names import fit_run

_INFERRED_TPOT = pd.DataFrame({"basis": "inferred"}, list(TPOT_PARTS))


@dataclass(frozen=True)
class Budget(Result):
    """What `explain` found. The time is TTFT, or KV time if `covers` is "kv".

    Attributes:
        pipeline: The run and its fitted stages, which the diagnosis and the what-if use too.
        parts: A row a part, with its `share`, the 95% interval `low` to `high`, `mean_s` and `basis`. One
            that the file cannot show is not `known`: its share is 0, as its time counts under other parts.
        slowest_parts: The same for the slowest tenth of the requests.
        rows: The places of its requests in the table, in order of arrival.
        time: `mean_s`, `p50_s`, `p90_s`, and the slowest tenth's `slowest_mean_s`.
        largest: The name of the largest part, or None if there is nothing to split.
        by: The column that `groups` are of.
        episodes: A row each: `start_s` and `end_s` from the first request, `requests`, `share` and `largest`.
        without_episodes: The budget of the other requests, if there are episodes.
        logged: The requests running and waiting, and the KV cache's usage, as the server's log has them over time.
    """

    pipeline: FittedRun = field(repr=False)
    parts: pd.DataFrame
    slowest_parts: pd.DataFrame = field(repr=False)
    rows: Array = field(repr=False)
    time: dict[str, float]
    largest: str | None
    by: str | None = None
    episodes: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    without_episodes: "Budget | None" = field(default=None, repr=False)
    logged: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    findings: Findings = field(default_factory=Findings, repr=False)

    @property
    def covers(self) -> Scope:
        return self.pipeline.scope

    @property
    def shows(self) -> Shows:
        return self.pipeline.shows

    @property
    def assumes_remote_prefill(self) -> bool:
        """Whether prompts hardly delay decoding. To a client, one server with a small token budget looks the same."""
        return self.shows is Shows.CLIENT and self.pipeline.steps is not None

    @property
    def offloaded_only(self) -> bool:
        return bool(len(self.rows) and self.pipeline.run.offloaded[self.pipeline.covered].all())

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
    def requests(self) -> pd.DataFrame:
        """A row a request, in order of arrival, with its seconds in each part. They add up to `total_s`."""
        parts = {f"{part}_s": self.part_s(part) for part in PARTS}
        return self._table(self.rows, total_s=self.total_s, **parts)

    @property
    def total_s(self) -> Array:
        """Each request's time."""
        return np.asarray(self.pipeline.total_s[self.rows])

    def part_s(self, *parts: str) -> Array:
        """Return each request's seconds in these parts together."""
        return np.asarray(sum(self.pipeline.seconds[part][self.rows] for part in parts))

    def _table(self, rows: Array, **columns: Array) -> pd.DataFrame:
        requests = self.pipeline.requests
        table = self.pipeline.identities.take(rows).assign(**columns)
        return with_columns(table, requests, rows, own_columns(requests))

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """A row for each success with a second token, by arrival: `tpot_s`, and the parts that add up to it."""
        parts = {f"{part}_s": self._per_token_s(part) for part in TPOT_PARTS}
        return self._table(self._decoded, tpot_s=self.tpot_s, **parts)

    @cached_property
    def _decoded(self) -> Array:
        """The rows of `tokens`."""
        return self.pipeline.by_start(sum(self.pipeline.decode_seconds.values(), np.zeros(1)) > 0)

    def _per_token_s(self, part: str) -> Array:
        rows = self._decoded
        return np.asarray(self.pipeline.decode_seconds[part][rows] / (self.pipeline.run.output[rows] - 1))

    @cached_property
    def tpot_s(self) -> Array:
        """The TPOT of each of `tokens`."""
        return sum(map(self._per_token_s, TPOT_PARTS), np.zeros(len(self._decoded)))

    @property
    def tpot(self) -> dict[str, float]:
        """The p50 and p90 of TPOT."""
        return _percentiles(self.tpot_s)

    @cached_property
    def tpot_parts(self) -> pd.DataFrame:
        """As `parts`, for the mean TPOT. The intervals also hold what the fit cannot tell apart."""
        steps = self.pipeline.steps
        if not steps:
            return pd.DataFrame()
        table = _shares(self._per_token_s, self.tpot_s, _INFERRED_TPOT)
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
        steps = self.pipeline.steps
        fit = self.pipeline.engine
        if not steps:
            return None
        known = fit.known if fit else {}
        unknown = dict.fromkeys(SETTINGS)
        found: dict[str, Any] = steps.cost._asdict() | unknown
        found |= {"free_tokens": steps.free_tokens, "engines": 1, "per_engine": unknown, "overhead_s": None}
        found["basis"] = {name: known.get(name, "assumed") for name in SETTINGS}
        if fit:
            found |= fit.engine.cost._asdict()
            found |= {name: getattr(fit.engine, name) for name in SETTINGS if name in known}
            found["per_engine"] = unknown | {name: fit.per_engine(name) for name in SETTINGS if name in known}
            found |= {"engines": fit.ran_with.engines, "overhead_s": fit.system.overhead_s}
        return found

    @cached_property
    def effects(self) -> list[Effect]:
        return effects_of(self.pipeline.regimes, self.pipeline.total_s * self.pipeline.covered)

    @cached_property
    def part_names(self) -> dict[str, str]:
        """The display name of each part, which claims no more than this run shows."""
        names = dict(PART_NAMES)
        if self.pipeline.link_doubt:
            names["copy"] = "KV transfer or decode-side work"
        if self.pipeline.engine:
            stalls = self.pipeline.engine.system.stalls
            names["worker_wait"] = "stalls and waiting for the next step" if stalls else "waiting for the next step"
        if any(effect.stage.cause == "recompute" for effect in self.effects):
            names["worker_wait"] = "recomputing on the decode worker"
        if self.shows is not Shows.STAGES and self.parts["basis"]["prefill"] == "inferred":
            if self.pipeline.steps is None:
                names["prefill_wait"] = "queueing of unknown cause"
            names["prefill"] = "queueing, prefill and overhead" if self.unsplit else "prefill and overhead"
        return names

    @property
    def unsplit(self) -> bool:
        """Whether the file has a client's durations alone, which do not show who met whom."""
        return bool(self.shows is Shows.CLIENT and np.isnan(self.pipeline.start_s[self.rows]).all())

    @cached_property
    def resources(self) -> dict[str, list[str]]:
        """The parts of each resource, by its name or its only part's, with the largest share first."""
        own_costs_known = self.shows is Shows.STAGES and not self.pipeline.link_doubt
        alike = RESOURCES if own_costs_known else {}
        found = {name: list(parts) for name, parts in alike.items()}
        found |= {part: [part] for part in PARTS if not any(part in parts for parts in alike.values())}
        return dict(sorted(found.items(), key=lambda item: -self.parts["share"][item[1]].sum()))

    @cached_property
    def lead(self) -> Estimate:
        """The largest resource's share less the next one's."""
        first, second = list(self.resources.values())[:2]
        ahead_s = self.part_s(*first) - self.part_s(*second)
        return jackknife(lambda ahead, all_s: ahead.sum() / (all_s.sum() or math.nan), ahead_s, self.total_s)[0]

    @cached_property
    def groups(self) -> dict[str, "Budget"]:
        """The budget of each group of the column `by`."""
        if self.by is None:
            return {}
        labels = groups_of(self.pipeline.requests, self.by).take(self.rows)
        return {
            str(label): self.among((labels == label).to_numpy()) for label in labels.drop_duplicates().sort_values()
        }

    def among(self, chosen: Array) -> "Budget":
        """Return the budget of some of `requests`."""
        return _budget(self.pipeline, self.rows[chosen], self.parts[["basis", "known"]])

    @cached_property
    def check(self) -> Check:
        """What the residual check found in the whole run."""
        return check_residuals(self.pipeline.whole)

    @property
    def follows(self) -> pd.DataFrame:
        """The user's columns that correlate with what the fit leaves over."""
        return self.check.columns

    @property
    def found(self) -> list[Anomaly]:
        """The anomalies, the largest first."""
        return self.check.anomalies if self.largest else []

    @property
    def anomalies(self) -> pd.DataFrame:
        """A row for each of those. It has a `value` only for a column that `by` or `where` names."""
        named = named_columns(self.pipeline.requests, self.by)
        columns = [*(each.name for each in fields(Anomaly)), "large"]
        return pd.DataFrame([anomaly.to_dict(named) for anomaly in self.found], columns=columns, dtype=object).astype(
            {"large": bool, "share_of_ttft": float, "share_of_tpot": float}
        )

    @property
    def slow_group(self) -> dict[str, Any] | None:
        """The anomaly in which one `value` of a user's `column` has a longer TTFT, and the `part` that grows most."""
        groups = (each for each in self.found if each.value is not None and "part" in each.facts)
        return next(({"column": each.column, "value": each.value, **each.facts} for each in groups), None)

    @cached_property
    def sessions(self) -> Sessions | None:
        """The hit rate, its misses and the time of the run's sessions, or None if it has none."""
        turns = self.pipeline.turns
        return Sessions(self.pipeline, turns) if turns and self.pipeline.succeeded.any() else None

    @cached_property
    def left_out(self) -> int:
        """Requests that failed or have no first token, and so are not in the budget."""
        asked = self.pipeline.requests["skip_reason"].isna().to_numpy() & ~is_outlier(self.pipeline.requests)
        return int((asked & (self.pipeline.run.offloaded | (not self.offloaded_only))).sum()) - len(self.rows)

    @cached_property
    def failed_share(self) -> float:
        """Return the share of all used requests that failed, on either route."""
        return failed_share(self.pipeline.requests)

    @cached_property
    def to_log(self) -> list[str]:
        """Fields that the file lacks and that would settle what is unexplained."""
        pipeline = self.pipeline
        in_kv = pipeline.kv_unexplained_s >= self.part_s("unexplained").sum() / 2
        mostly_in_kv = self.shows is Shows.STAGES and in_kv
        return pipeline.fields_to_log(in_kv=mostly_in_kv or self.covers == "kv")

    def to_dict(self) -> dict[str, Any]:
        """Return the keys of `servebench explain --json`."""
        named = named_columns(self.pipeline.requests, self.by)
        slow_group = self.slow_group
        if slow_group and slow_group["column"] not in named:
            slow_group = slow_group | {"value": None}
        return self._shares() | {
            "tpot": self.tpot,
            "tpot_parts": None if self.tpot_parts.empty else self.tpot_parts.to_dict("index"),
            "engine": self.engine,
            "limit": self.limit,
            "sessions": self.sessions and self.sessions.to_dict(),
            "anomalies": self.anomalies,
            "conflicts": self.pipeline.engine.conflicts if self.pipeline.engine else {},
            "episodes": self.episodes,
            "without_episodes": self.without_episodes._shares() if self.without_episodes else None,
            "stages": [effect.to_dict(self.pipeline.run) for effect in self.effects],
            "follows": without_unnamed_values(self.follows, named),
            "slow_group": slow_group,
            "resources": {name: self.parts["share"][parts].sum() for name, parts in self.resources.items()},
            "selection": self.source.selection or None,
            "by": self.by,
            "groups": {label: group._shares() for label, group in self.groups.items()},
            "to_log": self.to_log,
            "left_out": self.left_out,
            "failed_share": self.failed_share,
            "queue_share": queue_share(self.pipeline.requests),
            "records": count_records(self.pipeline.requests),
        }

    def _shares(self) -> dict[str, Any]:
        return {
            "covers": self.covers,
            "requests": len(self.rows),
            "ttft": self.ttft,
            "time": self.time,
            "parts": self.parts.to_dict("index"),
            "slowest_parts": self.slowest_parts.to_dict("index"),
            "largest": self.largest,
        }


def budget_of(requests: pd.DataFrame, ran_with: RanWith | None = None) -> Budget:
    """Return the budget, still without its `findings`."""
    return budget_from(fit_run(requests, ran_with))


def budget_from(pipeline: FittedRun) -> Budget:
    """Return the budget of a fitted run, still without its `findings`."""
    _ = pipeline.decode_seconds  # first, since this needs the most memory on the way
    totals = pd.Series({part: seconds.sum() for part, seconds in pipeline.seconds.items()})
    measured = pd.Series(pipeline.measured_s, totals.index, float) >= (1 - WORTH_NAMING) * totals
    known = (totals > 0) | ~totals.index.isin(pipeline.unseen_parts())
    basis = pd.DataFrame({"basis": measured.map({True: "measured", False: "inferred"}), "known": known})
    budget = _budget(pipeline, pipeline.in_order, basis)
    stretches = find_episodes(pipeline.start_s[budget.rows], budget.total_s)
    calm = np.ones(len(budget.rows), bool)
    for stretch in stretches:
        calm[stretch] = False
    without_episodes = budget.among(calm) if stretches else None
    return replace(budget, episodes=_episodes(budget, stretches), without_episodes=without_episodes)


def _budget(pipeline: FittedRun, rows: Array, basis: pd.DataFrame) -> Budget:
    """Return the budget of these rows, which are in order of arrival."""
    total_s = pipeline.total_s[rows]
    time = _percentiles(total_s)
    slowest = rows[total_s >= time["p90_s"]]

    def shares(chosen: Array) -> pd.DataFrame:
        return _shares(lambda part: pipeline.seconds[part][chosen], pipeline.total_s[chosen], basis)

    return Budget(
        pipeline,
        parts=shares(rows),
        slowest_parts=shares(slowest),
        rows=rows,
        time={"mean_s": _mean(total_s), **time, "slowest_mean_s": _mean(pipeline.total_s[slowest])},
        largest=_largest(pipeline, rows) if total_s.any() else None,
    )


def _largest(pipeline: FittedRun, rows: Array) -> str:
    return max(PARTS, key=lambda part: pipeline.seconds[part][rows].sum())


def _mean(values: Array) -> float:
    return float(values.mean()) if len(values) else math.nan


def _percentiles(values: Array) -> dict[str, float]:
    p50_s, p90_s = pd.Series(values, copy=False).quantile([0.5, 0.9])
    return {"p50_s": p50_s, "p90_s": p90_s}


def _shares(seconds_of: Callable[[str], Array], total_s: Array, basis: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each part of `basis`, with its share of the total and its mean."""
    parts = basis.index.rename("part")
    rows = [(*share_interval(each, total_s), _mean(each)) for each in map(seconds_of, parts)]
    shares = pd.DataFrame(rows, parts, ["share", "low", "high", "mean_s"]).join(basis)
    return shares.assign(high=shares["high"].where(shares["known"], 1)) if "known" in shares else shares


def _episodes(budget: Budget, stretches: list[slice]) -> pd.DataFrame:
    pipeline = budget.pipeline
    episodes = []
    for rows in (budget.rows[stretch] for stretch in stretches):
        start_s, end_s = pipeline.start_s[rows[[0, -1]]]
        share = pipeline.total_s[rows].sum() / budget.total_s.sum()
        episodes.append((start_s, end_s, len(rows), share, _largest(pipeline, rows)))
    return pd.DataFrame(episodes, columns=["start_s", "end_s", "requests", "share", "largest"])
