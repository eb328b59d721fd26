"""SGLang's request log: lengths, but no latency."""

import json

import pandas as pd

from ..files import log_lines
from ..format import Files, Format

_MARK = '"request.finished"'


def matches(files: Files) -> bool:
    return files.has_log_line(_MARK.encode())


def read(files: Files) -> pd.DataFrame:
    source, rows = files.source, []
    source.format = "SGLang request log"
    for number, line in (found for data in files.contents.values() for found in log_lines(data, _MARK)):
        try:
            event = json.loads(line[line.index("{") :])
            if event.get("event") == "request.finished":
                info = event["out"]["meta_info"]
                rows.append((event.get("rid"), info["prompt_tokens"], info["completion_tokens"]))
        except (ValueError, KeyError, TypeError, RecursionError):
            if not source.dropped:
                source.warnings.append(f"line {number} is cut off or has no token counts")
            source.drop("unreadable request.finished line")
    return pd.DataFrame(rows, columns=["request_id", "input_length", "output_length"])


FORMAT = Format(matches, read)
