"""Which files in a folder make up a run, and which are a review's own."""

import json
import math
import os
import re
from fnmatch import fnmatch
from pathlib import Path

from ..core.source import Source
from ..core.table import listing
from .files import peek
from .formats import FORMATS

_SINGLE_DUMPS = ("breakdown.json", "breakdown.*", "profile_export.jsonl", "*_individual_responses.json")
_COMPRESSED = re.compile(r"\.(gz|xz|bz2|zst)$")
_NO_DUMPS = ("figures", "node_modules", "site-packages", "__pycache__")
_MOST_LISTED = 300
_DATA_SUFFIXES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".exp"}
MANIFEST = "manifest.json"


def run_files(path: str | os.PathLike[str]) -> list[Path]:
    """Return the file itself, or the files in a folder that make up one run."""
    folder = Path(path).expanduser()
    source = Source(str(path))
    if not folder.is_dir():
        return [folder]
    reviewed = review_files(folder)
    ours = () if reviewed is None else (MANIFEST, *reviewed)
    files = [f for f in folder.iterdir() if f.is_file() and not f.name.startswith(".") and f.name not in ours]
    files.sort(key=_segment)
    for pattern in _SINGLE_DUMPS:
        dumps = [f for f in files if fnmatch(_segment(f)[0], pattern) and is_data(f)]
        if len({_segment(f)[0] for f in dumps}) == 1:
            return dumps
    parts = list(filter(_is_marked, files))
    dumps = list(filter(is_data, files))
    if parts or len({_segment(f)[0] for f in dumps}) == 1:
        return parts or dumps
    raise source.error(
        "a run's folder holds one breakdown.json or an engine's logs, but this one holds "
        f"{listing([file.name for file in files])}; name the file"
    )


def file_and_run(path: str | os.PathLike[str]) -> tuple[str, int | None]:
    """Return a path's file and run. One that ends in #2 is the second run, unless a file has that very name."""
    text = os.fspath(path)
    match = re.fullmatch(r"(.+)#(\d+)", text)
    if match and not os.path.exists(os.path.expanduser(text)):
        return match[1], int(match[2])
    return text, None


def dumps_under(folder: Path, depth: int = 3) -> list[Path]:
    """Files that are named like dumps, the nearest first. Environments and reviews' own files are passed over."""
    found = list[Path]()
    level = [folder]
    for _ in range(depth + 1):
        places = level[:_MOST_LISTED]
        entries = [entry for place in places for entry in sorted(place.glob("[!.]*"))]
        ours = {place / name for place in places for name in (MANIFEST, *(review_files(place) or ()))}
        found += [entry for entry in entries if is_data(entry) and entry not in ours and os.path.isfile(entry)]
        level = list(filter(_may_hold_dumps, entries))
    return found[:_MOST_LISTED]


def _may_hold_dumps(entry: Path) -> bool:
    is_environment = os.path.exists(entry / "pyvenv.cfg")
    return os.path.isdir(entry) and entry.name not in _NO_DUMPS and not is_environment


def _is_marked(file: Path) -> bool:
    content = peek(file)
    return any(mark in content for known in FORMATS for mark in known.marks)


def is_data(file: Path) -> bool:
    return Path(_segment(file)[0]).suffix.lower() in _DATA_SUFFIXES


def _segment(file: Path) -> tuple[str, float]:
    """Return the name that a rotated file had, and its place: x.jsonl.2 comes before x.jsonl.1, and dates rise."""
    name = _COMPRESSED.sub("", file.name)
    match = re.fullmatch(r"(.+\.[A-Za-z]+)[.-](\d[\d_-]*)", name)
    if match:
        number = int(re.sub(r"\D", "", match[2]))
        return match[1], -number if number < 10_000 else number
    match = re.fullmatch(r"(breakdown|profile_export)\.(\d+)(\.[A-Za-z]+)", name)
    if match:
        return match[1] + match[3], int(match[2])
    return name, math.inf


def review_files(folder: Path) -> dict[str, str] | None:
    """Return the hash of each file that an earlier review wrote here. None if there is no manifest of ours."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        ours = "servebench" in manifest["versions"] and {"format_version", "inputs"} <= set(manifest)
        return dict(manifest["files"]) if ours else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
