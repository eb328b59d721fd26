import numpy as np
import pandas as pd
import pytest
from builders import record, table
from scipy import stats

import servebench_lib as sb

LENGTHS, TIMES = [20_000, 25_000, 30_000, 35_000, 10_000, 120_000], [0.25, 1.5, 1.5, 0.5, 0.125, 6.0]
ROWS = [record(i, kv, input_length=n) for i, (n, kv) in enumerate(zip(LENGTHS, TIMES, strict=True))]


def test_the_json_tables_worked_by_hand(write, cli):
    others = [record(7, t_done=None), record(8, input_length=0), record(9, route_class="WARM")]
    status, out, err = cli("kv", write(ROWS + others), "--json")
    assert status == 0 and "input_length 0" in err
    assert (out["records"]["read"], out["records"]["used"], sum(out["records"]["skipped"].values())) == (9, 6, 3)
    fit = stats.linregress(np.array(LENGTHS) / 1000, TIMES)
    assert [out["fit"][k] for k in ("r2", "setup_s", "s_per_1k")] == pytest.approx(
        [fit.rvalue**2, fit.intercept, fit.slope]
    )
    assert out["split"]["high"] == {"n": 3, "mean_input": pytest.approx(175_000 / 3)}
    costs = [0.0125, 0.06, 0.05]
    assert out["bins"] == [
        pytest.approx(
            {"label": "20-35k", "n": 3, "mean_s_per_1k": np.mean(costs), "cv": stats.variation(costs, ddof=1)}
        )
    ]
    who = {"request_id": "r5", "prefill_worker": None, "decode_worker": None, "start_s": 50}
    assert out["slowest"][0] == who | {
        "input_length": 120_000,
        "kv_s": 6,
        "prefill_s": 1,
        "s_per_1k": pytest.approx(0.05),
    }
    assert [row["kv_s"] for row in out["fastest"]] == sorted(TIMES)[:5]
    assert out["diagnosis"]["cause"] == "too_few" and out["diagnosis"]["s_per_1k"] is None


def test_two_stamps_and_small_prompts_are_enough():
    rows = [
        {"t_prefill_done": i, "t_first_token": i + 0.001 * n, "input_length": n}
        for i, n in enumerate(range(16, 400, 8))
    ]
    analysis = sb.kv.analyse(table(rows))
    assert analysis.bins["n"].sum() == analysis.records["used"] == 48 and analysis.diagnosis.cause == "size"


def test_without_offloaded_requests_the_classes_are_listed():
    assert "'WARM'" in sb.kv.analyse(table([record(0, route_class="warm")])).findings["classes_found"]


def test_the_proxys_gap_is_split_out():
    rows = [record(i) | {"t_decode_sent": record(i)["t_prefill_done"] + 0.125} for i in range(10)]
    assert sb.kv.analyse(table(rows)).facts["kv_parts"]["proxy_gap_s"].value == pytest.approx(0.25)


@pytest.mark.parametrize(("gbps", "codes"), [(10, {"faster_than_link"}), (3200, {"slow_path_or_decode"}), (100, set())])
def test_rate_against_the_link(gbps, codes):
    analysis = sb.kv.analyse(sb.kv.synthetic_dump("size", noise=0.01), model="deepseek-v3", link_gbps=gbps)
    gb_per_s = 61 * 576 * 2 / 21e-6 / 1e9
    assert analysis.gb_per_s.value == pytest.approx(gb_per_s, rel=0.01)
    assert analysis.facts["link_share"] == pytest.approx(8 * gb_per_s / gbps, rel=0.01)
    assert set(analysis.caveats["code"]) - {"kv_time"} == codes


def test_the_command_shows_the_causes_the_regression_and_the_bins_on_one_screen(cli):
    command = ("kv", sb.sample(), "--model", "deepseek-v3", "--link-gbps", 400, "--link-speed", 2)
    text = cli(*command)[1]
    numbers = cli(*command, "--json")[1]
    assert len(text.splitlines()) <= 45 and max(map(len, text.splitlines())) <= 115
    assert f"{numbers['diagnosis']['shares']['shared_link']['value']:.0%} (" in text
    assert f"{numbers['fit']['r2']:.3f} (" in text
    assert all(row["label"] in text and f"{row['cv']:.2f}" in text for row in numbers["bins"])
    details = cli(*command, "--details")[1]
    for row in numbers["slowest"] + numbers["fastest"]:
        assert row["request_id"] in details and row["request_id"] not in text


def test_a_plain_table_is_selected_and_regressed_on_uncached_tokens_without_being_changed():
    lengths = np.array([1000, 2000, 3000, 4000] * 2)
    cached = np.array([0, 1500, 500, 2000] * 2)
    kv_s = 0.1 + np.repeat([2e-4, 6e-4], 4) * (lengths - cached)
    rows = pd.DataFrame({"input_length": lengths, "cache_hit": cached, "kv_s": kv_s, "rack": list("aaaabbbb")})
    before = rows.copy()
    assert sb.kv.regress(rows, uncached=True, where={"rack": "b"})["value"].tolist() == pytest.approx([0.1, 0.6, 1])
    assert sb.kv.regress(rows, uncached=True, by="rack")["value"]["s_per_1k"].tolist() == pytest.approx([0.4, 0.2, 0.6])
    assert rows.equals(before)
