"""No sentence or title holds a meaningless figure, however degenerate the table."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from builders import record, seeds, table

import servebench_lib as sb
from servebench_lib.core.table import STAMPS
from servebench_lib.present.figures import chart_of

MEANINGLESS = re.compile(
    r"\b(nan|inf|None)\b|\d{4,}%|-\d+% of|unknown to|to unknown|unknown \(|(is|of|at) unknown (of|a |per)"
)


def degenerate(rng):
    n = int(rng.choice([1, 2, 5, 30, 60]))

    def column(usual, *constants):
        kind = rng.integers(len(constants) + 2)
        return np.full(n, constants[kind]) if kind < len(constants) else usual

    length = column(rng.integers(20_000, 90_000, n), 0, 30_000, np.nan) + (rng.random() < 0.2) * rng.integers(0, 3, n)
    spans = [column(np.arange(n) * 2.5, 1.5), *(column(rng.lognormal(-1, 1, n), 0, 0.5) for _ in range(4))]
    rows = pd.DataFrame(dict(zip(STAMPS, np.cumsum(spans, axis=0) + 1, strict=True)))
    for name in STAMPS:
        rows[name] = rows[name].mask(rng.random(n) < rng.choice([0, 0, 0, 0, 0, 0.5, 1]))
    return table(
        rows.assign(
            route_class=rng.choice(["HEAVY_OFFLOAD", "WARM"], n, p=[p := rng.choice([1, 1, 0.5, 0]), 1 - p]),
            input_length=length,
            cache_hit=length * rng.choice([0, 0.5, 1]),
            output_length=column(rng.integers(2, 99, n), 0, 1, np.nan),
            decode_worker=column(rng.integers(0, 3, n), 0, np.nan),
        )
    )


@pytest.mark.parametrize("seed", seeds(12, 60))
def test_findings_and_titles(seed):
    rng = np.random.default_rng(seed)
    requests, other = degenerate(rng), degenerate(rng)
    budget, analysis = sb.explain(requests), sb.kv.analyse(requests, model="deepseek-v3", link_gbps=100)
    comparison, loads = sb.compare.compare_runs(other, requests), sb.balance.loads_from_requests(requests)
    what_if = sb.kv.what_if(analysis.diagnosis, link_speed=2)
    findings = [
        budget.findings,
        analysis.findings,
        what_if.findings,
        comparison.findings,
        sb.overview.findings(requests),
    ]
    findings += [sb.load.findings(requests, slo_s=1), sb.load.sweep_findings(sb.load.slo_table([requests], slo_s=1))]
    levers, plan = sb.capacity.what_if(budget), sb.capacity.plan(budget, traffic=2, progress=False)
    findings += [levers.findings, plan.findings, sb.summarise(budget, levers).findings]
    findings += [sb.explain_request(budget).findings] if budget.largest else []
    findings += [loads.findings] if loads else []
    sentences = [line for found in findings for line in found.page(details=True).text().splitlines()]
    plots = [(sb.kv.plot_fit, analysis), (sb.kv.plot_bins, analysis), (sb.kv.plot_tail, analysis)]
    plots += [
        (sb.kv.plot_evidence, analysis.diagnosis),
        (sb.pipeline.plot_budget, budget),
        (sb.pipeline.plot_over_time, budget),
        (sb.pipeline.plot_engine, budget),
        (sb.pipeline.plot_time_per_token, budget),
    ]
    plots += [(sb.overview.plot_phases, requests), (sb.compare.plot_distributions, comparison)]
    plots += [(sb.capacity.plot_levers, levers), (sb.capacity.plot_plan, plan), (sb.compare.plot_parts, comparison)]
    for plot, result in plots if seed % 4 == 0 else ():
        sentences.append(chart_of(plot(result)).title)
        plt.close()
    assert [text for text in sentences if MEANINGLESS.search(text)] == []


def test_lengths_with_nothing_in_common_have_no_like_mix():
    rows = [record(i, 0.5 + i % 7, input_length=20_000 + 5000 * (i % 7)) for i in range(200)]
    changes = sb.compare.compare_runs(table(rows), table([row | {"input_length": 0} for row in rows])).changes
    assert changes["like_ratio"].isna().all()


def test_calls_that_people_try(capsys):
    requests = sb.load_requests(sb.sample())
    analysis = sb.kv.analyse(requests)
    sb.show(analysis.diagnosis, analysis, analysis.details, analysis.bins)
    assert capsys.readouterr().out.count(analysis.headline[:40]) == 2
    assert len(sb.used(sb.narrow(requests, workers="d0"))) == (requests["decode_worker"] == "d0").sum()
    assert chart_of(sb.compare.plot_distributions(sb.compare.compare_runs(requests, requests), metric="tpot")).name
    with pytest.warns(sb.DataWarning, match="removed after loading"):
        assert "rows_removed" in sb.kv.diagnose(requests[::2]).findings
    merged = requests.merge(pd.DataFrame({"decode_worker": ["d0"], "rack": [1]}), how="left")
    for joined in (merged, pd.concat([requests, sb.kv.synthetic_dump("size")], ignore_index=True)):
        assert "(synthetic)" in sb.accounting(joined).headline


def test_two_wire_sweeps_can_be_plotted_together():
    sweeps = [sb.wire.time_codecs([tokens], repeats=1, seed=tokens, progress=False) for tokens in (20, 40)]
    for plot in (sb.wire.plot_cost_curve, sb.wire.plot_codecs, sb.wire.plot_trajectory):
        assert len(chart_of(plot(pd.concat(sweeps))).data)
