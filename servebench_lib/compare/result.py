"""What a comparison holds."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ..core.results import Findings, Result
from ..core.source import count_records
from ..pipeline.budget import Budget
from ..readers.server_logs import Servers
from .changes import TTFT_PHASES
from .confounds import Reason
from .split import Split
from .verdict import Overall

_JSON_ATTRIBUTES = [
    *("verdict", "inconclusive", "comparable", "changed", "min_change", "paired", "paired_by", "closed_loop"),
    *("prompts_grew_by", "changes", "groups", "cohorts", "mix", "settings"),
]


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """What `compare_runs` found. A pair of values is the baseline's and the candidate's.

    Attributes:
        changes: A row for each metric and statistic, with its own verdict.
        overall: The verdict, and the rows of `changes` that decide it.
        split: What differs in the workload and in the system, and how much of the change comes from each.
        parts: The mean of each fitted part of TTFT, and its change with a 95% interval.
        ttft: The mean of each phase of TTFT that timestamps bound.
        settings: The servers' settings that differ.
        groups: The change in the median for each value of the column `by`.
        cohorts: If the routes differ, p50 and p90 of TTFT and TPOT for the same requests, by the candidate's route.
        pairs: A row for each request that both runs sent, with its `cohort` and each side's route and latencies.
        mix: Each side's lengths, load and cause of KV time.
        paired: How many requests were found in both runs, and `paired_by` by which key.
        warmer: The side, 0 or 1, that found much more in the prefix cache.
        cut_short: The side that replays the other's requests but stops early.
        prompts_grew_by: The tokens by which every prompt grew.
        sides: Each side's request tables. `budgets` has their fits, and `servers` their logs.
    """

    changes: pd.DataFrame
    overall: Overall
    split: Split
    parts: pd.DataFrame
    ttft: pd.DataFrame
    settings: pd.DataFrame
    groups: pd.DataFrame
    cohorts: pd.DataFrame
    pairs: pd.DataFrame
    mix: pd.DataFrame
    min_change: float
    paired: int
    paired_by: str | None
    closed_loop: bool
    warmer: int | None
    cut_short: int | None
    prompts_grew_by: int
    names: list[str]
    sides: list[list[pd.DataFrame]]
    budgets: list[list[Budget]]
    servers: list[list[Servers]]
    findings: Findings = field(default_factory=Findings)

    @property
    def label(self) -> str:
        """The names of both sides."""
        return f"{self.names[1]} against {self.names[0]}"

    @property
    def verdict(self) -> str:
        """The verdict on the whole comparison: "better", "worse", "no_difference" or "too_few"."""
        return self.overall.verdict

    @property
    def inconclusive(self) -> bool:
        """Whether a change that matters was neither shown nor ruled out."""
        return self.overall.inconclusive

    @property
    def changed(self) -> list[str]:
        """What changed: "workload", "system", both or neither."""
        return self.split.changed

    @property
    def comparable(self) -> bool:
        """False if one side's warmer prefix cache accounts for what moved."""
        return Reason.CACHE not in set(self.changes["explained_by"])

    @property
    def parts_show_it(self) -> bool:
        """Whether there are `parts`, and the verdict rests on TTFT or a phase of it."""
        about_ttft = any(row["metric"] in ("ttft", *TTFT_PHASES) for row in self.overall.deciding[:1])
        return about_ttft and not self.parts.empty

    def to_dict(self) -> dict[str, Any]:
        """Return the keys of `servebench compare --json`."""
        return {name: getattr(self, name) for name in _JSON_ATTRIBUTES} | {
            "longer_by": next((row["longer_by"] for row in self.overall.deciding), None),
            "separable": self.split.separable,
            "differences": [each._asdict() for each in self.split.differences],
            "anomalies": self.split.anomalies,
            "cost_ratios": self.split.costs,
            "split": self.split.amounts,
            "parts": self.parts.to_dict("index"),
            "phases": self.ttft,
            "logs": [[log for servers in side for log in servers.logs] for side in self.servers],
            "log_warnings": [text for side in self.servers for servers in side for text in servers.warnings],
            "records": [count_records(run) for side in self.sides for run in side],
        }
