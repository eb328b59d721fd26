"""Published workload traces: Azure's arrivals and lengths, and Mooncake's, which add block hashes."""

import pandas as pd

from ...core.table import STAMPS, field_name
from ...core.values import numbers
from ..format import Files, Format

_AZURE_FIELDS = {"timestamp": "t_proxy_recv", "contexttokens": "input_length", "generatedtokens": "output_length"}


def _is_azure(files: Files) -> bool:
    return set(_AZURE_FIELDS) <= set(map(field_name, files.records.columns))


def _read_azure(files: Files) -> pd.DataFrame:
    files.source.format = "Azure trace"
    return files.records.rename(columns=lambda name: _AZURE_FIELDS.get(field_name(name), name))


AZURE = Format(_is_azure, _read_azure, headings=tuple(_AZURE_FIELDS))


def _is_mooncake(files: Files) -> bool:
    names = {*map(field_name, files.records.columns), *files.mapped}
    return "timestamp" in files.records and {"input_length", "output_length"} <= names and names.isdisjoint(STAMPS)


def _read_mooncake(files: Files) -> pd.DataFrame:
    files.source.format = "Mooncake trace (timestamps in ms)"
    return files.records.assign(t_proxy_recv=numbers(files.records["timestamp"], files.source, "timestamp") / 1e3)


MOONCAKE = Format(_is_mooncake, _read_mooncake)
