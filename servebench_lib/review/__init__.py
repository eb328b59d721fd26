"""Run notebooks into a report. This is the only part of the library that loads Jupyter."""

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
from . import execute, page, publish
from .scratch import draft_folder

__all__ = ["write_review"]

MANIFEST_VERSION = 1
NOTEBOOKS = {
    "overview": "00_overview",
    "kv": "01_kv_transfer",
    "wire": "02_wire_cost",
    "balance": "03_balancedness",
    "load": "04_latency_throughput",
    "compare": "05_compare_runs",
    "capacity": "06_capacity",
}
_PATHS = ("log", "experts", "routing", "model", "saved", "folder", "trace")


def write_review(
    dumps: Sequence[str | os.PathLike[str]],
    folder: str | os.PathLike[str],
    *,
    include: Sequence[str] = (),
    parameters: Mapping[str, Any] | None = None,
) -> Path:
    """Run the notebooks into a report. Nothing in `folder` changes unless every notebook succeeds.

    Args:
        dumps: One path a run; none means the samples. The overview and KV notebooks run on the first, and a second
            adds the comparison.
        folder: Where to write.
        include: Any of "wire", "balance", "load", "compare" and "capacity", or "all".
        parameters: Each goes to the notebooks that have it.

    Returns:
        The path of the report's page.

    Example:
        >>> write_review([], "review").name
        'report.html'
    """
    if unknown := set(include) - {*NOTEBOOKS, "all"}:
        raise InputError(f"--with {', '.join(sorted(unknown))}: expected {', '.join(list(NOTEBOOKS)[2:])} or all")
    if "compare" in include and len(dumps) == 1:
        raise InputError("--with compare needs a second dump")
    wanted = {"overview", "kv", *include, *(NOTEBOOKS if "all" in include else ())}
    wanted = wanted - {"compare"} if len(dumps) == 1 else wanted | {"compare"} if dumps else wanted
    notebooks = {stem: execute.read(stem) for key, stem in NOTEBOOKS.items() if key in wanted}
    given = {k: _absolute(v) if k in _PATHS else v for k, v in (parameters or {}).items()}
    known = {name for notebook in notebooks.values() for name in execute.defaults(notebook)}
    if unknown := set(given) - known:
        raise InputError(
            f"no chosen notebook has the parameter {', '.join(sorted(unknown))}; they have {', '.join(sorted(known))}"
        )
    target = Path(folder).resolve()
    if target.exists() and not target.is_dir():
        raise InputError(f"{folder}: not a folder")
    for dump in dumps:  # fail now, in one line, rather than in a notebook
        load_requests(dump, **{key: given[key] for key in reading_options() if key in given})
    paths = [str(Path(dump).expanduser().resolve()) for dump in dumps]
    given |= {"dump": paths[0], "dumps": paths} if paths else {}
    with draft_folder(target) as draft:
        executed = {stem: execute.run(stem, notebook, given, draft) for stem, notebook in notebooks.items()}
        inputs = [file for path in paths or [str(sample())] for file in run_files(path)]
        inputs += [Path(str(given[key])) for key in _PATHS if Path(str(given.get(key))).is_file()]
        manifest = {
            "format_version": MANIFEST_VERSION,
            "inputs": [{"path": str(file), "sha256": publish.sha256(file)} for file in inputs],
            "parameters": {stem: execute.parameters_used(notebook) for stem, notebook in executed.items()},
            **provenance(),
        }
        (draft / "report.html").write_text(page.html_report(executed, manifest), encoding="utf-8")
        (draft / "findings.md").write_text(page.markdown_findings(executed), encoding="utf-8")
        for kept in publish.publish(draft, target, manifest):
            print(f"A file that was in the way is kept as {kept}", file=sys.stderr)
    return Path(folder) / "report.html"


def _absolute(value: Any) -> Any:
    """Executed notebooks are opened from another folder, so their paths must not be relative."""
    return (
        str(Path(value).absolute())
        if isinstance(value, str) and value and (Path(value).exists() or "*" in value)
        else value
    )
