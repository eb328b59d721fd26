"""The promises to users. Each folder here holds what the release of that commit wrote or shipped."""

import hashlib
import inspect
import json
import pkgutil
import re
import shutil
from pathlib import Path

import nbformat
import numpy as np
import pytest

import servebench_lib as sb
from servebench_lib.cli.arguments import parser
from servebench_lib.core.bundled import ROOT
from servebench_lib.parameters import defaults
from servebench_lib.review.writing import publish

HERE = Path(__file__).parent
ARRAYS = {"ids": np.arange(24, dtype=np.int32).reshape(2, 3, 4), "logprobs": np.array([-0.5, -np.inf], np.float32)}
REQUESTS = [
    {"input_length": 900 + i, "t_proxy_recv": i + 0.5, "t_first_token": i + 0.75, "t_done": i + 1.25, "synthetic": True}
    for i in range(3)
]
DOCS = " ".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
PACKAGES = ["", *(f"{name}." for name in sb.__all__ if hasattr(getattr(sb, name), "__all__"))]


def test_the_public_names_are_those_that_the_docs_show():
    shown = set(re.findall(r"\bsb\.([\w.]*\w)", DOCS))
    public = {
        prefix + name for prefix in PACKAGES for name in pkgutil.resolve_name(f"servebench_lib.{prefix}"[:-1]).__all__
    }
    assert public - shown == {prefix[:-1] for prefix in PACKAGES if prefix} - shown
    assert shown - public == {"Findings.of"}  # a method of a public class
    assert all(pkgutil.resolve_name(f"servebench_lib:{name}") is not None for name in public)


def test_the_flags_that_the_docs_show_exist():
    [commands] = [action.choices for action in parser()._actions if action.dest == "command"]
    shown = re.findall(r"^servebench (\w+)([^#\n]*)", DOCS, re.M)
    wanted = {(command, flag) for command, rest in shown for flag in re.findall(r" (--?[a-z][\w-]*)", rest)}
    assert len(wanted) > 20
    assert {(name, flag) for name, flag in wanted if flag not in commands[name]._option_string_actions} == set()


def test_the_notebooks_keep_their_released_parameters():
    released = json.loads((HERE / "b948333/parameters.json").read_text())
    for name, parameters in released.items():
        notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4)
        assert set(parameters) <= set(defaults(notebook)), name


def test_the_released_names_and_flags_remain():
    released = json.loads((HERE / "b948333/interface.json").read_text())
    for name, arguments in released["names"].items():
        found = pkgutil.resolve_name(f"servebench_lib:{name}")
        assert not arguments or set(arguments) <= set(inspect.signature(found).parameters), name
    [commands] = [action.choices for action in parser()._actions if action.dest == "command"]
    for command, flags in released["flags"].items():
        assert set(flags) <= set(commands[command]._option_string_actions), command


@pytest.mark.parametrize("case", json.loads((HERE / "b948333/json_keys.json").read_text()), ids=lambda c: c["args"][0])
@pytest.mark.long
def test_the_released_json_keys_remain(cli, case):
    args = [sb.sample(arg) if arg.endswith((".json", ".jsonl", ".csv", ".log")) else arg for arg in case["args"]]
    assert set(case["keys"]) <= set(cli(*args, "--json")[1])


@pytest.mark.parametrize("release", ["a6b7971", "68285db"])
@pytest.mark.parametrize("load", [sb.load_table, sb.load_requests])
def test_a_saved_table_opens(release, load):
    table = load(HERE / release / "table.parquet")
    assert table[list(REQUESTS[0])].to_dict("records") == REQUESTS
    assert "(synthetic)" in sb.label(table)
    assert sb.accounting(table).numbers.records["skipped"] == {"not a JSON object": 1}
    assert sb.explain(table).ttft["mean_s"] == 0.25


@pytest.mark.parametrize(("release", "version"), [("a6b7971", 1), ("68285db", 2)])
def test_a_frame_opens(release, version):
    frame = (HERE / release / "frame.bin").read_bytes()
    arrays, metadata = sb.wire.unpack(frame, widen=True)
    assert (frame[4], metadata) == (version, {"turn": 1})
    assert {k: (v.dtype, v.tolist()) for k, v in arrays.items()} == {
        k: (v.dtype, v.tolist()) for k, v in ARRAYS.items()
    }


def test_a_trace_of_version_1_is_still_what_is_written(tmp_path):
    def shape(path):
        trace = json.loads(path.read_text())
        return trace["metadata"]["format_version"], set(trace["metadata"]), set(map(frozenset, trace["traceEvents"]))

    budget = sb.explain(sb.load_table(HERE / "68285db/table.parquet"))
    assert shape(sb.pipeline.save_trace(budget, tmp_path / "trace.json")) == shape(HERE / "68285db/trace.json")


def test_a_review_folder_is_taken_up_again(tmp_path, write):
    shutil.unpack_archive(HERE / "a6b7971/review.tar.xz", out := tmp_path / "review")
    write("my notes", "review/findings.md")
    write("new", "draft/findings.md")
    publish(write("new", "draft/report.html").parent, out, {})
    assert {path.name for path in out.rglob("*.*")} == {
        "report.html",
        "findings.md",
        "manifest.json",
        "findings.kept-1.md",
    }
    assert (out / "findings.kept-1.md").read_text() == "my notes"
    assert json.loads((out / "manifest.json").read_text())["files"]["report.html"] == hashlib.sha256(b"new").hexdigest()
