"""Notebooks run in this process, for the tests in which a kernel is not the point."""

import ast
import asyncio
import inspect

import matplotlib
import matplotlib.pyplot as plt
import nbformat

from servebench_lib.review import shell
from servebench_lib.review.chapters import has_tag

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
    backend = matplotlib.get_backend()
    try:
        for chapter in chapters:
            shell.run_cells(chapter, str(folder))
            nbformat.write(chapter.notebook, folder / "notebooks" / f"{chapter.name}.ipynb")
    finally:
        matplotlib.use(backend)
