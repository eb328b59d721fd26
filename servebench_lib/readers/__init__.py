"""Files to tables: one module a format, told apart by content."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from ..core import table
from ..core.columns import Where, narrow
from ..core.errors import DataWarning, InputError, Option
from ..core.inputs import note_inputs
from ..core.pieces import EPOCH_S
from ..core.source import Source
from ..core.tidy import tidy
from ..core.words import seconds
from .files import MAX_BYTES, head, read_bytes
from .folders import file_and_run, run_files
from .format import Files, Format
from .formats import FORMATS
from .server_logs import load_logs

__all__ = ["load_logs", "load_requests", "reading_options"]
_ENOUGH_TO_TELL = 200_000
_SIGNS = (b"par1", b"t_proxy_recv", b"t_first_token", b"ttft", b"input_len", b"guidellm")
_SAMPLE = 10_000
_LONG_TTFT_S = 20
_LONG_TOKEN_S = 2
_LONG_REQUEST_S = 300


def load_requests(
    path: str | os.PathLike[str],
    *,
    fields: Mapping[str, str] | None = None,
    offload_class: str = table.OFFLOAD_CLASS,
    skip_first_s: float = 0.0,
    time_unit: str | None = None,
    run: int | None = None,
    where: Where = None,
    max_bytes: int = MAX_BYTES,
) -> pd.DataFrame:
    """Read a dump, or a run's folder, into the request table.

    Args:
        path: A file in any known format, or the folder of one run. An ending such as #2 sets `run`.
        fields: Our field names to the file's, such as `{"input_length": "prompt_tokens"}`.
        offload_class: The `route_class` of the offloaded requests.
        skip_first_s: Requests that start this soon after the first are marked as skipped.
        time_unit: "s", "ms", "us" or "ns", for timestamps that are neither seconds nor epoch time.
        run: Which of a benchmark file's runs to read, counting from 1. The default is the last.
        where: Select requests by any columns, as `narrow` does.
        max_bytes: The size limit, after unzipping.

    Returns:
        A plain DataFrame with a row a request; `docs/reading.md` lists its columns. Repairs are
        issued as `DataWarning` and kept with the table: see `accounting`.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> len(requests), int(requests["offloaded"].sum())
        (480, 320)
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{path!r:.80}: expected the path of one file or folder")
    path, numbered = file_and_run(path)
    source = Source(path)
    fields = dict(fields or {})
    run = numbered if run is None else run
    place = Path(path).expanduser().absolute()
    if place.is_dir() or source.generic_name:
        source.folder = str(place if place.is_dir() else place.parent)
    found, raw = _rows(_contents(source, max_bytes), source, fields, run, time_unit)
    requests = tidy(raw, source, offload_class=offload_class, skip_first_s=skip_first_s, time_unit=time_unit)
    del raw
    pa.default_memory_pool().release_unused()  # what parsing took
    if found.any_unit and time_unit is None:
        _require_seconds(requests, source)
    for warning in source.warnings:
        warnings.warn(f"{source.path}: {warning}", DataWarning, stacklevel=2)
    return narrow(requests, where=where) if where else requests


def runs_in(path: Path, *, any_benchmark: bool) -> int:
    """Return how many runs a GuideLLM report holds, or with `any_benchmark` any file of appended results."""
    start = head(path, _ENOUGH_TO_TELL)
    if b'"guidellm_version"' not in start and not (any_benchmark and b'"request_throughput"' in start):
        return 1
    with suppress(InputError):  # which reading it then reports
        source = Source(str(path))
        _rows(_contents(source, MAX_BYTES), source, {}, None, None)
        return source.runs
    return 1


def opens(path: Path, fields: Mapping[str, str] | None = None) -> bool:
    """Return whether a file holds requests, by its first part.

    Parquet and one large JSON object cannot be judged by that.
    """
    start = head(path, _ENOUGH_TO_TELL)
    try:
        _rows({path: start}, Source(str(path)), dict(fields or {}), None, None)
    except InputError:
        whole_only = start.startswith(b"PAR1") or (start.lstrip().startswith(b"{") and b"}\n{" not in start)
        return len(start) >= _ENOUGH_TO_TELL and whole_only and any(mark in start.lower() for mark in _SIGNS)
    return True


def reading_options(
    fields: Mapping[str, str] | None = None,
    offload_class: str = table.OFFLOAD_CLASS,
    skip_first_s: float = 0.0,
    time_unit: str | None = None,
    run: int | None = None,
    where: Where = None,
) -> dict[str, Any]:
    """Return the options of `load_requests` that every notebook and command takes, as its keywords."""
    return {
        "fields": fields,
        "offload_class": offload_class,
        "skip_first_s": skip_first_s,
        "time_unit": time_unit,
        "run": run,
        "where": where,
    }


def _contents(source: Source, max_bytes: int) -> dict[Path, bytes]:
    contents: dict[Path, bytes] = {}
    for file in run_files(source.path):  # the limit is on the whole run
        note_inputs(file)
        contents[file] = read_bytes(file, source, max_bytes, sum(map(len, contents.values())))
    if len(contents) == 1:
        source.path = str(next(iter(contents)))
    return contents


def _rows(
    contents: dict[Path, bytes], source: Source, fields: dict[str, str], run: int | None, time_unit: str | None
) -> tuple[Format, pd.DataFrame]:
    headings = [*(name for known in FORMATS for name in known.headings), *fields.values()]
    files = Files(contents, source, headings, fields, run, time_unit)
    found = next(known for known in FORMATS if known.matches(files))
    if run is not None and not found.has_runs:
        source.warnings.append(f"run={run} was not used, since this is no benchmark result")
    if time_unit not in (None, "s") and not found.any_unit:
        raise source.error(f"time_unit={time_unit!r} cannot apply: this format has units of its own")
    source.hides_failures |= found.hides_failures
    raw = table.rename_fields(found.read(files), fields, source)
    if not any(name in raw for name in (*table.STAMPS, *table.PHASES, "output_length")):
        raise source.error(
            f"no timestamps among the fields found ({table.listing(raw.columns)}); map yours "
            f"onto {', '.join(table.STAMPS)} with {Option.FIELDS}"
        )
    return found, raw


def _require_seconds(requests: pd.DataFrame, source: Source) -> None:
    """Refuse times that no server takes, since a monotonic clock in a smaller unit looks like seconds."""
    first_s = float(requests["ttft_s"].fillna(requests["kv_s"]).head(_SAMPLE).quantile(0.5))
    if first_s > _LONG_TTFT_S and pd.Series(table.start_times(requests)).max() < EPOCH_S:
        token_s = requests.head(_SAMPLE)["tpot_s"].quantile(0.5)
        whole_s = requests["e2e_s"].fillna(first_s).head(_SAMPLE).quantile(0.5)
        if token_s > _LONG_TOKEN_S or (pd.isna(token_s) and whole_s > _LONG_REQUEST_S):
            raise source.error(
                f"read as seconds, the timestamps make the median first token take {seconds(first_s)}. "
                f"Are they ms, us or ns, or really s? Give the unit with {Option.TIME_UNIT}"
            )
