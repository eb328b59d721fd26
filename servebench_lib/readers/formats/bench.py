"""Results of `vllm bench serve` and SGLang's `bench_serving`: one JSON object a run.

A request counts from when it was due. At a rate of `inf` nothing is due on a schedule, so that wait is only kept as
`client_slot_wait_s`. Without a usage report, SGLang gives the cap as each output length, and lengths then come from the
chunks.
"""

import re
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd

from ...core.source import Source
from ...core.values import gap_arrays, numbers
from ..format import Files, Format

_EXTRAS = {"queue_times": "client_slot_wait_s", "server_queue_times": "server_queue_s", "server_ttfts": "server_ttft_s"}
_ARRAYS = {
    "input_lens": "input_length",
    "output_lens": "output_length",
    "cached_tokens": "cache_hit",
    "start_times": "t_proxy_recv",
    "ttfts": "ttft_s",
    "latencies": "e2e_s",
    **_EXTRAS,
}
_NEARLY_ALL = 0.9
_STATISTIC = re.compile(r"(mean|median|p\d+)_(ttft|tpot|e2el|e2e_latency)_ms")


def matches(files: Files) -> bool:
    return "ttfts" in files.records or {"completed", "request_throughput"} <= set(files.records.columns)


def read(files: Files) -> pd.DataFrame:
    """Return one run of the file: the last, unless `run` gives its number, counting from 1."""
    records = files.records
    source = files.source
    runs = [row.dropna().to_dict() for _, row in records.iterrows()]
    result = runs[files.chosen_run([len(each.get("ttfts", ())) for each in runs])]
    sglang = "mean_e2e_latency_ms" in result or "total_throughput" in result
    source.format = "SGLang benchmark" if sglang else "vLLM benchmark"
    source.summary = _summary(result)
    source.saved_at_s = _saved_at_s(result)
    if "ttfts" not in result:
        flag = "--output-details" if sglang else "--save-detailed"
        source.warnings.append(f"this is a summary with no requests in it; rerun with {flag}")
        return pd.DataFrame({"ttft_s": np.empty(0)})
    rows = _requests(result, source)
    _count_real_outputs(rows, result, source)
    _add_slot_waits(rows, result, source)
    _add_server_times(rows, source)
    empty = [name for name in (*_EXTRAS.values(), "t_prefill_sent") if rows[name].isna().all()]
    return rows.drop(columns=empty)


def _requests(result: dict[Any, Any], source: Source) -> pd.DataFrame:
    """Return a row for each element of the result's lists."""
    lists = _lists(result, source)
    columns = {ours: numbers(lists[key], source, key) for key, ours in _ARRAYS.items() if key in lists}
    rows = pd.DataFrame(columns).reindex(columns=[*_ARRAYS.values(), "t_prefill_sent", "t_first_token"])
    if "itls" in lists:
        rows["gaps_s"] = gap_arrays(lists["itls"], source, "itls")
        rows["e2e_s"] = rows["e2e_s"].fillna(rows["ttft_s"] + rows["gaps_s"].map(np.sum))

    rows["error"] = lists.get("errors", "")
    failed = rows["error"].fillna("").astype(bool) | ~(rows["ttft_s"] > 0)
    rows["outcome"] = np.where(failed, "error", "ok")
    rows.loc[failed, ["ttft_s", "e2e_s"]] = np.nan
    rows["decode_s"] = rows["e2e_s"] - rows["ttft_s"]
    if "start_times" in lists:
        source.derived = ["t_first_token", "t_done"]
        rows["t_first_token"] = rows["t_proxy_recv"] + rows["ttft_s"]
        rows["t_done"] = rows["t_proxy_recv"] + rows["e2e_s"]
    return rows


def _lists(result: dict[Any, Any], source: Source) -> pd.DataFrame:
    lists = {key: result[key] for key in (*_ARRAYS, "itls", "errors") if result.get(key)}
    for key, values in lists.items():
        if not isinstance(values, list) or len(values) != len(lists.get("ttfts", ())):
            raise source.error(f"{key} is not a list of the same length as ttfts")
    return pd.DataFrame(lists, dtype=object)


def _saved_at_s(result: dict[Any, Any]) -> float | None:
    """Return the `date` that vLLM's benchmark takes from the client's local clock when the run has ended."""
    try:
        return datetime.strptime(str(result.get("date")), "%Y%m%d-%H%M%S").replace(tzinfo=UTC).timestamp()
    except ValueError:
        return None


def _count_real_outputs(rows: pd.DataFrame, result: dict[Any, Any], source: Source) -> None:
    """Take the output lengths from the chunks, if the file gives the cap also where a reply stopped earlier."""
    real = result.get("total_output_tokens_retokenized")
    ok = rows["outcome"] == "ok"
    stated = rows["output_length"][ok].sum()
    reports_usage = result.get("backend") in ("sglang", "sglang-native")
    if reports_usage or not isinstance(real, int) or not 0 < real < _NEARLY_ALL * stated:
        return
    chunks = rows["gaps_s"].map(len) + 1 if "gaps_s" in rows else pd.Series(np.nan, rows.index)
    all_chunks = chunks[ok].sum()
    if all_chunks >= _NEARLY_ALL * stated:  # all tokens were made, and only their text is shorter
        return
    tokens_per_chunk = max(real / (all_chunks or np.nan), 1)
    rows["output_length"] = (chunks * tokens_per_chunk).round().where(ok)
    source.summary = {key: value for key, value in source.summary.items() if not key.startswith(("tpot", "output"))}
    source.warnings.append(
        f"output_lens holds the cap, since the replies have {real:,} tokens and not {stated:,.0f}; "
        "lengths were taken from the chunks instead"
    )


def _add_slot_waits(rows: pd.DataFrame, result: dict[Any, Any], source: Source) -> None:
    """Add the wait for a free slot in the client. Only on a schedule would a user have felt it."""
    wait_s = rows["client_slot_wait_s"].fillna(0)
    due = rows["t_proxy_recv"] - wait_s
    infinite_rate = str(result.get("request_rate")).lower().startswith("inf")
    due_together = due.max() - due.min() < wait_s.max() / 100
    if infinite_rate or due_together or not wait_s.any():
        return
    rows["t_prefill_sent"] = rows["t_proxy_recv"]
    rows["t_proxy_recv"] = due
    rows["queue_s"] = wait_s
    rows[["ttft_s", "e2e_s"]] = rows[["ttft_s", "e2e_s"]].add(wait_s, axis="index")
    if wait_s[rows["ttft_s"].notna()].sum() > 0.02 * rows["ttft_s"].sum():
        source.warnings.append("times count from when a request was due, so they include the client's own queue")


def _add_server_times(rows: pd.DataFrame, source: Source) -> None:
    """Add when each request was scheduled. What the engine's TTFT and queue leave is spent outside it."""
    own_s = rows["server_ttft_s"].where(rows["server_ttft_s"] > 0)
    if rows["t_first_token"].isna().all() or own_s.isna().all():
        return
    sent = rows["t_prefill_sent"].fillna(rows["t_proxy_recv"])
    rows["t_prefill_start"] = (rows["t_first_token"] - own_s).clip(lower=sent)
    rows["t_prefill_sent"] = (rows["t_prefill_start"] - rows["server_queue_s"]).clip(lower=sent).fillna(sent)
    rows["queue_s"] = rows["t_prefill_sent"] - rows["t_proxy_recv"]
    source.derived = ["t_prefill_sent", "t_prefill_start", *source.derived]


def _summary(result: dict[Any, Any]) -> dict[str, float]:
    """Return the run's own totals under our names, such as `ttft_p50` (seconds)."""
    values = {key: float(v) for key, v in result.items() if isinstance(v, int | float)}
    kept = ("duration", "completed", "request_throughput", "output_throughput", "max_concurrency", "request_rate")
    summary = {key: values[key] for key in kept if np.isfinite(values.get(key, np.nan))}
    if values.get("num_prompts") and "completed" in values:
        summary["failed_share"] = 1 - values["completed"] / values["num_prompts"]
    for key, value in values.items():
        match = _STATISTIC.fullmatch(key)
        if match:
            metric = "e2e" if match[2].startswith("e2e") else match[2]
            summary[f"{metric}_{match[1].replace('median', 'p50')}"] = value / 1e3
    return summary


FORMAT = Format(matches, read, has_runs=True)
