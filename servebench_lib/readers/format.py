"""What a format is, and the files that it is given."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ..core.source import Source
from ..core.store import restore_source
from .json_records import read_json
from .shapes import records_within, refuse_if_known, single_object
from .sheets import read_csv, read_parquet


@dataclass(frozen=True)
class Files:
    """One run's files, unzipped, with the user's options. A reader notes what it finds in `source`."""

    contents: dict[Path, bytes]
    source: Source
    headings: Collection[str]  # by which a CSV file's header is found
    mapped: Collection[str]  # our fields that the user maps onto the file's
    run: int | None

    def has_log_line(self, *marks: bytes) -> bool:
        """A log can open with a JSON line, so only a JSON list is spared the search."""
        first = next(iter(self.contents.values()))
        is_list = _is_json(first) and first[:4096].lstrip().startswith(b"[")
        return not is_list and any(mark in first for mark in marks)

    @cached_property
    def records(self) -> pd.DataFrame:
        """A row a JSON object, CSV line or Parquet row. With several files, `file` names each row's."""
        frames = {file.name: self._records_in(data) for file, data in self.contents.items()}
        records = next(iter(frames.values()))
        if len(frames) > 1:
            records = pd.concat([frame.assign(file=name) for name, frame in frames.items()], ignore_index=True)
        if not len(records):
            raise self.source.error("holds no records")
        return records

    def _records_in(self, data: bytes) -> pd.DataFrame:
        source = self.source
        if not data or data.isspace():
            return pd.DataFrame()
        if data.startswith(b"PAR1"):
            source.format = "Parquet"
            records = read_parquet(data, source)
            restore_source(records, source)
            return records
        if _is_json(data):
            source.format = "JSON records"
            content = single_object(data)
            within = records_within(content, self.headings, source) if content else None
            return read_json(data, source) if within is None else within
        refuse_if_known(data, source)
        source.format = "CSV"
        return read_csv(data, source, self.headings)


class Format(NamedTuple):
    """`read` gives a row a request, under our field names. `core.tidy` types and checks them afterwards."""

    matches: Callable[[Files], bool]
    read: Callable[[Files], pd.DataFrame]
    marks: tuple[bytes, ...] = ()  # in a run's folder, all files that hold one of these are read together
    headings: tuple[str, ...] = ()  # of its CSV form
    has_runs: bool = False  # one file can hold several, and `run` picks one


def _is_json(data: bytes) -> bool:
    """A log line also opens with a bracket, but then comes a date or a name."""
    opening = b"".join(data[:4096].split())
    return opening.startswith((b"{", b"[{", b"[[", b"[]", b'["', b"[null")) or opening == b"["
