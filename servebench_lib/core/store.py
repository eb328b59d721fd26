"""Measured tables on disk, with what is needed to trust and redraw them later."""

import os
import platform
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from .derived import add_derived, add_session_ids
from .errors import InputError
from .inputs import require_new, write_files
from .source import Source, Stored
from .table import DERIVED, PHASES, TEXTS
from .values import TEXT, to_text
from .workers import strip_credentials

FORMAT_VERSION = 1
_VERSION_KEY = "servebench_format_version"
_PACKAGES = (
    "servebench",
    "numpy",
    "pandas",
    "scipy",
    "matplotlib",
    "msgspec",
    "orjson",
    "pybase64",
    "zstandard",
    "fastapi",
    "uvicorn",
    "httpx",
)


@dataclass
class Provenance(Stored):
    """When, on what machine and with which versions something was computed."""

    date: str = ""
    machine: str = ""
    versions: dict[str, str] = field(default_factory=dict)


@dataclass
class _Saved(Stored):
    servebench_format_version: int | None = None


def provenance() -> dict[str, Any]:
    """Return the fields of `Provenance`, for now and here."""
    cpu = platform.processor() or platform.machine()
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        names = [line for line in cpuinfo.read_text().splitlines() if line.startswith("model name")]
        cpu = names[0].partition(":")[2].strip() if names else cpu
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        versions[name] = next((d.version for d in metadata.distributions(name=name)), "unknown")
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": f"{cpu}, {os.cpu_count()} cores, {platform.system()}",
        "versions": versions,
    }


def save_table(table: pd.DataFrame, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write a request table or a measurement as Parquet, with what it stores and a format version.

    Args:
        table: The table.
        path: The file to write. Missing folders are made.
        overwrite: Replace a file that is there already.

    Returns:
        The path that was written.

    Example:
        >>> import servebench_lib as sb
        >>> sb.save_table(sb.load_requests(sb.sample()), "results/run.parquet").name
        'run.parquet'
    """
    target = Path(path)
    require_new(target, overwrite=overwrite)
    stored = _Saved(FORMAT_VERSION).attach(table.copy(deep=False))
    try:
        content = stored.to_parquet(index=False)
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"{target}: a column mixes types, so convert it first: {error}") from error
    write_files({target: content})
    return target


def load_table(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read back what `save_table` wrote.

    Args:
        path: The file.

    Returns:
        The table, with its accounting and provenance.

    Example:
        >>> import servebench_lib as sb
        >>> path = sb.save_table(sb.load_requests(sb.sample()), "run.parquet")
        >>> len(sb.load_table(path))
        480
    """
    try:
        table = pd.read_parquet(path)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: not a readable Parquet file: {error}") from error
    if _Saved.of(table).servebench_format_version is None:
        raise InputError(f"{path}: not written by save_table; try load_requests")
    _restore(table, str(path))
    strip_credentials(table)
    if {*PHASES, "offloaded"} <= set(table) and not set(DERIVED) <= set(table):  # a request table from before those
        add_derived(table)
        table["session_id"] = to_text(table.reindex(columns=["session_id"])["session_id"])
        add_session_ids(table)
    return table


def restore_source(table: pd.DataFrame, source: Source) -> None:
    """Carry a saved table's accounting over to a new reading of it."""
    _restore(table, source.path)
    saved = Source.of(table)
    source.dropped = saved.dropped
    source.warnings = saved.warnings
    source.derived = saved.derived
    source.synthetic = saved.synthetic
    source.summary = saved.summary
    source.remarks = saved.remarks
    source.interrupted = saved.interrupted
    source.absent = saved.absent
    source.estimated = saved.estimated
    source.hides_failures = saved.hides_failures
    source.saved_at_s = saved.saved_at_s


def _restore(table: pd.DataFrame, path: str) -> None:
    version = table.attrs.pop(_VERSION_KEY, FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise InputError(f"{path}: format version {version} needs a newer servebench")
    for name, column in table.items():  # pandas 2 reads text back as objects
        if column.dtype == object and (name in (*TEXTS, "skip_reason") or pd.api.types.infer_dtype(column) == "string"):
            table[name] = column.astype(TEXT)
