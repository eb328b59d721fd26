"""Columns of numbers, times and names, however they were spelled."""

from typing import Any

import numpy as np
import pandas as pd

from .errors import Option
from .source import Source
from .stats import Array

TEXT = pd.StringDtype("pyarrow", na_value=np.nan)  # pandas 3's "str", which in pandas 2 would spell out what is missing
_MISSING = ["", "nan", "null", "none", "na", "n/a", "#n/a", "-", "<na>", "nat"]
_GROUPED = r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?"
_DECIMAL_COMMA = r"-?(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+),\d+(?:[eE][+-]?\d+)?"
TIME_UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def to_text(column: "pd.Series[Any]") -> "pd.Series[str]":
    """Names as stripped text. Worker 3 is "3" even if the column was stored as floats."""
    if column.dtype.kind == "f" and (column.dropna() % 1 == 0).all() and column.abs().max() < 2**53:
        column = column.astype("Int64")
    text = column.astype(TEXT).str.strip()
    empty = text == ""
    return text.mask(empty) if empty.any() else text


def to_numbers(column: "pd.Series[Any]", *, whole: bool = False) -> tuple[Array, Array]:
    """Floats with NaN for missing, and a mask of the values that are not valid numbers.

    With `whole`, only counts are valid, which settles that "46,692" has no decimal comma.
    """
    if column.dtype.kind in "iuf":
        values = column.to_numpy(float, na_value=np.nan)
        bad = np.isinf(values)
    elif column.dtype == object and pd.api.types.infer_dtype(column) in ("floating", "empty"):
        return to_numbers(column.astype(float), whole=whole)
    else:
        text = column.astype(TEXT).str.strip()
        text = text.mask(text.str.lower().isin(_MISSING))
        values = _parse(text, whole)
        bad = text.notna().to_numpy() & ~np.isfinite(values)
    if whole:
        bad |= (values < 0) | (values > np.floor(values))
    return np.where(bad, np.nan, values) if bad.any() else values, bad


def numbers(column: "pd.Series[Any]", source: Source, name: str) -> "pd.Series[float]":
    """Return a column that a program wrote, in which anything but a number is a fault."""
    values, bad = to_numbers(column)
    if bad.any():
        raise source.error(f"{first_bad(column, bad, name)} is not a number")
    return pd.Series(values, index=column.index)


def first_record(column: "pd.Series[Any]", bad: Array) -> str:
    """Return the place of the first bad value. Warnings give no more than this, since reports hold them."""
    return f"record {column.index[int(bad.argmax())] + 1}"


def first_bad(column: "pd.Series[Any]", bad: Array, name: str) -> str:
    """Return the place of the first bad value and the value itself, for an error."""
    return f"{first_record(column, bad)}: {name} = {str(column.iloc[int(bad.argmax())])[:40]!r}"


def _parse(text: "pd.Series[str]", whole: bool) -> Array:
    try:
        return text.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
    except ValueError:
        pass
    if not whole and text.str.match(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d").any():
        moments = pd.to_datetime(text.str.replace(",", "."), format="ISO8601", utc=True, errors="coerce")
        return (moments - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()
    text = text.str.replace("[ '\u00a0\u202f\u2019]", "", regex=True)
    grouped = text.str.fullmatch(_GROUPED)
    comma = text.str.fullmatch(_DECIMAL_COMMA)
    if (comma & ~grouped).any() and not whole:
        text = text.mask(comma, text.str.replace(".", "").str.replace(",", "."))
    elif whole or (grouped & ~comma).any():  # otherwise 1,234 is ambiguous and stays invalid
        text = text.mask(grouped, text.str.replace(",", ""))
    return pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)


def to_seconds(stamps: Array, unit: str | None, source: Source) -> tuple[Array, set[str]]:
    """Timestamps in seconds, and the epoch units that were recognised by their magnitude."""
    if unit is not None:
        if unit not in TIME_UNITS:
            raise source.error(f"time_unit={unit!r}: expected one of {', '.join(TIME_UNITS)}")
        return stamps / TIME_UNITS[unit], set()
    found = set()
    if (stamps > 1e11).any():
        for name, per_second in list(TIME_UNITS.items())[1:]:
            epoch = (stamps >= 1e9 * per_second) & (stamps < 4e9 * per_second)
            if epoch.any():
                stamps = np.where(epoch, stamps / per_second, stamps)
                found.add(name)
        if (stamps > 1e11).any():
            raise source.error(
                f"the timestamp {np.nanmax(stamps):.0f} is neither seconds nor epoch ms, us or ns; "
                f"give its unit with {Option.TIME_UNIT}"
            )
    return stamps, found


def gap_arrays(lists: "pd.Series[Any]", source: Source, name: str) -> "pd.Series[Any]":
    """Return each request's list of gaps between tokens as an array. A missing list is an empty one."""
    try:
        return pd.Series([np.array(gaps or (), float, ndmin=1) for gaps in lists], lists.index, object)
    except (TypeError, ValueError):
        raise source.error(f"{name} must hold a list of numbers for each request") from None
