"""The functions that `docs/api.md` lists, and the rule that words only format numbers."""

import doctest
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
from system import System, read, simulate

import servebench_lib as sb
from servebench_lib.cli.common import plain
from servebench_lib.core import words
from servebench_lib.core.bundled import ROOT

PRIMARY = re.findall(r"`(?:sb|servebench_lib)\.([\w.]+)`", (ROOT / "docs/api.md").read_text().partition("\n## ")[0])


@pytest.mark.parametrize("name", PRIMARY)
@pytest.mark.long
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


@pytest.fixture
def worded(monkeypatch):
    """For each time, share and ratio that is worded from now on, the numbers behind it, to their last bit."""
    values = defaultdict(list)

    def spying_on(function):
        def spy(value):
            values[function(value)].append(float(value))
            return function(value)

        return spy

    for name in sb.__all__:  # so that the modules are there to be patched
        [getattr(getattr(sb, name), inner) for inner in getattr(getattr(sb, name), "__all__", ())]
    for module in [module for name, module in sys.modules.items() if name.startswith("servebench_lib.")]:
        for function in (words.seconds, words.percent, words.times) if module is not words else ():
            if vars(module).get(function.__name__) is function:
                monkeypatch.setattr(module, function.__name__, spying_on(function))
    return values


def unbacked(worded, sentences, numbers):
    """The worded numbers in the sentences that `numbers` does not hold exactly, as they are or in thousandths."""
    held = np.abs([float(each) for each in re.findall(r"-?\d+\.?\d*(?:e[+-]\d+)?", json.dumps(plain(numbers)))])
    said = [
        text for text in worded if re.search(rf"(?<![\w.,]){re.escape(text)}", " ".join(sentences)) and text[0] != "u"
    ]
    assert said
    return [
        text for text in said if not np.isclose(np.r_[held, held / 1e3][:, None], np.abs(worded[text]), 1e-9, 0).any()
    ]


@pytest.mark.parametrize(
    "args",
    [
        ["explain", "DUMP"],
        ["cache", sb.sample("conversations.jsonl"), "--model", "deepseek-v3"],
        ["kv", "DUMP", "--link-speed", 2, "--model", "deepseek-v3", "--link-gbps", 400],
        ["compare", "DUMP", sb.sample(), "--model", "deepseek-v3"],
        ["runs", "DUMP", "DUMP", *[sb.sample("breakdown_faster_link.json")] * 2],
        ["wire", "--tokens", 300, "--repeats", 2],
        ["balance", sb.sample("decode_dp8.log")],
        ["balance", sb.sample("expert_counts.json"), "--ep-size", 8],
        ["balance", "DUMP", "--ranks", 2, "--max-total-tokens", 999_999],
    ],
    ids=lambda args: args[0],
)
@pytest.mark.long
def test_every_number_in_a_commands_findings_is_in_its_json(cli, write, worded, args):
    dump = simulate(System(transfers=200, link="shared", copy_s_per_1k=0.05, capacity=250_000))[0]
    path = write(dump.to_json(orient="records"))
    out = cli(*(path if arg == "DUMP" else arg for arg in args), "--json")[1]
    assert unbacked(worded, out.pop("findings"), out) == []


@pytest.mark.long
def test_the_rate_in_a_plans_headline_is_in_its_json(cli):
    out = cli("plan", sb.sample("one_server.csv"), "--slo-ttft", 1, "--json")[1]
    assert f"{words.number(out['max_requests_per_s'])} req/s" in out["headline"]


def test_every_number_in_the_other_findings_is_an_attribute(worded):
    requests = read(simulate(System(transfers=100))[0])
    sweep = sb.load.slo_table([requests], slo_s=30, quantile=0.5)
    found = [sb.overview.findings(requests), sb.load.findings(requests, slo_s=9), sb.load.sweep_findings(sweep)]
    assert (
        unbacked(worded, [text for each in found for text in each.values()], [vars(each.numbers) for each in found])
        == []
    )
    assert sb.balance.study(requests, ranks=[2], loads=[0.5], seeds=2).router in sb.balance.ROUTERS


def test_the_plain_kv_tables_are_those_of_the_analysis():
    requests = sb.load_requests(sb.sample())
    analysis = sb.kv.analyse(requests)
    for table in (requests, analysis.transfers[["input_length", "kv_s"]]):
        assert sb.kv.cv_bins(table).equals(analysis.bins)
        assert sb.kv.regress(table).to_numpy().tolist() == list(map(list, analysis.fit.values()))


def test_the_owners_three_import_nothing_of_the_model_and_a_command_starts_without_scipy():
    code = """
import sys, servebench_lib as sb
sb.wire.build_sample, sb.wire.to_body, sb.kv.regress, sb.kv.cv_bins, sb.balance.balancedness, sb.balance.work_weighted
assert not [name for name in sys.modules if name.startswith(("servebench_lib.pipeline", "servebench_lib.engine"))]
import servebench_lib.cli
assert "scipy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
