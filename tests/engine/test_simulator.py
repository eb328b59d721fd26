"""The simulator against a plain step loop on SimPy, and against cases worked by hand."""

from dataclasses import replace

import numpy as np
import pytest
from builders import seeds, shared_ends
from plain_engine import Server, serve, traffic

from servebench_lib.engine.simulation import simulate
from servebench_lib.engine.system import Engine, Link, Pool, StepCost, System, Workload
from servebench_lib.pipeline import queues


@pytest.mark.parametrize("seed", seeds(24, 200))
def test_every_timestamp_is_the_plain_loops(seed):
    rng = np.random.default_rng(seed)
    limits = {
        "max_num_seqs": rng.choice([3, 12, 256]),
        "max_num_batched_tokens": rng.choice([40, 300, 8192]),
        "kv_cache_tokens": rng.choice([1500, 3000, np.inf]),
        "prefill_first": rng.random() < 0.3,
    }
    requests = traffic(60, rng.choice([1, 10, 100]), seed, prompt=120, output=40)
    limits["output_reserve"] = rng.choice([3, 20, 4096]) * limits["prefill_first"]
    server = Server(**limits)
    cost = StepCost(server.step_s, server.per_sequence_s, server.per_context_token_s, server.per_prefill_token_s)
    engine = Engine(cost, **limits)
    stamps = simulate(System(Pool(engine)), Workload.of(*(requests[name].to_numpy() for name in requests)))
    truth = serve(server, requests)
    assert stamps.first == pytest.approx(truth["t_first_token"]) and stamps.done == pytest.approx(truth["t_done"])


def test_a_preempted_request_is_computed_again():
    """At 6 s they hold 11 tokens, and the next step needs 13. The second then waits, and computes 5 tokens."""
    engine = Engine(StepCost(step_s=1, per_prefill_token_s=0.5), kv_cache_tokens=12)
    stamps = simulate(System(Pool(engine)), Workload.of([0, 0.1], 4, [5, 3]))
    assert (stamps.first.tolist(), stamps.done.tolist(), stamps.preemptions) == ([3, 6], [9, 13.5], 1)


def test_a_cached_prefix_is_not_computed_and_is_held_once():
    engine = Engine(StepCost(step_s=1, per_prefill_token_s=1), kv_cache_tokens=25)
    blocks = np.fromiter([(1, 2), (1, 2), (3, 4), (1, 2)], object)
    workload = Workload.of([0, 12.5, 100, 200], [10, 10, 22, 10], [5, 2, 1, 1], blocks=blocks, block_tokens=4)
    stamps = simulate(System(Pool(engine)), workload)
    assert (stamps.first - stamps.arrived).tolist() == [11, 3.5, 23, 3]
    evicting = workload.take(np.array([0, 2, 3]))
    assert simulate(System(Pool(replace(engine, kv_cache_tokens=9))), evicting).first[-1] == 211


def test_an_arrival_misses_the_step_that_is_already_fixed():
    engines = [Engine(StepCost(step_s=1), async_scheduling=ahead) for ahead in (False, True)]
    assert [simulate(System(Pool(each)), Workload.of([0, 2.5], 1, [9, 1])).first[1] for each in engines] == [4, 5]


def transferred(link, start, tokens, worker=0, capacity=np.inf, decode_s=4):
    decode = Pool(Engine(StepCost(1e-6), kv_cache_tokens=capacity, memory="prompt"), 3)
    steps = np.rint(np.multiply(decode_s, 1e6)).astype(int)
    workload = Workload.of(start, tokens, 2, offloaded=True, decode_worker=worker, steps=steps)
    return simulate(System(decode, link=Link(per_token_s=1, waits_for_step=False, **link)), workload).first


@pytest.mark.parametrize(
    ("link", "capacity", "expected"),
    [
        ({}, np.inf, [2, 4]),
        ({"sharing": "processor sharing"}, np.inf, [3, 5]),
        ({"sharing": "fcfs"}, np.inf, [2, 5]),
        ({"sharing": "fcfs", "setup_s": 0.5}, np.inf, [2.5, 5.5]),
        ({"block_tokens": 4}, np.inf, [4, 5]),
        ({"slow": {(None, 0): 2}}, np.inf, [4, 7]),
        ({}, 4, [2, 9]),
        ({"reserves_first": False}, 4, [2, 6]),
        ({}, 5, [2, 4]),
    ],
)
def test_two_transfers(link, capacity, expected):
    assert transferred(link, [0, 1], [2, 3], capacity=capacity) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("limits", "count", "expected"),
    [
        ({"max_num_seqs": 1}, 1, [3, 6, 9]),
        ({"max_num_seqs": 1}, 2, [3, 4, 6]),
        ({"max_num_batched_tokens": 4}, 1, [3, 8, 8]),
        ({"max_num_batched_tokens": 3}, 1, [3, 6, 9]),
    ],
)
def test_three_prompts_on_prefill_workers(limits, count, expected):
    engine = Engine(StepCost(1, per_prefill_token_s=1), chunked_prefill=False, **limits)
    system = System(Pool(Engine()), Pool(engine, count, load="seconds"))
    assert simulate(system, Workload.of([0, 1, 2], 2, 1, offloaded=True)).prefill_done.tolist() == expected


@pytest.mark.parametrize("seed", range(10))
def test_reading_a_queue_back_inverts_simulating_it(seed):
    rng = np.random.default_rng(seed)
    start, held_s = np.sort(rng.uniform(0, 150, 80)), rng.uniform(0.1, 9, 80).round(3)
    worker, need = rng.integers(0, 3, 80), rng.integers(1, 10, 80).astype(float)
    end = transferred({"sharing": "processor sharing", "per": "decode worker"}, start, need, worker)
    assert end == pytest.approx(shared_ends(start, need, worker))
    assert queues.fair_share(start, end, worker)[0] == pytest.approx(need)
    end = transferred({"sharing": "fcfs"}, start, need)
    assert end - np.maximum(start, queues.turn_starts(start, end, 0 * worker)) == pytest.approx(need)
    end = transferred({}, start, need, worker, 15, held_s)
    room = queues.room_times(start, end + held_s, worker, need, 15)
    assert end - np.maximum(start, room) == pytest.approx(need, abs=1e-4)


@pytest.mark.parametrize(("all_experts_batch", "step_s"), [(np.inf, 4), (9, 3)])
def test_a_concave_cost_levels_off(all_experts_batch, step_s):
    engine = Engine(StepCost(per_root_sequence_s=1), all_experts_batch=all_experts_batch)
    stamps = simulate(System(Pool(engine)), Workload.of(np.zeros(16), prompt=1, output=11))
    assert (stamps.done - stamps.first).max() == pytest.approx(10 * step_s, rel=0.01)
