"""Why two sides differ: the parts of their budgets, and their servers' settings."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..core.stats import BLOCKS, Array
from ..pipeline.budget import Budget
from ..pipeline.stage import PARTS
from ..readers.server_logs import Servers
from .noise import Noise
from .sides import Runs

OWN_COSTS = ("prefill", "copy")
_FLOOR = 0.02  # of the mean time, added to each part so that one near zero has a ratio
_PART_COLUMNS = ["part", "baseline_s", "candidate_s", "change_s", "low_s", "high_s"]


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
    was, became = (_settings(side) for side in (before, after))
    rows = [
        (*key, *(values if values[1:] else values[0] for values in (was[key], became[key])))
        for key in was
        if key in became and was[key] != became[key]
    ]
    return pd.DataFrame(rows, columns=["server", "name", "baseline", "candidate"], dtype=object)


def _settings(side: Sequence[Servers]) -> dict[tuple[str, str], list[object]]:
    found: dict[tuple[str, str], list[object]] = {}
    for servers in side:
        for server, settings in servers.settings.items():
            for name, value in settings.items():
                if value not in (values := found.setdefault((server, name), [])):
                    values.append(value)
    return found
