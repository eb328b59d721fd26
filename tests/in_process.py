"""Notebooks run in this process, for the tests in which a kernel is not the point."""

import ast
import asyncio
import inspect

import matplotlib.pyplot as plt
import nbformat
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display
from IPython.utils.capture import capture_output
from traitlets.config import Config

from servebench_lib.review.chapters import has_tag
from servebench_lib.review.kernel import export_figures

SMALL = {"tokens": 300, "sweep_tokens": [100], "path_tokens": 100, "repeats": 1, "ranks": [2], "loads": [0.5]}
SMALL |= {"seeds": 2, "rates": [30], "client_counts": [2], "duration_s": 0.3}


def run_source(source, names):
    result = eval(compile(source, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(result):
        asyncio.run(result)


def run_cells(cells, parameters, times=1):
    """Gives the notebook's variables. With no shell, figures are drawn but not rendered."""
    names = {}
    for cell in (cell for cell in cells if cell.cell_type == "code"):
        for _ in range(times):
            run_source(cell.source, names)
            plt.close("all")
        if has_tag(cell, "parameters"):
            names |= {name: value for name, value in parameters.items() if name in names}
    return names


def run_chapters(chapters, folder, **_):
    """Stands in for a review's kernels."""
    (folder / "notebooks").mkdir()
    for chapter in chapters:
        shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
        export_figures(shell, folder, chapter.prefix, chapter.slide)
        try:
            for cell in chapter.notebook.cells:
                if cell.cell_type == "code" and not has_tag(cell, "lab-only"):
                    with capture_output() as captured:
                        ran = shell.run_cell(cell.source)
                        ran.raise_error()
                        if ran.result is not None:
                            display(ran.result)
                    cell.outputs = [nbformat.v4.new_output("display_data", each.data) for each in captured.outputs]
                if has_tag(cell, "parameters"):
                    shell.push(chapter.parameters)
        finally:
            InteractiveShell.clear_instance()
        nbformat.write(chapter.notebook, folder / "notebooks" / f"{chapter.name}.ipynb")
