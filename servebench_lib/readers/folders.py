"""Which files make up a run."""

import os
from pathlib import Path

from ..core.source import Source
from ..core.table import listing
from .files import MAX_BYTES, read_bytes
from .formats import FORMATS

_SINGLE_DUMPS = ("breakdown.json", "breakdown.*", "profile_export.jsonl*")
_DATA_SUFFIXES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".exp"}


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
    parts, dumps = list(filter(_is_marked, files)), list(filter(_is_data, files))
    if parts or len(dumps) == 1:
        return parts or dumps
    raise source.error(
        "a run's folder holds one breakdown.json or an engine's logs, but this one holds "
        f"{listing([file.name for file in files])}; name the file"
    )


def _is_marked(file: Path) -> bool:
    content = read_bytes(file, Source(str(file))) if file.stat().st_size <= MAX_BYTES else b""
    return any(mark in content for known in FORMATS for mark in known.marks)


def _is_data(file: Path) -> bool:
    return not _DATA_SUFFIXES.isdisjoint(suffix.lower() for suffix in file.suffixes[-2:])
