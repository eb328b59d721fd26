"""The caveats of a run and a sweep, above all of a run that collapses."""

import asyncio
from contextlib import suppress

import numpy as np
import pytest
from virtual_clock import run

import servebench_lib as sb
from servebench_lib import load

QUIET = {"warmup_s": 0, "progress": False}
DURATION_S = 40


class Server:
    """Four slots of 0.1 s and a queue. It finishes the work of calls that gave up, and counts its timely answers."""

    def __init__(self, hangs_at_s=np.inf):
        self.hangs_at_s = hangs_at_s
        self.free_at = [0.0] * 4
        self.answered = 0

    async def __call__(self, _):
        now = asyncio.get_running_loop().time()
        self.free_at.sort()
        self.free_at[0] = max(now, self.free_at[0]) + 0.1
        await asyncio.sleep(self.free_at[0] - now if now < self.hangs_at_s else 1e6)
        self.answered += 1


def codes(findings):
    return set(findings.caveats["code"])


def interrupted(measurement, after_s):
    async def wait():
        with suppress(TimeoutError):
            await asyncio.wait_for(measurement, after_s)

    run(wait())
    return load.interrupted_result()


@pytest.mark.parametrize(
    ("how", "hangs_at_s"),
    [
        ({"rate": 200, "timeout_s": 5}, np.inf),
        ({"clients": 400, "timeout_s": 8}, np.inf),
        ({"clients": 4, "timeout_s": 60}, 0.05),
        ({"clients": 4, "timeout_s": 60}, 32),
        ({"clients": 4, "timeout_s": 60}, 30),
        ({"rate": 20, "timeout_s": 60}, 5),
    ],
    ids=["first wave, open", "first wave, closed", "hung at once", "hung late", "hung for a quarter", "hung, open"],
)
def test_a_run_that_collapses_never_settled_and_gives_the_servers_count(how, hangs_at_s):
    server = Server(hangs_at_s)
    found = load.findings(run(load.measure(server, duration_s=DURATION_S, **how, **QUIET)))
    assert "never_settled" in codes(found) and not found.numbers.steady
    assert found.numbers.whole_run_throughput == pytest.approx(server.answered / DURATION_S, rel=0.01)


def test_a_server_that_dies_and_refuses_at_once_is_a_collapse():
    async def call(_):
        if asyncio.get_running_loop().time() > 32:
            raise ConnectionRefusedError
        await asyncio.sleep(0.1)

    assert load.findings(run(load.measure(call, rate=20, duration_s=DURATION_S, **QUIET))).numbers.collapsed


@pytest.mark.parametrize("how", [{"rate": 20}, {"clients": 4}], ids=str)
@pytest.mark.parametrize("error_share", [0, 0.1, 0.8])
def test_a_steady_share_of_failures_is_no_collapse(how, error_share):
    rng = np.random.default_rng(0)

    async def call(_):
        await asyncio.sleep(0.1)
        if rng.random() < error_share:
            raise OSError

    found = load.findings(run(load.measure(call, duration_s=DURATION_S, **how, **QUIET)))
    assert found.numbers.steady and "never_settled" not in codes(found)
    assert found.numbers.whole_run_throughput == pytest.approx(found.numbers.throughput.value, rel=0.02)


def test_an_interrupt_is_no_collapse_unless_the_calls_hung():
    slow = interrupted(load.measure(asyncio.sleep, 5, clients=8, duration_s=60, **QUIET), after_s=9)
    assert not load.findings(slow).numbers.collapsed
    hung = interrupted(load.measure(Server(hangs_at_s=2), clients=4, duration_s=60, **QUIET), after_s=9)
    assert load.findings(hung).numbers.collapsed


def test_a_load_that_collapses_does_not_meet_the_slo():
    server = Server(hangs_at_s=DURATION_S + 25)  # too few calls hang to move the p90
    options = {"slo_s": 1, "quantile": 0.9, "duration_s": DURATION_S, "timeout_s": 60, "refine": 0}
    table = run(load.sweep(server, clients=[1, 4], **options, **QUIET))
    found = load.sweep_findings(table)
    assert table["verdict"].tolist() == ["meets", "unsure"]
    assert found.numbers.never_settled_clients == [4] and "never_settled" in codes(found)
    assert table["whole_run_throughput"].tolist() == pytest.approx([10, 25], rel=0.02)


def test_a_short_closed_loop_has_its_caveats_and_a_long_open_one_none():
    short = run(load.measure(asyncio.sleep, 1, clients=2, calls_per_client=1, **QUIET))
    assert codes(load.findings(short)) == {"not_steady", "few_samples", "closed_loop"}
    assert codes(load.findings(run(load.measure(asyncio.sleep, 0.1, rate=50, **QUIET)))) == set()


def test_a_trace_of_arrivals_has_no_throughput():
    found = load.findings(sb.load_requests(sb.sample("conversations.jsonl"))).numbers
    assert np.isnan([found.throughput.value, found.whole_run_throughput]).all()
    assert not (found.steady or found.collapsed)


def test_a_sweep_that_was_saved_without_failure_columns_opens(tmp_path):
    table = run(load.sweep(Server(), rates=[10, 20], slo_s=1, quantile=0.5, **QUIET))
    saved = sb.load_table(sb.save_table(table.loc[:, :"client_bound"], tmp_path / "sweep.parquet"))
    found = load.sweep_findings(saved)
    assert found.numbers.highest_rate == 20 and codes(found) == {"no_miss"}
    assert "20 req/s" in load.plot_sweep(saved).get_title().replace("\n", " ")
