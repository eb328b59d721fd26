"""What a format is, and the records in the files that it is given, however they are wrapped."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ..core.errors import Option
from ..core.source import Source
from ..core.store import restore_source
from ..core.table import STAMPS, field_name, listing
from .json_records import read_json
from .sheets import read_csv, read_parquet

_OF_ONE_RECORD = {
    "ttfts",
    "completed",
    "lifecycle_events",
    "benchmarks",
}  # a benchmark's run, which has lists of its own
_ENGINES = "docs/get-a-dump.md lists what is read"
_NOT_READ = {
    rb"\APK\x03\x04": "a zip archive or Excel workbook; unpack it or save the sheet as CSV",
    rb" batch, #|server_args=": "an SGLang log without request time stats; give it to `servebench balance`, or start "
    "the servers with --enable-request-time-stats-logging",
    rb"(?m)^# (HELP|TYPE) \w+": "a Prometheus scrape, which has totals but no requests; use the engine's per-request "
    f"records or a benchmark's detailed result ({_ENGINES})",
    rb"Avg prompt throughput|KV Transfer metrics|vLLM API server|non-default args: ": "a vLLM server log, which has "
    "averages but no requests; give it with --log, beside its OpenTelemetry spans or the result of `vllm bench "
    "serve --save-result --save-detailed`",
}


@dataclass(frozen=True)
class Files:
    """One run's files, unzipped, with the user's options. A reader notes what it finds in `source`."""

    contents: dict[Path, bytes]
    source: Source
    headings: Collection[str]  # by which a CSV file's header is found
    mapped: Collection[str]  # our fields that the user maps onto the file's
    run: int | None
    time_unit: str | None

    def has_log_line(self, *marks: bytes) -> bool:
        """Return whether a file has one of these marks. A log can open with a JSON line, so only a list is spared."""
        first = next(iter(self.contents.values()))
        is_list = _is_json(first) and first[:4096].lstrip().startswith(b"[")
        return not is_list and any(mark in first for mark in marks)

    def chosen_run(self, sizes: list[int]) -> int:
        """Return the place of the run to read, among a file's runs of these sizes: `run`, or else the last."""
        source = self.source
        run = self.run
        source.runs = len(sizes)
        if not sizes or (run is not None and not 1 <= run <= len(sizes)):
            raise source.error(f"run={run}: the file holds runs 1 to {len(sizes)}" if sizes else "holds no run")
        at = (run or len(sizes)) - 1
        source.drop("from another run in the file", sum(sizes) - sizes[at])
        if sizes[1:] and run is None:
            source.warnings.append(
                f"the last of {len(sizes)} runs was read; choose one with {Option.RUN}, or see all with servebench runs"
            )
        source.path += f"#{run}" if sizes[1:] and run else ""
        return at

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
            content = _single_object(data)
            within = _records_within(content, self.headings, source) if content else None
            return read_json(data, source) if within is None else within
        _refuse_if_known(data, source)
        _refuse_text_before_json(data, source)
        source.format = "CSV"
        return read_csv(data, source, self.headings)


class Format(NamedTuple):
    """`read` gives a row a request, under our field names. `core.tidy` types and checks them afterwards."""

    matches: Callable[[Files], bool]
    read: Callable[[Files], pd.DataFrame]
    marks: tuple[bytes, ...] = ()  # in a run's folder, all files that hold one of these are read together
    headings: tuple[str, ...] = ()  # of its CSV form
    any_unit: bool = False  # its timestamps may be in any unit, which `time_unit` gives
    has_runs: bool = False  # one file can hold several, and `run` picks one
    hides_failures: bool = False  # an aborted or rejected request leaves no record


def _is_json(data: bytes) -> bool:
    """Return whether this is JSON. A log line also opens with a bracket, but then comes a date or a name."""
    opening = b"".join(data[:4096].split())
    return opening.startswith((b"{", b"[{", b"[[", b"[]", b'["', b"[null")) or opening == b"["


def _refuse_if_known(data: bytes, source: Source) -> None:
    for pattern, what in _NOT_READ.items():
        if re.search(pattern, data):
            raise source.error(what)


def _refuse_text_before_json(data: bytes, source: Source) -> None:
    lines = data[:4096].splitlines(keepends=True)
    if any(line.startswith((b"[", b"{")) and _is_json(b"".join(lines[at:])) for at, line in enumerate(lines)):
        number, first = next((number, line) for number, line in enumerate(lines, 1) if line.strip())
        quoted = first.decode(errors="replace").strip()[:40]
        raise source.error(f"line {number} is not JSON, though JSON follows: {quoted!r}; keep only the JSON")


def _single_object(data: bytes) -> dict[str, Any] | None:
    """Return the file's content, if it is one object that holds containers. JSON Lines fail at their second line."""
    start = data[:4096].lstrip()
    if not start.startswith(b"{") or re.search(rb"\}\s*\n\{", data[: 1 << 20]):
        return None
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return content if any(isinstance(value, dict | list) for value in content.values()) else None


def _records_within(content: dict[str, Any], known: Collection[str], source: Source) -> pd.DataFrame | None:
    """Return the records of a wrapper, of an object keyed by id, or of one of pandas' layouts.

    None if it is one record.
    """
    records = _records(content, {field_name(name) for name in known}, source)
    return None if records is None else read_json(json.dumps(records).encode(), source)


def _records(content: dict[str, Any], known: set[str], source: Source) -> list[Any] | None:
    def has_ours(names: Any) -> bool:
        return not known.isdisjoint(map(field_name, names))

    values = list(content.values())
    if not _OF_ONE_RECORD.isdisjoint(content):
        return None
    if isinstance(content.get("columns"), list) and isinstance(content.get("data"), list):
        return pd.DataFrame(content["data"], columns=content["columns"], dtype=object).to_dict("records")
    if has_ours(content) and all(isinstance(value, dict) for value in values):  # by column, as `to_json` writes
        index = dict.fromkeys(row for column in values for row in column)
        return [{name: column.get(row) for name, column in content.items()} for row in index]
    if has_ours(content) and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)]
    if all(isinstance(value, dict) for value in values) and has_ours(values[0]):
        return [{"request_id": key} | value for key, value in content.items()]
    if not set(STAMPS).isdisjoint(content):
        return None
    lists = {
        key: value for key, value in content.items() if isinstance(value, list) and value and isinstance(value[0], dict)
    }
    if len(lists) > 1:
        lists = {key: value for key, value in lists.items() if has_ours(value[0])} or lists
    if len(lists) > 1:
        raise source.error(f"holds several lists of records ({listing(lists)}); save the one to read on its own")
    return next(iter(lists.values()), None)
