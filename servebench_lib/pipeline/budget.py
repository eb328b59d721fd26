"""The budget: each part's share of TTFT, for all requests, for the slowest, and without short episodes."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, fields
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
from .episodes import find_episodes
from .fitted import FittedRun, Scope, Shows
from .sessions import Sessions
from .settings import SETTINGS, RanWith
from .thresholds import WORTH_NAMING
from .user_columns import without_unnamed_values
from .worker_names import fit_run

_WORTH_A_THREAD = 100_000  # requests; on smaller arrays numpy holds the GIL most of the time
_INFERRED_TPOT = pd.DataFrame({"basis": "inferred"}, list(TPOT_PARTS))


@dataclass(frozen=True)
class Budget(Result):
    """What `explain` found. The time is TTFT, or KV time if `covers` is "kv".

    Attributes:
        pipeline: The run and its fitted stages, which the diagnosis and the what-if use too.
        parts: A row a part, with its `share`, the 95% interval `low` to `high`, `mean_s` and `basis`. One
            that the file cannot show is not `known`: its share is 0, as its time counts under other parts.
        slowest_parts: The same for the slowest tenth of the requests.
        requests: A row a request, in order of arrival, with its seconds in each part. They add up to `total_s`.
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
    requests: pd.DataFrame = field(repr=False)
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
        pipeline = self.pipeline
        seconds = pipeline.decode_seconds
        rows = np.flatnonzero(sum(seconds.values()))
        parts = {f"{part}_s": each[rows] / (pipeline.run.output[rows] - 1) for part, each in seconds.items()}
        table = pipeline.identities.take(rows).assign(tpot_s=sum(parts.values()), **parts)
        return with_columns(table, pipeline.requests, rows, own_columns(pipeline.requests)).sort_values(
            "start_s", kind="stable"
        )

    @property
    def tpot(self) -> dict[str, float]:
        """The p50 and p90 of TPOT."""
        return {"p50_s": self.tokens["tpot_s"].median(), "p90_s": self.tokens["tpot_s"].quantile(0.9)}

    @cached_property
    def tpot_parts(self) -> pd.DataFrame:
        """As `parts`, for the mean TPOT. The intervals also hold what the fit cannot tell apart."""
        steps = self.pipeline.steps
        if not steps:
            return pd.DataFrame()
        table = _shares(self.tokens.rename(columns={"tpot_s": "total_s"}), _INFERRED_TPOT)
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
        return bool(self.shows is Shows.CLIENT and self.requests["start_s"].isna().all())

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
        first, second = (
            self.requests[[f"{p}_s" for p in parts]].sum(axis=1) for parts in [*self.resources.values()][:2]
        )
        ahead_s = (first - second).to_numpy()
        total_s = self.requests["total_s"].to_numpy()
        return jackknife(lambda ahead, all_s: ahead.sum() / (all_s.sum() or math.nan), ahead_s, total_s)[0]

    @cached_property
    def groups(self) -> dict[str, "Budget"]:
        """The budget of each group of the column `by`."""
        if self.by is None:
            return {}
        labels = groups_of(self.pipeline.requests, self.by).take(self.pipeline.in_order)
        return {
            str(label): self.among((labels == label).to_numpy()) for label in labels.drop_duplicates().sort_values()
        }

    def among(self, chosen: Array) -> "Budget":
        """Return the budget of some of `requests`."""
        return Budget(self.pipeline, **_summary(self.requests[chosen], self.parts[["basis", "known"]]))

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
        return int((asked & (self.pipeline.run.offloaded | (not self.offloaded_only))).sum()) - len(self.requests)

    @cached_property
    def failed_share(self) -> float:
        """Return the share of all used requests that failed, on either route."""
        return failed_share(self.pipeline.requests)

    @cached_property
    def to_log(self) -> list[str]:
        """Fields that the file lacks and that would settle what is unexplained."""
        pipeline = self.pipeline
        in_kv_s = pipeline.kv_seconds(pipeline.covered, "part")["unexplained"].sum()
        mostly_in_kv = self.shows is Shows.STAGES and in_kv_s >= self.requests["unexplained_s"].sum() / 2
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
            "requests": len(self.requests),
            "ttft": self.ttft,
            "time": self.time,
            "parts": self.parts.to_dict("index"),
            "slowest_parts": self.slowest_parts.to_dict("index"),
            "largest": self.largest,
        }


def budget_of(requests: pd.DataFrame, ran_with: RanWith | None = None) -> Budget:
    """Return the budget, still without its `findings`."""
    fit = fit_run(requests, ran_with)
    with ThreadPoolExecutor(1) as pool:
        if len(requests) >= _WORTH_A_THREAD and fit.shows is Shows.STAGES:
            import scipy.optimize  # noqa: F401 (both threads need it, and must not import it at once)

            pool.submit(lambda: fit.decode_seconds)  # TPOT is fitted apart from the stages of TTFT
        return budget_from(fit)


def budget_from(pipeline: FittedRun) -> Budget:
    """Return the budget of a fitted run, still without its `findings`."""
    rows = pipeline.in_order
    table = pipeline.identities.take(rows).assign(total_s=pipeline.total_s[rows])
    table = table.assign(**{f"{part}_s": seconds[rows] for part, seconds in pipeline.seconds.items()})
    table = with_columns(table, pipeline.requests, rows, own_columns(pipeline.requests))
    totals = pd.Series({part: seconds.sum() for part, seconds in pipeline.seconds.items()})
    measured = pd.Series(pipeline.measured_s, totals.index, float) >= (1 - WORTH_NAMING) * totals
    known = (totals > 0) | ~totals.index.isin(pipeline.unseen_parts())
    basis = pd.DataFrame({"basis": measured.map({True: "measured", False: "inferred"}), "known": known})
    stretches = find_episodes(table["start_s"].to_numpy(), pipeline.total_s[rows])
    calm = np.ones(len(rows), bool)
    for stretch in stretches:
        calm[stretch] = False
    return Budget(
        pipeline,
        **_summary(table, basis),
        episodes=_episodes(table, stretches),
        without_episodes=Budget(pipeline, **_summary(table[calm], basis)) if stretches else None,
    )


def _seconds(table: pd.DataFrame) -> Array:
    return table[[f"{part}_s" for part in PARTS]].to_numpy()


def _summary(table: pd.DataFrame, basis: pd.DataFrame) -> dict[str, Any]:
    total_s = table["total_s"]
    slowest = table[total_s >= total_s.quantile(0.9)]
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
        "largest": list(PARTS)[_seconds(table).sum(axis=0).argmax()] if total_s.any() else None,
    }


def _shares(table: pd.DataFrame, basis: pd.DataFrame) -> pd.DataFrame:
    total_s = table["total_s"].to_numpy()
    parts = basis.index.rename("part")
    rows = [(*share_interval(table[f"{part}_s"].to_numpy(), total_s), table[f"{part}_s"].mean()) for part in parts]
    shares = pd.DataFrame(rows, parts, ["share", "low", "high", "mean_s"]).join(basis)
    return shares.assign(high=shares["high"].where(shares["known"], 1)) if "known" in shares else shares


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
