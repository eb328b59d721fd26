"""What a comparison holds, the parts and settings that differ in it, and what a CI gate asks of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ..core.errors import InputError
from ..core.findings import Findings, Result
from ..core.source import count_records
from ..core.stats import BLOCKS, Array
from ..pipeline.budget import Budget
from ..pipeline.causes import PARTS
from ..readers.server_logs import Servers
from ..readers.settings import shown
from .changes import STRAGGLERS
from .confounds import CACHE, CUT_SHORT, OUTPUTS
from .noise import Noise
from .sides import Runs, Side
from .verdict import Overall, overall

OWN_COSTS = ("prefill", "copy")
_FLOOR = 0.02  # of the mean time, added to each part so that one near zero has a ratio
_PART_COLUMNS = ["part", "baseline_s", "candidate_s", "change_s", "low_s", "high_s"]


@dataclass(frozen=True)
class Comparison(Result):
    """What `compare_runs` found.

    Attributes:
        changes: A row for each metric and statistic, with its own verdict.
        mix: Each side's lengths, load and cause. `differing` names the columns in which they are not alike.
        causes: Those of KV time that each side's runs show.
        ttft: The mean of each phase that timestamps bound, over all requests.
        paired: How many requests were found in both runs, and `paired_by` by which key.
        warmer: The side, 0 or 1, that found much more in the prefix cache, as `cut_short` is the one that holds only
            some of the other's requests.
        parts: The mean of each part of the two budgets, and its change with a 95% interval.
        settings: The servers' settings that differ.
        budgets: Those of each side's runs, as `servers` has their logs.
    """

    changes: pd.DataFrame
    mix: pd.DataFrame
    ttft: pd.DataFrame
    findings: Findings
    sides: tuple[Side, Side] = field(repr=False)
    overall: Overall = field(default=Overall("too_few", True, [], []), repr=False)
    min_change: float = 0.05
    paired: int = 0
    paired_by: str | None = None
    closed_loop: bool = False
    warmer: int | None = None
    cut_short: int | None = None
    prompts_grew_by: int = 0
    causes: tuple[list[str], list[str]] = ([], [])
    differing: list[str] = field(default_factory=list)
    parts: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    settings: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    budgets: tuple[list[Budget], list[Budget]] = field(default=([], []), repr=False)
    servers: tuple[list[Servers], list[Servers]] = field(default=([], []), repr=False)

    @property
    def label(self) -> str:
        return " against ".join(self.mix["runs"][::-1])

    @property
    def verdict(self) -> str:
        """One for the whole comparison: "better", "worse", "no_difference" or "too_few"."""
        return self.overall.verdict

    @property
    def inconclusive(self) -> bool:
        """Whether a change that matters was neither shown nor ruled out."""
        return self.overall.inconclusive

    @property
    def comparable(self) -> bool:
        """False if one side's warmer prefix cache accounts for what moved."""
        return CACHE not in set(self.changes["explained_by"])

    @property
    def parts_show_it(self) -> bool:
        """Whether there are `parts`, and the verdict rests on TTFT or a phase of it."""
        metrics = {row["metric"] for row in self.overall.deciding[:1]}
        return bool(len(self.parts) and metrics & {"ttft", "queue", "prefill", "kv"})

    @property
    def own_costs(self) -> pd.DataFrame:
        return self.parts[self.parts.index.isin(OWN_COSTS)]

    def to_dict(self) -> dict[str, Any]:
        """The keys of `servebench compare --json`."""
        return {
            "verdict": self.verdict,
            "inconclusive": self.inconclusive,
            "comparable": self.comparable,
            "longer_by": self.overall.longer_by,
            "min_change": self.min_change,
            "paired": self.paired,
            "paired_by": self.paired_by,
            "closed_loop": self.closed_loop,
            "prompts_grew_by": self.prompts_grew_by,
            "changes": self.changes,
            "inverse_ratios": 1
            / self.changes[["ratio", "ratio_high", "ratio_low"]].set_axis(["ratio", "low", "high"], axis=1),
            "mix": self.mix,
            "parts": self.parts.to_dict("index"),
            "settings": self.settings,
            "logs": [[log for servers in side for log in servers.logs] for side in self.servers],
            "phases": self.ttft,
            "mean_ttft_change_s": self.ttft["change_s"].sum(),
            "records": [count_records(run) for side in self.sides for run in side],
        }

    def shown(self) -> tuple[Findings, pd.DataFrame]:
        return self.findings, self.changes


def moved_parts(before: Sequence[Budget], after: Sequence[Budget], runs: Runs) -> pd.DataFrame:
    """Each part's mean on both sides, indexed by part. Empty unless all budgets are of one kind.

    Waits grow by factors, so the interval is that of a ratio.
    """
    kinds = {(budget.covers, budget.client_only) for budget in (*before, *after)}
    if len(kinds) > 1 or not all(budget.largest for budget in (*before, *after)):
        return pd.DataFrame(columns=_PART_COLUMNS).set_index("part")
    sides, noise = (
        [[budget.requests for budget in side] for side in (before, after)],
        Noise(pooled=len(before) == len(after) == 1),
    )
    if runs.pairs:
        places = zip(sides, runs.ordered, runs.pairs.rows, strict=True)
        pairs = [side[0].reindex(ordered[0].index[rows]) for side, ordered, rows in places]
        both = pairs[0]["total_s"].notna().to_numpy() & pairs[1]["total_s"].notna().to_numpy()
        if both.sum() >= 0.8 * min(len(side[0]) for side in sides):
            sides, noise = [[table[both]] for table in pairs], Noise(runs.paired_blocks, matched=True)
    rows, floor_s = [], _FLOOR * before[0].time["mean_s"]
    for part in PARTS:
        was, became = (float(np.mean([b.parts["mean_s"][part] for b in side])) for side in (before, after))
        low = high = math.nan
        if min(len(table) for side in sides for table in side) >= 5 * BLOCKS:
            units = [np.log(_units(side, f"{part}_s", noise.blocks) + floor_s) for side in sides]
            low, high = (was + floor_s) * np.expm1(noise.interval(units[0], units[1])[1:])
        change = became - was
        rows.append((part, was, became, change, np.minimum(low, change), np.maximum(high, change)))
    return pd.DataFrame(rows, columns=_PART_COLUMNS).set_index("part")


def _units(side: list[pd.DataFrame], column: str, blocks: int) -> Array:
    seconds = [table[column].to_numpy() for table in side]
    return np.array([unit.mean() for unit in (seconds if len(side) > 1 else np.array_split(seconds[0], blocks))])


def differing_settings(before: Sequence[Servers], after: Sequence[Servers]) -> pd.DataFrame:
    """Of the servers and settings that both sides logged. One that varies within a side is shown as a list."""

    def side(runs: list[list[Any]]) -> Any:
        return list(map(shown, runs)) if runs[1:] else shown(runs[0])

    was, became = _settings(before), _settings(after)
    rows = [(*key, side(was[key]), side(became[key])) for key in was if key in became and was[key] != became[key]]
    return pd.DataFrame(rows, columns=["server", "name", "baseline", "candidate"], dtype=object)


def _settings(side: Sequence[Servers]) -> dict[tuple[str, str], list[list[Any]]]:
    """For each server and setting, the hosts' values in each run that differs."""
    found: dict[tuple[str, str], list[list[Any]]] = {}
    for servers in side:
        for server, settings in servers.started_with.items():
            for name, values in settings.items():
                if (values := sorted(values, key=lambda value: str(getattr(value, "digest", value)))) not in (
                    runs := found.setdefault((server, name), [])
                ):
                    runs.append(values)
    return found


class Gate(NamedTuple):
    """`fails` says why a CI job should, or is empty."""

    fails: str
    unsure: bool

    @classmethod
    def of(cls, comparisons: Sequence[Comparison], only: Sequence[str] | None) -> Self:
        """`only` names metrics, or measures such as "kv:p50". A measure that is named must itself be settled."""
        tables = [c.changes.assign(measure=c.changes["metric"] + ":" + c.changes["stat"]) for c in comparisons]
        unsure = [c.inconclusive for c in comparisons]
        if only:
            rows = pd.concat(tables)
            if unknown := set(only) - {*rows["metric"], *rows["measure"], *STRAGGLERS}:
                raise InputError(
                    f"--only {', '.join(sorted(unknown))}: these runs have {', '.join(rows['measure'].unique())}"
                )
            tables = [table[table["metric"].isin(only) | table["measure"].isin(only)] for table in tables]
            unsure = [overall(t).inconclusive or any(t["inconclusive"] & t["measure"].isin(only)) for t in tables]
        outage = any((c.changes.query("metric == 'failed'")["candidate"] == 1).any() for c in comparisons)
        reasons = ("every request failed" if outage else _why_it_fails(table, named=bool(only)) for table in tables)
        return cls(next(filter(None, reasons), ""), any(unsure))


def _why_it_fails(changes: pd.DataFrame, *, named: bool) -> str:
    """Longer outputs are no fault, unless the measure that they move was `named`. Longer prompts still slow users."""
    excused = changes["explained_by"].isin([] if named else [OUTPUTS, CUT_SHORT])
    if len(worse := changes[(changes["verdict"] == "worse") & ~excused]):
        return f"{worse['measure'].iloc[0]} is worse"
    if CACHE in set(changes["explained_by"]):
        return "the runs are not comparable"
    judged = changes[changes["verdict"] != "too_few"]
    shown = (named and len(judged)) or (judged["stat"] == "p50").any() or (judged["verdict"] == "better").any()
    return "" if shown else "nothing could be judged"
