"""The request table: one row a request, whichever file it came from.

`docs/reading.md` describes each column.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .source import Source
from .stats import Array, Estimate, share_interval

OFFLOAD_CLASS = "HEAVY_OFFLOAD"
STAMPS = ("t_proxy_recv", "t_prefill_sent", "t_prefill_done", "t_first_token", "t_done")
EXTRA_STAMPS = {  # and the timestamps that each lies between
    "t_prefill_start": ("t_prefill_sent", "t_prefill_done"),
    "t_decode_sent": ("t_prefill_done", "t_first_token"),
    "t_copy_start": ("t_prefill_done", "t_first_token"),
    "t_copy_end": ("t_prefill_done", "t_first_token"),
}
COUNTS = ("input_length", "cache_hit", "output_length", "kv_bytes")
TEXTS = ("request_id", "session_id", "route_class", "prefill_worker", "decode_worker")
IDENTITY = ("request_id", "prefill_worker", "decode_worker", "start_s")
UNLABELLED = "UNLABELLED"
OUTSIDE = "outside the selection"
OUTCOMES = ("ok", "error", "timeout", "wrong", "cancelled", "unfinished")
PHASES = {
    "queue_s": ("t_proxy_recv", "t_prefill_sent"),
    "prefill_s": ("t_prefill_sent", "t_prefill_done"),
    "kv_s": ("t_prefill_done", "t_first_token"),
    "decode_s": ("t_first_token", "t_done"),
    "ttft_s": ("t_proxy_recv", "t_first_token"),
    "e2e_s": ("t_proxy_recv", "t_done"),
}
KV_PARTS = {
    "proxy_gap_s": ("t_prefill_done", "t_decode_sent"),
    "kv_wait_s": ("t_prefill_done", "t_copy_start"),
    "kv_copy_s": ("t_copy_start", "t_copy_end"),
    "kv_after_s": ("t_copy_end", "t_first_token"),
}
DERIVED = ("uncached_tokens", "tpot_s", "colocated_prefill_s")
FIELDS = (*TEXTS, *COUNTS, *STAMPS, *EXTRA_STAMPS, *PHASES, "tool_s", "outcome")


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


def all_cached(requests: pd.DataFrame) -> bool:
    """No prompt is ever cached whole, so a `cache_hit` that always says so holds something else."""
    sized = requests["input_length"] > 0
    return bool(sized.sum() > 1 and (requests["cache_hit"] >= requests["input_length"])[sized].all())


def has_sessions(requests: pd.DataFrame) -> bool:
    """Return whether any session has more than one turn."""
    return "session_id" in requests and bool(requests["session_id"].dropna().duplicated().any())


def used(requests: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that analyses report on. Skipped rows stay in the table, since they got in the way too.

    Args:
        requests: A request table.

    Returns:
        Its rows with no `skip_reason`.

    Example:
        >>> import servebench_lib as sb
        >>> len(sb.used(sb.load_requests(sb.sample(), skip_first_s=60))) < 480
        True
    """
    keep = requests["skip_reason"].isna()
    return requests if keep.all() else requests[keep]


def is_success(requests: pd.DataFrame) -> Array:
    return (requests["skip_reason"].isna() & (requests["outcome"] == "ok")).to_numpy()


def is_outlier(requests: pd.DataFrame) -> Array:
    """Return whether each row is one that fits and rates leave out; see `outliers`."""
    return requests["outlier"].notna().to_numpy() if "outlier" in requests else np.zeros(len(requests), bool)


def succeeded(requests: pd.DataFrame) -> pd.DataFrame:
    """Return the used rows that every figure of time is about. Failures are counted beside them."""
    return requests[is_success(requests)]


def failed_share(requests: pd.DataFrame) -> float:
    """Return the share of the used rows that failed, or NaN if none did in a format that hides failures."""
    source = Source.of(requests)
    failed = (requests["outcome"] != "ok")[requests["skip_reason"].isna()]
    if failed.empty:
        return source.summary.get("failed_share", np.nan)
    return np.nan if source.hides_failures and not failed.any() else float(failed.mean())


def queue_share(requests: pd.DataFrame) -> Estimate:
    """Return the queue's share of end-to-end time, for a source that times its queue but not the first token."""
    if requests["ttft_s"].notna().any():
        return Estimate()
    return share_interval(*in_time_order(succeeded(requests), "queue_s", "e2e_s").dropna().to_numpy().T)


def rows_removed(requests: pd.DataFrame) -> bool:
    """Return whether the table was filtered after loading, which hides requests that others waited for."""
    return len(requests) < (Source.of(requests).rows or 0)


def start_times(requests: pd.DataFrame) -> Array:
    """Return each request's first timestamp; NaN if it has none."""
    start: Array = np.full(len(requests), np.nan)
    for name in STAMPS:
        start = np.where(np.isnan(start), requests[name].to_numpy(), start)
    return start


def identities(requests: pd.DataFrame) -> pd.DataFrame:
    """Return what finds each request again.

    One with no id is "#1", "#2", ... by its row, and `start_s` is from the first.
    """
    start = start_times(requests)
    table = requests[list(IDENTITY[:-1])].copy(deep=False)
    table.attrs = {}
    nameless = table["request_id"].isna().to_numpy()
    if nameless.any():
        rows = pd.Series(np.arange(1, len(table) + 1), table.index).astype("int64[pyarrow]").astype("string[pyarrow]")
        table["request_id"] = table["request_id"].mask(nameless, ("#" + rows).astype(table["request_id"].dtype))
    return table.assign(start_s=start - pd.Series(start).min())


def identified(requests: pd.DataFrame) -> pd.DataFrame:
    """Return the table with its `identities`."""
    return requests.assign(**{str(name): column for name, column in identities(requests).items()})


def in_time_order(requests: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Return these columns of the used rows, by start time, or in file order if there are no timestamps."""
    rows = np.flatnonzero(requests["skip_reason"].isna())
    return requests[list(columns)].take(rows[start_times(requests)[rows].argsort(kind="stable")])


def ttft_parts(requests: pd.DataFrame) -> pd.DataFrame:
    """Return seconds of TTFT in each phase, for the rows with a TTFT. `unsplit` is what no timestamp covers."""
    rows = requests[["ttft_s", "queue_s", "prefill_s", "kv_s"]].fillna({"prefill_s": requests["colocated_prefill_s"]})
    rows = rows.dropna(subset="ttft_s")
    parts = rows.iloc[:, 1:].fillna(0).rename(columns=lambda name: name.removesuffix("_s"))
    return parts.assign(unsplit=(rows["ttft_s"] - parts.sum(axis="columns")).round(6).clip(lower=0))


def skip(requests: pd.DataFrame, rows: Any, reason: str) -> None:
    """Give these rows a reason to be skipped, unless they have one already."""
    rows = np.asarray(rows) & requests["skip_reason"].isna().to_numpy()
    if rows.any():
        requests.loc[rows, "skip_reason"] = reason


def rename_fields(raw: pd.DataFrame, fields: Mapping[str, str], source: Source) -> pd.DataFrame:
    """Apply a user's `{ours: theirs}` map, and accept our names in any case or spacing."""
    for ours, theirs in fields.items():
        if ours not in FIELDS:
            raise source.error(f"cannot map onto {ours!r}; the fields are {', '.join(FIELDS)}")
        if theirs not in raw and ours not in raw:
            raise source.error(f"no field {theirs!r} to map; found {listing(raw.columns)}")
        if theirs not in raw:  # one map serves all the runs of a comparison
            source.warnings.append(f"there is no field {theirs!r}, so the file's own {ours} was used")
    fields = {ours: theirs for ours, theirs in fields.items() if theirs in raw}
    names = {name: field_name(name) for name in raw.columns if name not in fields.values()}
    names = {old: new for old, new in names.items() if new in (*FIELDS, "synthetic") and new not in raw}
    if len(set(names.values())) < len(names):
        raise source.error(f"several columns spell the same field: {listing(names)}")
    raw = raw.rename(columns=names)
    mapped = {ours: raw[theirs] for ours, theirs in fields.items()}
    displaced = {ours: f"{ours}_original" for ours in fields if fields[ours] != ours}
    return raw.rename(columns=displaced).assign(**mapped)


def field_name(heading: object) -> str:
    return "_".join(str(heading).lower().replace("-", " ").split())


def listing(names: Collection[Any], most: int = 20) -> str:
    shown = ", ".join(repr(str(name)[:40]) for name in list(names)[:most]) or "none"
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def transfer_skip_reasons(requests: pd.DataFrame) -> "pd.Series[Any]":
    """Why each row is not a transfer to report on; missing for the rows that are."""
    offloaded = requests["offloaded"].to_numpy()
    unit = unit_of(requests)
    faults = {"not offloaded" if offloaded.any() else "with no offload on record": ~offloaded}
    faults["unfinished or failed"] = (requests["outcome"] != "ok").to_numpy()
    faults["outlier"] = is_outlier(requests)
    for name in STAMPS:
        missing = requests[name].isna().to_numpy()
        if name in ("t_prefill_done", "t_first_token") or not missing[offloaded].all():
            faults[f"without {name}"] = missing
    faults[f"with {unit.column} zero or missing"] = ~(requests[unit.column].to_numpy() > 0)
    earlier, names = requests["skip_reason"].factorize()
    reasons = list(dict.fromkeys([*names, *faults]))
    codes = np.select([earlier >= 0, *faults.values()], [earlier, *map(reasons.index, faults)], default=-1)
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index(reasons)), index=requests.index)


def transfer_table(requests: pd.DataFrame, reasons: "pd.Series[Any]") -> pd.DataFrame:
    """Return the rows with no reason to be skipped, which the KV tables are about, in order of `t_prefill_done`."""
    rows = np.flatnonzero(reasons.isna())
    rows = rows[requests["t_prefill_done"].to_numpy()[rows].argsort(kind="stable")]
    unit = unit_of(requests)
    names = ["input_length", "cache_hit", "kv_bytes", "t_prefill_done", "prefill_s", "kv_s", "ttft_s"]
    names += [name for name in (*KV_PARTS, "decode_alloc_wait_s") if name in requests]
    table = identified(requests)[[*names, *IDENTITY]].take(rows)
    table[unit.per_key] = table["kv_s"] / table[unit.column] * unit.per
    return table


def block_size(trace: pd.DataFrame) -> int | None:
    """Return the tokens of a hash: the trace's own, or the one power of two that gives each prompt its hashes."""
    sizes = trace["block_tokens"].dropna().unique().tolist() if "block_tokens" in trace else []
    lengths = trace["input_length"].to_numpy(float)
    counts = trace["hash_ids"].map(np.size).to_numpy()
    for rounded in (np.ceil, np.floor):  # whether a last, partly filled block has a hash
        sizes = sizes or [size for size in 2 ** np.arange(15) if (rounded(lengths / size) == counts).mean() > 0.95]
    return int(sizes[0]) if len(sizes) == 1 else None
