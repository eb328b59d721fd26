"""Published workload traces: Azure's arrivals and lengths, and Mooncake's, which add block hashes."""

import pandas as pd

from ...core.errors import Option
from ...core.table import STAMPS, field_name
from ...core.values import numbers
from ..format import Files, Format

_AZURE_FIELDS = {"timestamp": "t_proxy_recv", "contexttokens": "input_length", "generatedtokens": "output_length"}


def _is_azure(files: Files) -> bool:
    return set(_AZURE_FIELDS) <= set(map(field_name, files.records.columns))


def _read_azure(files: Files) -> pd.DataFrame:
    files.source.format = "Azure trace"
    return files.records.rename(columns=lambda name: _AZURE_FIELDS.get(field_name(name), name))


AZURE = Format(_is_azure, _read_azure, headings=tuple(_AZURE_FIELDS), any_unit=True, hides_failures=True)


def _is_mooncake(files: Files) -> bool:
    names = {*map(field_name, files.records.columns), *files.mapped}
    return "timestamp" in files.records and {"input_length", "output_length"} <= names and names.isdisjoint(STAMPS)


def _read_mooncake(files: Files) -> pd.DataFrame:
    """Mooncake counts whole milliseconds. Others, such as Qwen-Bailian's, give the same fields in seconds."""
    times = numbers(files.records["timestamp"], files.source, "timestamp")
    unit = files.time_unit or ("s" if _in_seconds(times.dropna()) else "ms")
    files.source.format = f"Mooncake trace (timestamps in {unit})"
    if unit == "s" and not files.time_unit:
        files.source.remark(f"the timestamps were read as seconds; if they are not, give {Option.TIME_UNIT}")
    return files.records.assign(t_proxy_recv=times / 1e3 if unit == "ms" and not files.time_unit else times)


def _in_seconds(times: "pd.Series[float]") -> bool:
    """Return whether these are epoch seconds, or as milliseconds would make an implausible rate."""
    is_epoch = 1e9 < times.min() < 4e9
    most_per_s = 50 if (times % 1).any() else 1000
    span_ms = times.max() - times.min()
    too_fast = len(times) >= 10 and 0 < most_per_s * span_ms / 1e3 < len(times) - 1
    return bool(is_epoch or too_fast)


MOONCAKE = Format(_is_mooncake, _read_mooncake, any_unit=True, hides_failures=True)
