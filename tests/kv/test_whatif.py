from dataclasses import replace

import pytest

import servebench_lib as sb


@pytest.mark.parametrize("cause", ["size", "shared_link", "serial_link", "blocks", "slow_worker", "decode_memory"])
def test_a_faster_link_is_predicted(cause):
    before, after = (sb.kv.synthetic_dump(cause, seed=3, link_speed=k) for k in (1, 2))
    predicted, truth = sb.kv.what_if(sb.kv.diagnose(before), link_speed=2).prediction(), after[after["offloaded"]]
    assert predicted["kv_p50_s"] == pytest.approx(truth["kv_s"].median(), rel=0.1)
    assert predicted["ttft_p50_s"] == pytest.approx(truth["ttft_s"].median(), rel=0.1)


def test_under_memory_pressure_capacity_is_the_lever():
    dumps = [sb.kv.synthetic_dump("decode_memory", utilisation=0.9, capacity_tokens=c) for c in (140_000, 280_000)]
    tails = sb.kv.what_if(sb.kv.diagnose(dumps[0]), link_speed=2, decode_memory=2, separately=True).table["kv_p99_s"]
    assert tails[3] == pytest.approx(dumps[1]["kv_s"].quantile(0.99), rel=0.15) and tails[2] > 2 * tails[3]


def test_saturation_is_where_the_work_fills_the_link():
    dump = sb.kv.synthetic_dump("serial_link")
    busy = dump.loc[dump["offloaded"], "input_length"].sum() * 21e-6 / dump["t_prefill_done"].max()
    result = sb.kv.what_if(sb.kv.diagnose(dump), traffic=2)
    assert result.prediction()["saturates_at"] == pytest.approx(1 / busy, rel=0.05)
    assert "past saturation" in str(result.findings)


@pytest.mark.parametrize(
    ("cause", "change"), [("unexplained", "link_speed"), ("worker_stall", "link_speed"), ("size", "traffic")]
)
def test_it_declines_what_the_data_cannot_support(cause, change):
    result = sb.kv.what_if(sb.kv.diagnose(sb.kv.synthetic_dump(cause)), **{change: 2})
    assert result.prediction() is None and "No prediction" in str(result.findings)


def test_it_declines_when_the_replay_misses():
    diagnosis = sb.kv.diagnose(sb.kv.synthetic_dump("shared_link"))
    wrong = replace(diagnosis, _model=replace(diagnosis._model, cause="size"))
    assert "does not match" in sb.kv.what_if(wrong, link_speed=2).findings["what_if"]
