"""The load tool's figures against a mock server's own record, with timeouts and errors present."""

import asyncio
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from virtual_clock import run

import servebench_lib as sb
from servebench_lib import load
from servebench_lib.load import sweeps

QUIET = {"warmup_s": 0, "progress": False}
DURATION_S = 40


class Mock:
    """Four slots of about 0.1 s and a queue. Some calls raise and some hang."""

    def __init__(self, errors=0.1, hangs=0.05):
        self.shares = [1 - errors - hangs, errors, hangs]
        self.slots = asyncio.Semaphore(4)
        self.rng = np.random.default_rng(0)
        self.log = defaultdict(list)
        self.run = 0

    async def __call__(self, _):
        clock = asyncio.get_running_loop().time
        came, outcome = clock(), "timeout"
        fate = self.rng.choice(["ok", "error", "hang"], p=self.shares)
        try:
            if fate == "hang":
                await asyncio.sleep(1e6)
            async with self.slots:
                await asyncio.sleep(self.rng.uniform(0.05, 0.15))
            outcome = str(fate)
            if fate == "error":
                raise ConnectionResetError
        finally:
            self.log[self.run].append((came, clock(), outcome))

    def count(self, run):
        log = pd.DataFrame(self.log[run], columns=["came", "left", "outcome"])
        ok = log["outcome"] == "ok"
        latency = (log["left"] - log["came"]).where(ok, np.inf)
        return {
            "n": len(log),
            "throughput": (ok & (log["left"] <= log["came"].min() + DURATION_S)).sum() / DURATION_S,
            "errors": (log["outcome"] == "error").sum(),
            "timeouts": (log["outcome"] == "timeout").sum(),
            "failed_share": 1 - ok.mean(),
            "p50_s": latency.quantile(0.5, interpolation="higher"),
            "success_p50_s": latency[ok].median(),
        }


@pytest.mark.parametrize("timeout_s", [0.5, 3])
@pytest.mark.parametrize("how", [{"rate": 20}, {"rate": 38}, {"clients": 4}, {"clients": 16}], ids=str)
def test_a_measurement_agrees_with_the_server(how, timeout_s):
    server = Mock()
    calls = run(load.measure(server, duration_s=DURATION_S, timeout_s=timeout_s, **how, **QUIET))
    found, own = load.findings(calls).numbers, server.count(0)
    assert found.throughput.value == pytest.approx(own["throughput"], rel=0.05)
    assert (found.calls, found.failures) == (own["n"], {"error": own["errors"], "timeout": own["timeouts"]})
    assert found.percentiles["successes_s"][0] == pytest.approx(own["success_p50_s"], rel=0.05)


@pytest.mark.parametrize("how", [{"rate": 40, "arrivals": "constant"}, {"clients": 4}], ids=str)
def test_the_wait_for_calls_that_hang_at_the_end_is_not_counted(how):
    async def hangs_after_30_s(_):
        await asyncio.sleep(0.1 if asyncio.get_running_loop().time() < 30 else 1e6)

    calls = run(load.measure(hangs_after_30_s, duration_s=40, timeout_s=60, **how, **QUIET))
    assert load.throughput(calls).value == pytest.approx(40 * 30 / 40, rel=0.01)


class Shedding(Mock):
    """It starts no call that has waited so long that it cannot finish in time."""

    def __init__(self, timeout_s):
        super().__init__()
        self.patience_s = timeout_s - 0.16

    async def __call__(self, _):
        clock = asyncio.get_running_loop().time
        came, outcome = clock(), "timeout"
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.patience_s):
                    await self.slots.acquire()
                await asyncio.sleep(self.rng.uniform(0.05, 0.15))
                self.slots.release()
                outcome = "error" if self.rng.random() < 0.1 else "ok"
            if outcome == "timeout":
                await asyncio.sleep(1e6)
            if outcome == "error":
                raise ConnectionResetError
        finally:
            self.log[self.run].append((came, clock(), outcome))


@pytest.mark.parametrize(("rate", "timeout_s"), [(60, 1), (60, 10), (120, 3), (120, 20), (200, 30)])
def test_overload_with_timeouts_gives_the_servers_throughput(rate, timeout_s):
    server = Shedding(timeout_s)
    calls = run(load.measure(server, rate=rate, duration_s=DURATION_S, timeout_s=timeout_s, **QUIET))
    assert server.count(0)["timeouts"] > 100
    assert load.throughput(calls).value == pytest.approx(server.count(0)["throughput"], rel=0.05)


@pytest.mark.parametrize("loads", [{"rates": [10, 30, 60, 120]}, {"clients": [1, 4, 16, 128]}], ids=["rate", "clients"])
def test_both_sweeps_agree_with_the_server(loads, monkeypatch):
    server, measure = Shedding(timeout_s=2), sweeps.measure

    async def measure_apart(*args, **options):
        server.run += 1
        return await measure(*args, **options)

    monkeypatch.setattr(sweeps, "measure", measure_apart)
    table = run(load.sweep(server, duration_s=DURATION_S, timeout_s=2, **loads, **QUIET))
    own = pd.DataFrame(map(server.count, range(1, 5))).drop(columns="success_p50_s")
    assert own["errors"].all() and own["timeouts"].any()
    for column in own:
        assert table[column].tolist() == pytest.approx(own[column].tolist(), rel=0.05), column


def test_failures_under_load_only_are_in_a_sweeps_findings_and_figure():
    in_flight = set()

    async def refuses_when_busy(_):
        if len(in_flight) >= 4:
            raise MemoryError
        in_flight.add(call := object())
        await asyncio.sleep(0.1)
        in_flight.remove(call)

    table = run(load.sweep(refuses_when_busy, rates=[10, 80], slo_s=1, arrivals="constant", refine=0, **QUIET))
    assert table["failed_share"].tolist() == pytest.approx([0, 0.5], abs=0.06)
    [shown] = load.sweep_findings(table).tables.values()
    assert shown.loc[1, ["offered", "calls", "top error"]].tolist() == ["80", "800", "MemoryError"]
    assert shown["failed"].tolist() == [f"{share:.0%}" for share in table["failed_share"]]
    assert shown["failed"][1] in [text.get_text() for ax in load.plot_sweep(table).figure.axes for text in ax.texts]


def test_a_sweep_over_clients_bisects_to_the_most_that_meet_the_slo():
    slots = asyncio.Semaphore(4)

    async def call(_):
        async with slots:
            await asyncio.sleep(0.1)

    table = run(load.sweep(call, clients=[1, 4, 32], slo_s=0.35, quantile=0.9, refine=9, **QUIET))
    found = load.sweep_findings(table).numbers
    assert (found.highest_clients, found.lowest_miss, found.saturating_load) == (12, 13, 4)  # three turns of four
    assert found.peak_throughput == pytest.approx(40, rel=0.02) and table["clients"].is_unique


@pytest.mark.parametrize(
    "loads", [{}, {"rates": [1], "clients": [1]}, {"clients": 4}, {"clients": [1.5]}, {"rates": []}]
)
def test_a_sweep_refuses_loads_that_are_not_one_list(loads):
    with pytest.raises(sb.InputError, match=r"clients|rates"):
        run(load.sweep(asyncio.sleep, 0.1, **loads, **QUIET))


def test_a_sweep_checks_answers():
    async def answer(x):
        return await asyncio.sleep(0.1, x)

    tables = [run(load.sweep(answer, 1, rates=[5], slo_s=1, expected=each, **QUIET)) for each in (1, 2)]
    assert [table["wrong"][0] for table in tables] == [0, 50]


@pytest.mark.parametrize(("after_s", "finished"), [(5, []), (25, [10, 20])])
def test_an_interrupted_sweep_keeps_its_table_and_every_call(after_s, finished):
    answered = []

    async def call(_):
        await asyncio.sleep(0.05)
        answered.append(1)

    async def interrupted():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(load.sweep(call, rates=[10, 20, 30], slo_s=1, **QUIET), after_s)

    run(interrupted())
    table, calls = load.interrupted_result(), load.interrupted_result(calls=True)
    assert table["rate"].tolist() == finished and load.sweep_findings(table)
    assert (calls["outcome"] == "ok").sum() == len(answered) and calls["rate"].nunique() == len(finished) + 1


def test_calls_that_an_interrupt_cancelled_are_no_failures_and_cost_no_throughput():
    async def stream(_):
        for item in range(10):
            yield await asyncio.sleep(0.2, item)

    async def interrupted():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(load.measure(stream, rate=20, arrivals="constant", duration_s=60, **QUIET), 9)

    run(interrupted())
    found = load.findings(load.interrupted_result()).numbers
    assert found.failures == {} and found.throughput.value == pytest.approx(20, rel=0.02)
