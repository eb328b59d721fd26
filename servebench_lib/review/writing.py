"""A review, from its arguments to its folder, in which nothing that a person put there is lost."""

import hashlib
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ..core.bundled import sample
from ..core.errors import InputError
from ..core.inputs import note_inputs, require_no_input
from ..core.store import provenance
from ..parameters import check_parameters, defaults
from ..readers import reading_options
from ..readers.folders import MANIFEST, file_and_run, review_files, run_files
from . import chapters, execute, page
from .credentials import hidden_parameters
from .inputs import inputs_of

MANIFEST_VERSION = 1
_INPUTS = ("dump", "dumps", "before", "log", "logs", "experts", "routing", "model", "trace", "other_runs")
_PATHS = (*_INPUTS, "saved", "folder")
_SIDE_BY_SIDE_BYTES = 100_000_000  # each notebook holds the dump, so larger ones take turns
_NAME = re.compile(r"\.servebench-(?P<pid>\d+)-\w{8}")
_CONTENTS = {
    "figures",
    "notebooks",
    "report.html",
    "findings.md",
    "manifest.json",
    "trace.json",
    "candidate-trace.json",
}


def write_review(
    dumps: Sequence[str | os.PathLike[str]],
    folder: str | os.PathLike[str],
    *,
    include: Sequence[str] = (),
    parameters: Mapping[str, Any] | None = None,
    notebooks: str | os.PathLike[str] | None = None,
    fork: bool = False,
) -> Path:
    """Run the notebooks into a report. Nothing in `folder` changes unless every notebook succeeds.

    Args:
        dumps: One path a run, or their folder; none means the samples. Two are compared and each explained. More are a
            trend or a sweep.
        folder: Where to write.
        include: Any of "details", "wire", "balance", "load", "compare", "capacity", "engine" and "sessions", or "all".
        parameters: Each goes to the notebooks that have it.
        notebooks: A folder of your own notebooks, to run in place of the bundled ones.
        fork: Run the bundled notebooks in copies of this process, which start faster than kernels. That is safe only
            on Linux, in a script with no threads or figures of its own.

    Returns:
        The path of the report's page.

    Example:
        >>> write_review([], "review", include=["compare"]).name
        'report.html'
    """
    given = {k: _absolute(v) if k in _PATHS else v for k, v in (parameters or {}).items()}
    target = Path(folder).resolve()
    if target.exists() and not target.is_dir():
        raise InputError(f"{folder}: not a folder")
    reading = {key: given[key] for key in reading_options() if key in given}
    check_parameters(given)
    own = None if notebooks is None else Path(notebooks).expanduser()
    chosen = chapters.choose(inputs_of(dumps, reading), include, given, own)
    used = {chapter.name: defaults(chapter.notebook) | chapter.parameters for chapter in chosen}
    inputs = _inputs(chosen, used)
    note_inputs(*inputs, *(chapter.file for chapter in chosen))
    require_no_input(*(target / name for name in _CONTENTS))  # before the notebooks take their time
    with draft_folder(target) as draft:
        small = sum(file.stat().st_size for file in inputs) < _SIDE_BY_SIDE_BYTES
        execute.run_all(chosen, draft, side_by_side=small, fork=fork)
        manifest = {
            "format_version": MANIFEST_VERSION,
            "inputs": [{"path": str(file), "sha256": sha256(file)} for file in inputs],
            "parameters": {name: hidden_parameters(values) for name, values in used.items()},
            "notebooks": [{"path": str(c.file), "sha256": sha256(c.file)} for c in chosen if c.own],
            **provenance(),
        }
        content = page.contents(chosen)
        (draft / "report.html").write_text(page.html_report(content, manifest), encoding="utf-8")
        (draft / "findings.md").write_text(page.markdown_findings(content), encoding="utf-8")
        for kept in publish(draft, target, manifest):
            print(f"A file that was in the way is kept as {kept}", file=sys.stderr)
    return Path(folder) / "report.html"


def _inputs(chosen: list[chapters.Chapter], used: dict[str, dict[str, Any]]) -> list[Path]:
    """Return the files that the parameters name, after the sample if that stands in for a dump."""
    files = [sample()] if "00_overview" in used and not used["00_overview"].get("dump") else []
    for chapter, key in itertools.product(chosen, _INPUTS):
        values = used[chapter.name].get(key)
        base = chapter.file.parent if chapter.own else Path()
        for value in filter(None, values if isinstance(values, list) else [values]):
            path = base / os.path.expanduser(file_and_run(str(value))[0])
            if path.is_file():
                files.append(path)
            elif path.is_dir() and key.startswith("dump"):
                with suppress(InputError):  # a folder of runs may hold one that is none
                    files += run_files(path)
    return list(dict.fromkeys(files))


def _absolute(value: Any) -> Any:
    """Executed notebooks are opened from another folder, so their paths must not be relative."""
    if isinstance(value, list | tuple):
        return list(map(_absolute, value))
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    is_path = isinstance(value, str) and value and (Path(value).exists() or "*" in value)
    return str(Path(value).absolute()) if is_path else value


@contextmanager
def draft_folder(target: Path) -> Iterator[Path]:
    """On the same file system as `target`. Drafts that killed reviews left there are removed first."""
    target.parent.mkdir(parents=True, exist_ok=True)
    for old in (*target.glob(".servebench-*"), *target.parent.glob(".servebench-*")):
        name = _NAME.fullmatch(old.name)
        abandoned = name and not _is_running(int(name["pid"]))
        if abandoned and old.is_dir() and {file.name for file in old.iterdir()} <= _CONTENTS:
            shutil.rmtree(old, ignore_errors=True)
    place = target if target.exists() else target.parent
    with tempfile.TemporaryDirectory(prefix=f".servebench-{os.getpid()}-", dir=place) as folder:
        yield Path(folder)


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, OverflowError):
        return False


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def publish(draft: Path, target: Path, manifest: dict[str, Any]) -> list[Path]:
    """Replace the earlier report's own files. Others in the way are renamed, and returned."""
    files = {f.relative_to(draft).as_posix(): sha256(f) for f in sorted(draft.rglob("*")) if f.is_file()}
    (draft / MANIFEST).write_text(json.dumps(manifest | {"files": files}, indent=2), encoding="utf-8")
    ours = _untouched(target)
    require_no_input(*(target / name for name in files), *ours)
    for name in files:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
    kept = []
    for name in (*files, MANIFEST):
        old = target / name
        if old.exists() and old not in ours:
            names = (old.with_stem(f"{old.stem}.kept-{n}") for n in itertools.count(1))
            kept.append(old.rename(next(path for path in names if not path.exists())))
        (draft / name).replace(old)
        ours.discard(old)
    for stale in ours:
        stale.unlink()
    return kept


def _untouched(target: Path) -> set[Path]:
    """Return the earlier report's files that are still as it wrote them."""
    hashes = review_files(target)
    if hashes is None:
        return set()
    present = (f for pattern in ("*", "figures/*", "notebooks/*") for f in target.glob(pattern) if f.is_file())
    listed = {f: hashes.get(f.relative_to(target).as_posix()) for f in present}
    return {f for f, digest in listed.items() if digest and digest == sha256(f)} | {target / MANIFEST}
