"""The notebooks as people run them in JupyterLab, with the cells that a review leaves out."""

import re

import nbformat
import pandas as pd
import pytest
from in_process import SMALL, run_cells

import servebench_lib as sb
from servebench_lib.core.bundled import ROOT
from servebench_lib.review.chapters import defaults

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.filterwarnings("error:no topic")
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_whole_and_asks_for_no_unknown_topic(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = nbformat.read(path, as_version=4).cells
    hints = [hint for cell in cells for hint in re.findall(r"`(sb.save_figure.*?)`", cell.source)]
    names = run_cells([*cells, *map(nbformat.v4.new_code_cell, hints)], SMALL)  # the hints must work as typed
    assert any(isinstance(value, pd.DataFrame) and len(value) for value in names.values())


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_all_notebooks_have_the_same_reading_options(path):
    notebook, options = nbformat.read(path, as_version=4), sb.reading_options()
    assert {name: defaults(notebook)[name] or None for name in options} == {k: v or None for k, v in options.items()}
    call = f"sb.reading_options({', '.join(options)})"
    assert sum(call in cell.source for cell in notebook.cells) == 1


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_names_no_flags(path):
    assert not re.search(r"\s--[a-z]", " ".join(cell.source for cell in nbformat.read(path, as_version=4).cells))


def test_one_glob_names_the_runs_and_a_wrong_path_is_one_line(tmp_path, monkeypatch):
    assert sb.compare.find_runs(sb.sample().with_name("breakdown*.json"))[0] == str(sb.sample())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(sb.InputError) as caught:
        sb.load_requests("run.json")
    assert caught.value._render_traceback_() == [f"InputError: run.json: cannot be read: no such file in {tmp_path}"]
