"""Tables for reading: chosen columns, display names, units and rounding."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from .stats import Estimate
from .words import METRIC_NAMES, heading, number, with_interval

Format = Callable[[Any], str]


def plain(value: Any) -> str:
    """Return any value as a cell. A missing one is blank."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    if pd.api.types.is_float(value):
        return number(float(value))
    return f"{value:,}" if pd.api.types.is_integer(value) else " ".join(str(value).split())


class Column(NamedTuple):
    """How one column of a result's table is displayed.

    Attributes:
        heading: Its display name.
        name: The column that holds the values.
        format: Turns a value into text, as `seconds` and `percent` do. A mapping gives each code's display name.
        interval: The columns that hold the ends of its 95% interval.
    """

    heading: str
    name: str
    format: Format | Mapping[Any, str] = plain
    interval: tuple[str, str] | None = None

    def cell(self, row: Mapping[Any, Any]) -> str:
        """Return this column's text in one row."""
        value = row[self.name]
        if not plain(value):
            return ""
        if isinstance(self.format, Mapping):
            return self.format.get(value, plain(value))
        if self.interval and pd.notna(row[self.interval[0]]):
            return with_interval(Estimate(value, *(row[end] for end in self.interval)), self.format)
        return self.format(value)


def display_table(table: pd.DataFrame, *columns: Column) -> pd.DataFrame:
    """Return these columns as text. One that the table lacks, or that is blank in every row, is left out."""
    rows = table.to_dict("records")
    cells = {column.heading: [column.cell(row) for row in rows] for column in columns if column.name in table}
    return pd.DataFrame({name: texts for name, texts in cells.items() if any(texts)})


def value_table(values: Mapping[str, str]) -> pd.DataFrame:
    """Return a table with a row for each named value. Those that are blank or "unknown" are left out."""
    rows = [(name, text) for name, text in values.items() if text not in ("", "unknown")]
    return pd.DataFrame(rows, columns=["quantity", "value"])


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    """Return any table with text in every cell, and with display names for the columns that have our own names."""
    empty = [name for name in ("prefill_worker", "decode_worker") if name in table and table[name].isna().all()]
    named = table.drop(columns=empty).replace({"metric": METRIC_NAMES})
    return named.astype(object).map(plain).rename(columns=heading)
