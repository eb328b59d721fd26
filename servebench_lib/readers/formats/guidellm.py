"""GuideLLM's report: one JSON object, in which each benchmark is a run.

Report versions 1 and 2 are read. A request counts from `request_start`, and errored and incomplete ones are failures.
If the lists are a sample, counts come from the totals and times from the sample.
"""

import re
from typing import Any

import numpy as np
import pandas as pd

from ...core.source import Source
from ...core.table import STAMPS
from ...core.values import numbers
from ..format import Files, Format
from ..json_records import dig

_OUTCOMES = {"successful": "ok", "errored": "error", "incomplete": "unfinished"}
_TIMINGS = {"t_proxy_recv": "request_start", "t_first_token": "first_token_iteration", "t_done": "request_end"}
_TIMES = {
    "ttft": ("time_to_first_token_ms", 1e3),
    "tpot": ("inter_token_latency_ms", 1e3),
    "e2e": ("request_latency", 1),
}
_RATES = {"request_throughput": "requests_per_second", "output_throughput": "output_tokens_per_second"}


def matches(files: Files) -> bool:
    return "benchmarks" in files.records and isinstance(files.records["benchmarks"].iloc[0], list)


def read(files: Files) -> pd.DataFrame:
    source = files.source
    report = files.records.head(1)
    source.format = "GuideLLM report"
    version = dig(report, "metadata", "guidellm_version").iloc[0]
    if len(files.records) > 1:
        raise source.error(f"holds {len(files.records)} GuideLLM reports; keep one to a file")
    try:
        if not version or dig(report, "metadata", "version").iloc[0] not in (1, 2, None):
            raise KeyError("metadata.guidellm_version, with metadata.version 1 or 2")
        benchmarks = report["benchmarks"].iloc[0]
        sizes = [each["metrics"]["request_totals"]["total"] for each in benchmarks]
        return _rows(benchmarks[files.chosen_run(sizes)], source)
    except (KeyError, TypeError, AttributeError) as error:
        lacks = f"it lacks {error.args[0]}" if isinstance(error, KeyError) else "its fields have other types"
        which = f"version {version!s:.20}" if version else "an older version"
        raise source.error(
            f"a GuideLLM report of {which}, in which {lacks}; the layouts of 0.6 to 0.8 are read"
        ) from None


def _rows(benchmark: dict[str, Any], source: Source) -> pd.DataFrame:
    lists = {name: benchmark["requests"].get(name) or [] for name in _OUTCOMES}
    totals = benchmark["metrics"]["request_totals"]
    source.summary = _summary(benchmark)
    records = pd.DataFrame([each for listed in lists.values() for each in listed], dtype=object)
    if len(records) and dig(records, "info", "timings", "request_start").isna().all():
        raise KeyError("info.timings.request_start")
    rows = pd.DataFrame(
        {
            "request_id": dig(records, "request_id"),
            "session_id": dig(records, "info", "conversation_id"),
            "outcome": np.repeat(list(_OUTCOMES.values()), list(map(len, lists.values()))),
            "input_length": numbers(dig(records, "prompt_tokens"), source, "prompt_tokens"),
            "output_length": numbers(dig(records, "output_tokens"), source, "output_tokens"),
            "cache_hit": numbers(dig(records, "input_metrics", "cached_tokens"), source, "cached_tokens"),
            **{ours: numbers(dig(records, "info", "timings", key), source, key) for ours, key in _TIMINGS.items()},
            "error": dig(records, "info", "error").map(_without_address, na_action="ignore"),
        }
    )
    rows["t_done"] = rows["t_done"].fillna(numbers(dig(records, "info", "completed_at"), source, "completed_at"))
    rows = rows.sort_values("t_proxy_recv", kind="stable", ignore_index=True)
    unlisted = {outcome: max(totals[name] - len(lists[name]), 0) for name, outcome in _OUTCOMES.items()}
    return _as_a_sample(rows, unlisted, source) if any(unlisted.values()) else rows


def _without_address(error: Any) -> str:
    """Return an error's first line without its URLs, which may hold a password or a key."""
    return re.sub(r"\w+://\S+", "(the server)", str(error).partition("\n")[0])


def _as_a_sample(rows: pd.DataFrame, unlisted: dict[str, int], source: Source) -> pd.DataFrame:
    """Return the durations alone, since a sample does not show what ran beside them, and rows for the unlisted."""
    total = len(rows) + sum(unlisted.values())
    source.warnings.append(
        f"the file lists a sample of {len(rows):,} of its {total:,} requests: times are of those, and counts of all. "
        "Without sampling, queues show too"
    )
    came = rows["t_proxy_recv"]
    first = rows["t_first_token"]
    done = rows["t_done"]
    rows = rows.assign(ttft_s=first - came, e2e_s=done - came, decode_s=done - first)
    rows = rows.drop(columns=list(STAMPS), errors="ignore")
    others = pd.DataFrame({"outcome": np.repeat(list(unlisted), list(unlisted.values())), "unlisted": True})
    return pd.concat([rows, others]).sample(frac=1, random_state=0, ignore_index=True)


def _summary(benchmark: dict[str, Any]) -> dict[str, float]:
    metrics = benchmark["metrics"]
    strategy = benchmark["config"]["strategy"]
    totals = metrics["request_totals"]
    found = {"duration": benchmark.get("duration"), "completed": totals["successful"]}
    found["failed_share"] = 1 - totals["successful"] / totals["total"] if totals["total"] else None
    found["request_rate"] = strategy.get("rate")
    found["max_concurrency"] = strategy.get("streams") or (1 if strategy.get("type_") == "synchronous" else None)
    if totals["successful"]:
        found |= {ours: metrics[key]["successful"]["mean"] for ours, key in _RATES.items()}
        for name, (key, per_s) in _TIMES.items():
            found |= {f"{name}_{at}": metrics[key]["successful"]["percentiles"][at] / per_s for at in ("p50", "p90")}
    return {name: float(value) for name, value in found.items() if value is not None}


FORMAT = Format(matches, read, has_runs=True)
