"""A selection changes which requests are reported on, and nothing about the run."""

from functools import cache

import numpy as np
import pytest
from builders import record, table
from plain_engine import Server, serve, traffic

import servebench_lib as sb
from servebench_lib.present.figures import chart_of


@cache
def run(cause):
    return sb.kv.synthetic_dump(cause, transfers=200)


@pytest.mark.parametrize("cause", ["shared_link", "decode_memory"])
def test_figures_draw_only_the_selection(cause):
    selection = sb.narrow(run(cause), workers=["d1"])
    budget = sb.explain(selection)
    diagnosis = sb.kv.diagnose(budget)
    for ax in (sb.kv.plot_evidence(diagnosis), sb.kv.plot_cost(diagnosis), sb.pipeline.plot_time_per_token(budget)):
        assert set(chart_of(ax).data["decode_worker"]) == {"d1"}


def test_a_time_range_keeps_the_cause_and_has_its_own_shares():
    whole = sb.explain(run("shared_link"))
    edges = np.linspace(0, whole.requests["start_s"].max(), 16)
    shares = set()
    for low, high in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        diagnosis = sb.kv.analyse(whole, where={"t_proxy_recv": f"{low:.1f}..{high:.1f}"}).diagnosis
        assert diagnosis.cause == "shared_link" and diagnosis.n < 40
        shares.add(round(diagnosis.shares["shared_link"].value, 2))
    assert len(shares) > 5


def test_the_headline_gives_the_selections_own_share_of_the_whole_runs_cause():
    diagnosis = sb.kv.diagnose(sb.narrow(run("slow_worker"), workers=["d0"]))
    assert diagnosis.cause == "slow_worker" and diagnosis.shares["slow_worker"].value == 0
    assert " 0% of this selection" in diagnosis.headline and "selection" in diagnosis.findings
    assert "whole run" in chart_of(sb.kv.plot_causes(diagnosis)).title


def test_the_timeline_counts_unselected_requests_in_flight():
    requests = table([record(i, t_done=record(9)["t_done"], tenant="ab"[i % 2]) for i in range(10)])
    assert "Up to 10 requests" in chart_of(sb.overview.plot_timeline(sb.narrow(requests, where={"tenant": "b"}))).title


@pytest.mark.parametrize("selection", [{"where": {"tenant": "a"}}, {"skip_first_s": 30}])
@pytest.mark.long
def test_unselected_requests_count_in_a_plans_rate_and_cost(write, selection):
    dump = serve(Server(), traffic(300, 4))
    path = write(dump.assign(tenant=np.resize(["a", "b"], len(dump))).to_csv(index=False), "run.csv")
    whole, selected = (
        sb.capacity.plan(sb.explain(sb.load_requests(path, **how)), slo_ttft_s=1, gpu_hour_price=2, progress=False)
        for how in ({}, selection)
    )
    assert selected.max_requests_per_s.value == pytest.approx(whole.max_requests_per_s.value, rel=0.1)
    assert selected.cost_at_limit == pytest.approx(whole.cost_at_limit, rel=0.1)
