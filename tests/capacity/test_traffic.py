"""The traffic model on ordinary files: with stray requests, with pauses, on a larger fleet and sent all at once."""

import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from plain_engine import Server, serve, traffic
from system import System, read, simulate

import servebench_lib as sb
from servebench_lib.capacity.baseline import Baseline
from servebench_lib.capacity.levers import Levers
from servebench_lib.capacity.outcomes import outcome
from servebench_lib.capacity.scenarios import changed
from servebench_lib.capacity.sustained import sustained
from servebench_lib.compare.sides import Run
from servebench_lib.core.pieces import piece_numbers
from servebench_lib.pipeline.traffic import closed_loop_of

SERVER = Server(max_num_seqs=16, noise=0.03)
LENGTHS = {"prompt": 300, "output": 40}
OVERLOAD_PER_S = 25  # the server sustains about 14
STAMPS = ["t_proxy_recv", "t_first_token", "t_done"]


@cache
def served(per_s=OVERLOAD_PER_S, clients=0, seed=0, count=200, replicas=1):
    server = replace(SERVER, replicas=replicas)
    return serve(server, traffic(count, per_s, seed, **LENGTHS), clients=clients, seed=seed)


def loaded(dump):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sb.DataWarning)
        return read(dump)


def model_of(dump):
    return Baseline.of(sb.explain(loaded(dump)).pipeline, None).model


def with_health_check(dump, at_s, lasts_s=0.06):
    stamps = dict(zip(STAMPS, (at_s, at_s + lasts_s - 0.02, at_s + lasts_s), strict=True))
    probe = pd.DataFrame([stamps | {"input_length": 5, "output_length": 2, "synthetic": True}])
    return pd.concat([dump, probe]).sort_values("t_proxy_recv", ignore_index=True)


def with_refusals(dump, seed):
    refused = dump.sample(frac=0.02, random_state=seed)
    at_s = np.random.default_rng(seed).uniform(0, dump["t_proxy_recv"].max(), len(refused))
    refused = refused.assign(t_proxy_recv=at_s, t_first_token=np.nan, t_done=at_s + 0.005, output_length=0)
    both = pd.concat([dump.assign(outcome="ok"), refused.assign(outcome="error")])
    return both.sort_values("t_proxy_recv", ignore_index=True)


def twice(dump, pause_s):
    again = dump.copy()
    again[STAMPS] += dump["t_done"].max() + pause_s
    return pd.concat([dump, again], ignore_index=True)


def answers(dump):
    """Return the run's rates, a what-if of twice the traffic, and the sustained rate at half of it."""
    model = model_of(dump)
    busier = outcome(model, Levers(traffic=2))
    return {
        "clients": model.traffic.clients,
        "arrivals_per_s": Run(loaded(dump)).load.per_s,
        "steady_per_s": sb.load.throughput(loaded(dump)).value,
        "ttft_p50_s": busier["ttft_p50_s"],
        "requests_per_s": busier["requests_per_s"],
        "utilisation": busier["utilisation"],
        "sustained_per_s": sustained(model, Levers(traffic=0.5), 0.9).requests_per_s,
    }


@cache
def plain_answers(clients):
    return answers(served(clients=clients))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("clients", [4, 12, 48])
def test_stray_requests_leave_a_closed_loop_as_it_was(clients, seed):
    dump = served(clients=clients, seed=seed)
    last_s = dump["t_proxy_recv"].max()
    edits = [
        with_refusals(dump, seed),
        with_health_check(dump, last_s / 2),
        with_health_check(dump, dump["t_done"].max() + 2),
        twice(dump, 10),
    ]
    assert [Run(loaded(edit)).load.clients for edit in edits] == [clients] * len(edits)
    slow = with_health_check(dump, last_s / 2, lasts_s=last_s / 10)
    assert Run(loaded(slow)).load.clients in (clients, clients + 1)


def test_open_loops_are_not_taken_for_closed_ones():
    rng = np.random.default_rng(1)
    found = []
    for in_flight in np.geomspace(0.2, 100, 200):
        start = rng.exponential(1, 300).cumsum()
        found.append(closed_loop_of(start, start + in_flight * rng.lognormal(0, 0.5, 300), None)[0])
    assert np.count_nonzero(found) <= 2


@pytest.mark.parametrize("clients", [0, 12])
@pytest.mark.parametrize(
    "edit",
    [
        lambda dump: with_refusals(dump, seed=0),
        lambda dump: with_health_check(dump, -20),
        lambda dump: with_health_check(dump, dump["t_done"].max() + 1),
        lambda dump: twice(dump, 5),
        lambda dump: twice(dump, 600),
    ],
    ids=["refusals", "a health check before", "a health check after", "a short pause", "a long pause"],
)
def test_a_small_edit_changes_no_answer(edit, clients):
    found = answers(edit(served(clients=clients)))
    expected = plain_answers(clients)
    assert found == pytest.approx(expected, rel=0.1)
    assert found["sustained_per_s"] == pytest.approx(expected["sustained_per_s"], rel=0.03)


def test_the_idle_time_between_regular_bursts_is_part_of_the_traffic():
    start = (20.0 * np.arange(8)[:, None] + 0.01 * np.arange(30)).ravel()
    assert piece_numbers(start, start + 1).max() == 0
    assert piece_numbers(start[:60], start[:60] + 1).tolist() == [0] * 30 + [1] * 30


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("factor", [2, 3])
def test_traffic_and_replicas_that_grow_together_do_not_cure_an_overload(factor, seed):
    dump = served(seed=seed)
    predicted = outcome(model_of(dump), Levers(traffic=factor, replicas=factor))
    measured_per_s = len(dump) / dump["t_done"].max()
    assert predicted["ttft_p50_s"] == pytest.approx(loaded(dump)["ttft_s"].median(), rel=0.2)
    assert predicted["requests_per_s"] == pytest.approx(factor * measured_per_s, rel=0.07)


def test_traffic_and_workers_that_grow_together_do_not_cure_an_overloaded_link():
    system = System(transfers=200, link="shared", copy_s_per_1k=0.2)
    model = model_of(simulate(system)[0])
    today = outcome(model, Levers())
    doubled = outcome(
        model,
        Levers(traffic=2, prefill_workers=2 * system.prefill_workers, decode_workers=2 * system.decode_workers),
    )
    assert today["utilisation"] > 1.2
    assert doubled["ttft_p50_s"] == pytest.approx(today["ttft_p50_s"], rel=0.25)


def test_a_larger_fleet_under_light_load_is_as_the_true_one():
    predicted = outcome(model_of(served(per_s=6, count=400)), Levers(traffic=3, replicas=3))
    truth = loaded(served(per_s=18, count=1200, replicas=3, seed=1))
    assert predicted["ttft_p50_s"] == pytest.approx(truth["ttft_s"].median(), rel=0.1)
    assert predicted["tpot_p50_s"] == pytest.approx(
        (truth["decode_s"] / (truth["output_length"] - 1)).median(), rel=0.1
    )


@pytest.mark.parametrize(
    ("levers", "requests", "duration"),
    [
        (Levers(traffic=2), 200, 0.5),
        (Levers(replicas=2), 200, 1),
        (Levers(traffic=2, replicas=2), 400, 1),
        (Levers(traffic=4, replicas=2), 400, 0.5),
        (Levers(traffic=1.5, replicas=4), 300, 1),
    ],
)
def test_requests_are_repeated_only_as_far_as_the_fleet_grows(levers, requests, duration):
    _, workload, _ = changed(model_of(served()), levers)
    assert len(workload) == requests
    assert np.ptp(workload.arrival_s) == pytest.approx(duration * np.ptp(served()["t_proxy_recv"]))
    assert (np.diff(workload.arrival_s) >= 0).all()


def test_a_huge_fleet_is_simulated_in_part():
    model = model_of(served())
    few, many = (outcome(model, Levers(traffic=count, replicas=count)) for count in (8, 8000))
    assert many["ttft_p50_s"] == pytest.approx(few["ttft_p50_s"])
    assert many["requests_per_s"] == pytest.approx(1000 * few["requests_per_s"])


def test_a_run_sent_at_once_has_no_traffic_to_multiply():
    dump = served(per_s=10_000)
    for edit in (dump, with_health_check(dump, dump["t_done"].max() + 1), twice(dump, 10)):
        assert Run(loaded(edit)).load.at_once
        assert model_of(edit).traffic.at_once
    budget = sb.explain(loaded(dump))
    assert sb.capacity.what_if(budget, traffic=2).to_dict()["what_if"] is None
    assert sb.capacity.what_if(budget, replicas=2).to_dict()["what_if"] is not None


@pytest.mark.long
def test_a_plan_from_a_run_sent_at_once_gives_only_a_sustained_rate():
    at_once, paced = (
        sb.capacity.plan(sb.explain(loaded(served(per_s))), slo_ttft_s=1, progress=False)
        for per_s in (10_000, OVERLOAD_PER_S)
    )
    assert np.isnan([*at_once.max_traffic, *at_once.today]).all()
    assert at_once.options.empty
    assert at_once.max_requests_per_s.value == pytest.approx(paced.max_requests_per_s.value, rel=0.15)
