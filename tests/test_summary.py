"""The first screen, one request, and the trace."""

import json
import re
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from plain_engine import Server, serve, traffic
from system import System, read, simulate, troubled

import servebench_lib as sb
from servebench_lib.core.words import seconds
from servebench_lib.pipeline import trace
from servebench_lib.pipeline.causes import PARTS


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.long
def test_the_summary_leads_with_the_true_largest_part(seed):
    dump, truth = simulate(troubled(seed))
    summary = sb.summarise(sb.explain(read(dump)))
    resources = truth.rename(columns={"prefill_wait": "prefill", "link_wait": "link", "copy": "link"}).sum()
    largest = resources.groupby(level=0).sum().idxmax()
    words_for = {"link": "KV (link|transfer)", "prefill": "prefill"}.get(largest) or PARTS[largest].name
    assert re.search(words_for, summary.headline.split(". ")[0])
    assert "synthetic" in summary.findings.context


def test_explain_opens_with_the_headline_and_shows_a_warning(cli, write):
    _, headline, *_, caveats = cli("explain", write(sb.sample().read_bytes()[:-5000]))[1].split("\n\n")
    assert "the KV link" in headline and "Try a link 2× as fast" in headline
    assert "cut off" in caveats


def simulated(summary):
    return next(iter(summary.tables.values())).set_index("change")


def test_the_run_and_its_unchanged_simulation_come_first():
    budget = sb.explain(sb.load_requests(sb.sample()))
    levers = sb.capacity.what_if(budget)
    assert simulated(sb.summarise(budget, levers))["TTFT p50"][:2].to_dict() == {
        "measured": seconds(budget.requests["total_s"].median()),
        "simulated, no change": seconds(levers.to_dict()["replay"]["replay_p50_s"]),
    }


@pytest.mark.long
def test_the_median_of_a_long_runs_stretches_is_not_given_as_the_runs():
    requests = read(serve(Server(), traffic(12_000, per_s=8, output=30)))
    budget = sb.explain(requests)
    summary = sb.summarise(budget, sb.capacity.what_if(budget, traffic=1.2))
    assert simulated(summary)["TTFT p50"]["measured"] == seconds(requests["ttft_s"].median())
    assert "sampled" in summary.findings


def test_a_run_with_only_transfers_gets_levers_for_kv_time(cli, write):
    dump, faster = (sb.kv.synthetic_dump("serial_link", transfers=200, link_speed=speed) for speed in (1, 2))
    path = write(dump.query("offloaded")[["input_length", "t_prefill_done", "t_first_token"]].to_json(orient="records"))
    out = cli("explain", path, "--json")[1]
    best = out["kv_levers"][0]
    assert best["lever"] == "link_speed=2" and best["kv_p50_s"] == pytest.approx(faster["kv_s"].median(), rel=0.1)
    assert out["levers"] == [] and out["what_if"] is None and "TTFT" not in " ".join(out["findings"])
    assert "KV time p50" in cli("explain", path)[1]
    assert "no TTFT" in cli("plan", path, "--slo-ttft", 1)[1]


def test_a_copy_that_is_lost_in_unexplained_time_gets_no_prediction(shared):
    levers = sb.capacity.what_if(sb.explain(sb.load_requests(shared / "data/measured/nixl_gpu.csv")), link_speed=2)
    assert "unexplained" in levers.predictions[0].declined


def test_the_slide_is_sixteen_by_nine_and_holds_all_its_text(tmp_path):
    ax = sb.summary.plot_slide(sb.summarise(sb.explain(sb.load_requests(sb.sample()))))
    assert Image.open(sb.save_figure(ax, tmp_path)[0]).size == (1920, 1080)
    slide = ax.get_figure(root=True)
    boxes = [text.get_window_extent() for part in slide.subfigs for text in part.texts]
    assert len(boxes) > 10 and all(slide.bbox.contains(*box.min) and slide.bbox.contains(*box.max) for box in boxes)
    assert not any(a.overlaps(b) for i, a in enumerate(boxes) for b in boxes[:i])


def test_a_request_waited_for_those_ahead_of_it_on_its_own_worker():
    arrived = np.r_[np.arange(40) * 10.0, 500, 500.1, 500.2, 500.3]
    first = np.r_[arrived[:40] + 1, 501, 501.1, 502, 503]  # the second of the burst has a worker to itself
    rows = {"request_id": [*range(40), *"abcd"], "prefill_worker": [*["p0", "p1"] * 20, "p0", "p1", "p0", "p0"]}
    stamps = {"t_proxy_recv": arrived, "t_prefill_sent": arrived, "t_prefill_start": first - 1, "t_prefill_done": first}
    dump = pd.DataFrame(
        rows | stamps | {"t_first_token": first + 0.1, "input_length": 1000, "route_class": "HEAVY_OFFLOAD"}
    )
    budget = sb.explain(read(dump.astype({"request_id": str})))
    request = sb.explain_request(budget)
    assert (request.request_id, request.rank, sorted(request.waited_for["request_id"])) == ("d", 1, ["a", "c"])
    assert (
        request.parts["seconds"]["prefill_wait"] == pytest.approx(1.7)
        and sb.explain_request(budget, 3).waited_for.empty
    )
    with pytest.raises(sb.InputError, match="no such request"):
        sb.explain_request(budget, "e")


def test_the_trace_has_a_track_a_worker_adds_up_and_is_bounded(tmp_path, monkeypatch):
    requests = read(simulate(System(transfers=100, link="shared", copy_s_per_1k=0.05))[0])
    budget = sb.explain(requests)
    events = json.loads(sb.pipeline.save_trace(budget, tmp_path / "a.json").read_text())["traceEvents"]
    workers = [event["args"]["name"].split()[-1] for event in events if event["name"] == "process_name"]
    assert workers == ["p0", "p1", "p2", "d0", "d1", "d2"]
    threads, spent_s = defaultdict(list), defaultdict(float)
    for event in (event for event in events if event["ph"] == "X"):
        threads[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
        spent_s[event["args"]["request_id"]] += event["dur"] / 1e6
    assert all(a[1] <= b[0] for slices in threads.values() for a, b in pairwise(sorted(slices)))
    assert [spent_s[f"#{row + 1}"] for row in range(len(requests))] == pytest.approx(
        requests["e2e_s"].tolist(), abs=1e-4
    )
    monkeypatch.setattr(trace, "MOST_REQUESTS", 20)
    bounded = json.loads(sb.pipeline.save_trace(budget, tmp_path / "b.json").read_text())
    assert len({event["args"].get("request_id") for event in bounded["traceEvents"]} - {None}) == 20
