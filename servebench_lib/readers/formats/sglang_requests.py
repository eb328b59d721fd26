"""SGLang's request log, of `--log-requests --log-requests-format json`."""

import json
from typing import Any

import pandas as pd

from ..files import log_lines
from ..format import Files, Format

_FINISHED = '"request.finished"'
_COLUMNS = ["request_id", "input_length", "output_length", "cache_hit", "e2e_s", "outcome"]


def matches(files: Files) -> bool:
    return files.has_log_line(_FINISHED.encode())


def read(files: Files) -> pd.DataFrame:
    source = files.source
    rows = []
    source.format = "SGLang request log"
    for number, line in (found for data in files.contents.values() for found in log_lines(data, _FINISHED)):
        try:
            event = json.loads(line[line.index("{") :])
            if event.get("event") == "request.finished":
                rows.append((event.get("rid"), *_fields(event["out"]["meta_info"])))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            if not source.dropped:
                source.warnings.append(f"line {number} is cut off or has no token counts")
            source.drop("unreadable request.finished line")
    return pd.DataFrame(rows, columns=_COLUMNS)


def _fields(info: dict[str, Any]) -> tuple[Any, ...]:
    """Return a request's columns after its id. One that was aborted in the queue has no token counts."""
    reason = info.get("finish_reason")
    reason = reason if isinstance(reason, dict) else {"type": reason}
    others = info.get("cached_tokens"), info.get("e2e_latency")
    if reason.get("type") == "abort":
        outcome = "error" if reason.get("status_code") else "cancelled"
        return info.get("prompt_tokens"), info.get("completion_tokens"), *others, outcome
    return info["prompt_tokens"], info["completion_tokens"], *others, "ok"


FORMAT = Format(matches, read)
