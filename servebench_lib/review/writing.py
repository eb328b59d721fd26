"""A review, from its arguments to its folder."""

import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.bundled import sample
from ..core.errors import InputError
from ..core.store import provenance
from ..readers import load_requests, reading_options
from ..readers.folders import run_files
from . import chapters, contents, execute, page, publish
from .scratch import draft_folder

MANIFEST_VERSION = 1
_PATHS = ("dump", "dumps", "log", "logs", "experts", "routing", "model", "saved", "folder", "trace")
_SIDE_BY_SIDE_BYTES = 100_000_000  # each kernel holds the dump, so larger ones take turns


def write_review(
    dumps: Sequence[str | os.PathLike[str]],
    folder: str | os.PathLike[str],
    *,
    include: Sequence[str] = (),
    parameters: Mapping[str, Any] | None = None,
    notebooks: str | os.PathLike[str] | None = None,
) -> Path:
    """Run the notebooks into a report. Nothing in `folder` changes unless every notebook succeeds.

    Args:
        dumps: One path a run; none means the samples. Several are compared, and the first and the last are each
            explained.
        folder: Where to write.
        include: Any of "wire", "balance", "load", "compare" and "capacity", or "all".
        parameters: Each goes to the notebooks that have it.
        notebooks: A folder of your own notebooks, to run in place of the bundled ones.

    Returns:
        The path of the report's page.

    Example:
        >>> write_review([], "review", include=["compare"]).name
        'report.html'
    """
    given = {k: _absolute(v) if k in _PATHS else v for k, v in (parameters or {}).items()}
    paths = [str(Path(dump).expanduser().resolve()) for dump in dumps]
    chosen = chapters.choose(paths, include, given, None if notebooks is None else Path(notebooks).expanduser())
    target = Path(folder).resolve()
    if target.exists() and not target.is_dir():
        raise InputError(f"{folder}: not a folder")
    for dump in dumps:  # fail now, in one line, rather than in a notebook
        load_requests(dump, **{key: given[key] for key in reading_options() if key in given})
    used = {chapter.name: chapters.defaults(chapter.notebook) | chapter.parameters for chapter in chosen}
    inputs = _inputs(chosen, used)
    with draft_folder(target) as draft:
        small = sum(file.stat().st_size for file in inputs) < _SIDE_BY_SIDE_BYTES
        execute.run_all(chosen, draft, side_by_side=small)
        manifest = {
            "format_version": MANIFEST_VERSION,
            "inputs": [{"path": str(file), "sha256": publish.sha256(file)} for file in inputs],
            "parameters": used,
            "notebooks": [{"path": str(c.file), "sha256": publish.sha256(c.file)} for c in chosen if c.own],
            **provenance(),
        }
        content = contents.of(chosen)
        (draft / "report.html").write_text(page.html_report(content, manifest), encoding="utf-8")
        (draft / "findings.md").write_text(page.markdown_findings(content), encoding="utf-8")
        for kept in publish.publish(draft, target, manifest):
            print(f"A file that was in the way is kept as {kept}", file=sys.stderr)
    return Path(folder) / "report.html"


def _inputs(chosen: list[chapters.Chapter], used: dict[str, dict[str, Any]]) -> list[Path]:
    """The files that the parameters name, after the sample if that stands in for a dump."""
    files = [sample()] if "00_overview" in used and not used["00_overview"].get("dump") else []
    for chapter, key in itertools.product(chosen, (key for key in _PATHS if key not in ("saved", "folder"))):
        values = used[chapter.name].get(key)
        for value in filter(None, values if isinstance(values, list) else [values]):
            path = (chapter.file.parent if chapter.own else Path()) / os.path.expanduser(str(value))
            files += run_files(path) if path.is_dir() and key.startswith("dump") else [path] if path.is_file() else []
    return list(dict.fromkeys(files))


def _absolute(value: Any) -> Any:
    """Executed notebooks are opened from another folder, so their paths must not be relative."""
    if isinstance(value, list | tuple):
        return list(map(_absolute, value))
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return (
        str(Path(value).absolute())
        if isinstance(value, str) and value and (Path(value).exists() or "*" in value)
        else value
    )
