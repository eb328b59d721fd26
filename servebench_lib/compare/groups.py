"""The change in latency for some of the requests: each value of a column, or each cohort."""

from collections.abc import Iterator

import pandas as pd

from ..core.columns import groups_of
from ..core.table import OUTSIDE
from .changes import COLUMNS, Row, latency_rows
from .cohorts import members
from .sides import Run, Sides

_UNTIMED = {"metric": "ttft", "stat": "p50", "verdict": "too_few", "inconclusive": True}  # a group with no success


def medians_by_group(sides: Sides, columns: list[pd.DataFrame], by: str, min_change: float) -> pd.DataFrame:
    """Return a row for every group, also for one that a side lacks. Groups are formed over all runs' `columns`."""
    for table in columns:
        groups_of(table, by)  # reports a missing column with the name of its file
    groups = groups_of(pd.concat([table[[by]] for table in columns], keys=range(len(columns))), by)
    numbers = groups.index.get_level_values(0)
    rows = []
    for group in groups.drop_duplicates().sort_values():
        chosen = [groups[numbers == number].droplevel(0) == group for number in range(len(columns))]
        median = next(_changes_among(sides, chosen, min_change), _UNTIMED)
        rows.append(median | {"group": f"{by}={group}", "explained_by": ""})
    return pd.DataFrame(rows, columns=["group", *COLUMNS, "explained_by"])


def cohort_changes(sides: Sides, cohorts: list[pd.DataFrame], min_change: float) -> pd.DataFrame:
    """Return p50 and p90 of TTFT and TPOT for each cohort, with its `requests` in the candidate."""
    rows = []
    for name, chosen in members(cohorts).items() if cohorts else ():
        selected = [mask & run.requests["skip_reason"].isna() for mask, run in zip(chosen, sides.runs, strict=True)]
        if not any(mask.any() for mask in selected):
            continue
        changes = _changes_among(sides, chosen, min_change, ("ttft", "tpot"))
        offloaded = any(run["offloaded"][mask].any() for run, mask in zip(cohorts, chosen, strict=True))
        about = {"cohort": name, "offloaded": offloaded, "requests": int(selected[-1].sum() or selected[0].sum())}
        rows += [row | about for row in [row for row in changes if row["stat"] != "p99"] or [_UNTIMED]]
    return pd.DataFrame(rows, columns=["cohort", "offloaded", "requests", *COLUMNS]).assign(explained_by="")


def _changes_among(
    sides: Sides, chosen: list["pd.Series[bool]"], min_change: float, metrics: tuple[str, ...] | None = None
) -> Iterator[Row]:
    tables = (run.requests for run in sides.runs)
    runs = [
        Run(table.assign(skip_reason=table["skip_reason"].where(mask, OUTSIDE)))
        for table, mask in zip(tables, chosen, strict=True)
    ]
    count = len(sides.baseline)
    return latency_rows(Sides(runs[:count], runs[count:]), min_change, pd.DataFrame(), metrics)
