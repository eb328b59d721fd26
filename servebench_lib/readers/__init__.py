"""Files to tables: one module a format, told apart by content."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from .. import table
from ..errors import DataWarning
from ..source import Source
from ..store import restore_source
from . import aiperf, bench, distserve, dynamo, sglang_stats, traces, trtllm
from .files import MAX_BYTES, read_bytes
from .json_records import read_json
from .sheets import read_csv, read_parquet
from .tidy import tidy

__all__ = ["load_requests"]

_SINGLE_DUMPS = ("breakdown.json", "breakdown.*", "profile_export.jsonl*")
_DATA_SUFFIXES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".exp"}


def load_requests(
    path: str | os.PathLike[str],
    *,
    fields: Mapping[str, str] | None = None,
    offload_class: str = table.OFFLOAD_CLASS,
    skip_first_s: float = 0.0,
    time_unit: str | None = None,
    run: int | None = None,
    max_bytes: int = MAX_BYTES,
) -> pd.DataFrame:
    """Read a dump, or a run's folder, into the request table of `docs/reading.md`.

    `fields` maps our field names to the file's. Requests that start within `skip_first_s` of the
    first are marked as skipped. `time_unit` ("s", "ms", "us" or "ns") is for stamps that are
    neither seconds nor epoch time. `run` picks one of a benchmark file's runs, counting from 1.
    Repairs are issued as `DataWarning` and kept with the table: see `accounting`.
    """
    source = Source(str(path))
    contents = {file: read_bytes(file, source, max_bytes) for file in run_files(path)}
    if len(contents) == 1:
        source.path = str(next(iter(contents)))
    fields = dict(fields or {})
    raw = table.rename_fields(_read_format(contents, source, fields, run), fields, source)
    del contents
    if traces.is_azure(raw):
        raw = traces.read_azure(raw, source)
    elif traces.is_mooncake(raw):
        raw = traces.read_mooncake(raw, source)
    if not any(name in raw for name in (*table.STAMPS, *table.PHASES, "output_length")):
        raise source.error(
            f"no time stamps among the fields found ({table.listing(raw.columns)}); map yours "
            f"onto {', '.join(table.STAMPS)} with --map ours=theirs"
        )
    requests = tidy(raw, source, offload_class=offload_class, skip_first_s=skip_first_s, time_unit=time_unit)
    for warning in source.warnings:
        warnings.warn(f"{source.path}: {warning}", DataWarning, stacklevel=2)
    return requests


def run_files(path: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or the files in a folder that make up one run."""
    folder, source = Path(path).expanduser(), Source(str(path))
    if not folder.is_dir():
        return [folder]
    files = sorted(f for f in folder.iterdir() if f.is_file() and not f.name.startswith("."))
    for pattern in _SINGLE_DUMPS:
        dumps = [f for f in files if f.match(pattern) and _is_data(f)]
        if len(dumps) == 1:
            return dumps
    marks = (*sglang_stats.MARKS, dynamo.SCHEMA.encode(), b'perf_metrics"', b'"timing_metrics"')
    parts = []
    for file in files:
        if file.stat().st_size <= MAX_BYTES:
            content = read_bytes(file, Source(str(file)))
            parts += [file] if any(mark in content for mark in marks) else []
    dumps = [file for file in files if _is_data(file)]
    if parts or len(dumps) == 1:
        return parts or dumps
    raise source.error(
        "a run's folder holds one breakdown.json or an engine's logs, but this one holds "
        f"{table.listing([file.name for file in files])}; name the file"
    )


def _is_data(file: Path) -> bool:
    return Path(file.name.removesuffix(".gz")).suffix.lower() in _DATA_SUFFIXES


def _read_format(contents: dict[Path, bytes], source: Source, fields: dict[str, str], run: int | None) -> pd.DataFrame:
    first = next(iter(contents.values()))
    # A log can open with a JSON line, so only a JSON list is spared the search for log lines.
    if not (_is_json(first) and first[:4096].lstrip().startswith(b"[")):
        if any(mark in first for mark in sglang_stats.MARKS):
            return sglang_stats.read({f.name: data for f, data in contents.items()}, source)
        if traces.REQUEST_LOG_MARK.encode() in first:
            return traces.read_request_log(first, source)
    frames = {file.name: _read_records(data, source, fields) for file, data in contents.items()}
    records = next(iter(frames.values()))
    if len(frames) > 1:
        records = pd.concat([f.assign(file=name) for name, f in frames.items()], ignore_index=True)
    if not len(records):
        raise source.error("holds no records")
    if bench.matches(records):
        return bench.read(records, source, run)
    if run is not None:
        source.warnings.append(f"run={run} was not used, since this is no benchmark result")
    for reader in (aiperf, distserve, dynamo, trtllm):
        if reader.matches(records):
            converted: pd.DataFrame = reader.read(records, source)
            return converted
    return records


def _is_json(data: bytes) -> bool:
    """A log line also opens with a bracket, but then comes a date or a name."""
    opening = b"".join(data[:4096].split())
    return opening.startswith((b"{", b"[{", b"[[", b"[]", b'["', b"[null")) or opening == b"["


def _read_records(data: bytes, source: Source, fields: dict[str, str]) -> pd.DataFrame:
    if not data or data.isspace():
        return pd.DataFrame()
    if data.startswith(b"PAR1"):
        source.format = "Parquet"
        records = read_parquet(data, source)
        restore_source(records, source)
        return records
    if _is_json(data):
        source.format = "JSON records"
        records = read_json(data, source)
        wrapped = [v for v in records.head(1).to_numpy().flat if isinstance(v, list) and v]
        one_list = len(records) == len(wrapped) == 1 and isinstance(wrapped[0][0], dict)
        if (
            one_list
            and not (bench.matches(records) or distserve.matches(records))
            and set(table.STAMPS).isdisjoint(records.columns)
        ):
            return read_json(json.dumps(wrapped[0]).encode(), source)  # {"requests": [...]}
        return records
    if data.startswith(b"PK\x03\x04"):
        raise source.error("a zip archive or Excel workbook; unpack it or save the sheet as CSV")
    if b" batch, #" in data:
        raise source.error(
            "an SGLang log without request time stats; give it to `servebench balance`, or start "
            "the servers with --enable-request-time-stats-logging"
        )
    source.format = "CSV"
    return read_csv(data, source, [*table.FIELDS, *traces.AZURE_FIELDS, *fields.values()])
