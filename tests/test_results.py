"""The result type, its renderer, and the size of each command's default output."""

import html
import re

import mistune
import numpy as np
import pandas as pd
import pytest

import servebench_lib as sb
from servebench_lib.core.display import Column, display_table
from servebench_lib.core.words import number, percent, seconds, with_interval

USERS_TEXT = "<b>a|b</b> $x$ *y*"


def test_the_three_forms_hold_the_same_content_and_users_text_stays_text():
    table = pd.DataFrame({"worker": [USERS_TEXT], "ttft_p50_s": [0.12345]})
    found = sb.Findings.of(USERS_TEXT, context=USERS_TEXT, tables={USERS_TEXT: table}, caveats=[("code", USERS_TEXT)])
    forms = found._repr_mimebundle_()
    assert forms["text/plain"].count(USERS_TEXT) == 5
    for page in (forms["text/html"], mistune.html(forms["text/markdown"])):
        text = html.unescape(re.sub("<.*?>", "", page))
        assert text.count(USERS_TEXT) == 5 and "TTFT p50 (s)" in text and "0.123" in text
        assert page.count("<td") == 2


def test_caveats_are_a_table_of_codes_and_details_are_shown_on_request():
    caveats = [("warning", "First."), ("warning", "Second."), ("warning", "First.")]
    details = {"More": pd.DataFrame({"a": [1]}), "Empty": pd.DataFrame()}
    found = sb.Findings.of("Headline.", caveats=caveats, details=details)
    assert found.caveats.to_numpy().tolist() == [["warning", "First."], ["warning", "Second."]]
    assert list(found.values()) == ["Headline.", "First.", "Second."]
    assert list(found.details) == ["More"]
    assert "More" not in str(found) and "More" in found.page(details=True).text()


def test_a_display_table_has_intervals_and_names_and_no_blank_column():
    table = pd.DataFrame({"part": ["copy"], "s": [0.164], "low": [0.102], "high": [0.265], "cost": [np.nan]})
    columns = Column("part", "part", {"copy": "KV transfer"}), Column("p50", "s", seconds, ("low", "high"))
    shown = display_table(table, *columns, Column("cost", "cost"), Column("absent", "absent"))
    assert shown.to_dict("records") == [{"part": "KV transfer", "p50": "164 ms (102 to 265)"}]


def test_numbers_have_units_and_no_exponent():
    assert [seconds(value) for value in (8.34e-9, 2.5e-5, 0.0123, 1234.5)] == ["0 ms", "25 µs", "12.3 ms", "1,234 s"]
    assert [number(value) for value in (8.34e-9, 0.00123, 12_345_678)] == ["0", "0.00123", "12,345,678"]
    assert [percent(value) for value in (-1e-9, 0.004, 0.5, 0.996)] == ["0%", "0.4%", "50%", "99.6%"]
    assert with_interval(sb.Estimate(0.9, 0.5, 1.5), seconds) == "900 ms (500 ms to 1.5 s)"


def assert_fits_one_screen(out):
    """Table rows are indented, and so are a caveat's further lines, which count as words."""
    body, _, caveats = out.partition("\nCaveats\n")
    prose = [line for line in body.splitlines() if not line.startswith("  ")]
    assert len(out.splitlines()) <= 45
    assert len(" ".join([*prose, caveats]).split()) <= 120
    assert not re.search(r"\de-\d|\bnan\b", out)


@pytest.mark.parametrize(
    "args",
    [
        ("explain", "breakdown.json"),
        ("explain", "one_server.csv"),
        ("kv", "breakdown.json"),
        ("compare", "breakdown.json", "breakdown_faster_link.json"),
        pytest.param(("runs", "breakdown.json", "breakdown_faster_link.json"), marks=pytest.mark.long),
        pytest.param(("plan", "one_server.csv", "--slo-ttft=2", "--traffic=2"), marks=pytest.mark.long),
    ],
    ids=" ".join,
)
def test_the_default_output_fits_one_screen_and_details_only_add_to_it(cli, args):
    command = [sb.sample(arg) if arg.endswith((".json", ".csv")) else arg for arg in args]
    out, detailed = cli(*command)[1], cli(*command, "--details")[1]
    assert_fits_one_screen(out)
    assert set(out.splitlines()) < set(detailed.splitlines())


@pytest.mark.parametrize(
    "name",
    [
        "aiperf/glm52_pd_c8_profile_export.jsonl.gz",
        "dynamo/memory_bound.jsonl.gz",
        "measured/nixl_gpu.csv",
        "otlp_guidellm/kv_full.traces.json.gz",
    ],
)
def test_real_runs_fit_one_screen(cli, shared, name):
    assert_fits_one_screen(cli("explain", shared / "data" / name)[1])


def test_a_run_has_one_tpot_median(cli):
    out = cli("explain", sb.sample(), "--json")[1]
    requests = sb.load_requests(sb.sample())
    true_s = (requests["decode_s"] / (requests["output_length"] - 1)).median()
    assert [out["tpot"]["p50_s"], out["replay"]["run_tpot_p50_s"]] == pytest.approx([true_s, true_s])
