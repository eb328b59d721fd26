import asyncio
import math
from itertools import count, cycle

import numpy as np
import pytest
from virtual_clock import run

import servebench_lib as sb
from servebench_lib import load
from servebench_lib.load.slo import highest_load

QUIET = {"warmup_s": 0, "progress": False}


def queue_server(service_s):
    turn = asyncio.Lock()

    async def call(_):
        async with turn:
            await asyncio.sleep(service_s())

    return call


async def echo(x):
    await asyncio.sleep(0.1)
    return x


@pytest.mark.parametrize("exponential", [True, False])
def test_a_single_server_queue_agrees_with_theory(exponential):
    rng = np.random.default_rng(1)
    server = queue_server(lambda: rng.exponential(0.01) if exponential else 0.01)
    calls = run(load.measure(server, rate=50, duration_s=400, **QUIET))
    assert calls["e2e_s"].mean() == pytest.approx(0.02 if exponential else 0.015, rel=0.05)  # M/M/1 and M/D/1
    assert load.throughput(calls).value == pytest.approx(50, rel=0.01)
    if exponential:
        p90 = load.percentiles(calls).iloc[1]
        assert p90["low_s"] < 0.02 * math.log(10) < p90["high_s"]
        assert load.goodput(calls, 0.02).value == pytest.approx(50 * (1 - math.exp(-1)), rel=0.03)


def test_a_freeze_shows_in_the_open_loop_only():
    def p99(**how):
        number = count()
        calls = run(load.measure(queue_server(lambda: 1 if next(number) == 300 else 0.002), **how, **QUIET))
        return load.percentiles(calls)["successes_s"].iloc[2]

    assert p99(rate=100) > 0.85 and p99(clients=1) < 0.01


def test_failures_are_rows_and_infinitely_slow():
    kinds = cycle(["ok", "error", "timeout", "wrong", "self-cancel"])

    async def call(_):
        kind = next(kinds)
        await asyncio.sleep(9 if kind == "timeout" else 0.1)
        if kind in ("error", "self-cancel"):
            raise OSError("reset") if kind == "error" else asyncio.CancelledError
        return np.array([1, 2 + (kind == "wrong")])

    calls = run(load.measure(call, times=range(10), timeout_s=0.5, expected=[1, 2], **QUIET))
    assert calls["outcome"].tolist() == ["ok", "error", "timeout", "wrong", "error"] * 2
    median = load.percentiles(calls).iloc[0]
    assert (median["successes_s"], median["with_failures_s"], median["too_few"]) == (pytest.approx(0.1), math.inf, True)
    hopeless = load.percentiles(run(load.measure(echo, times=[0], expected=1, **QUIET)))
    assert (hopeless[["successes_s", "with_failures_s"]] == math.inf).all(axis=None)


@pytest.mark.parametrize(("items", "breaks", "outcome"), [(3, False, "ok"), (3, True, "error"), (0, False, "error")])
def test_streams(items, breaks, outcome):
    async def stream(_):
        await asyncio.sleep(0.4)
        for item in range(items):
            await asyncio.sleep(0.1)
            yield item
        yield load.Usage(7, 9)
        if breaks:
            raise ConnectionError

    row = run(load.measure(stream, calls_per_client=1, expected=[0, 1, 2], **QUIET)).iloc[0]
    assert (row["outcome"], row["items"], row["output_length"]) == (outcome, items, 9)
    if items:
        assert [row["ttft_s"], *row["gaps_s"]] == pytest.approx([0.5, 0.1, 0.1])


def test_waiting_for_a_slot_counts_and_is_reported():
    with pytest.warns(sb.DataWarning, match="2 calls waited"):
        calls = run(load.measure(echo, times=[0, 0, 0], max_in_flight=1, **QUIET))
    assert calls["e2e_s"].tolist() == pytest.approx([0.1, 0.2, 0.3])
    assert calls["slot_wait_s"].tolist() == pytest.approx([0, 0.1, 0.2]) and not calls.attrs["load"]["client_bound"]


def test_a_blocked_client_loop_is_reported():
    async def blocks(_):
        asyncio.get_running_loop().now += 0.05

    with pytest.warns(sb.DataWarning, match="the client, not the server"):
        run(load.measure(blocks, rate=30, duration_s=3, **QUIET))


@pytest.mark.parametrize("how", [{"clients": 2}, {"rate": 20, "arrivals": "constant"}])
def test_an_interrupt_keeps_the_rows_and_leaves_no_task(how):
    async def interrupted():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(load.measure(echo, warmup_s=0, **how), 1.02)

    run(interrupted())
    outcomes = load.interrupted_result()["outcome"].value_counts()
    assert outcomes["ok"] in (19, 20) and outcomes["cancelled"] == 2


def test_saved_calls_are_a_request_table(tmp_path):
    calls = run(load.measure(echo, clients=3, duration_s=2, **QUIET))
    back = sb.load_requests(sb.save_table(calls, tmp_path / "calls.parquet"))
    assert sb.overview.findings(back).numbers.failed == 0
    assert load.percentiles(back)["successes_s"][0] == pytest.approx(0.1)
    assert load.throughput(back).value == pytest.approx(30)


def test_the_sweep_finds_the_rate_that_theory_gives():
    rng = np.random.default_rng(0)
    server = queue_server(lambda: rng.exponential(0.01))
    table = run(
        load.sweep(
            server, rates=[20, 80, 120, 160], slo_s=math.log(10) / 45, quantile=0.9, duration_s=60, refine=3, **QUIET
        )
    )
    assert 40 <= highest_load(table) <= 55 and table["rate"].max() == 120  # M/M/1 meets it up to 55


def test_the_four_helpers():
    assert run(load.measure_latency_ms(echo, (1, 2), (1, 2), 3)) == pytest.approx([100] * 3)
    assert run(load.measure_throughput_tps(echo, 5, 5, 3)) == [10, 10, 10]
    assert run(load.benchmark_throughput_tps(echo, 0, 4, num_clients=3)) == (10, 0)
    times = cycle([0.1, 0.3])
    assert run(load.benchmark_latency_ms(lambda x: asyncio.sleep(next(times), x), 0, 10, 2)) == (200, 100)


def test_the_helpers_check_answers():
    with pytest.raises(load.WrongAnswerError):
        run(load.benchmark_latency_ms(echo, 1, num_clients=3))
    with pytest.raises(load.WrongAnswerError):
        run(load.measure_latency_ms(echo, 1, 1, check=lambda answer: answer > 1))
    assert len(run(load.measure_latency_ms(echo, 1, None, check=False))) == 10
    assert len(run(load.measure_latency_ms(echo, {"a": np.ones(3)}, {"a": np.ones(3)}))) == 10


def test_overload_misses_however_slow_a_call_is():
    slots = asyncio.Semaphore(40)

    async def two_seconds(_):
        async with slots:
            await asyncio.sleep(2)

    table = run(load.sweep(two_seconds, rates=[16, 22], slo_s=4, quantile=0.9, refine=0, **QUIET))
    assert table["verdict"].tolist() == ["meets", "misses"]
    assert table["throughput"].tolist() == pytest.approx([16, 20], rel=0.05)
