"""A benchmark's result as its client saw it: slots, the server's own times, and chunks."""

import numpy as np
import pytest
from builders import bench_result

import servebench_lib as sb


def test_at_rate_inf_the_wait_for_a_client_slot_is_no_latency(write):
    result = bench_result(request_rate="inf", max_concurrency=1)
    requests = sb.load_requests(write(result | {"queue_times": result["start_times"]}))
    assert requests["ttft_s"].tolist() == pytest.approx(result["ttfts"])


def test_the_servers_own_times_split_ttft(write):
    result = bench_result()
    own_s = np.array(result["ttfts"])
    timed = result | {"server_ttfts": list(0.2 * own_s), "server_queue_times": list(0.1 * own_s)}
    parts = sb.explain(sb.load_requests(write(timed))).parts
    assert parts["share"][["queue", "prefill_wait", "prefill"]].tolist() == pytest.approx([0.7, 0.1, 0.2], abs=0.01)
    assert parts["basis"]["prefill"] == "measured"


@pytest.mark.parametrize(("first", "others"), [(1, 1), (20, 1), (8, 8), (1, 8)])
def test_a_chunk_is_not_a_token(write, first, others):
    budget = sb.explain(sb.load_requests(write(bench_result(first_chunk=first, chunk=others))))
    assert budget.tpot["p50_s"] == pytest.approx(0.025, rel=0.01)
    assert budget.parts["mean_s"]["prefill"] == pytest.approx(np.mean(bench_result()["ttfts"]), rel=0.02)


def test_a_reply_in_one_chunk_shows_no_first_token(write):
    requests = sb.load_requests(write(bench_result(first_chunk=1000)))
    assert requests["ttft_s"].isna().all() and requests["e2e_s"].notna().all() and set(requests["outcome"]) == {"ok"}


def test_lengths_that_are_only_the_cap(write):
    result = bench_result(backend="vllm")
    capped = result | {"output_lens": [500] * 120, "total_output_tokens_retokenized": sum(result["output_lens"])}
    assert sb.load_requests(write(capped))["output_length"].tolist() == result["output_lens"]
