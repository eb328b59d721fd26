from collections import OrderedDict

import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from system import read

import servebench_lib as sb


def slow_hit_rate(prompts, lengths, blocks):
    cache, hits = OrderedDict(), 0
    for ids, length in zip(prompts, lengths, strict=True):
        leading = next((place for place, block in enumerate(ids) if block not in cache), len(ids))
        hits += min(leading * 4, length)
        for block in reversed(ids):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return hits / sum(lengths)


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=6), min_size=1, max_size=25))
def test_every_capacity_matches_a_plain_lru_cache(prompts):
    lengths = [4 * len(ids) - ids[0] % 4 for ids in prompts]
    trace = read(pd.DataFrame({"t_proxy_recv": range(len(prompts)), "input_length": lengths, "hash_ids": prompts}))
    result = sb.capacity.cache_curve(trace[::-1], capacities=range(0, 44, 3), block_tokens=4)
    expected = [slow_hit_rate(prompts, lengths, capacity // 4) for capacity in range(0, 44, 3)]
    assert result.curve["hit_rate"].tolist() == pytest.approx(expected)
    assert result.ceiling.value == pytest.approx(expected[-1])


def test_it_flattens_at_the_least_capacity_near_the_ceiling_and_gives_gb():
    trace = sb.load_requests(sb.sample("conversations.jsonl"))
    result = sb.capacity.cache_curve(trace, model="deepseek-v3")
    below = sb.capacity.cache_curve(trace, capacities=[result.flat_tokens - 512]).curve["hit_rate"][0]
    assert result.block_tokens == 512 and below < 0.95 * result.ceiling.value <= result.flat_hit_rate
    assert result.flat_gb == pytest.approx(result.flat_tokens * 61 * 576 * 2 / 1e9)


@pytest.mark.parametrize(
    ("hashes", "cause"), [(None, "no block hashes"), ("1 2", "not a list"), ([1, 2, 3, 4, 5], "block size")]
)
def test_a_trace_that_cannot_be_sized_says_why(cli, write, hashes, cause):
    path = write([{"timestamp": 0, "input_length": 1000, "output_length": 5, "hash_ids": hashes}])
    status, _, error = cli("cache", path)
    assert status == 2 and cause in error and str(path) in error


def test_mooncakes_trace(cli, shared):
    trace = shared / "data/traces/mooncake_conversation_trace.jsonl"
    out = cli("cache", trace, "--capacity", "1e6,3e6,1e7,5e7", "--json")[1]
    rates = [*(point["hit_rate"] for point in out["curve"]), out["ceiling"]]
    assert rates == pytest.approx([0.05432, 0.13873, 0.29078, 0.37065, 0.37362], abs=1e-5)


def test_dynamos_hashes_survive_saving(shared, tmp_path):
    trace = sb.load_requests(shared / "data/dynamo/copy_bound.jsonl.gz")
    again = sb.load_table(sb.save_table(trace, tmp_path / "trace.parquet"))
    assert sb.capacity.cache_curve(again).ceiling == sb.capacity.cache_curve(trace).ceiling
    assert sb.capacity.cache_curve(trace).block_tokens == 64
