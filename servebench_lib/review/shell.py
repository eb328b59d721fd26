"""Run a notebook's cells in this process, and record their outputs as a Jupyter kernel would."""

import base64
import io
import operator
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import matplotlib
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from nbformat import NotebookNode
from traitlets.config import Config

from ..core.errors import InputError
from .chapters import Chapter, has_tag
from .exports import Aside, export_figures


class _Publisher(DisplayPublisher):
    """Collects the outputs of the cell that is running."""

    def __init__(self, **options: Any) -> None:
        DisplayPublisher.__init__(self, **options)
        self.outputs: list[NotebookNode] = []
        self._displays: dict[str, NotebookNode] = {}

    def publish(self, data: Any, metadata: Any = None, *_: Any, transient: Any = None, **options: Any) -> None:
        output = NotebookNode(output_type="display_data", data=_as_json(data), metadata=metadata or {})
        name = (transient or {}).get("display_id", "")
        if options.get("update"):
            self._displays.get(name, NotebookNode()).update(output)
            return
        self.outputs.append(output)
        if name:
            self._displays[name] = output

    def clear_output(self, wait: bool = False) -> None:
        self.outputs.clear()

    def add_text(self, stream: str, text: str) -> None:
        if not self.outputs or self.outputs[-1].get("name") != stream:
            self.outputs.append(NotebookNode(output_type="stream", name=stream, text=""))
        self.outputs[-1].text += text


class _Hook(DisplayHook):
    """Shows the value of a cell's last expression like any other output."""

    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: Any, md_dict: Any = None) -> None:
        assert self.shell
        self.shell.display_pub.publish(format_dict, md_dict)


class _Shell(InteractiveShell):
    """A shell with no terminal. `errors` also has those that IPython only shows, as when an output cannot be drawn."""

    errors: list[BaseException | None]

    def enable_gui(self, gui: Any = None) -> None:
        """Accept `%matplotlib inline`, which needs no event loop."""

    def showtraceback(self, *_: Any, **__: Any) -> None:
        self.errors.append(sys.exception())


class _Stream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, name: str, add_text: Callable[[str, str], None]) -> None:
        self._name = name
        self._add_text = add_text

    def write(self, text: str) -> int:
        if text:
            self._add_text(self._name, text)
        return len(text)


def run_cells(chapter: Chapter, folder: str, aside: Aside = operator.call) -> NotebookNode:
    """Return the notebook with the outputs of all cells but those tagged lab-only. Figures are saved in `folder`."""
    _Shell.clear_instance()
    config = Config({"HistoryManager": {"enabled": False}})
    shell = _Shell.instance(config=config, displayhook_class=_Hook, display_pub_class=_Publisher)
    export_figures(shell, folder, chapter.prefix, chapter.slide, aside)
    matplotlib.use("module://matplotlib_inline.backend_inline")
    try:
        for number, cell in enumerate(chapter.notebook.cells, 1):
            if cell.cell_type == "code" and not has_tag(cell, "lab-only"):
                _run(shell, cell, f"notebook {chapter.name}, cell {number}")
    finally:
        _Shell.clear_instance()
    return chapter.notebook


def _run(shell: _Shell, cell: NotebookNode, place: str) -> None:
    publisher = shell.display_pub
    assert isinstance(publisher, _Publisher)
    publisher.outputs = []
    shell.errors = []
    with (
        redirect_stdout(_Stream("stdout", publisher.add_text)),
        redirect_stderr(_Stream("stderr", publisher.add_text)),
    ):
        result = shell.run_cell(cell.source, store_history=True)  # type: ignore[no-untyped-call]
    cell.outputs = publisher.outputs
    cell.execution_count = result.execution_count
    error = result.error_before_exec or result.error_in_exec or next(iter(shell.errors), None)
    if error and not has_tag(cell, "raises-exception"):
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{place}: {kind}{error}")


def _as_json(data: dict[str, Any]) -> dict[str, Any]:
    """Return an output's forms with binary images in base64."""
    return {kind: base64.b64encode(form).decode() if isinstance(form, bytes) else form for kind, form in data.items()}
