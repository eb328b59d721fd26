"""Reference files that lie beside the checkout, in `../shared`. Without them these tests skip."""

import gzip
import json

import numpy as np
import pytest

import servebench_lib as sb

STEADY = ["llama1b_rate4", "llama7b_rate3.5", "llama8b_rate1", "llama8b_rate4"]


@pytest.mark.parametrize("name", [*STEADY, "burst_rate100"])
def test_distserve(shared, name):
    path = shared / f"data/distserve/{name}.exp.gz"
    requests = sb.load_requests(path)
    records = json.loads(gzip.decompress(path.read_bytes()))
    events = [{e["event_type"]: e["timestamp"] for e in r["lifecycle_events"]} for r in records]
    parts = sb.explain(requests).parts
    for part, begin, end in [
        ("prefill_wait", "issued", "context_begin"),
        ("prefill", "context_begin", "context_end"),
        ("copy", "migration_begin", "migration_end"),
    ]:
        assert parts["mean_s"][part] == pytest.approx(np.mean([e[end] - e[begin] for e in events]), abs=1e-6)
        assert parts["basis"][part] == "measured"
    assert (sb.kv.diagnose(requests).cause == "decode_step") == (name in STEADY)
    assert (requests["outcome"] == "ok").all()


@pytest.mark.parametrize(("name", "part"), [("copy", "copy"), ("prefill", "prefill_wait"), ("memory", "memory_wait")])
def test_dynamo(shared, name, part):
    requests = sb.load_requests(shared / f"data/dynamo/{name}_bound.jsonl.gz")
    assert sb.explain(requests).largest == part
    assert sb.kv.diagnose(requests).capacity == (pytest.approx(16_640, rel=0.1) if name == "memory" else None)


def test_aiperf(shared):
    two, eight = (
        sb.explain(sb.load_requests(shared / f"data/aiperf/glm52_pd_c{n}_profile_export.jsonl.gz")) for n in (2, 8)
    )
    assert 0.05 < two.parts["share"]["prefill_wait"] < 0.3 and eight.largest == "prefill_wait"


def test_the_nixl_burst_is_an_episode(shared):
    budget = sb.explain(sb.load_requests(shared / "data/measured/nixl_gpu.csv"))
    [episode] = budget.episodes.to_dict("records")
    assert budget.parts["share"]["link_wait"] == 0  # a stalled worker reports the ends in order, as a queue would
    assert (episode["start_s"], episode["end_s"], episode["share"]) == pytest.approx((16.3, 17.8, 0.93), abs=0.1)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("data/measured/alone.json", "size"),
        ("data/measured/concurrent.json", "shared_link"),
        ("data/measured/queued.json", "serial_link"),
    ],
)
def test_causes(shared, name, cause):
    assert sb.kv.diagnose(sb.load_requests(shared / name)).cause == cause


def test_known_causes(shared):
    for name, truth in json.loads((shared / "data/known-cause/truth.json").read_text()).items():
        found = sb.kv.diagnose(sb.load_requests(shared / "data/known-cause" / name)).to_dict()
        assert found["cause"] == truth.pop("cause")
        if found["cause"] != "unexplained":
            assert found["setup_s"] == pytest.approx(truth.pop("setup_s"), abs=0.03)
            assert found["worker"] == truth.pop("worker", None)
            assert {key: found[key] for key in truth} == pytest.approx(truth, rel=0.03)


def test_mixed_causes(shared):
    for name, truth in json.loads((shared / "data/mixed-cause/truth.json").read_text()).items():
        shares = sb.explain(sb.load_requests(shared / f"data/mixed-cause/{name}.json.gz")).parts["share"]
        errors = np.array([shares[part] - share for part, share in truth["shares"].items()])
        assert errors.max() < 0.15 if "no_worker_names" in name else np.abs(errors).max() < 0.02
