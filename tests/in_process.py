"""Notebooks run in this process, for the tests in which a kernel is not the point."""

import ast
import asyncio
import inspect

import matplotlib.pyplot as plt
import nbformat
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

from servebench_lib.review.chapters import has_tag
from servebench_lib.review.kernel import export_figures

SMALL = {"tokens": 300, "sweep_tokens": [100], "path_tokens": 100, "repeats": 1, "ranks": [2], "loads": [0.5]}
SMALL |= {"seeds": 2, "rates": [30], "client_counts": [2], "duration_s": 0.3}


def run_source(source, names):
    result = eval(compile(source, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(result):
        asyncio.run(result)


def run_cells(cells, parameters, run=run_source):
    """Gives the notebook's variables. With no shell, figures are drawn but not rendered."""
    names = {}
    for cell in (cell for cell in cells if cell.cell_type == "code"):
        run(cell.source, names)
        plt.close("all")
        if has_tag(cell, "parameters"):
            names |= {name: value for name, value in parameters.items() if name in names}
    return names


def run_chapters(chapters, folder, **_):
    """Stands in for a review's kernels."""
    (folder / "notebooks").mkdir()
    for chapter in chapters:
        export_figures(InteractiveShell.instance(), folder, chapter.prefix, chapter.slide)
        cells = [cell for cell in chapter.notebook.cells if cell.cell_type == "code" and not has_tag(cell, "lab-only")]
        try:
            run_cells(cells, chapter.parameters, _keeping_outputs(iter(cells)))
        finally:
            InteractiveShell.clear_instance()
        nbformat.write(chapter.notebook, folder / "notebooks" / f"{chapter.name}.ipynb")


def _keeping_outputs(cells):
    def run(source, names):
        with capture_output() as captured:
            run_source(source, names)
        next(cells).outputs = [nbformat.v4.new_output("display_data", each.data) for each in captured.outputs]

    return run
