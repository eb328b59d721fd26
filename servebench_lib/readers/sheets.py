"""Tables as spreadsheets and data frames save them: CSV and Parquet."""

import csv
import io
from collections.abc import Collection

import pandas as pd
import pyarrow as pa

from ..source import Source
from ..table import field_name, listing
from .files import decode

_HEADER_WITHIN_LINES = 30


def read_csv(data: bytes, source: Source, known: Collection[str]) -> pd.DataFrame:
    """Every cell as text. The header is the first line that names most of the `known` fields."""
    lines = list(io.StringIO(decode(data, source), newline=""))
    known = {field_name(name) for name in known}
    try:
        start, delimiter = max(
            ((i, d) for i in range(min(len(lines), _HEADER_WITHIN_LINES)) for d in ",;\t|"),
            key=lambda at: sum(field_name(c.strip('" \r\n')) in known for c in lines[at[0]].split(at[1])),
        )
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        rows = [(start + reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise source.error(f"line {start + reader.line_num}: bad CSV: {error}") from None
    if not rows or not known & {field_name(name) for name in rows[0][1]}:
        raise source.error(
            "not JSON, Parquet or a known log, and not CSV with a known field; the first line holds "
            f"{listing(lines[0].strip().split(','))}. Map your field names with --map ours=theirs"
        )
    if start:
        source.warnings.append(f"{start} line(s) above the header were passed over")
    (_, header), *body = rows
    names = [name.strip() or f"column_{i + 1}" for i, name in enumerate(header)]
    if len(set(names)) < len(names):
        raise source.error(f"line {start + 1}: a column name appears twice in {listing(names)}")
    if body and len(body[-1][1]) < len(names) and not lines[-1].endswith(("\n", "\r")):
        source.drop("cut off mid-write")
        source.warnings.append(f"the file is cut off in line {body.pop()[0]}")
    cells = []
    for number, row in body:
        if "".join(row[len(names) :]).strip():
            raise source.error(f"line {number} has {len(row)} cells, but the header has {len(names)}")
        if row == header:
            source.drop("repeated header")
        else:
            cells.append(row[: len(names)] + [""] * (len(names) - len(row)))
    return pd.DataFrame(cells, columns=names, dtype="str").replace("", None)


def read_parquet(data: bytes, source: Source) -> pd.DataFrame:
    try:
        table = pd.read_parquet(io.BytesIO(data))
    except (pa.ArrowException, OSError) as error:
        raise source.error(f"damaged or unfinished Parquet file: {error}") from error
    return table.reset_index(drop=table.index.name is None)
