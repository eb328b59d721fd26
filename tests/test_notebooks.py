"""The notebooks as people run them in JupyterLab, with the cells that a review leaves out."""

import re

import nbformat
import pytest
from in_process import SMALL, run_cells
from nbclient import NotebookClient

import servebench_lib as sb
from servebench_lib.core.bundled import ROOT
from servebench_lib.parameters import defaults
from servebench_lib.review.chapters import has_tag

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_opens_with_few_parameters_and_ends_with_the_export(path):
    cells = nbformat.read(path, as_version=4).cells
    [few] = [cell for cell in cells if has_tag(cell, "parameters")]
    assert len(few.source.splitlines()) <= 7
    assert cells[cells.index(few) - 1].metadata.jupyter.source_hidden
    assert cells[-1].source == "sb.save_figures(figures, export_to)"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_parameter_that_is_none_has_its_default(path):
    expected = defaults(nbformat.read(path, as_version=4))
    names = dict.fromkeys(expected)
    sb.check_parameters(names, path.stem)
    assert names == expected


def test_every_cell_runs_twice_and_an_export_lists_only_its_own_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_cells(nbformat.read(ROOT / "notebooks/07_engine.ipynb", as_version=4).cells[:-1], {}, times=2)
    figures = {"tpot": names["figures"]["tpot"], "none": sb.kv.plot_fit(sb.kv.analyse(names["requests"]))}
    (tmp_path / "tpot.svg").write_text("mine")
    assert sb.save_figures(figures, ".").to_numpy().tolist() == [[".", "tpot-2", "png, svg, pdf, csv"]]
    assert (tmp_path / "tpot.svg").read_text() == "mine" and len(list(tmp_path.iterdir())) == 5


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


@pytest.mark.long
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_in_a_stock_kernel_every_plot_shows_once_and_no_section_is_empty(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook, code = nbformat.read(path, as_version=4), nbformat.v4.new_code_cell
    small = {name: value for name, value in SMALL.items() if name in defaults(notebook)}
    at = next(at for at, cell in enumerate(notebook.cells) if has_tag(cell, "parameters"))
    notebook.cells.insert(at + 1, code(f"globals().update({small})"))
    notebook.cells.append(code("import matplotlib.pyplot as plt\nplt.plot([1, 2]);"))
    NotebookClient(notebook, kernel_name="python3", resources={"metadata": {"path": tmp_path}}).execute()
    assert len(list(tmp_path.glob("figures/*/*.png"))) >= 3
    shown = {}
    for cell in notebook.cells:
        if cell.cell_type == "markdown" and cell.source.startswith("## "):
            shown[heading := cell.source] = 0
        outputs = cell.get("outputs", [])
        images = [output["data"]["image/png"] for output in outputs if "image/png" in output.get("data", {})]
        assert (
            len(images) == 1 if re.search(r"sns\.\w+plot|plt\.plot", cell.source) else len(set(images)) == len(images)
        )
        assert not any(output.get("name") == "stderr" and "%|" in output["text"] for output in outputs)
        if shown:
            shown[heading] += len(outputs)
    assert all(shown.values()), shown


@pytest.mark.parametrize(
    "slip", [{"dump": ["f"]}, {"slo_ttft_s": "8"}, {"levers": {"link": 2}}, {"theme": {"fnot": 1}}]
)
def test_a_slip_in_a_parameter_is_one_line(slip):
    with pytest.raises(sb.InputError, match=f"^{next(iter(slip))} = .*expected"):
        run_cells(nbformat.read(ROOT / "notebooks/06_capacity.ipynb", as_version=4).cells, slip)


def test_a_function_of_ones_own_that_always_fails_is_named_and_blamed():
    cells = nbformat.read(ROOT / "notebooks/04_latency_throughput.ipynb", as_version=4).cells
    for cell in cells:
        cell.source = cell.source.replace("(chat, prompt", "(mine, prompt").replace(
            "import os", "import os\nasync def mine(): pass"
        )
    names = run_cells(cells[:-1], SMALL)
    said = str(names["findings"])
    assert said.count("Every call failed") == 1 and "TypeError" in said and "client" not in said
    assert "mine() takes 0" in names["calls"]["error"][0]
    assert sb.label(names["calls"]) == "mine"
