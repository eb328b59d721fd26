"""What a comparison holds, and the parts and settings that differ in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..core.findings import Findings, Result
from ..core.source import count_records
from ..core.stats import BLOCKS, Array
from ..pipeline.budget import Budget
from ..pipeline.causes import PART_NAMES, PARTS
from ..readers.server_logs import Servers
from ..readers.settings import shown
from .confounds import CACHE
from .noise import Noise
from .sides import Runs, Side
from .split import Split
from .verdict import Overall, row_name, row_verdict

_WORTH_NAMING = 0.03  # of the mean time, for a part's change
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
        split: What differs in the workload and in the system, and how much of the change comes from each.
        groups: The change in the median for each value of the column `by`.
        names: Those of the two sides, for a reader.
        budgets: Those of each side's runs, as `servers` has their logs.
    """

    changes: pd.DataFrame
    mix: pd.DataFrame
    ttft: pd.DataFrame
    findings: Findings
    sides: tuple[Side, Side] = field(repr=False)
    overall: Overall = field(default=Overall("too_few", True, [], []), repr=False)
    groups: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    split: Split = field(default_factory=Split, repr=False)
    names: tuple[str, str] = ("the baseline", "the candidate")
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
        text, mark = " against ".join(self.names[::-1]), " (synthetic)"
        return f"{text.replace(mark, '')}, both synthetic" if text.count(mark) == 2 else text

    @property
    def verdict(self) -> str:
        """One for the whole comparison: "better", "worse", "no_difference" or "too_few"."""
        return self.overall.verdict

    @property
    def changed(self) -> list[str]:
        """Holds "workload", "system", both or neither."""
        return self.split.changed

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
    def parts_in_words(self) -> pd.DataFrame:
        """The `parts` that took any time."""
        parts = self.parts[self.parts[["baseline_s", "candidate_s"]].any(axis="columns")]
        return parts.rename(index=PART_NAMES).reset_index()

    def to_dict(self) -> dict[str, Any]:
        """The keys of `servebench compare --json`."""
        return {
            "verdict": self.verdict,
            "inconclusive": self.inconclusive,
            "comparable": self.comparable,
            **self.split.to_dict(),
            "longer_by": self.overall.longer_by,
            "min_change": self.min_change,
            "paired": self.paired,
            "paired_by": self.paired_by,
            "closed_loop": self.closed_loop,
            "prompts_grew_by": self.prompts_grew_by,
            "changes": self.changes,
            "inverse_ratios": 1
            / self.changes[["ratio", "ratio_high", "ratio_low"]].set_axis(["ratio", "low", "high"], axis=1),
            "groups": self.groups,
            "mix": self.mix,
            "parts": self.parts.to_dict("index"),
            "settings": self.settings,
            "logs": [[log for servers in side for log in servers.logs] for side in self.servers],
            "phases": self.ttft,
            "mean_ttft_change_s": self.ttft["change_s"].sum(),
            "records": [count_records(run) for side in self.sides for run in side],
        }

    def shown(self) -> tuple[Findings, pd.DataFrame]:
        rows = self.changes.to_dict("records")
        table = self.changes.loc[:, "baseline":"ratio_high"].assign(verdict=list(map(row_verdict, rows)))
        return self.findings, table.set_axis(pd.Index(map(row_name, rows), name="measure")).reset_index()


def moved_parts(before: Sequence[Budget], after: Sequence[Budget], runs: Runs) -> pd.DataFrame:
    """Each part's mean on both sides, indexed by part. Empty unless all budgets are of one kind.

    Waits grow by factors, so the interval is that of a ratio.
    """
    kinds = {(budget.covers, budget.client_only) for budget in (*before, *after)}
    if len(kinds) > 1 or not all(budget.largest and not budget.unsplit for budget in (*before, *after)):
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


def clearly_moved(parts: pd.DataFrame) -> list[str]:
    """Those of `moved_parts` whose change is beyond noise and large enough to matter, the largest first."""
    clear = parts[(parts["low_s"] > 0) | (parts["high_s"] < 0)]
    shares = clear["change_s"].abs().sort_values(ascending=False) / parts["baseline_s"].sum()
    return [str(part) for part, share in shares.items() if share > _WORTH_NAMING * (5 if part == "unexplained" else 1)]


def _units(side: list[pd.DataFrame], column: str, blocks: int) -> Array:
    seconds = [table[column].to_numpy() for table in side]
    return np.array([unit.mean() for unit in (seconds if len(side) > 1 else np.array_split(seconds[0], blocks))])


def differing_settings(before: Sequence[Servers], after: Sequence[Servers]) -> pd.DataFrame:
    """Of the servers and settings that both sides logged. One that varies within a side is shown as a list."""

    def side(runs: list[list[Any]]) -> Any:
        return list(map(shown, runs)) if runs[1:] else shown(runs[0])

    was, became = _settings(before), _settings(after)
    if all(servers.engine in ("vllm", "") for servers in (*before, *after)):  # which logs only what is not its default
        both = {server for server, _ in was} & {server for server, _ in became}
        defaults: dict[tuple[str, str], list[list[Any]]] = {
            key: [["default"]] for key in was | became if key[0] in both
        }
        was, became = defaults | was, defaults | became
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
