"""Regressions that look like something else: a slowdown that begins midway, and a prefix cache that hits less."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from system import read

import servebench_lib as sb
from servebench_lib.compare.gate import Failure, Gate
from servebench_lib.compare.sides import Sides
from servebench_lib.compare.system import one_sided_anomalies

COUNT = 320


def replay(seed, noise_seed, *, slower_from=1.0, cached=lambda lengths, rng: 0):
    """One workload, with no queue. Tokens take four times as long from the share `slower_from` of the run on."""
    rng = np.random.default_rng(seed)
    arrived = rng.exponential(1, COUNT).cumsum()
    lengths = rng.integers(2000, 30_000, COUNT)
    outputs = rng.integers(50, 200, COUNT)
    noise = np.random.default_rng(noise_seed)
    hits = cached(lengths, noise)
    first = arrived + (0.02 + 4e-5 * (lengths - hits)) * noise.lognormal(0, 0.05, COUNT)
    tpot_s = np.where(np.arange(COUNT) < slower_from * COUNT, 0.01, 0.04) * noise.lognormal(0, 0.05, COUNT)
    stamps = {"t_proxy_recv": arrived, "t_first_token": first, "t_done": first + tpot_s * (outputs - 1)}
    return read(pd.DataFrame({"input_length": lengths, "cache_hit": hits, "output_length": outputs, **stamps}))


def prefixes(share):
    """Return hits on the first 97% of this share of the prompts."""
    return lambda lengths, rng: (0.97 * lengths).astype(int) * (rng.random(COUNT) < share)


def whole_prompts(share, block):
    """Return hits on all but the last block of this share of the prompts, as when a benchmark runs again."""
    return lambda lengths, rng: (lengths - 1) // block * block * (rng.random(COUNT) < share)


@pytest.mark.parametrize(("seed", "slower_from"), [(0, 0.3), (1, 0.45), (2, 0.75)])
def test_a_slowdown_that_begins_midway_fails_every_gate(seed, slower_from):
    steady = replay(seed, 10)
    slowed = replay(seed, 11, slower_from=slower_from)
    gate = Gate.of(sb.compare.compare_runs(steady, slowed))
    assert gate[:3] == (Failure.WORSE, Failure.SYSTEM_WORSE, Failure.WORSE)
    assert sb.compare.compare_runs(slowed, steady).verdict == "better"


def test_runs_that_both_slow_down_midway_do_not_differ_by_when_they_did():
    found = sb.compare.compare_runs(replay(0, 10, slower_from=0.55), replay(0, 11, slower_from=0.45))
    assert found.verdict == "no_difference"
    assert found.inconclusive


@pytest.mark.parametrize(("seed", "share"), [(0, 0.4), (1, 0.0)])
def test_a_lower_hit_rate_on_one_workload_is_the_systems(seed, share):
    high = replay(seed, 10, cached=prefixes(1))
    low = replay(seed, 11, cached=prefixes(share))
    found = sb.compare.compare_runs(high, low)
    assert (found.verdict, found.changed, found.comparable) == ("worse", ["system"], True)
    [difference] = found.split.differences
    assert difference.what == "hit_rate"
    assert (difference.baseline, difference.candidate) == pytest.approx((0.97, 0.97 * share), abs=0.07)
    assert "same_prompts" in found.findings
    assert Gate.of(found).fail_if_system_worse == Failure.SYSTEM_WORSE
    assert Gate.of(sb.compare.compare_runs(low, high))[:3] == (None, None, None)


@pytest.mark.parametrize(("share", "block"), [(1, 1), (1, 256), (0.6, 16)])
def test_a_rerun_on_a_warm_cache_is_not_comparable(share, block):
    cold = replay(0, 10)
    warm = replay(0, 11, cached=whole_prompts(share, block))
    for found in (sb.compare.compare_runs(cold, warm), sb.compare.compare_runs(warm, cold)):
        assert not found.comparable
        assert "warm_cache" in found.findings


def test_a_hit_rate_on_other_prompts_is_the_workloads():
    found = sb.compare.compare_runs(replay(0, 10, cached=prefixes(1)), replay(1, 11, cached=prefixes(0.4)))
    assert ("workload", "cached_share") in [each[:2] for each in found.split.differences]


def test_only_an_anomaly_that_one_side_always_has_and_the_other_never_is_shown():
    def run(*kinds):
        anomalies = pd.DataFrame({"kind": kinds, "label": kinds, "share_of_ttft": 0.1, "share_of_tpot": 0.7})
        return SimpleNamespace(budget=SimpleNamespace(anomalies=anomalies))

    sides = Sides([run("stalls"), run()], [run("stalls", "batch_size", "time"), run("batch_size", "stalls")])
    assert one_sided_anomalies(sides)[["side", "label"]].to_numpy().tolist() == [["candidate", "batch_size"]]


def test_an_anomaly_names_a_change_that_no_cost_explains(monkeypatch):
    row = {"side": "candidate", "kind": "time", "label": "TPOT drifts up", "share_of_ttft": 0, "share_of_tpot": 0.6}
    monkeypatch.setattr("servebench_lib.compare.split.one_sided_anomalies", lambda sides: pd.DataFrame([row]))
    monkeypatch.setattr("servebench_lib.compare.split.compare_costs", lambda sides: ({}, []))
    found = sb.compare.compare_runs(replay(0, 10), replay(0, 11, slower_from=0.3))
    assert row["label"] in found.headline
    assert found.tables["Anomalies that only one side has"]["anomaly"].tolist() == [row["label"]]
