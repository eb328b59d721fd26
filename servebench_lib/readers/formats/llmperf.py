"""LLMPerf's individual responses, or its summary. Neither says when a request was sent.

Its `inter_token_latency_s` includes TTFT, and is not used.
"""

import numpy as np
import pandas as pd

from ...core.values import numbers
from ..format import Files, Format
from ..json_records import dig

_FIELDS = {
    "ttft_s": "ttft_s",
    "e2e_s": "end_to_end_latency_s",
    "input_length": "number_input_tokens",
    "output_length": "number_output_tokens",
}
_SIGNS = ("end_to_end_latency_s", "number_output_tokens", "request_output_throughput_token_per_s")
_SUMMARY = {
    "ttft_p50": "results_ttft_s_quantiles_p50",
    "ttft_p90": "results_ttft_s_quantiles_p90",
    "e2e_p50": "results_end_to_end_latency_s_quantiles_p50",
    "e2e_p90": "results_end_to_end_latency_s_quantiles_p90",
    "completed": "results_num_completed_requests",
    "failed_share": "results_error_rate",
    "output_throughput": "results_mean_output_throughput_token_per_s",
    "max_concurrency": "num_concurrent_requests",
}


def matches(files: Files) -> bool:
    return sum(name in files.records for name in _SIGNS) > 1 or _SUMMARY["ttft_p50"] in files.records


def read(files: Files) -> pd.DataFrame:
    records = files.records
    source = files.source
    source.format = "LLMPerf results"
    if _SUMMARY["ttft_p50"] in records:
        stated = {ours: numbers(dig(records, key), source, key).iloc[0] for ours, key in _SUMMARY.items()}
        source.summary = {name: float(value) for name, value in stated.items() if np.isfinite(value)}
        source.warnings.append(
            "this is a summary with no requests in it; give the _individual_responses.json beside it"
        )
        return pd.DataFrame({"ttft_s": np.empty(0)})
    lacking = [key for key in _FIELDS.values() if key not in records]
    if lacking:
        raise source.error(f"LLMPerf results without {' and '.join(lacking)}; they may be of another version")
    rows = pd.DataFrame({ours: numbers(records[key], source, key) for ours, key in _FIELDS.items()})
    code = dig(records, "error_code")
    failed = code.notna() & (code != "")
    rows.loc[failed, ["ttft_s", "e2e_s", "output_length"]] = np.nan  # it writes zeros there
    return rows.assign(
        decode_s=rows["e2e_s"] - rows["ttft_s"],
        outcome=np.where(failed, "error", "ok"),
        error=("error code " + code.astype(str).str.removesuffix(".0")).where(failed),
    )


FORMAT = Format(matches, read, headings=_SIGNS)
