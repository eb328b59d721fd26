import numpy as np
import pytest
from builders import record, records_of, shared_ends, table
from system import read, simulate, with_cause

import servebench_lib as sb
from servebench_lib.kv.synthetic import KNOWN_CAUSES


def with_kv(make_ends, n=400, **options):
    """A dump without contention, whose transfers are given new ends."""
    dump = sb.kv.synthetic_dump("size", transfers=n, seed=2, **options)
    rows = dump[dump["offloaded"]].sort_values("t_prefill_done")
    end = make_ends(rows, rows["t_prefill_done"].to_numpy(), rows["kv_s"].to_numpy())
    return table(records_of(rows.assign(t_first_token=end, t_done=end + rows["decode_s"])))


def test_a_long_step_is_named_though_the_first_one_lies_inside_the_fixed_cost():
    assert sb.kv.diagnose(sb.kv.synthetic_dump("decode_step", seed=5)).cause == "decode_step"
    assert sb.kv.diagnose(read(simulate(with_cause("decode_step", 1))[0])).cause == "decode_step"


def test_the_diagnosis_is_a_view_of_the_budget(monkeypatch):
    budget = sb.explain(sb.kv.synthetic_dump("serial_link", transfers=100))
    monkeypatch.setattr("servebench_lib.pipeline.fitted.fit_interval", pytest.fail)
    shares, kv_s = sb.kv.analyse(budget).diagnosis.shares, budget.pipeline.requests["kv_s"].mean()
    assert shares["serial_link"].value * kv_s == pytest.approx(budget.parts["mean_s"]["link_wait"])
    assert sum(share.value for share in shares.values()) == pytest.approx(1)


@pytest.mark.parametrize("cause", [cause for cause in KNOWN_CAUSES if cause != "decode_step"])
def test_each_cause_is_named_with_its_costs(cause):
    diagnosis = sb.kv.diagnose(sb.kv.synthetic_dump(cause, seed=5))
    assert diagnosis.cause == cause and set(diagnosis.scores["model"]) == set(KNOWN_CAUSES) - {"unexplained"}
    assert diagnosis.worker == ("d1" if cause == "slow_worker" else None)
    assert diagnosis.block == (8192 if cause == "blocks" else None)
    assert diagnosis.capacity == (pytest.approx(140_000, rel=0.02) if cause == "decode_memory" else None)
    if cause in ("unexplained", "recompute"):
        assert np.isnan(diagnosis.slope.value) and "per 1k" not in str(diagnosis)
    elif cause != "polling":  # whose own spread hides the costs
        assert diagnosis.slope.value == pytest.approx(0.021, rel=0.04)
        assert diagnosis.setup_s.value == pytest.approx(0.08, abs=0.035)


@pytest.mark.long
def test_small_dumps_rarely_get_a_wrong_cause():
    runs = [(cause, read(simulate(with_cause(cause, seed, 40))[0])) for cause in KNOWN_CAUSES for seed in range(8)]
    named = [(cause, sb.kv.diagnose(run).cause) for cause, run in runs]
    assert sum(got not in (truth, "unexplained", "too_few") for truth, got in named) <= 12
    assert sum(got == truth for truth, got in named) >= 64
    assert sb.kv.diagnose(sb.kv.synthetic_dump("size", transfers=3)).cause == "too_few"


def test_the_figure_of_causes_draws_each_interval():
    diagnosis = sb.kv.diagnose(sb.kv.synthetic_dump("shared_link", transfers=100))
    [lines] = sb.kv.plot_causes(diagnosis).collections
    assert lines.get_segments()[0][:, 0] / 100 == pytest.approx(diagnosis.shares["shared_link"][1:])


def test_a_link_for_each_worker():
    dump = with_kv(
        lambda rows, start, kv: shared_ends(start, kv, rows["decode_worker"].factorize()[0]), utilisation=2.5
    )
    [link] = [stage for stage in sb.kv.diagnose(dump).to_dict()["stages"] if stage["cause"] == "shared_link"]
    assert link["per"] == "decode worker"


def test_steps_and_a_slow_worker_are_found_under_contention():
    def ends(rows, start, kv):
        padding = np.ceil(rows["input_length"] / 12_345) * 12_345 / rows["input_length"]
        need = kv * padding * np.where(rows["decode_worker"] == "d2", 2, 1)
        return shared_ends(start, need.to_numpy(), np.zeros(len(kv)))

    diagnosis = sb.kv.diagnose(with_kv(ends, utilisation=0.5))
    assert (diagnosis.cause, diagnosis.worker) == ("shared_link", "d2")
    assert diagnosis.block == pytest.approx(12_345, rel=0.01)


def test_cached_prefixes_that_do_not_travel():
    analysis = sb.kv.analyse(
        with_kv(lambda rows, start, kv: start + kv * (1 - rows["cache_hit"] / rows["input_length"]))
    )
    assert analysis.diagnosis.cause == "size" and analysis.diagnosis.travels is False


@pytest.mark.parametrize(("share", "cause"), [(0.01, "size"), (0.25, "unexplained")])
def test_a_few_outliers_are_forgiven_but_a_second_mode_is_not(share, cause):
    rng = np.random.default_rng(0)
    analysis = sb.kv.analyse(
        with_kv(lambda _, start, kv: start + kv + (rng.random(400) < share) * rng.uniform(18, 31, 400))
    )
    assert analysis.diagnosis.cause == cause
    assert ("two_modes" in analysis.findings) == (cause == "unexplained")
    assert analysis.diagnosis.doubt == ("many_outliers" if cause == "unexplained" else None)


def test_size_is_not_named_when_it_cannot_be_seen_to_matter():
    kv = np.random.default_rng(0).normal(1, 0.03, 200)
    one_size = sb.kv.diagnose(table([record(i, kv[i], input_length=30_000) for i in range(200)]))
    assert (one_size.cause, one_size.doubt) == ("too_few", "one_size")
    flat = sb.kv.diagnose(table([record(i, kv[i], input_length=20_000 + 400 * i) for i in range(200)]))
    assert (flat.cause, flat.doubt) == ("unexplained", "not_size") and "fixed_cost" in flat.findings


def test_narrowing_and_unfinished_requests_keep_the_overlap():
    dump = sb.kv.synthetic_dump("shared_link", seed=1)
    unfinished = table(records_of(dump.assign(t_done=dump["t_done"].where(dump["decode_worker"] == "d0"))))
    for requests in (sb.narrow(dump, workers=["d0"]), unfinished):
        diagnosis = sb.kv.diagnose(requests)
        assert diagnosis.cause == "shared_link" and diagnosis.n < 130
        assert diagnosis.slope.value == pytest.approx(0.021, rel=0.04)
    assert "rows_removed" in sb.kv.analyse(dump[dump["decode_worker"] == "d0"]).findings
    assert "unfinished" in sb.kv.analyse(unfinished).findings


@pytest.mark.parametrize("cause", ["serial_link", "decode_memory"])
def test_a_large_dump_is_searched_in_stretches(cause):
    diagnosis = sb.kv.diagnose(sb.kv.synthetic_dump(cause, transfers=30_000))
    assert (diagnosis.cause, diagnosis.n) == (cause, 30_000)
    assert diagnosis.slope.value == pytest.approx(0.021, rel=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_a_hundred_independent_transfers_a_second_are_no_shared_link(seed):
    diagnosis = sb.kv.diagnose(sb.kv.synthetic_dump("size", transfers=2000, utilisation=100, noise=0.12, seed=seed))
    assert diagnosis.cause == "size" and diagnosis.slope.value == pytest.approx(0.021, rel=0.04)


def test_independent_transfers_in_waves_do_not_take_turns():
    lengths = np.random.default_rng(0).integers(20_000, 120_000, 400)
    rows = [record(i // 20, 0.1 + n * 2e-5, input_length=n, request_id=i) for i, n in enumerate(lengths)]
    assert sb.kv.diagnose(table(rows)).cause == "size"


@pytest.mark.parametrize("workers", [2, 128, 1000])
def test_a_slow_worker_is_found_in_a_fleet_of_any_size(workers):
    diagnosis = sb.kv.diagnose(sb.kv.synthetic_dump("slow_worker", transfers=20 * workers + 200, workers=workers))
    assert (diagnosis.cause, diagnosis.worker) == ("slow_worker", "d1")


def test_a_fixed_cost_is_called_one_and_a_faster_link_gains_little():
    rng = np.random.default_rng(1)
    lengths = rng.integers(2000, 8000, 300)
    rows = [record(i, rng.uniform(0.11, 0.226) + n * 5.8e-6, input_length=n) for i, n in enumerate(lengths)]
    diagnosis = sb.kv.diagnose(table(rows))
    assert diagnosis.fixed_share == pytest.approx(168 / 197, abs=0.06) and "fixed_cost" in diagnosis.findings
    medians = sb.kv.what_if(diagnosis, link_speed=2).table["kv_p50_s"]
    assert medians[2] / medians[1] == pytest.approx(1 - 14.5 / 197, abs=0.03)


def test_a_cache_field_that_is_always_full_is_not_believed():
    requests = table([record(i, 0.2 + 0.01 * i, input_length=20_000 + 1000 * i) for i in range(60)])
    requests = table(records_of(requests.assign(cache_hit=requests["input_length"])))
    assert "looks wrong" in str(sb.accounting(requests))
    assert sb.kv.what_if(sb.kv.diagnose(requests), skip_cached=True).prediction() is None


def test_setup_that_goes_on_while_memory_is_awaited():
    dump = sb.kv.synthetic_dump("decode_memory", setup_s=0, noise=0.03, utilisation=0.9)
    diagnosis = sb.kv.diagnose(
        table(
            records_of(dump.assign(t_prefill_sent=None, t_proxy_recv=None, t_prefill_done=dump["t_prefill_done"] - 0.3))
        )
    )
    assert (diagnosis.setup_s.value, diagnosis.slope.value) == pytest.approx((0.3, 0.021), rel=0.1)
