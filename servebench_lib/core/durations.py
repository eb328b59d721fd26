"""Timestamps that a file gives as a duration from another timestamp."""

import numpy as np
import pandas as pd

from .source import Source
from .table import PHASES, STAMPS
from .values import to_numbers

_ROUNDING_S = 0.002
# The spans from arrival come first, since a sum of short phases can miss the time between them.
_ORDER = ("ttft_s", "e2e_s", "queue_s", "kv_s", "prefill_s", "decode_s")


def add_missing_stamps(rows: pd.DataFrame, source: Source) -> None:
    """Fill each timestamp column that is empty from a duration whose other end is known."""
    pending = [name for name in _ORDER if name in rows]
    while name := next((each for each in pending if _has_one_end(rows, each)), None):
        pending.remove(name)
        _add_stamp(rows, name, source)


def _has_one_end(rows: pd.DataFrame, duration: str) -> bool:
    return sum(rows[stamp].notna().any() for stamp in PHASES[duration]) == 1


def _add_stamp(rows: pd.DataFrame, duration: str, source: Source) -> None:
    start, end = PHASES[duration]
    duration_s, _ = to_numbers(rows[duration])
    duration_s = np.where(duration_s < 0, np.nan, duration_s)
    if rows[start].notna().any():
        missing = end
        derived = rows[start] + duration_s
    else:
        missing = start
        derived = rows[end] - duration_s
    if missing == "t_prefill_done" and duration == "prefill_s":
        # In a record with no class, this timestamp means that the request was offloaded. A prefill time does not.
        derived = derived.where(rows["route_class"].notna())
    if derived.isna().all():
        return

    place = STAMPS.index(missing)
    earliest = rows[list(STAMPS[:place])].max(axis="columns")
    latest = rows[list(STAMPS[place + 1 :])].min(axis="columns")
    in_order = derived.clip(earliest, latest)
    conflicts = (in_order - derived).abs() > _ROUNDING_S
    if conflicts.sum() > derived.count() / 2:
        raise source.error(
            f"record {conflicts.idxmax() + 1}: {duration} puts {missing} outside the request's other timestamps, "  # type: ignore[operator]
            f"as in {conflicts.sum():,} records; durations must be in seconds"
        )
    rows[missing] = in_order.mask(conflicts, derived)
    source.derived = [*source.derived, missing]
