"""Sweeps and the offload policy, against a SimPy system in which each policy is really run."""

import json
import math
from functools import cache

import pandas as pd
import pytest
from agent_system import Policy, heavy_traffic, serve_with_offloading
from offload import p90s
from system import read

import servebench_lib as sb
from servebench_lib.core.routes import offload_threshold
from servebench_lib.present.figures import chart_of

LINK = {"link_gbps": 32, "kv_bytes_per_token": 100_000}  # the policy's 40,000 tokens a second


@cache
def run_with(threshold, count=250):
    return read(serve_with_offloading(Policy(threshold), heavy_traffic(count, 2, seed=1)))


@cache
def budget_with(threshold, count=250):
    return sb.explain(run_with(threshold, count))


@pytest.mark.parametrize(
    ("offloaded", "threshold"),
    [([0, 0, 1, 1], 20_000), ([0, 0, 0, 0], math.inf), ([1, 1, 1, 1], 0), ([1, 0, 1, 0], math.nan)],
)
def test_the_threshold_is_the_roundest_that_gives_the_routes(offloaded, threshold):
    rows = pd.DataFrame({"uncached_tokens": [900, 18_700, 21_300, 50_000], "offloaded": map(bool, offloaded)})
    assert offload_threshold(rows) == pytest.approx(threshold, nan_ok=True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "options"), [(20_000, {}), (math.inf, {"prefill_workers": 2, "instances": 6, **LINK})]
)
def test_each_policy_is_predicted_and_the_best_is_the_true_one(source, options):
    thresholds = [10_000, 20_000, 40_000, math.inf]
    sweep = sb.capacity.what_if(budget_with(source, 600), offload_above=thresholds, **options)
    truth = pd.DataFrame(p90s(run_with(each, 600)) for each in thresholds)
    assert (sweep.table[truth.columns] / truth).stack().between(1 / 1.3, 1.3).all()
    assert sweep.leading.offload_above == thresholds[truth["ttft_p90_s"].idxmin()]
    assert sweep.table["gpus"].tolist() == [1] * 4


def test_a_list_gives_a_row_for_each_combination_and_never_is_null_in_json(cli, tmp_path):
    run_with(20_000).to_csv(path := tmp_path / "run.csv")
    status, out, _ = cli("explain", path, "--offload-above", "20000,never", "--link-speed", "1,2", "--json")
    cases = [(row["offload_above"], row["link_speed"]) for row in out["sweep"]]
    assert (status, cases) == (0, [(20_000, 1), (20_000, 2), (None, 1), (None, 2)])
    assert out["sweep"][0]["ttft_p90_s"] == out["sweep"][0]["baseline_p90_s"]
    assert out["sweep"][2]["ttft_p90_s"] == out["sweep"][3]["ttft_p90_s"]
    assert out["what_if"]["lever"] == out["advice"]


def test_the_slo_and_the_objective_decide_and_never_can_win():
    def best(**goal):
        return sb.capacity.what_if(budget_with(20_000), offload_above=[20_000, "never"], **goal)

    offloading, never = (p90s(run_with(each)) for each in (20_000, math.inf))
    assert offloading["tpot_p90_s"] < 0.9 * never["tpot_p90_s"] and never["ttft_p90_s"] < offloading["ttft_p90_s"]
    between_s = (offloading["tpot_p90_s"] + never["tpot_p90_s"]) / 2
    assert best(slo_tpot_s=between_s).table["meets_slo"].tolist() == [True, False]
    too_strict = best(slo_ttft_s=0.1)
    assert too_strict.advice == "offload_above=never" and not too_strict.table["meets_slo"].any()
    assert "never offloading" in chart_of(sb.kv.plot_payoff(too_strict)).title


def test_a_sweep_over_load_recommends_nothing():
    sweep = sb.capacity.what_if(sb.explain(sb.load_requests(sb.sample("one_server.csv"))), traffic=[0.5, 1])
    assert sweep.advice is None and sweep.table["ttft_p90_s"].is_monotonic_increasing


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--offload-above", "20,000"], "thousands separators"),
        (["--replicas", "2,0"], "--replicas 0"),
        (["--link-gbps", 20], "--kv-bytes-per-token"),
        (["--prefill-workers", 8, "--instances", 8], "--instances 8"),
        (["--traffic", 2, "--slo-ttft", 1, "--percentile", 95], "50, 90 and 99"),
    ],
)
def test_a_slip_in_a_sweep_is_one_line(cli, flags, message):
    status, _, err = cli("explain", sb.sample("offload_before.csv"), *flags)
    assert status == 2 and message in err


def test_a_colocated_run_says_what_offloading_takes():
    assert "link_gbps" in sb.capacity.what_if(budget_with(math.inf), offload_above=20_000).predictions[0].declined


def test_the_owners_runs(shared):
    folder = shared / "data/agents"
    truth = json.loads((folder / "truth.json").read_text())
    after, before = (sb.explain(sb.load_requests(folder / f"offload_{name}.csv.gz")) for name in ("20k", "none"))
    sweep = sb.capacity.what_if(after, offload_above=[10_000, 20_000, 40_000, "never"], link_speed=[1, 2])
    for row in sweep.table.itertuples():
        true = truth.get(f"offload above {row.offload_above:.0f}, link {row.link_speed:.0f}x", truth["offload_none"])
        assert all(1 / 1.3 < getattr(row, key) / true[key] < 1.3 for key in ("ttft_p90_s", "tpot_p90_s"))
    assert sweep.advice == "offload_above=40000"
    unbuilt = {"prefill_workers": 2, "decode_workers": 6, "link_gbps": 20, "kv_bytes_per_token": 100_000}
    [row] = sb.capacity.what_if(before, offload_above=20_000, **unbuilt).predictions
    assert row.p90_s == pytest.approx(truth["offload_20k"]["ttft_p90_s"], rel=0.3)
