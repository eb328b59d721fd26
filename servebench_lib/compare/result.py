"""What a comparison holds."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ..core.findings import Findings, Result
from ..core.source import count_records
from ..pipeline.budget import Budget
from ..readers.server_logs import Servers
from .overall import Overall
from .reasons import OWN_COSTS
from .sides import Side


@dataclass(frozen=True)
class Comparison(Result):
    """What `compare_runs` found.

    Attributes:
        changes: A row for each metric and statistic, with its own verdict.
        mix: Each side's lengths, load and cause. `differing` names the columns in which they are not alike.
        causes: Those of KV time that each side's runs show.
        ttft: The mean of each phase that stamps bound, over all requests.
        paired: How many requests were found in both runs, and `paired_by` by which key.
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
    causes: tuple[list[str], list[str]] = ([], [])
    differing: list[str] = field(default_factory=list)
    parts: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    settings: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    budgets: tuple[list[Budget], list[Budget]] = field(default=([], []), repr=False)
    servers: tuple[list[Servers], list[Servers]] = field(default=([], []), repr=False)

    @property
    def verdict(self) -> str:
        """One for the whole comparison: "better", "worse", "no_difference" or "too_few"."""
        return self.overall.verdict

    @property
    def inconclusive(self) -> bool:
        """Whether a change that matters was neither shown nor ruled out."""
        return self.overall.inconclusive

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
            "longer_by": self.overall.longer_by,
            "min_change": self.min_change,
            "paired": self.paired,
            "paired_by": self.paired_by,
            "closed_loop": self.closed_loop,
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
