"""JSON records, as a list or one after another, into a frame with a column a field.

The file is decoded a chunk at a time. The standard library reads the first chunk, and any that
brings a new field, a new type or nesting; Arrow reads the others straight into typed columns.
The end of the file, and all that follows a fault, is read record by record to locate the fault.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json

from ..core.source import Source
from ..core.values import TEXT
from .files import check_size, decode

MAX_NESTING = 64
_END_BYTES = 1 << 17
_CHUNK_BYTES = 1 << 22
_BLOCK_BYTES = 1 << 19  # what one of Arrow's threads parses
_OPENING = re.compile(rb"\s*\[")
_BETWEEN_ITEMS = re.compile(rb"\}\s*,\s*(?=\{)")
_BETWEEN_LINES = re.compile(rb"\}\s*\n(?=\{)")
_TORN = "torn line"
_CONTENT = re.compile(r"[^\s,]")
_LAST_TOKEN = re.compile(r"[\w.+\-\\]*\s*\Z")
_ARROW_TYPES = {"string": pa.large_string(), "floating": pa.float64(), "integer": pa.int64(), "boolean": pa.bool_()}


def read_json(data: bytes, source: Source) -> pd.DataFrame:
    """Return a row for each record. Nested values stay Python objects, which `dig` reads."""
    frames = list[pd.DataFrame]()
    names = set[str]()
    try:
        for frame in _chunks(data, source):
            frames.append(frame)
            names.update(frame.columns)
            check_size(sum(map(len, frames)), len(names), source)
    except RecursionError:
        raise _too_deep(source) from None
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def dig(records: pd.DataFrame, column: str, *keys: str) -> "pd.Series[Any]":
    """Return the value at a nested path in each record, or None. Integers keep all their bits."""
    values = records[column].tolist() if column in records else [None] * len(records)
    for key in keys:
        values = [value.get(key) if isinstance(value, dict) else None for value in values]
    return pd.Series(values, index=records.index, dtype=object)


def _chunks(data: bytes, source: Source) -> Iterator[pd.DataFrame]:
    opening = _OPENING.match(data)
    position = opening.end() if opening else 0
    boundary = _BETWEEN_ITEMS if opening else _BETWEEN_LINES
    types: dict[str, pa.DataType | None] = {}
    # A chunk that starts at a record and parses must also end at one.
    while cut := boundary.search(data, position + _chunk_bytes(len(data) - position, first=not types)):
        body = data[position : cut.start() + 1]
        frame = _typed(body, cut[0], types)
        if frame is None:
            try:
                records = json.loads(b"[%b]" % (body if opening else _BETWEEN_LINES.sub(b"},\n", body)))
            except ValueError:
                break
            frame = _untyped(records, source)
            for name, column in frame.items():
                if column.notna().any():
                    types[str(name)] = _ARROW_TYPES.get(pd.api.types.infer_dtype(column))
                types.setdefault(str(name), pa.null())
        yield frame
        position = cut.end()
    records = _one_by_one(data, position, bool(opening), source)
    if records:
        yield _untyped(records, source)


def _chunk_bytes(left: int, *, first: bool) -> int:
    """Return a chunk's size. The first shows the types, and the last may be torn. Both are slow, and so small."""
    return _END_BYTES if first else min(_CHUNK_BYTES, max(left - _END_BYTES, _END_BYTES))


def _typed(body: bytes, separator: bytes, types: dict[str, pa.DataType | None]) -> pd.DataFrame | None:
    """Return a chunk's rows, or None unless it has only the flat fields and the types that were seen so far."""
    if not types or any(kind is None for kind in types.values()):
        return None
    # Were the separator inside a string or a nested list, the newline would be a parse error.
    lines = body.replace(separator + b"{", b"}".ljust(len(separator), b"\n") + b"{")
    multiline = b"\n" in body[: body.find(separator)]
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(lines),
            pyarrow.json.ReadOptions(block_size=_BLOCK_BYTES),
            pyarrow.json.ParseOptions(
                pa.schema(types), newlines_in_values=multiline, unexpected_field_behavior="error"
            ),
        )
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    frame: pd.DataFrame = table.to_pandas(integer_object_nulls=True, use_threads=False)
    return frame


def _untyped(items: list[Any], source: Source) -> pd.DataFrame:
    records = [item for item in items if isinstance(item, dict)]
    others = [item for item in items if not isinstance(item, dict)]
    _check_nesting(others, source)
    source.drop("not a JSON object", len(others))
    names = dict.fromkeys(chain.from_iterable(records))
    check_size(len(records), len(names), source)
    columns = {name: _column([record.get(name) for record in records], source) for name in names}
    return pd.DataFrame(columns, index=range(len(records)))


def _one_by_one(data: bytes, start: int, in_list: bool, source: Source) -> list[Any]:
    text = decode(data[start:], source).rstrip("\0")
    decoder = json.JSONDecoder()
    records = list[Any]()
    position = 0
    while found := _CONTENT.search(text, position):
        position = found.start()
        if text[position] == ("]" if in_list else "["):  # lists may follow one another
            in_list = not in_list
            position += 1
            continue
        try:
            record, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            lines_before = data.count(b"\n", 0, start)
            resume = None if in_list else _after_torn_line(text, position)
            if not resume:
                _drop_last_record(error, lines_before, source, is_first=not records and start <= _END_BYTES)
                return records
            if _TORN not in source.dropped:
                line = lines_before + text.count("\n", 0, position) + 1
                source.warnings.append(f"line {line} is torn, as by a crash mid-write; torn records are lost")
            source.drop(_TORN)
            position = resume
            continue
        except ValueError as error:
            raise source.error(f"record {len(records) + 1}: {error}") from None
        records.append(record)
    if in_list:
        source.warnings.append("the list is never closed, so the file may be cut off")
    return records


def _drop_last_record(error: json.JSONDecodeError, lines_before: int, source: Source, *, is_first: bool) -> None:
    """Count a record in which the file is cut off as lost. Any other fault, or one in the first record, is an error."""
    line = lines_before + error.lineno
    place = f"line {line}, column {error.colno}: bad JSON"
    at_end = error.msg.startswith("Unterminated") or _LAST_TOKEN.match(error.doc, error.pos)
    if not at_end:
        found = error.doc[error.pos :][:40].partition("\n")[0]
        raise source.error(f"{place}: {error.msg}, found {found!r}") from None
    if is_first:
        raise source.error(f"{place}: the file is cut off inside its first record") from None
    source.drop("cut off mid-write")
    source.warnings.append(f"the file is cut off in line {line}; its last record is lost")


def _after_torn_line(text: str, position: int) -> int | None:
    """Return where reading goes on if a JSON line breaks off and more follow: on the same line, or on the next."""
    end = text.find("\n", position)
    line = text[position:end].rstrip()
    following = text[end + 1 : text.find("\n", end + 1) + 1 or None].strip()
    if end < 0 or not line.startswith(("{", "\0")):
        return None
    for restart in re.finditer(r'(?<!^)\{\s*"', line):
        # A whole record that ends the line, behind the start of one that is never closed.
        if line.count("{", 0, restart.start()) > line.count("}", 0, restart.start()) or line.startswith("\0"):
            with suppress(ValueError):
                json.loads(line[restart.start() :])
                return position + restart.start()
    unclosed = line.count("{") > line.count("}") or line.startswith("\0")
    return end if unclosed and following.startswith("{") and following.endswith("}") else None


def _column(values: Sequence[Any], source: Source) -> Any:
    kinds = set(map(type, values))
    present = kinds - {type(None)}
    try:
        if present == {str}:
            return pd.array(pa.array(values, pa.large_string()), dtype=TEXT)
        if kinds == {int}:
            return np.array(values, np.int64)
        if float in present and present <= {int, float}:
            return np.array(values, float)
    except OverflowError:
        pass
    except UnicodeError:
        values = [value and value.encode(errors="replace").decode() for value in values]
    if kinds & {dict, list}:
        _check_nesting(values, source)
    return pd.Series(values, dtype=object)


def _check_nesting(level: Sequence[Any], source: Source) -> None:
    for _ in range(MAX_NESTING):
        containers = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not containers:
            return
        level = list(chain.from_iterable(containers))
    raise _too_deep(source)


def _too_deep(source: Source) -> Exception:
    return source.error(f"JSON is nested deeper than the limit of {MAX_NESTING} levels")
