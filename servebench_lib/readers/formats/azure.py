"""Azure's LLM inference traces: arrivals and lengths."""

import pandas as pd

from ...core.table import field_name
from ..format import Files, Format

_FIELDS = {"timestamp": "t_proxy_recv", "contexttokens": "input_length", "generatedtokens": "output_length"}


def matches(files: Files) -> bool:
    return set(_FIELDS) <= set(map(field_name, files.records.columns))


def read(files: Files) -> pd.DataFrame:
    files.source.format = "Azure trace"
    return files.records.rename(columns=lambda name: _FIELDS.get(field_name(name), name))


FORMAT = Format(matches, read, headings=tuple(_FIELDS))
