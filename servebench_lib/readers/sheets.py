"""Tables as spreadsheets and data frames save them: CSV and Parquet."""

import io
import itertools
import math
from collections.abc import Collection
from itertools import product
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ..core.errors import Option
from ..core.source import Source
from ..core.table import field_name, listing
from ..core.values import TEXT
from .files import check_size, decode

_HEADER_WITHIN_LINES = 30


def read_csv(data: bytes, source: Source, known: Collection[str]) -> pd.DataFrame:
    """Return every cell as text. The header is the first line that names most of the `known` fields."""
    count = max(data.count(b"\n"), data.count(b"\r")) - 1
    check_size(count, 1, source)
    text = io.StringIO(decode(data, source), newline="")
    lines = list(itertools.islice(text, _HEADER_WITHIN_LINES))
    start, delimiter, width = _header(lines, {field_name(name) for name in known}, source)
    check_size(count, width, source)
    lines += text
    if start:
        source.remark(f"{start} line(s) above the header were passed over")
    may_be_partial = source.truncated or lines[-1].count(delimiter) < width - 1
    if len(lines) > start + 1 and may_be_partial and not lines[-1].endswith(("\n", "\r")):
        source.drop("cut off mid-write")
        source.warnings.append(f"the file is cut off in line {len(lines)}")
        lines.pop()
    widest = max(line.count(delimiter) for line in lines[start:]) + 1
    try:
        rows = _cells("".join(lines[start:]), delimiter, range(max(widest, width)))
    except pd.errors.ParserError as error:
        raise source.error(f"bad CSV: {error}") from None
    header = rows.iloc[0]
    rows = rows.iloc[1:]
    names = [name.strip() or f"column_{i + 1}" for i, name in enumerate(header[:width])]
    if len(set(names)) < len(names):
        raise source.error(f"line {start + 1}: a column name appears twice in {listing(names)}")
    filled = rows.apply(lambda column: column.str.strip() != "")
    spilt = filled.index[filled.iloc[:, width:].any(axis="columns")]
    if len(spilt):
        count = filled.columns[filled.loc[spilt[0]]].max() + 1
        raise source.error(f"line {start + spilt[0] + 1} has {count} cells, but the header has {width}")
    repeated = (rows == header).all(axis="columns")
    source.drop("repeated header", int(repeated.sum()))
    kept: pd.DataFrame = rows[filled.any(axis="columns") & ~repeated].iloc[:, :width]
    if _ends_in_totals(kept):
        source.drop("row of totals")
        kept = kept.iloc[:-1]
    return kept.set_axis(names, axis="columns").replace("", None).reset_index(drop=True)


def _ends_in_totals(rows: pd.DataFrame) -> bool:
    """Return whether every number in the last row is the sum of its column, as under a spreadsheet's table."""
    last = pd.to_numeric(rows.iloc[-1], errors="coerce").dropna() if len(rows) > 3 else pd.Series()
    for column, total in last.items():
        if not math.isclose(pd.to_numeric(rows[column].iloc[:-1], errors="coerce").sum(), total, rel_tol=1e-4):
            return False
    return bool(last.any())


def _header(lines: list[str], known: set[str], source: Source) -> tuple[int, str, int]:
    """Return its line, its delimiter and its number of cells."""

    def score(at: tuple[int, str]) -> int:
        return sum(field_name(cell.strip('" \r\n')) in known for cell in lines[at[0]].split(at[1]))

    start, delimiter = max(product(range(len(lines)), ",;\t|"), key=score)
    if not score((start, delimiter)):
        raise source.error(
            "not JSON, Parquet or a known log, and not CSV with a known field; the first line holds "
            f"{listing(lines[0].strip().split(','))}. Map your field names with "
            f"{Option.FIELDS}, or see docs/get-a-dump.md"
        )
    try:
        return start, delimiter, _cells("".join(lines[start:]), delimiter, rows=1).shape[1]
    except pd.errors.ParserError as error:
        raise source.error(f"line {start + 1}: bad CSV: {error}") from None


def _cells(text: str, delimiter: str, columns: range | None = None, rows: int | None = None) -> pd.DataFrame:
    options: dict[str, Any] = {"na_filter": False, "skipinitialspace": True, "skip_blank_lines": False}
    cells: pd.DataFrame = pd.read_csv(
        io.StringIO(text), sep=delimiter, header=None, names=columns, nrows=rows, dtype=TEXT, **options
    )
    return cells


def read_parquet(data: bytes, source: Source) -> pd.DataFrame:
    try:
        header = pyarrow.parquet.read_metadata(io.BytesIO(data))
        check_size(header.num_rows, header.num_columns, source)
        table = pd.read_parquet(io.BytesIO(data))
    except MemoryError:  # Arrow's is one of its own errors too, but the file is not damaged
        raise
    except (pa.ArrowException, OSError) as error:
        raise source.error(f"damaged or unfinished Parquet file: {error}") from error
    return table.reset_index(drop=table.index.name is None)
