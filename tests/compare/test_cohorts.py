"""Two runs whose routes differ are compared by cohort."""

import numpy as np
import pandas as pd
import pytest

import servebench_lib as sb

PATHS = sb.sample("offload_before.csv"), sb.sample("offload_after.csv")
BEFORE, AFTER = map(pd.read_csv, PATHS)
HEAVY = AFTER["route_class"] == "HEAVY_OFFLOAD"


def by_hand(run, rows):
    ttft_s = run["t_first_token"] - run["t_proxy_recv"]
    tpot_s = (run["t_done"] - run["t_first_token"]) / (run["output_length"] - 1)
    return [values[rows].quantile(q) for values in (ttft_s, tpot_s) for q in (0.5, 0.9)]


def compared(write, before, after, **options):
    runs = (
        sb.load_requests(write(run.to_csv(index=False), name)) for run, name in ((before, "a.csv"), (after, "b.csv"))
    )
    return sb.compare.compare_runs(*runs, **options)


def test_each_cohort_is_the_same_requests_and_the_policy_is_the_systems(write):
    found = compared(write, BEFORE.sample(frac=1, random_state=0), AFTER, by="route_class")
    for cohort, rows in (("HEAVY_OFFLOAD", HEAVY), ("all colocated", ~HEAVY), ("WARM", AFTER["route_class"] == "WARM")):
        measures = found.cohorts[found.cohorts["cohort"] == cohort]
        assert measures["baseline"].tolist() == pytest.approx(by_hand(BEFORE, rows))
        assert measures["candidate"].tolist() == pytest.approx(by_hand(AFTER, rows))
    assert found.changed == ["system"] and "trade-off" in found.headline
    assert found.groups.set_index("group")["verdict"]["route_class=HEAVY_OFFLOAD"] == "worse"
    heavy = found.pairs.query("cohort == 'HEAVY_OFFLOAD'")
    assert set(heavy["request_id"]) == set(AFTER["request_id"][HEAVY])
    assert heavy["baseline_ttft_s"].median() == pytest.approx(by_hand(BEFORE, HEAVY)[0])


def test_without_pairs_the_candidates_threshold_labels_the_baseline(write):
    before, after = BEFORE[:300].drop(columns="request_id"), AFTER[300:].drop(columns="request_id")
    found = compared(write, before, after)
    measures = found.cohorts.query("cohort == 'HEAVY_OFFLOAD'")
    assert not found.paired and measures["baseline"].tolist() == pytest.approx(by_hand(before, HEAVY[:300]))


def test_a_request_that_the_candidate_lacks_has_a_cohort_of_its_own(write):
    counts = compared(write, BEFORE, AFTER[:-30]).cohorts.groupby("cohort")["requests"].first()
    assert counts["(not paired)"] == 30 and counts.drop("all colocated").sum() == len(BEFORE)


def test_where_selects_the_cohort_in_a_run_that_lacks_the_class(cli):
    out = cli("compare", *PATHS, "--where", "route_class=HEAVY_OFFLOAD", "--json")[1]
    [median] = [row for row in out["changes"] if (row["metric"], row["stat"]) == ("ttft", "p50")]
    assert (out["paired"], median["baseline"]) == (HEAVY.sum(), pytest.approx(by_hand(BEFORE, HEAVY)[0]))


def test_longer_prompts_under_one_policy_are_the_workloads(write):
    short = AFTER[~HEAVY | (np.arange(len(AFTER)) % 3 == 0)].drop(columns="request_id")
    found = compared(write, short, AFTER.drop(columns="request_id"))
    assert found.cohorts.empty
    assert ("workload", "offloaded_share") in [(each.kind, each.what) for each in found.split.differences]


def test_the_table_has_what_people_plot_and_one_meaning_for_prefill(write):
    stamps = {"t_proxy_recv": 1.5, "t_prefill_sent": 2.0, "t_prefill_done": 3.25, "t_first_token": 4.0, "t_done": 6.0}
    lengths = {"input_length": 900, "cache_hit": 200, "output_length": 21, "tpot_s": 5}
    rows = sb.load_requests(write([stamps | lengths | {"route_class": name} for name in ("HEAVY_OFFLOAD", "WARM")]))
    assert rows[["uncached_tokens", "tpot_s", "tpot_s_original"]].to_numpy().tolist() == [[700, 0.1, 5]] * 2
    assert rows[["prefill_s", "colocated_prefill_s"]].fillna(0).to_numpy().tolist() == [[1.25, 0], [0, 1.25]]
