"""The functions that `docs/api.md` lists, and the rule that words only format numbers."""

import doctest
import inspect
import json
import pkgutil
import re
import subprocess
import sys

import numpy as np
import pytest
from system import System, read, simulate

import servebench_lib as sb
from servebench_lib.cli.commands import plain
from servebench_lib.core.bundled import ROOT

PRIMARY = re.findall(r"`(?:sb|servebench_lib)\.([\w.]+)`", (ROOT / "docs/api.md").read_text().partition("##")[0])


@pytest.mark.parametrize("name", PRIMARY)
def test_a_primary_function_documents_its_arguments_and_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = inspect.unwrap(pkgutil.resolve_name(f"servebench_lib.{name}"))
    arguments = re.findall(
        r"^    \**(\w+): ", inspect.getdoc(function).partition("Args:")[2].partition("Returns:")[0], re.M
    )
    assert arguments == list(inspect.signature(function).parameters)
    [example] = doctest.DocTestFinder().find(function)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed


def unbacked(sentences, numbers):
    """The numbers in the sentences that are no value of `numbers`, in any unit, to the digits that are shown."""
    text = json.dumps(plain(numbers))
    values = np.abs(
        [float(value) for value in re.findall(r"(?<=[ \[\"])-?\d+(?:\.\d+)?(?:e[+-]\d+)?(?=[,\]}\"])", text)]
    )
    values = np.outer(values, [1, 100, 1e3, 1e9, 1e-3, 1e-6]).ravel()
    words = re.sub(r"9[59](\.5)?%|per 1k|Measured on .*", "", " ".join(sentences))
    missing = []
    for token in re.findall(r"(?<![\w.])\d[\d,]*(?:\.\d+)?(?![\w.]*[A-Za-z_]|,\d)", words):
        digits = token.replace(",", "")
        last_place = (
            10.0 ** -len(digits.partition(".")[2])
            if len(digits.rstrip("0")) != 3 or "." in digits
            else 10.0 ** (len(digits) - 3)
        )
        if np.abs(values - float(digits)).min() > 0.501 * last_place:
            missing.append(token)
    return missing


def test_that_check_can_fail():
    assert unbacked(["It takes 21 ms, which is 37% of 1,234 tokens."], {"s": 0.0212, "share": 0.36, "n": 1234}) == [
        "37"
    ]


@pytest.mark.parametrize(
    "args",
    [
        ["explain", "DUMP"],
        ["plan", "DUMP", "--slo-ttft", 9, "--traffic", 1.5],
        ["cache", sb.sample("conversations.jsonl"), "--model", "deepseek-v3"],
        ["kv", "DUMP", "--link-speed", 2, "--model", "deepseek-v3", "--link-gbps", 400],
        ["compare", "DUMP", sb.sample(), "--model", "deepseek-v3"],
        ["runs", "DUMP", sb.sample()],
        ["wire", "--tokens", 300, "--repeats", 2],
        ["balance", sb.sample("decode_dp8.log")],
        ["balance", sb.sample("expert_counts.json"), "--ep-size", 8],
        ["balance", "DUMP", "--ranks", 2, "--max-total-tokens", 999_999],
    ],
    ids=lambda args: args[0],
)
def test_every_number_in_a_commands_findings_is_in_its_json(cli, write, monkeypatch, args):
    dump = simulate(System(transfers=200, link="shared", copy_s_per_1k=0.05, capacity=250_000))[0]
    path = write(dump.to_json(orient="records"))
    monkeypatch.chdir(path.parent)  # findings quote the path, and a temporary folder's name has a number in it
    out = cli(*(path.name if arg == "DUMP" else arg for arg in args), "--json")[1]
    assert unbacked(out.pop("findings"), out) == []


def test_every_number_in_the_other_findings_is_an_attribute():
    requests = read(simulate(System(transfers=100))[0])
    sweep = sb.load.slo_table([requests], slo_s=30, quantile=0.5)
    study = sb.balance.study(requests, ranks=[2], loads=[0.5], seeds=2)
    for found in (
        sb.overview.findings(requests),
        sb.load.findings(requests, slo_s=9),
        sb.load.sweep_findings(sweep),
        study.findings,
    ):
        assert unbacked(found.values(), found.numbers) == []
    assert study.router in sb.balance.ROUTERS


def test_a_mistyped_topic_warns_but_one_that_the_data_did_not_give_does_not(recwarn):
    found = sb.kv.analyse(sb.kv.synthetic_dump("size", transfers=3)).findings
    assert found.on("cost", "unfinished") == {} and not recwarn
    with pytest.warns(UserWarning, match="no topic 'cuase'.*cause"):
        found.on("cuase")


def test_the_plain_kv_tables_are_those_of_the_analysis():
    requests = sb.load_requests(sb.sample())
    analysis = sb.kv.analyse(requests)
    for table in (requests, analysis.transfers[["input_length", "kv_s"]]):
        assert sb.kv.cv_bins(table).equals(analysis.bins)
        assert sb.kv.regress(table).to_numpy().tolist() == list(map(list, analysis.fit.values()))


def test_released_module_paths_import_and_a_command_starts_without_scipy():
    code = """
import sys, servebench_lib.cli, servebench_lib as sb
from servebench_lib.errors import InputError
from servebench_lib.figures import save_figure
from servebench_lib.readers.tidy import tidy
assert (InputError, save_figure, sb.table.narrow) == (sb.InputError, sb.save_figure, sb.narrow)
assert "scipy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
