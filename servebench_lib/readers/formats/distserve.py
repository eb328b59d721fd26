"""The `.exp` files of DistServe's serving benchmark. Only the events are read: they are on the server's clock.

Its client gets the first token from prefill, before the migration, so our TTFT is longer than the file's `ftl`.
"""

from typing import Any

import pandas as pd

from ...core.source import Source
from ...core.values import numbers
from ..format import Files, Format
from ..json_records import dig

_STAMPS = {
    "t_proxy_recv": "issued",
    "t_prefill_sent": "issued",
    "t_prefill_start": "context_begin",
    "t_prefill_done": "context_end",
    "t_copy_start": "migration_begin",
    "t_copy_end": "migration_end",
    "t_first_token": "decoding_begin",
    "t_done": "decoding_end",
}


def matches(files: Files) -> bool:
    return {"lifecycle_events", "prompt_len"} <= set(files.records.columns)


def read(files: Files) -> pd.DataFrame:
    records = files.records
    source = files.source
    source.format = "DistServe benchmark"
    events = pd.DataFrame(
        [_times(listed, number, source) for number, listed in enumerate(records["lifecycle_events"], 1)],
        columns=list(dict.fromkeys(_STAMPS.values())),
    )
    if events.isna().all(axis=None):
        raise source.error("no record has lifecycle_events, which only DistServe's own server writes")
    rows = pd.DataFrame({ours: numbers(events[theirs], source, theirs) for ours, theirs in _STAMPS.items()})
    output = numbers(dig(records, "output_len"), source, "output_len")
    last = rows[["t_prefill_done", "t_copy_end"]].max(axis="columns")
    for name in ("t_first_token", "t_done"):  # a reply of one token is never decoded
        rows[name] = rows[name].fillna(last.where(output == 1))
    source.remark(
        "DistServe's client gets its first token from prefill, before the migration; TTFT here runs "
        "to the start of decoding, so it is longer than the file's ftl"
    )
    return rows.assign(input_length=records["prompt_len"], output_length=output)


def _times(events: Any, number: int, source: Source) -> dict[str, Any]:
    """Return the first time of each event."""
    try:
        return {event["event_type"]: event["timestamp"] for event in reversed(events or ())}
    except (KeyError, TypeError):
        raise source.error(f"record {number}: lifecycle_events is not a list of timestamp and event_type") from None


FORMAT = Format(matches, read, hides_failures=True)
