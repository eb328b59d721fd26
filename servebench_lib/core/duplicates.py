"""Records that share a request id: copies of one request, samples of one prompt, and retries."""

import pandas as pd

from .source import Source
from .table import STAMPS, start_times

_PROMPT = ["request_id", "input_length", "start"]


def drop_duplicates(rows: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Return the rows without the copies of a request that was logged twice, keeping its fullest record.

    Records with one id and start that end differently are samples of one prompt, as with `n=8`. Where most repeated
    ids are such samples, those that happen to end alike are too. One id with several starts is a retry.
    """
    ids = rows["request_id"]
    if ids.nunique() == ids.count():
        return rows
    repeated = rows[ids.notna() & ids.duplicated(keep=False)]
    keys = repeated.filter(["request_id", "input_length", "t_done", "span_id"]).assign(
        start=start_times(repeated),
        stamps=repeated[list(STAMPS)].count(axis="columns"),
        final_length=repeated["output_length"].where(repeated["t_done"].notna()),
    )
    keys = keys[keys["start"].notna() & keys.duplicated(_PROMPT, keep=False)]
    keys = keys.sort_values("stamps", ascending=False, kind="stable")

    endings = list(keys.columns.intersection(["t_done", "final_length", "span_id"]))
    distinct_endings = keys.groupby(_PROMPT, dropna=False)[endings].transform("nunique")
    is_sample = (distinct_endings > 1).any(axis="columns")
    is_sample |= is_sample.mean() > 0.5
    copies = keys.index[keys.duplicated(_PROMPT) & ~is_sample]
    source.drop("duplicate of another record", len(copies))

    extra_samples = int((keys.duplicated(_PROMPT) & is_sample).sum())
    retries = len(repeated) - len(copies) - extra_samples - repeated["request_id"].nunique()
    if extra_samples:
        source.remark(f"{is_sample.sum():,} records are samples of a shared prompt, and each counts as a request")
    if len(copies) or retries:
        source.warnings.append(
            f"request ids repeat, first {repeated['request_id'].iloc[0][:40]!r}: {len(copies):,} copies "
            f"of a request were skipped and {retries:,} different requests with a reused id were kept"
        )
    return rows.drop(index=copies)
