"""Which records are transfers, what their size is, and which of them a search looks at."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..stats import Array
from ..table import KV_PARTS, STAMPS

_STRETCHES, _STRETCH = 8, 400
_WHOLE_UP_TO = 20_000


@dataclass(frozen=True)
class Unit:
    """What a transfer's size is counted in."""

    column: str
    noun: str
    name: str
    per: float  # costs are seconds per this many
    per_words: str
    per_key: str


TOKENS = Unit("input_length", "input length", "tokens", 1e3, "1k tokens", "s_per_1k")
BYTES = Unit("kv_bytes", "KV size", "bytes", 1e9, "GB", "s_per_gb")


def unit_of(requests: pd.DataFrame) -> Unit:
    only_bytes = requests["input_length"].isna().all() and requests["kv_bytes"].notna().any()
    return BYTES if only_bytes else TOKENS


def skip_reasons(requests: pd.DataFrame) -> "pd.Series[Any]":
    """Why each row is not a transfer to report on; missing for the rows that are."""
    offloaded, unit = requests["offloaded"].to_numpy(), unit_of(requests)
    faults = {"not offloaded" if offloaded.any() else "with no offload on record": ~offloaded}
    faults["unfinished or failed"] = (requests["outcome"] != "ok").to_numpy()
    for name in STAMPS:
        missing = requests[name].isna().to_numpy()
        if name in ("t_prefill_done", "t_first_token") or not missing[offloaded].all():
            faults[f"without {name}"] = missing
    faults[f"with {unit.column} zero or missing"] = ~(requests[unit.column].to_numpy() > 0)
    earlier, names = requests["skip_reason"].factorize()
    reasons = list(dict.fromkeys([*names, *faults]))
    codes = np.select([earlier >= 0, *faults.values()], [earlier, *map(reasons.index, faults)], default=-1)
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index(reasons)), index=requests.index)


def transfers(requests: pd.DataFrame, reasons: "pd.Series[Any]") -> pd.DataFrame:
    """The rows that `skip_reasons` gave no reason, which the KV tables are about, in order of `t_prefill_done`."""
    rows = np.flatnonzero(reasons.isna())
    rows = rows[requests["t_prefill_done"].to_numpy()[rows].argsort(kind="stable")]
    unit = unit_of(requests)
    names = ["input_length", "cache_hit", "kv_bytes", "t_prefill_done", "prefill_s", "kv_s", "ttft_s"]
    names += [name for name in (*KV_PARTS, "decode_alloc_wait_s") if name in requests]
    table = requests[names].take(rows)
    table[unit.per_key] = table["kv_s"] / table[unit.column] * unit.per
    return table


def timeline(requests: pd.DataFrame, begin: str, finish: str) -> pd.DataFrame:
    """What a search needs, by start time: the `scored` transfers and all that they could meet.

    Transfers run from the stamp `begin` to the stamp `finish`. Rows that are not `moving` were
    served in place and only hold decode memory. In a large dump, only some stretches are scored.
    `attrs` has the number of `transfers` before that cut, and the time that the rows cover.
    """

    def column(name: str, otherwise: Array | float = np.nan) -> Array:
        values = requests[name].to_numpy(float) if name in requests else np.nan
        return np.where(np.isnan(values), otherwise, values)

    first, done = column("t_first_token"), column("t_done")
    start = column(begin, column("t_decode_sent", column("t_prefill_done")))
    moving = requests["offloaded"].to_numpy() & ~np.isnan(start)
    start = np.where(moving, start, column("t_proxy_recv"))
    end = column(finish, column("t_first_token", done))
    scored = skip_reasons(requests).isna().to_numpy()
    if scored.any():  # a transfer with no end that began just before the dump is still in flight
        last, longest = end[scored].max(), (end - start)[scored].max()
        end = np.where(np.isnan(end) & moving & (start > last - longest), last, end)
    size, done = np.nan_to_num(column(unit_of(requests).column)), np.fmax(done, end)
    rows = np.flatnonzero(end >= start)
    rows = rows[start[rows].argsort(kind="stable")]
    targets = _stretches(rows[scored[rows]], (end - start) / np.maximum(size, 1))
    gaps_s = np.diff(start[rows], prepend=start[rows[:1]])
    if len(rows) > _WHOLE_UP_TO and len(targets):
        latest = np.r_[-np.inf, np.maximum.accumulate(end[targets])]
        near = latest[np.searchsorted(start[targets], done[rows], "right")] >= start[rows]
        rows, gaps_s = rows[near], gaps_s[near]
    origin, chosen = start[rows[0]] if len(rows) else 0.0, requests.iloc[rows]
    table = pd.DataFrame(
        {
            "scored": np.isin(rows, targets),
            "moving": moving[rows],
            "start": start[rows] - origin,
            "end": end[rows] - origin,
            "first": np.fmax(first, end)[rows] - origin,
            "done": done[rows] - origin,
            "size": size[rows],
            "uncached": size[rows] - chosen["cache_hit"].fillna(0).to_numpy(),
            "output": chosen["output_length"].fillna(0).to_numpy(),
            "kv_s": chosen["kv_s"].to_numpy(),
            "ttft_s": chosen["ttft_s"].to_numpy(),
            "copy_s": column("kv_copy_s")[rows] if "kv_copy_s" in requests else np.nan,
            "prefill_worker": chosen["prefill_worker"].fillna("unnamed").to_numpy(),
            "decode_worker": chosen["decode_worker"].fillna("unnamed").to_numpy(),
        }
    )
    table["pair"] = table["prefill_worker"].astype("str") + " to " + table["decode_worker"].astype("str")
    table.attrs = {"transfers": int(scored.sum()), "covered_s": max(float(gaps_s.sum()), 1e-9)}
    return table


def _stretches(rows: Array, slowness: Array) -> Array:
    """Runs of consecutive transfers, spread evenly from the calmest to the most congested.

    Rows picked at random would lose the overlap between them.
    """
    if len(rows) <= _STRETCHES * _STRETCH:
        return rows
    runs = rows[: len(rows) // _STRETCH * _STRETCH].reshape(-1, _STRETCH)
    ranked = slowness[runs].mean(axis=1).argsort()
    picks = ((np.arange(_STRETCHES) + 0.5) / _STRETCHES * len(runs)).astype(int)
    return np.ravel(runs[np.sort(ranked[picks])])
