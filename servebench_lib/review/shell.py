"""Run a bundled notebook's cells in this process, and record their outputs as a Jupyter kernel would."""

import operator
import sys
from typing import Any

import matplotlib
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display
from IPython.utils.capture import capture_output
from nbformat import NotebookNode
from traitlets.config import Config

from .chapters import Chapter, has_tag
from .exports import Aside, export_figures


class _Shell(InteractiveShell):
    """A shell with no terminal. `errors` also has those that IPython only shows, as when a figure cannot be saved."""

    errors: list[BaseException | None]

    def show_value(self, value: Any) -> None:
        """Display a cell's last expression like any other output, unless a semicolon ends it."""
        if value is not None and not self.displayhook.quiet():
            display(value)

    def showtraceback(self, *_: Any, **__: Any) -> None:
        self.errors.append(sys.exception())


def run_cells(chapter: Chapter, folder: str, aside: Aside = operator.call) -> NotebookNode:
    """Return the notebook with the outputs of all cells but those tagged lab-only. Figures are saved in `folder`."""
    _Shell.clear_instance()
    shell = _Shell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.display_trap.hook = shell.show_value
    export_figures(shell, folder, chapter.prefix, chapter.slide, aside)
    matplotlib.use("agg")
    try:
        for number, cell in enumerate(chapter.notebook.cells, 1):
            error = _run(shell, cell) if cell.cell_type == "code" and not has_tag(cell, "lab-only") else None
            if error:
                raise chapter.failed(number, type(error).__name__, str(error)) from error
    finally:
        _Shell.clear_instance()
    return chapter.notebook


def _run(shell: _Shell, cell: NotebookNode) -> BaseException | None:
    """Give a cell its outputs, and return its first error."""
    shell.errors = []
    with capture_output() as captured:
        result = shell.run_cell(cell.source, store_history=True)  # type: ignore[no-untyped-call]
    text = captured.stdout + captured.stderr
    cell.execution_count = result.execution_count
    cell.outputs = [NotebookNode(output_type="stream", name="stdout", text=text)] if text else []
    for each in captured.outputs:
        cell.outputs.append(NotebookNode(output_type="display_data", data=each.data, metadata=each.metadata))
    return result.error_before_exec or next(iter(shell.errors), None)
