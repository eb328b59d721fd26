"""Mooncake's traces: arrivals in ms, lengths and block hashes."""

import pandas as pd

from ...core.table import STAMPS, field_name
from ...core.values import numbers
from ..format import Files, Format


def matches(files: Files) -> bool:
    names = {*map(field_name, files.records.columns), *files.mapped}
    return "timestamp" in files.records and {"input_length", "output_length"} <= names and names.isdisjoint(STAMPS)


def read(files: Files) -> pd.DataFrame:
    files.source.format = "Mooncake trace (timestamps in ms)"
    return files.records.assign(t_proxy_recv=numbers(files.records["timestamp"], files.source, "timestamp") / 1e3)


FORMAT = Format(matches, read)
