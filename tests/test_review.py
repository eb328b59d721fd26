"""These execute the notebooks."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import nbformat
import pytest
from builders import record, records_of
from in_process import run_chapters
from nbformat.v4 import new_code_cell, new_notebook

import servebench_lib as sb
from servebench_lib.core.bundled import ROOT
from servebench_lib.review import write_review
from servebench_lib.review.chapters import Chapter, Inputs, choose
from servebench_lib.review.forks import run_forked
from servebench_lib.review.kernels import run_in_kernels
from servebench_lib.review.writing import draft_folder, publish


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr("servebench_lib.review.execute.run_all", run_chapters)


@pytest.mark.long
def test_all_notebooks_make_one_offline_report(tmp_path):
    small = {"tokens": 300, "sweep_tokens": [100], "path_tokens": 100, "repeats": 2, "ranks": [2], "loads": [0.5]}
    small |= {"seeds": 2, "rates": [30], "duration_s": 0.5}
    page = write_review([], tmp_path, include=["all"], parameters=small).read_text()
    assert len(re.findall('<section id="0', page)) == 9 and page.index("is the KV link") < page.index("<img")
    assert not re.search(r'<script|<link|(src|href)="(?!data:|#|figures/)', page) and "sb.show" not in page
    figures = [file.stem for file in (tmp_path / "figures").glob("*.png")]
    assert len(figures) - 2 == page.count("<img") > 25  # and two slides
    assert all(
        (tmp_path / "figures" / f"{name}.{end}").stat().st_size for name in figures for end in ("svg", "pdf", "csv")
    )
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["inputs"][0]["sha256"] == hashlib.sha256(sb.sample().read_bytes()).hexdigest()
    assert manifest["parameters"]["02_wire_cost"]["tokens"] == 300 and len(list(tmp_path.glob("notebooks/*"))) == 9


def test_an_slo_adds_the_plan_and_sessions_add_their_chapter():
    chapters = choose(Inputs(["run.csv"], transfers=False, sessions=True), [], {"slo_ttft_s": 1}, None)
    assert [chapter.name for chapter in chapters] == ["00_overview", "07_engine", "08_sessions", "06_capacity"]
    assert chapters[-1].parameters == {"dump": "run.csv", "slo_ttft_s": 1}


def test_the_run_before_an_offload_policy_gets_no_kv_chapter():
    chapters = choose(Inputs(["before", "after"], colocated=["before"]), [], {}, None)
    assert [chapter.name for chapter in chapters if "kv" in chapter.name] == ["01_kv_transfer_candidate"]


@pytest.mark.long
def test_a_thin_dump_says_so(no_kernels, write, tmp_path):
    write_review([write([record(i) for i in range(3)])], tmp_path / "out")
    assert "takes at least 20 requests" in (tmp_path / "out/findings.md").read_text()


@pytest.mark.long
def test_a_default_review_is_read_in_a_minute(no_kernels, tmp_path):
    write_review([sb.sample()], tmp_path)
    text, figures = (tmp_path / "findings.md").read_text(), {file.stem for file in tmp_path.glob("figures/*.png")}
    prose = [line for line in text.splitlines() if not line.startswith("|")]
    assert len(" ".join(prose).split()) <= 600 and len(figures) <= 9 and {"kv-fit", "kv-bins"} <= figures


@pytest.mark.long
def test_a_log_alone_gets_the_chapter_on_balance(no_kernels, tmp_path):
    write_review([sb.sample("decode_dp8.log")], tmp_path)
    assert "work-weighted balance" in (tmp_path / "findings.md").read_text()


def test_users_text_stays_text(write, tmp_path, cli):
    name, out = "=<b>$x^{$ *y*", tmp_path / "out"
    rows = json.dumps(records_of(sb.kv.synthetic_dump("slow_worker", transfers=80))).replace('"d1"', f'"{name}"')
    path = write(rows.replace("WARM", name), 'it\'s "{a}" <i>.json')
    assert cli("review", path, "--by", "route_class", "-o", out)[0] == 0
    page = (out / "report.html").read_text()
    assert "<b>$x" not in page and "<i>" not in page and "=&lt;b&gt;$x^{$ *y*" in page
    assert r"=\<b\>\$x^{\$ \*y\*" in (out / "findings.md").read_text()
    assert ",'=<b>" in (out / "figures/kv-fit.csv").read_text()


def test_a_new_report_replaces_only_the_old_ones_untouched_files(write, tmp_path):
    for name in ("report.html", "figures/stale.png", "notebooks/a.ipynb"):
        write("old", f"first/{name}")
    manifest = {"format_version": 1, "inputs": [], "versions": {"servebench": "0"}}
    publish(tmp_path / "first", out := tmp_path / "out", manifest)
    write("edited", "out/notebooks/a.ipynb")
    write("mine", "out/notes.txt")
    for name in ("report.html", "notebooks/a.ipynb"):
        write("new", f"second/{name}")
    publish(tmp_path / "second", out, manifest)
    texts = {file.name: file.read_text() for file in out.rglob("*.*") if file.name != "manifest.json"}
    assert texts == {"report.html": "new", "a.ipynb": "new", "a.kept-1.ipynb": "edited", "notes.txt": "mine"}


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_are_committed_clean(path):
    cells = nbformat.read(path, as_version=4).cells
    assert sum("parameters" in cell.metadata.get("tags", ()) for cell in cells) == 1
    assert not any(cell.get("outputs") for cell in cells)


def test_a_manifest_of_the_users_own_is_kept(write, tmp_path):
    mine = write({"files": {"report.html": "abc"}}, "out/manifest.json").read_text()
    publish(write("new", "draft/report.html").parent, tmp_path / "out", {})
    assert (tmp_path / "out/manifest.kept-1.json").read_text() == mine


def test_the_draft_of_a_killed_review_goes_and_a_running_ones_stays(write, tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as gone:
        pass
    names = [f".servebench-{gone.pid}-abcdefgh", f".servebench-{os.getpid()}-abcdefgh"]
    for name in names:
        write("", f"out/{name}/figures/a.png")
    write("mine", "out/.servebench-settings/notes.txt")
    with draft_folder(tmp_path / "out"):
        pass
    assert {path.name for path in (tmp_path / "out").iterdir()} == {names[1], ".servebench-settings"}


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_passes_paths_as_typed(write, tmp_path):
    write('#!/bin/sh\nprintf "%s\\n" "$@"', "env/bin/servebench").chmod(0o755)
    dump, out, venv = "cost$USD 'a' \"b\".json", "$(HOME) `x`", tmp_path / "env"
    command = ["make", "-s", "-o", f"{venv}/.base", "review", f"VENV={venv}", f"DUMP={dump}", f"OUT={out}"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True, env={"PATH": os.environ["PATH"]})
    assert printed.splitlines() == ["review", dump, "-o", out]


@pytest.mark.long
def test_a_review_of_two_runs_opens_with_the_comparison_and_explains_both(no_kernels, write, tmp_path, cli):
    client = {"route_class": None, "t_prefill_sent": None, "t_prefill_done": None}
    runs = [write([record(i, kv_s, **client) for i in range(40)], f"{kv_s}.json") for kv_s in (3, 1)]
    out = tmp_path / "out"
    assert cli("review", *runs, "--label", "old", "--label", "new", "-o", out)[0] == 0
    text = (out / "findings.md").read_text()
    assert text.partition("**")[2].startswith("The candidate is better")
    assert text.index("## Candidate: Where does") < text.index("## Baseline: Where does")
    links = re.findall(r"\]\((figures/.*)\)", text)
    assert "figures/candidate-budget.png" in links and all((out / link).exists() for link in links)
    assert all((out / name).exists() for name in ("figures/summary.pdf", "trace.json", "candidate-trace.json"))


@pytest.mark.long
def test_no_sample_or_demo_stands_among_a_runs_findings(no_kernels, write, tmp_path):
    rows = [record(i, route_class=None, t_prefill_sent=None, t_prefill_done=None, output_length=9) for i in range(60)]
    write_review([write(rows)], tmp_path / "out", include=["load", "balance", "capacity"], parameters={"ranks": [2]})
    text, page = ((tmp_path / "out" / name).read_text() for name in ("findings.md", "report.html"))
    assert not re.search("synthetic|demo", text) and "No router is recommended" in text
    assert max(Counter(re.findall(r"^\*\*.*", text, re.M)).values()) == 1
    assert "KV transfer slow" not in page and "Where does TPOT go?" in page
    assert [chapter.name for chapter in choose(Inputs(), ["wire"], {}, None)] == ["02_wire_cost"]


@pytest.mark.long
def test_peoples_own_notebooks_are_run_and_a_failure_changes_nothing(tmp_path, cli):
    cli("init", tmp_path / "mine")
    (tmp_path / "mine/notebooks/note.txt").write_text("beside the notebook")
    for stem in ("00_overview", "01_kv_transfer"):
        cells = [new_code_cell("dump = None\nsize = 2 * 3", metadata={"tags": ["parameters"]})]
        cells.append(
            new_code_cell("import servebench_lib as sb\nsb.Findings.of(f'{size} {open(\"note.txt\").read()}')")
        )
        nbformat.write(new_notebook(cells=cells), tmp_path / f"mine/notebooks/{stem}.ipynb")
    assert cli("review", "--notebooks", tmp_path / "mine", "-o", tmp_path / "out")[0] == 0
    assert "6 beside the notebook" in (tmp_path / "out/findings.md").read_text()
    before = {file: file.read_bytes() for file in (tmp_path / "out").rglob("*.*")}
    (tmp_path / "mine/notebooks/note.txt").unlink()
    status, _, err = cli("review", "--notebooks", tmp_path / "mine", "-o", tmp_path / "out")
    assert status == 2 and err.splitlines()[-1].startswith("servebench: error: notebook 0")
    assert before == {file: file.read_bytes() for file in (tmp_path / "out").rglob("*.*")}
    assert "no notebook in it" in cli("review", "--notebooks", tmp_path / "mine/data", "-o", tmp_path / "out")[2]


def own_notebook(folder, *sources, **defaults):
    """A folder whose two notebooks are this one, and an empty one."""
    source = "\n".join(f"{name} = {value!r}" for name, value in {"dump": None, **defaults}.items())
    parameters = new_code_cell(source, metadata={"tags": ["parameters"]})
    folder.mkdir()
    nbformat.write(new_notebook(cells=[parameters, *map(new_code_cell, sources)]), folder / "00_overview.ipynb")
    nbformat.write(new_notebook(cells=[parameters]), folder / "01_kv_transfer.ipynb")
    return folder


@pytest.mark.long
def test_a_parameter_arrives_as_it_was_given_and_an_earlier_runs_url_is_not_kept(tmp_path):
    mine = own_notebook(tmp_path / "mine", "value", value=None)
    notebook = nbformat.read(mine / "00_overview.ipynb", as_version=4)
    notebook.metadata["papermill"] = {"parameters": {"url": "http://user:hunter2@host"}}
    nbformat.write(notebook, mine / "00_overview.ipynb")
    value = {'it\'s\n"x"': [1.5, float("inf"), None, True]}
    write_review([], tmp_path / "out", notebooks=mine, parameters={"value": value})
    executed = nbformat.read(tmp_path / "out/notebooks/00_overview.ipynb", as_version=4)
    assert executed.cells[-1].outputs[0].data["text/plain"] == repr(value)
    assert "hunter2" not in nbformat.writes(executed)


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 / 0", "cell 2: ZeroDivisionError"),
        ("def", "cell 2: SyntaxError"),
        ("class Broken:\n    def _repr_html_(self):\n        raise KeyError(1)\nBroken()", "cell 2: KeyError"),
        ("import os\nos._exit(9)", "its process died"),
    ],
)
@pytest.mark.parametrize("run", [run_forked, run_in_kernels])
def test_a_notebook_that_fails_is_named(run, source, message, tmp_path):
    chapter = Chapter(tmp_path / "mine.ipynb", new_notebook(cells=[new_code_cell("1"), new_code_cell(source)]))
    with pytest.raises(sb.InputError, match=f"notebook mine.*{message}"):
        run([chapter], tmp_path, 1, print)


@pytest.mark.long
def test_forked_notebooks_give_the_report_that_kernels_give(tmp_path):
    command = [sys.executable, "-m", "servebench_lib", "review", "-o", tmp_path / "forked"]
    subprocess.run(command, check=True, cwd=tmp_path)
    write_review([], tmp_path / "new")
    nbformat.validate(nbformat.read(tmp_path / "forked/notebooks/00_overview.ipynb", as_version=4))
    for name in ("findings.md", "figures/summary.png", "figures/kv-fit.png", "trace.json"):
        assert (tmp_path / "forked" / name).read_bytes() == (tmp_path / "new" / name).read_bytes()
