"""The cost per 1k tokens, and the agreement of the text with the figures, on sweeps with known times."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from builders import record, table

import servebench_lib as sb
from servebench_lib.core.words import seconds
from servebench_lib.wire.results import bill_findings


def sweep_of(times_s):
    """Return a sweep from the encode times of each codec and length."""
    constant = {"decode_s": 0.0, "bytes": 1e6, "peak_bytes": 0, "fails_on": ""}
    return pd.DataFrame(
        {"name": name, "tokens": tokens, "run": run, "encode_s": time_s} | constant
        for (name, tokens), runs in times_s.items()
        for run, time_s in enumerate(runs)
    )


def title_of(ax):
    return " ".join(ax.get_title().split())


def test_the_extra_runs_of_short_lengths_do_not_pull_the_rate(monkeypatch):
    """A token costs 10 ms at 20 tokens and 40 ms at 400, where one run uses up the time for a length."""
    clock = SimpleNamespace(now=0.0)
    frame = sb.wire.default_codecs("mixtral-8x7b")[-1]

    def encode(sample):
        clock.now += {2: 0, 20: 0.2, 400: 16}[len(sample.tokens)]
        return frame.encode(sample)

    monkeypatch.setattr("servebench_lib.wire.trips.time", SimpleNamespace(perf_counter=lambda: clock.now))
    codec = replace(frame, name="stdlib-json", encode=encode)
    sweep = sb.wire.time_codecs([20, 400], "mixtral-8x7b", codecs=[codec], progress=False)
    assert sweep.groupby("tokens").size().to_dict() == {20: 3, 400: 1}

    per_token_s = (20 * 0.2 + 400 * 16) / (20**2 + 400**2)
    assert sb.wire.rates(sweep)["ms_per_1k"].item() == pytest.approx(per_token_s * 1e6)
    today = sb.wire.rollout_bill(sweep, tokens=400, turns=1).iloc[0]
    assert today[["cpu_min_s", "cpu_s", "cpu_max_s"]].tolist() == pytest.approx([per_token_s * 400] * 3)


def test_one_length_gets_students_interval():
    rate = sb.wire.rates(sweep_of({("frame", 2000): [2, 4, 6]})).iloc[0]
    assert rate["ms_per_1k_high"] == pytest.approx(2000 + 4302.65 / 3**0.5)
    assert np.isnan(sb.wire.rates(sweep_of({("frame", 2000): [2]}))["ms_per_1k_high"].item())


@pytest.mark.long
def test_the_interval_covers_the_true_rate_with_uneven_runs():
    rng = np.random.default_rng(0)
    runs = {1000: 3, 16_000: 3, 58_000: 3, 128_000: 1}
    times_s = {
        (f"draw {draw}", tokens): tokens * 2e-5 * rng.normal(1, 0.1, count)
        for draw in range(600)
        for tokens, count in runs.items()
    }
    rates = sb.wire.rates(sweep_of(times_s))
    covered = (rates["ms_per_1k_low"] < 20) & (rates["ms_per_1k_high"] > 20)
    assert covered.mean() == pytest.approx(0.95, abs=0.025)


def test_the_text_and_the_figures_compare_the_same_times():
    """The fastest runs at 58,000 tokens give 25×, the medians 10×, and the longest length 50×."""
    sweep = sweep_of(
        {
            ("stdlib-json", 58_000): [1, 1, 1.1],
            ("frame", 58_000): [0.04, 0.1, 0.1],
            ("stdlib-json", 128_000): [5],
            ("frame", 128_000): [0.1],
        }
    )
    found = sb.wire.findings(sweep)
    bars = sb.wire.plot_codecs(sweep)
    codecs = next(iter(found.tables.values())).set_index("codec")
    assert found.numbers.speed_ups["frame"] == 25
    assert codecs["speed-up"]["frame"] == "25×"
    assert "25×" in found.headline
    assert found.headline == f"{title_of(bars)}."
    assert codecs["fastest round trip"].tolist() == ["1 s", "40 ms"]
    assert [bar.get_width() for bar in bars.patches] == pytest.approx([1000, 40])
    assert "1 s with stdlib-json and 40 ms with frame" in title_of(sb.wire.plot_cost_curve(sweep))


def test_the_bills_figure_ends_at_the_fix_that_its_headline_names():
    sweep = sweep_of({("stdlib-json", 1000): [1], ("frame", 1000): [0.1], ("frame-buffer", 1000): [0.02]})
    headline = bill_findings([sweep], 4000, 4).headline
    title = title_of(sb.wire.plot_trajectory(sweep, tokens=4000, turns=4))
    for cpu_s in (10, 0.08):
        assert seconds(cpu_s) in headline
        assert seconds(cpu_s) in title


@pytest.mark.parametrize(("timed", "extrapolated"), [(1000, True), (4000, False)])
def test_a_dumps_total_worked_by_hand(timed, extrapolated):
    """Ten requests of 2,000 tokens cost 20 s at 1 ms a token."""
    requests = table([record(index, input_length=1990, output_length=10) for index in range(10)])
    found = sb.wire.findings(sweep_of({("frame", timed): [timed / 1000]}), requests=requests)
    assert found.numbers.dump["cpu_s"].item() == pytest.approx(20)
    assert found.numbers.records["used"] == 10
    assert ("extrapolated" in found) == extrapolated
