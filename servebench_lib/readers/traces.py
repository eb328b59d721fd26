"""Workloads with lengths but no latency: Mooncake and Azure traces, SGLang's request log."""

import json

import pandas as pd

from ..source import Source
from ..table import STAMPS, field_name
from .files import log_lines
from .values import numbers

AZURE_FIELDS = {"timestamp": "t_proxy_recv", "contexttokens": "input_length", "generatedtokens": "output_length"}
REQUEST_LOG_MARK = '"request.finished"'


def is_azure(records: pd.DataFrame) -> bool:
    return set(AZURE_FIELDS) <= set(map(field_name, records.columns))


def read_azure(records: pd.DataFrame, source: Source) -> pd.DataFrame:
    source.format = "Azure trace"
    return records.rename(columns=lambda name: AZURE_FIELDS.get(field_name(name), name))


def is_mooncake(records: pd.DataFrame) -> bool:
    names = set(records.columns)
    return {"timestamp", "input_length", "output_length"} <= names and names.isdisjoint(STAMPS)


def read_mooncake(records: pd.DataFrame, source: Source) -> pd.DataFrame:
    source.format = "Mooncake trace (timestamps in ms)"
    return records.assign(t_proxy_recv=numbers(records["timestamp"], source, "timestamp") / 1e3)


def read_request_log(data: bytes, source: Source) -> pd.DataFrame:
    source.format = "SGLang request log"
    rows = []
    for number, line in log_lines(data, REQUEST_LOG_MARK):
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
