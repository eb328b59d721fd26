"""Running one notebook with papermill, in this Python."""

import ast
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode

from ..core.bundled import ROOT
from ..core.errors import InputError
from . import kernel


class _OwnKernel(AsyncKernelManager):
    """A user's "python3" kernel may be another environment, so installed kernels are ignored."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


def read(stem: str) -> NotebookNode:
    notebook: NotebookNode = nbformat.read(ROOT / "notebooks" / f"{stem}.ipynb", as_version=4)
    return notebook


def has_tag(cell: NotebookNode, tag: str) -> bool:
    return tag in cell.metadata.get("tags", ())


def defaults(notebook: NotebookNode) -> dict[str, Any]:
    """The parameters cell, which assigns only literals."""
    source = next(cell.source for cell in notebook.cells if has_tag(cell, "parameters"))
    lines = [line for line in ast.parse(source).body if isinstance(line, ast.Assign)]
    return {ast.unparse(line.targets[0]): ast.literal_eval(line.value) for line in lines}


def parameters_used(notebook: NotebookNode) -> dict[str, Any]:
    return defaults(notebook) | dict(notebook.metadata.papermill.parameters)


def run(stem: str, notebook: NotebookNode, parameters: Mapping[str, Any], folder: Path) -> NotebookNode:
    """Execute it but for the cells tagged lab-only, leaving its figures and its executed copy in `folder`."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    own = {name: value for name, value in parameters.items() if name in defaults(notebook)}
    export = (
        f"__import__({kernel.__name__!r}, fromlist=['*']).export_figures(get_ipython(), {str(folder / 'figures')!r})"
    )
    try:
        executed: NotebookNode = papermill.execute_notebook(
            notebook,
            None,
            parameters=own,
            kernel_name="python3",
            kernel_manager_class=_OwnKernel,
            progress_bar={"desc": stem, "unit": "cell"},
            extra_arguments=["--log-level=ERROR", f"--IPKernelApp.exec_lines={export}"],
            skip_cells_with_tag="lab-only",
        )
    except papermill.PapermillExecutionError as error:
        kind = "" if error.ename == InputError.__name__ else f"{error.ename}: "
        raise InputError(f"notebook {stem}, cell {error.cell_index + 1}: {kind}{error.evalue}") from error
    except DeadKernelError as error:
        raise InputError(f"notebook {stem}: its kernel died, perhaps for lack of memory") from error
    executed.metadata.papermill.input_path = f"{stem}.ipynb"
    (folder / "notebooks").mkdir(exist_ok=True)
    nbformat.write(executed, folder / "notebooks" / f"{stem}.ipynb")
    return executed
