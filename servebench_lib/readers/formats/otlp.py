"""vLLM's OpenTelemetry spans, as a collector's file exporter writes them.

`time_in_queue` and `time_in_model_prefill` make the wait and prefill measured, and the rest of TTFT is `queue`. With
`n` above 1, each sample is a request.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ...core.source import Source
from ...core.table import listing
from ...core.values import numbers
from ..format import Files, Format

_SPAN = "llm_request"
_ERROR_STATUS = (2, "STATUS_CODE_ERROR")
_TTFT = "gen_ai.latency.time_to_first_token"
_E2E = "gen_ai.latency.e2e"
_QUEUE = "gen_ai.latency.time_in_queue"
_PREFILL = "gen_ai.latency.time_in_model_prefill"
_SERVER = ("service.instance.id", "k8s.pod.name", "host.name", "service.name")


def matches(files: Files) -> bool:
    return "resourceSpans" in files.records or "scopeSpans" in files.records


def read(files: Files) -> pd.DataFrame:
    source = files.source
    source.format = "vLLM's OpenTelemetry spans"
    source.derived = ["t_prefill_sent", "t_prefill_start", "t_first_token"]
    spans = _request_spans(files.records, source)

    def value(*keys: str) -> "pd.Series[float]":
        key = next((key for key in keys if key in spans), None)
        return numbers(spans[key], source, key) if key else pd.Series(np.nan, spans.index)

    came = value("start_ns") / 1e9
    first = came + value(_TTFT)
    queue_s = value(_QUEUE)
    # What the queue and prefill leave of TTFT is spent outside the scheduler, and is put before them.
    began = (first - value(_PREFILL)).fillna(came + queue_s).clip(came, first)
    server = next((spans[name] for name in _SERVER if name in spans and spans[name].nunique() > 1), None)
    rows = pd.DataFrame(
        {
            "request_id": spans.get("gen_ai.request.id"),
            "session_id": spans.get("gen_ai.conversation.id"),
            "decode_worker": server,
            "outcome": np.where(spans["failed"], "error", "ok"),
            "input_length": value("gen_ai.usage.prompt_tokens", "gen_ai.usage.input_tokens"),
            "output_length": value("gen_ai.usage.completion_tokens", "gen_ai.usage.output_tokens"),
            "t_proxy_recv": came,
            "t_prefill_sent": (began - queue_s).clip(lower=came),
            "t_prefill_start": began,
            "t_first_token": first,
            "t_done": (came + value(_E2E)).clip(lower=first),
        }
    )
    return rows.join(spans.filter(["span_id"])).sort_values("t_proxy_recv", kind="stable", ignore_index=True)


def _request_spans(records: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Return a row for each span of a request, and count the others as dropped."""
    try:
        spans = pd.DataFrame(_spans(records), dtype=object)
    except (AttributeError, KeyError, TypeError) as error:
        raise source.error(f"the spans are not laid out as in OTLP's JSON ({error!r})") from None
    names = spans["name"] if len(spans) else pd.Series()
    if not (names == _SPAN).any():
        raise source.error(f"no span is vLLM's {_SPAN}; the spans are {listing(names.unique(), 5)}")
    source.drop("span of something other than a request", int((names != _SPAN).sum()))
    spans = spans[names == _SPAN].dropna(axis="columns", how="all")
    if "span_id" in spans:  # an exporter that retries sends a span twice
        resent = spans["span_id"].notna() & spans.duplicated(list(spans.columns.intersection(["span_id", "start_ns"])))
        source.drop("duplicate of another record", int(resent.sum()))
        spans = spans[~resent]
    lacking = [name for name in ("start_ns", _TTFT, _E2E) if name not in spans]
    if lacking:
        raise source.error(f"the {_SPAN} spans lack {' and '.join(lacking)}; they may be of another version of vLLM")
    return spans


def _spans(records: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Yield each span's attributes with its server's. A file of one batch has been unwrapped into its resources."""
    batches = records["resourceSpans"].dropna() if "resourceSpans" in records else [records.to_dict("records")]
    for resource in (resource for batch in batches for resource in batch):
        server = _attributes(resource.get("resource"))
        for span in (span for scope in resource.get("scopeSpans") or () for span in scope.get("spans") or ()):
            failed = (span.get("status") or {}).get("code") in _ERROR_STATUS
            known = {"name": span.get("name"), "start_ns": span.get("startTimeUnixNano"), "failed": failed}
            known["span_id"] = span.get("spanId") or None
            yield server | _attributes(span) | known


def _attributes(holder: Any) -> dict[str, Any]:
    pairs = holder.get("attributes") or () if isinstance(holder, dict) else ()
    return {pair["key"]: next(iter(pair["value"].values()), None) for pair in pairs}


FORMAT = Format(matches, read, hides_failures=True)
