"""How the mean of each part of TTFT changed."""

from typing import Any

import numpy as np
import pandas as pd

from ..core.stats import Estimate
from ..core.table import ttft_parts
from ..pipeline.causes import PARTS
from .intervals import clearly_beyond
from .sides import MIN_REQUESTS, Sides

OFFSET = 0.02  # of the mean TTFT. It is added to each part, so that one near zero has a ratio
MIN_MOVE = 0.03  # of the mean TTFT
MIN_UNEXPLAINED_MOVE = 0.15


def compare_parts(sides: Sides) -> pd.DataFrame:
    """Return each fitted part's mean and its change, by part. It is empty unless all budgets are of one kind."""
    budgets = [run.budget for run in sides.runs]
    one_kind = len({(budget.covers, budget.shows) for budget in budgets}) == 1
    rows = []
    if one_kind and all(budget.largest and not budget.unsplit for budget in budgets):
        rows = [_part_row(sides, part) for part in PARTS]
    columns = ["part", "baseline_s", "candidate_s", "change_s", "low_s", "high_s", "moved"]
    return pd.DataFrame(rows, columns=columns).set_index("part")


def _part_row(sides: Sides, part: str) -> tuple[Any, ...]:
    """Return one part's row. Waits grow by factors, so its interval is that of a ratio."""
    whole = sides.samples(lambda run: run.budget.requests[f"{part}_s"])
    pairs, _ = sides.paired([run.budget.requests[f"{part}_s"] for run in sides.runs])
    samples = pairs or whole
    baseline_s, candidate_s = whole.values(np.mean)
    total_s = sides.baseline[0].budget.time["mean_s"]
    change_s = candidate_s - baseline_s
    offset_s = OFFSET * total_s
    ratio = Estimate()
    if samples.size >= MIN_REQUESTS:
        ratio = samples.ratio(lambda seconds: seconds.mean() + offset_s, 0.95)
    _, low_s, high_s = (np.array(ratio) - 1) * (baseline_s + offset_s)
    min_move = MIN_UNEXPLAINED_MOVE if part == "unexplained" else MIN_MOVE
    moved = clearly_beyond(ratio, 1) and abs(change_s) > min_move * total_s
    return part, baseline_s, candidate_s, change_s, np.minimum(low_s, change_s), np.maximum(high_s, change_s), moved


def moved_parts(parts: pd.DataFrame) -> pd.DataFrame:
    """Return the parts that moved by more than their noise, the largest change first."""
    return parts[parts["moved"].astype(bool)].sort_values("change_s", key=abs, ascending=False)


def compare_phases(sides: Sides) -> pd.DataFrame:
    """Return the mean of each phase of TTFT that timestamps bound, over all successes."""
    baseline_s, candidate_s = (pd.concat(side).mean() for side in sides.each(lambda run: ttft_parts(run.successes)))
    table = pd.DataFrame({"baseline_s": baseline_s, "candidate_s": candidate_s, "change_s": candidate_s - baseline_s})
    return table.reset_index(names="phase").dropna().query("baseline_s > 0 or candidate_s > 0")
