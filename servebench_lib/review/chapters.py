"""Which notebooks a review runs, in which order, and on which run."""

import json
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import numpy as np
from nbformat import NotebookNode

from ..core.bundled import ROOT
from ..core.errors import InputError, Option
from ..parameters import TAGS, defaults

NOTEBOOKS = {
    "overview": "00_overview",
    "kv": "01_kv_transfer",
    "engine": "07_engine",
    "sessions": "08_sessions",
    "wire": "02_wire_cost",
    "balance": "03_balancedness",
    "load": "04_latency_throughput",
    "compare": "05_compare_runs",
    "capacity": "06_capacity",
}
_OF_A_RUN = (NOTEBOOKS["overview"], NOTEBOOKS["kv"], NOTEBOOKS["engine"], NOTEBOOKS["sessions"])
INJECTED = "injected-parameters"  # papermill's tag for the cell that overrides the defaults
_TIMED = (NOTEBOOKS["wire"], NOTEBOOKS["load"])


class Inputs(NamedTuple):
    """What a review was given.

    Attributes:
        latest: The last of the dumps that can be read.
        transfers: Whether they time KV transfers. If not, the engine's chapter takes the place of that one.
        sweep: Whether they are runs at several loads.
        colocated: Those of the dumps that time no transfer.
        sessions: Whether their requests are the turns of sessions.
        log: A server's log that was given in place of a dump.
    """

    dumps: Sequence[str] = ()
    latest: str = ""
    transfers: bool = True
    sweep: bool = False
    colocated: Collection[str] = ()
    sessions: bool = False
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
    def compares(self) -> bool:
        return self.file.stem == NOTEBOOKS["compare"]

    @property
    def timed(self) -> bool:
        """Whether it measures this machine, and so must have it to itself."""
        return self.file.stem in _TIMED

    def failed(self, cell: int, kind: str, message: str) -> InputError:
        """Return the error for a cell, counted from 1, that raised this kind of exception."""
        cause = message if kind == InputError.__name__ else f"{kind}: {message}"
        return InputError(f"notebook {self.name}, cell {cell}: {cause}")

    def died(self) -> InputError:
        return InputError(f"notebook {self.name}: its process died, perhaps for lack of memory")


def has_tag(cell: NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", ())


def choose(inputs: Inputs, include: Collection[str], given: Mapping[str, Any], own: Path | None) -> list[Chapter]:
    """Return the chapters in order, each with its parameters."""
    series = len(inputs.dumps) > 2 and not given.get("baseline_runs")
    wanted = _wanted(inputs, include, given, series=series)
    files = {stem: _bundled(stem) for key, stem in NOTEBOOKS.items() if key in wanted}
    chapters = [Chapter(file, _read(file)) for file in (files | _own_files(own, files)).values()]
    _require_known(given, chapters, inputs)

    values = {"log": inputs.log, **given} if inputs.log else dict(given)
    if inputs.dumps:
        values |= {"dump": inputs.latest if series else inputs.dumps[0], "dumps": list(inputs.dumps)}
    if series:
        chapters.sort(key=lambda chapter: not chapter.compares)
    elif len(inputs.dumps) > 1:
        chapters = _of_two(chapters, inputs.dumps[-1])
        chapters = [each for each in chapters if not _lacks_transfers(each, inputs)]
    for chapter in chapters:
        follows = chapter is not chapters[0]
        if follows and not chapter.side:
            chapter.slide = f"summary-{chapter.name}"
        if chapter.side or (series and follows):
            chapter.parameters["logs"] = []  # they are of several runs, and the comparison shows them
        names = defaults(chapter.notebook)
        chapter.parameters = {name: value for name, value in (values | chapter.parameters).items() if name in names}
        _inject(chapter.notebook, chapter.parameters)
        if {"all", "details"}.isdisjoint(include):
            _leave_out_details(chapter.notebook)
    return chapters


def _wanted(inputs: Inputs, include: Collection[str], given: Mapping[str, Any], *, series: bool) -> set[str]:
    """Return the keys of the notebooks to run. Without a dump, the samples fill only those that were asked for."""
    unknown = set(include) - {*NOTEBOOKS, "all", "details"}
    if unknown:
        known = ", ".join(["details", *list(NOTEBOOKS)[2:]])
        raise InputError(f"no chapter {', '.join(sorted(unknown))}; {Option.INCLUDE} takes {known} or all")
    if "compare" in include and len(inputs.dumps) == 1:
        raise InputError("a comparison needs a second dump")
    wanted = set(NOTEBOOKS if "all" in include else include) - {"details"}
    if inputs.log:
        wanted.add("balance")
    elif series:
        wanted.update([] if inputs.sweep else ["overview"])
    elif inputs.dumps or given.get("dump") or not wanted:
        wanted.update(["overview", "kv" if inputs.transfers else "engine"])
        wanted.update(["sessions"] if inputs.sessions else [])
    has_slo = given.get("slo_ttft_s") or given.get("slo_tpot_s")
    if has_slo and not (series and inputs.sweep):  # a sweep has measured what a plan would simulate
        wanted.add("capacity")
    if len(inputs.dumps) > 1:
        wanted.add("compare")
    elif inputs.dumps:
        wanted.discard("compare")
    return wanted


def _require_known(given: Mapping[str, Any], chapters: list[Chapter], inputs: Inputs) -> None:
    """Refuse a parameter that no chapter has. Those of KV transfer are accepted for any dump."""
    notebooks = [chapter.notebook for chapter in chapters]
    if inputs.dumps:
        notebooks.append(json.loads(_bundled(NOTEBOOKS["kv"]).read_bytes()))
    names = {name for notebook in notebooks for name in defaults(notebook)}
    unknown = set(given) - names
    if unknown:
        raise InputError(
            f"no chosen notebook has the parameter {', '.join(sorted(unknown))}; they have {', '.join(sorted(names))}"
        )


def _inject(notebook: NotebookNode, parameters: Mapping[str, Any]) -> None:
    """Set the parameters in a new cell after the defaults. Outputs and values from an earlier run are removed."""
    cells = [cell for cell in notebook.cells if not has_tag(cell, INJECTED)]
    for cell in cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    if parameters:
        last = max(place for place, cell in enumerate(cells) if any(has_tag(cell, tag) for tag in TAGS))
        source = "\n".join(f"{name} = {_literal(value)}" for name, value in parameters.items())
        cell = {**cells[last], "id": INJECTED, "source": source, "metadata": {"tags": [INJECTED]}, "outputs": []}
        cells.insert(last + 1, nbformat.from_dict(cell))
    notebook.cells = cells


def _literal(value: Any) -> str:
    """Return a value as Python source. Anything but a number, a list or a mapping becomes text."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple | set | range):
        items = ", ".join(map(_literal, value))
        return f"({items},)" if isinstance(value, tuple) and value else f"[{items}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value if isinstance(value, int | float | None) else str(value))


def _leave_out_details(notebook: NotebookNode) -> None:
    for cell in notebook.cells:
        if has_tag(cell, "details"):
            cell.metadata.tags.append("lab-only")


def _of_two(chapters: list[Chapter], candidate: str) -> list[Chapter]:
    """Return the comparison, then the candidate's chapters, then the baseline's."""
    first = [chapter for chapter in chapters if chapter.compares]
    rest = [chapter for chapter in chapters if not chapter.compares]
    for chapter in rest:
        if chapter.file.stem in _OF_A_RUN:
            copy = _read(chapter.file)
            first.append(Chapter(chapter.file, copy, "candidate", {"dump": candidate}, "candidate-summary"))
        if "dump" in defaults(chapter.notebook):
            chapter.side = "baseline"
            chapter.slide = "baseline-summary"
    return first + rest


def _lacks_transfers(chapter: Chapter, inputs: Inputs) -> bool:
    """Return whether this is the KV chapter of a colocated side, such as the run before an offload policy."""
    dump = chapter.parameters.get("dump", inputs.dumps[0])
    return chapter.file.stem == NOTEBOOKS["kv"] and dump in inputs.colocated


def _bundled(stem: str) -> Path:
    return ROOT / "notebooks" / f"{stem}.ipynb"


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
    """Return a notebook. Only a user's own is validated, since compiling the schema takes time."""
    if file == _bundled(file.stem):
        return NotebookNode(nbformat.v4.reads(file.read_text(encoding="utf-8")))
    try:
        notebook: NotebookNode = nbformat.v4.upgrade(nbformat.read(file, as_version=4))
        defaults(notebook)
    except SyntaxError as error:
        raise InputError(f"{file}: line {error.lineno} of its parameters cell is not plain Python") from None
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise InputError(f"{file}: not a notebook: {error}") from None
    return notebook
