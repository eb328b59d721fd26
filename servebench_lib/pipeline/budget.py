"""The budget: each part's share of TTFT, for all requests and for some of them."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..core.findings import Findings, Result
from ..core.source import Source, count_records
from ..core.stats import Array, Estimate, jackknife, share_interval
from ..core.table import is_success, queue_share, rows_removed
from .effects import effects_of
from .episodes import find_episodes
from .leads import columns_followed, fields_to_log
from .parts import Parts, Scope, split_run
from .stage import PARTS


@dataclass(frozen=True)
class Budget(Result):
    """What `explain` found. The time is TTFT, or KV time if `covers` is "kv".

    Attributes:
        parts: A row a part, with its `share`, the 95% interval `low` to `high`, `mean_s` and `basis`.
        slowest_parts: The same for the slowest tenth of the requests.
        requests: A row a request, in order of arrival, with its seconds in each part. They add up to `total_s`.
        time: `mean_s`, `p50_s`, `p90_s`, and the slowest tenth's `slowest_mean_s`.
        largest: The name of the largest part, or None if there is nothing to split.
        lead: Its share less the next one's.
        episodes: A row each: `start_s` and `end_s` from the first request, `requests`, `share` and `largest`.
        without_episodes: The budget of the other requests, if there are episodes.
        stages: For each fitted stage that holds requests up, its `share` and its fitted form.
        follows: The table's own columns that the unexplained time follows.
        to_log: Fields that the file lacks and that would settle what is unexplained.
        left_out: Requests that failed or have no first token, and so are not in the budget.
        queue_share: Of end-to-end time, for a file that times its queue but no first token.
        rows_removed: Whether the table was filtered after loading.
        failed_share: Of all the used requests, on either route.
        pipeline: The fitted stages, which a what-if replays.
    """

    covers: Scope
    parts: pd.DataFrame
    slowest_parts: pd.DataFrame = field(repr=False)
    requests: pd.DataFrame = field(repr=False)
    time: dict[str, float]
    largest: str | None
    lead: Estimate
    client_only: bool
    offloaded_only: bool
    label: str
    episodes: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    without_episodes: "Budget | None" = field(default=None, repr=False)
    stages: list[dict[str, Any]] = field(default_factory=list, repr=False)
    follows: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    to_log: list[str] = field(default_factory=list)
    left_out: int = 0
    queue_share: Estimate = field(default_factory=Estimate)
    rows_removed: bool = False
    failed_share: float = 0.0
    source: Source = field(default_factory=Source, repr=False)
    records: dict[str, Any] = field(default_factory=dict, repr=False)
    pipeline: Parts | None = field(default=None, repr=False)
    findings: Findings = field(default_factory=Findings, repr=False)

    @property
    def ttft(self) -> dict[str, float]:
        return {key: self.time[key] if self.covers == "ttft" else math.nan for key in ("mean_s", "p50_s", "p90_s")}

    def to_dict(self) -> dict[str, Any]:
        """The keys of `servebench explain --json`."""
        return self._shares() | {
            "episodes": self.episodes,
            "without_episodes": self.without_episodes._shares() if self.without_episodes else None,
            "stages": self.stages,
            "follows": self.follows,
            "to_log": self.to_log,
            "left_out": self.left_out,
            "failed_share": self.failed_share,
            "queue_share": self.queue_share,
            "records": self.records,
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


def _split(requests: pd.DataFrame) -> Parts:
    """Of the successes: the offloaded ones, or all if none is; their TTFT, or their KV time if they have none."""
    reported = is_success(requests)
    scope: Scope = "kv" if requests["ttft_s"][reported].isna().all() and requests["kv_s"].notna().any() else "ttft"
    offloaded = reported & requests["offloaded"].to_numpy(bool)
    return split_run(requests, offloaded if requests[f"{scope}_s"][offloaded].notna().any() else reported, scope)


def budget_of(requests: pd.DataFrame) -> Budget:
    """The budget, still without its `findings`."""
    parts = _split(requests)
    everyone = parts.everyone
    start = everyone["start_s"].to_numpy()
    rows = np.flatnonzero(parts.covered)
    rows = rows[start[rows].argsort(kind="stable")]
    table = everyone.take(rows).assign(total_s=parts.total_s[rows])
    table = table.assign(**{f"{part}_s": seconds[rows] for part, seconds in parts.seconds.items()})
    basis = {
        part: "measured" if part in parts.measured_s and parts.measured_s[part] >= 0.98 * seconds.sum() else "inferred"
        for part, seconds in parts.seconds.items()
    }
    offloaded_only = bool(len(rows) and parts.run.offloaded[rows].all())
    context: dict[str, Any] = {
        "covers": parts.scope,
        "client_only": parts.client_only,
        "offloaded_only": offloaded_only,
        "label": Source.of(requests).label,
    }
    stretches = find_episodes(start[rows], parts.total_s[rows])
    calm = np.ones(len(rows), bool)
    for stretch in stretches:
        calm[stretch] = False
    asked = requests["skip_reason"].isna().to_numpy() & (parts.run.offloaded | (not offloaded_only))
    return Budget(
        **context,
        **_summary(table, basis),
        episodes=_episodes(table, stretches),
        without_episodes=Budget(**context, **_summary(table[calm], basis)) if stretches else None,
        stages=[effect.numbers(parts.run) for effect in effects_of(parts)],
        follows=columns_followed(requests, parts),
        to_log=fields_to_log(requests, parts),
        left_out=int(asked.sum()) - len(rows),
        queue_share=queue_share(requests),
        rows_removed=rows_removed(requests),
        records=count_records(requests),
        failed_share=1 - parts.succeeded.sum() / (requests["skip_reason"].isna().sum() or math.nan),
        source=Source.of(requests),
        pipeline=parts,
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
        "largest": PARTS[first] if total_s.any() else None,
        "lead": lead,
    }


def _shares(table: pd.DataFrame, basis: dict[str, str]) -> pd.DataFrame:
    total_s = table["total_s"].to_numpy()
    rows = [
        (*share_interval(table[f"{part}_s"].to_numpy(), total_s), table[f"{part}_s"].mean(), basis[part])
        for part in PARTS
    ]
    return pd.DataFrame(rows, pd.Index(PARTS, name="part"), ["share", "low", "high", "mean_s", "basis"])


def _episodes(table: pd.DataFrame, stretches: list[slice]) -> pd.DataFrame:
    rows = [
        (
            inside["start_s"].iloc[0],
            inside["start_s"].iloc[-1],
            len(inside),
            inside["total_s"].sum() / table["total_s"].sum(),
            PARTS[_seconds(inside).sum(axis=0).argmax()],
        )
        for inside in (table.iloc[stretch] for stretch in stretches)
    ]
    return pd.DataFrame(rows, columns=["start_s", "end_s", "requests", "share", "largest"])
