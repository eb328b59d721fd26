"""Results of `vllm bench serve` and SGLang's `bench_serving`: one JSON object a run."""

import re
from typing import Any

import numpy as np
import pandas as pd

from ...core.errors import Option
from ...core.values import numbers
from ..format import Files, Format

_ARRAYS = {
    "input_lens": "input_length",
    "output_lens": "output_length",
    "cached_tokens": "cache_hit",
    "start_times": "t_proxy_recv",
    "ttfts": "ttft_s",
    "latencies": "e2e_s",
    "queue_times": "queue_s",
}
_STATISTIC = re.compile(r"(mean|median|p\d+)_(ttft|tpot|e2el|e2e_latency)_ms")


def matches(files: Files) -> bool:
    return "ttfts" in files.records or {"completed", "request_throughput"} <= set(files.records.columns)


def read(files: Files) -> pd.DataFrame:
    """One run of the file: the last, unless `run` gives its number, counting from 1."""
    records, source, run = files.records, files.source, files.run
    runs = [row.dropna().to_dict() for _, row in records.iterrows()]
    if run is not None and not 1 <= run <= len(runs):
        raise source.error(f"run={run}: the file holds runs 1 to {len(runs)}")
    result = runs.pop(-1 if run is None else run - 1)
    source.drop("from another run in the file", sum(len(r.get("ttfts", ())) for r in runs))
    if runs and run is None:
        source.warnings.append(f"the last of {len(runs) + 1} runs was read; choose one with {Option.RUN}")
    sglang = "mean_e2e_latency_ms" in result or "total_throughput" in result
    source.format = "SGLang benchmark" if sglang else "vLLM benchmark"
    source.summary = _summary(result)
    if "ttfts" not in result:
        flag = "--output-details" if sglang else "--save-detailed"
        source.warnings.append(f"this is a summary with no requests in it; rerun with {flag}")
        return pd.DataFrame({"ttft_s": np.empty(0)})
    arrays = {key: result[key] for key in (*_ARRAYS, "itls", "errors") if result.get(key)}
    for key, values in arrays.items():
        if not isinstance(values, list) or len(values) != len(arrays.get("ttfts", ())):
            raise source.error(f"{key} is not a list of the same length as ttfts")
    lists = pd.DataFrame(arrays, dtype=object)
    rows = pd.DataFrame(
        {name: numbers(lists[key], source, key) for key, name in _ARRAYS.items() if key in lists}
    ).reindex(columns=list(_ARRAYS.values()))
    if "itls" in lists:
        try:
            rows["gaps_s"] = pd.Series([np.array(gaps or (), float, ndmin=1) for gaps in lists["itls"]], dtype=object)
        except (TypeError, ValueError):
            raise source.error("itls must hold a list of numbers for each request") from None
        rows["e2e_s"] = rows["e2e_s"].fillna(rows["ttft_s"] + rows["gaps_s"].map(np.sum))
    rows["error"] = lists.get("errors", "")
    failed = rows["error"].fillna("").astype(bool) | ~(rows["ttft_s"] > 0)
    rows["outcome"] = np.where(failed, "error", "ok")
    rows.loc[failed, ["ttft_s", "e2e_s"]] = np.nan
    rows["decode_s"] = rows["e2e_s"] - rows["ttft_s"]
    if (rows["queue_s"] > 0).any():  # the file's own times start once the client has a free slot
        if "start_times" in lists:
            rows["t_prefill_sent"] = rows["t_proxy_recv"]
        rows["t_proxy_recv"] -= rows["queue_s"].fillna(0)
        rows[["ttft_s", "e2e_s"]] = rows[["ttft_s", "e2e_s"]].add(rows["queue_s"].fillna(0), axis="index")
        source.warnings.append("times count from when a request was due, so they include the client's own queue")
    if "start_times" in lists:
        source.derived = ["t_first_token", "t_done"]
        rows["t_first_token"] = rows["t_proxy_recv"] + rows["ttft_s"]
        rows["t_done"] = rows["t_proxy_recv"] + rows["e2e_s"]
    return rows if (rows["queue_s"] > 0).any() else rows.drop(columns="queue_s")


def _summary(result: dict[Any, Any]) -> dict[str, float]:
    """The run's own totals under our names, such as `ttft_p50` (seconds)."""
    values = {key: float(v) for key, v in result.items() if isinstance(v, int | float)}
    kept = ("duration", "completed", "request_throughput", "output_throughput", "max_concurrency")
    summary = {key: values[key] for key in kept if key in values}
    if values.get("num_prompts") and "completed" in values:
        summary["failed_share"] = 1 - values["completed"] / values["num_prompts"]
    for key, value in values.items():
        if match := _STATISTIC.fullmatch(key):
            metric = "e2e" if match[2].startswith("e2e") else match[2]
            summary[f"{metric}_{match[1].replace('median', 'p50')}"] = value / 1e3
    return summary


FORMAT = Format(matches, read, has_runs=True)
