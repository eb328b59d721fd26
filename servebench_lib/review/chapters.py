"""Which notebooks a review runs, in which order, and on which run."""

import ast
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
from nbformat import NotebookNode

from ..core.bundled import ROOT
from ..core.errors import InputError, Option

NOTEBOOKS = {
    "overview": "00_overview",
    "kv": "01_kv_transfer",
    "engine": "07_engine",
    "wire": "02_wire_cost",
    "balance": "03_balancedness",
    "load": "04_latency_throughput",
    "compare": "05_compare_runs",
    "capacity": "06_capacity",
}
_OF_A_RUN = (NOTEBOOKS["overview"], NOTEBOOKS["kv"], NOTEBOOKS["engine"])
_TIMED = (NOTEBOOKS["wire"], NOTEBOOKS["load"])


class Inputs(NamedTuple):
    """What a review was given.

    Attributes:
        latest: The last of the dumps that can be read.
        transfers: Whether they time KV transfers. If not, the engine's chapter takes the place of that one.
        sweep: Whether they are runs at several loads.
        log: A server's log that was given in place of a dump.
    """

    dumps: Sequence[str] = ()
    latest: str = ""
    transfers: bool = True
    sweep: bool = False
    log: str = ""


@dataclass
class Chapter:
    """A notebook to run. `side` is "baseline" or "candidate" in a review of several runs."""

    file: Path
    notebook: NotebookNode
    side: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    slide: str = "summary"

    @property
    def name(self) -> str:
        return self.file.stem + ("_candidate" if self.side == "candidate" else "")

    @property
    def prefix(self) -> str:
        """Of its files' names."""
        return "candidate-" if self.side == "candidate" else ""

    @property
    def own(self) -> bool:
        return self.file.parent != ROOT / "notebooks"

    @property
    def timed(self) -> bool:
        """Whether it measures this machine, and so must have it to itself."""
        return self.file.stem in _TIMED


def has_tag(cell: NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", ())


def defaults(notebook: NotebookNode) -> dict[str, Any]:
    """What the parameters cell assigns. A value that is no literal is given as its source."""

    def value(node: ast.expr) -> Any:
        try:
            return ast.literal_eval(node)
        except ValueError:
            return ast.unparse(node)

    source = "\n".join(cell.source for cell in notebook.cells if has_tag(cell, "parameters"))
    lines = [line for line in ast.parse(source).body if isinstance(line, ast.Assign)]
    return {ast.unparse(line.targets[0]): value(line.value) for line in lines}


def choose(inputs: Inputs, include: Collection[str], given: Mapping[str, Any], own: Path | None) -> list[Chapter]:
    """With no dump, the samples stand in only for the chapters that were asked for."""
    if unknown := set(include) - {*NOTEBOOKS, "all", "details"}:
        known = ", ".join(["details", *list(NOTEBOOKS)[2:]])
        raise InputError(f"no chapter {', '.join(sorted(unknown))}; {Option.INCLUDE} takes {known} or all")
    dumps, asked = inputs.dumps, set(NOTEBOOKS if "all" in include else include) - {"details"}
    if "compare" in include and len(dumps) == 1:
        raise InputError("a comparison needs a second dump")
    series = len(dumps) > 2 and not given.get("baseline_runs")
    if inputs.log and not dumps:
        wanted = asked | {"balance"}
    elif series:
        wanted = asked | (set() if inputs.sweep else {"overview"})
    else:
        wanted = asked | (
            {"overview", "kv" if inputs.transfers else "engine"} if dumps or not asked or given.get("dump") else set()
        )
    wanted = wanted | {"compare"} if dumps[1:] else wanted - {"compare"} if dumps else wanted
    files = {stem: ROOT / "notebooks" / f"{stem}.ipynb" for key, stem in NOTEBOOKS.items() if key in wanted}
    chapters = [Chapter(file, _read(file)) for file in (files | _own_files(own, files)).values()]
    names = {name for chapter in chapters for name in defaults(chapter.notebook)}
    names |= set(defaults(_read(ROOT / "notebooks" / f"{NOTEBOOKS['kv']}.ipynb"))) if dumps else set()
    if unknown := set(given) - names:
        raise InputError(
            f"no chosen notebook has the parameter {', '.join(sorted(unknown))}; they have {', '.join(sorted(names))}"
        )
    values = ({"log": inputs.log} if inputs.log else {}) | dict(given)
    values |= {"dump": inputs.latest if series else dumps[0], "dumps": list(dumps)} if dumps else {}
    if series:
        chapters.sort(key=lambda chapter: chapter.file.stem != NOTEBOOKS["compare"])
    elif dumps[1:]:
        chapters = _of_two(chapters, dumps[-1])
    for chapter in chapters:
        if chapter is not chapters[0] and not chapter.side:
            chapter.slide = f"summary-{chapter.name}"
        mine = (
            {"logs": None} if chapter.side or (series and chapter is not chapters[0]) else {}
        )  # the comparison has them
        its_own = defaults(chapter.notebook)
        chapter.parameters = {k: v for k, v in (values | mine | chapter.parameters).items() if k in its_own}
        for cell in chapter.notebook.cells if {"all", "details"}.isdisjoint(include) else ():
            cell.metadata.get("tags", []).extend(["lab-only"] * has_tag(cell, "details"))
    return chapters


def _of_two(chapters: list[Chapter], candidate: str) -> list[Chapter]:
    """The comparison, then the candidate, then the baseline."""
    first = [chapter for chapter in chapters if chapter.file.stem == NOTEBOOKS["compare"]]
    rest = [chapter for chapter in chapters if chapter.file.stem != NOTEBOOKS["compare"]]
    for chapter in rest:
        if chapter.file.stem in _OF_A_RUN:
            first.append(
                Chapter(chapter.file, _read(chapter.file), "candidate", {"dump": candidate}, "candidate-summary")
            )
        if "dump" in defaults(chapter.notebook):
            chapter.side, chapter.slide = "baseline", "baseline-summary"
    return first + rest


def _own_files(folder: Path | None, wanted: Collection[str]) -> dict[str, Path]:
    """People's copies of the wanted notebooks, and any new ones that have a parameters cell."""
    if folder is None:
        return {}
    files = sorted([*folder.glob("*.ipynb")] or folder.glob("notebooks/*.ipynb"))
    if not files:
        raise InputError(f"{folder}: no notebook in it or in its notebooks folder; servebench init copies them out")
    chosen = {}
    for file in files:
        if file.stem in wanted or (file.stem not in NOTEBOOKS.values() and defaults(_read(file))):
            chosen[file.stem] = file.absolute()
        elif file.stem not in NOTEBOOKS.values():
            print(f"{file} is not run, since no cell of it is tagged parameters", file=sys.stderr)
    for stem in set(wanted) - set(chosen):
        print(f"{folder} has no {stem}.ipynb, so the bundled one is run", file=sys.stderr)
    return chosen


def _read(file: Path) -> NotebookNode:
    try:
        notebook: NotebookNode = nbformat.read(file, as_version=4)
        defaults(notebook)
    except SyntaxError as error:
        raise InputError(f"{file}: line {error.lineno} of its parameters cell is not plain Python") from None
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise InputError(f"{file}: not a notebook: {error}") from None
    return notebook
