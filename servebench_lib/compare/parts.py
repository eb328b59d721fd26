"""How the mean of each part of TTFT changed."""

from typing import Any

import numpy as np
import pandas as pd

from ..core.stats import Estimate
from ..core.table import ttft_parts
from ..pipeline.causes import PARTS
from .intervals import Samples, clearly_beyond
from .sides import MIN_REQUESTS, Sides

OFFSET = 0.02  # of the mean TTFT. It is added to each part, so that one near zero has a ratio
MIN_MOVE = 0.03  # of the mean TTFT
MIN_UNEXPLAINED_MOVE = 0.15


def compare_parts(sides: Sides) -> pd.DataFrame:
    """Return each fitted part's mean and its change, by part. It is empty unless all budgets are of one kind."""
    budgets = [run.budget for run in sides.runs]
    one_kind = len({(budget.covers, budget.client_only) for budget in budgets}) == 1
    rows = []
    if one_kind and all(budget.largest and not budget.unsplit for budget in budgets):
        tables = sides.each(lambda run: run.budget.requests)
        rows = [_part_row(part, Samples.of(tables, f"{part}_s"), budgets[0].time["mean_s"]) for part in PARTS]
    columns = ["part", "baseline_s", "candidate_s", "change_s", "low_s", "high_s", "moved"]
    return pd.DataFrame(rows, columns=columns).set_index("part")


def _part_row(part: str, samples: Samples, total_s: float) -> tuple[Any, ...]:
    """Return one part's row. Waits grow by factors, so its interval is that of a ratio."""
    baseline_s, candidate_s = samples.values(np.mean)
    change_s = candidate_s - baseline_s
    offset_s = OFFSET * total_s
    ratio = Estimate()
    if samples.size >= MIN_REQUESTS:
        ratio = samples.ratio(lambda seconds: seconds.mean() + offset_s, 0.95)
    _, low_s, high_s = (np.array(ratio) - 1) * (baseline_s + offset_s)
    min_move = MIN_UNEXPLAINED_MOVE if part == "unexplained" else MIN_MOVE
    moved = clearly_beyond(ratio, 1) and abs(change_s) > min_move * total_s
    return part, baseline_s, candidate_s, change_s, low_s, high_s, moved


def moved_parts(parts: pd.DataFrame) -> pd.DataFrame:
    """Return the parts that moved by more than their noise, the largest change first."""
    return parts[parts["moved"].astype(bool)].sort_values("change_s", key=abs, ascending=False)


def compare_phases(sides: Sides) -> pd.DataFrame:
    """Return the mean of each phase of TTFT that timestamps bound, over all successes."""
    table = sides.means(lambda run: ttft_parts(run.successes).mean()).T
    table.columns = ["baseline_s", "candidate_s"]
    table["change_s"] = table["candidate_s"] - table["baseline_s"]
    return table.reset_index(names="phase").dropna().query("baseline_s > 0 or candidate_s > 0")
