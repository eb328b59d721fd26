"""The truth comes from `benchmarks/system.py`, whose queues share no code with the library."""

import re

import numpy as np
import pandas as pd
import pytest
from builders import record, records_of, seeds, table
from system import System, read, simulate, troubled

import servebench_lib as sb
from servebench_lib.core.table import STAMPS
from servebench_lib.pipeline.causes import PARTS


def true_shares(seconds):
    return (seconds.sum() / seconds.sum().sum()).reindex(PARTS, fill_value=0)


def assert_adds_up(budget):
    seconds = budget.requests[[f"{part}_s" for part in PARTS]]
    assert (seconds >= -1e-9).all(axis=None)
    assert seconds.sum(axis="columns").to_numpy() == pytest.approx(budget.requests["total_s"].to_numpy(), abs=1e-5)


@pytest.mark.parametrize(
    "troubles",
    [
        ("prefill",),
        ("memory",),
        ("link",),
        ("busy",),
        ("prefill", "link"),
        ("memory", "busy"),
        ("prefill", "link", "busy"),
    ],
    ids="+".join,
)
def test_each_share_is_found(troubles):
    dump, seconds = simulate(troubled(len("".join(troubles)), troubles))
    budget, truth = sb.explain(read(dump)), true_shares(seconds)
    assert budget.largest == truth.idxmax() and (budget.parts["share"] - truth).abs().max() < 0.03
    assert budget.parts["basis"][["queue", "link_wait"]].tolist() == ["measured", "inferred"]
    assert_adds_up(budget)
    found = budget.requests[f"{budget.largest}_s"].sort_index()
    assert np.corrcoef(found, seconds[budget.largest])[0, 1] > 0.95


@pytest.mark.parametrize("copy_first", [False, True])
def test_memory_before_or_after_the_copy(copy_first):
    diagnosis = sb.kv.diagnose(read(simulate(System(capacity=150_000, copy_first=copy_first))[0]))
    assert diagnosis.cause == "decode_memory" and diagnosis.capacity == pytest.approx(150_000, rel=0.02)
    assert [e.stage.after_copy for e in diagnosis.effects if e.stage.cause == "decode_memory"] == [copy_first]


def test_without_names_the_workers_are_counted_and_memory_is_found():
    dump, seconds = simulate(System(prefill_s_per_1k=0.09, capacity=150_000), named=False)
    budget, truth = sb.explain(read(dump)), true_shares(seconds)
    assert "for 3 workers" in str(budget)
    assert budget.parts["share"]["prefill_wait"] == pytest.approx(truth["prefill_wait"], abs=0.01)
    assert budget.parts["share"]["memory_wait"] == pytest.approx(truth["memory_wait"], abs=0.05)
    assert budget.to_log[0] == "decode_worker" and sb.capacity.what_if(budget, decode_memory=2).made == []


def test_a_clients_stamps_are_enough_for_the_prefill_queue():
    dump, seconds = simulate(System(prefill_workers=1, prefill_s_per_1k=0.03, copy_s_per_1k=0.002))
    client = dump.loc[seconds.index, ["input_length", "cache_hit", "t_proxy_recv", "t_first_token", "t_done"]]
    budget = sb.explain(read(client))
    assert budget.parts["share"]["prefill_wait"] == pytest.approx(true_shares(seconds)["prefill_wait"], abs=0.05)
    assert set(budget.parts["basis"]) == {"inferred"} and "client_timestamps" in budget.findings


def test_stamps_are_used_where_there_are_any(write, cli):
    def stamped(i):
        row = record(i)
        start, done = row["t_prefill_sent"], row["t_prefill_done"]
        return row | {"t_prefill_start": start + 0.25, "t_copy_start": done, "t_copy_end": done + 0.375}

    for count in (3, 30):
        out = cli("explain", write([stamped(i) for i in range(count)]), "--json")[1]
        means = {name: part["mean_s"] for name, part in out["parts"].items() if part["basis"] == "measured"}
        assert means == pytest.approx(
            {"queue": 0.25, "prefill_wait": 0.25, "prefill": 0.75, "copy": 0.375, "worker_wait": 0.125}
        )
        assert list(out["parts"]) == list(PARTS) and out["largest"] == "prefill" and out["episodes"] == []
        assert out["ttft"] == {"mean_s": 1.75, "p50_s": 1.75, "p90_s": 1.75}


def test_a_stamped_copy_that_waits_its_turn():
    dump = sb.kv.synthetic_dump("serial_link", setup_s=0, noise=0).query("offloaded")
    stamps = {"t_copy_end": dump["t_first_token"], "t_copy_start": dump["t_first_token"] - dump["input_length"] * 21e-6}
    stamps["t_copy_start"] = np.maximum(stamps["t_copy_start"], dump["t_prefill_done"])
    requests = read(dump[["input_length", *STAMPS]].assign(**stamps))
    assert sb.kv.diagnose(requests).cause == "serial_link"
    assert sb.explain(requests).parts["mean_s"]["link_wait"] == pytest.approx(requests["kv_wait_s"].mean(), rel=0.01)


def test_with_no_arrival_stamp_it_covers_kv_time():
    budget = sb.explain(table([record(i, t_proxy_recv=None) for i in range(30)]))
    assert (budget.covers, budget.largest, budget.time["mean_s"]) == ("kv", "copy", 0.5)
    assert np.isnan(budget.ttft["mean_s"])


@pytest.mark.parametrize("column", ["descriptors", "rack"])
def test_unexplained_time_is_traced_to_the_users_own_column(column):
    rng = np.random.default_rng(0)
    extra = pd.DataFrame({"descriptors": rng.integers(5, 120, 300), "rack": rng.choice(list("abc"), 300)})
    kv_s = 0.05 + (extra["descriptors"] / 100 if column == "descriptors" else (extra["rack"] == "b") * 1.0)
    kv_s *= rng.lognormal(0, 0.05, 300)
    rows = [record(i, kv_s[i], kv_ms=kv_s[i] * 1e3, **row) for i, row in enumerate(extra.to_dict("records"))]
    budget = sb.explain(table(rows))
    assert budget.follows["column"].tolist() == [column] and budget.anomalies["column"].tolist() == [column]
    assert column in sb.kv.diagnose(table(rows)).findings["follows_column"]


def test_an_episode_and_the_run_without_it():
    slow = np.where((np.arange(400) >= 100) & (np.arange(400) < 140), 8, 0.5)
    kv_s = slow * np.random.default_rng(0).lognormal(0, 0.2, 400)
    budget = sb.explain(table([record(i, kv_s[i]) for i in range(400)]))
    assert budget.episodes.iloc[:, :3].to_numpy().tolist() == [[1000, 1390, 40]]
    assert budget.episodes["share"][0] == pytest.approx((kv_s + 1.25)[100:140].sum() / (kv_s + 1.25).sum())
    assert budget.without_episodes.time["mean_s"] == pytest.approx(1.25 + kv_s[slow < 1].mean())


@pytest.mark.long
def test_ordinary_bursts_are_rarely_episodes():
    runs = [sb.kv.synthetic_dump("serial_link", transfers=600, seed=seed) for seed in range(10)]
    assert sum(len(sb.explain(run).episodes) for run in runs) <= 1


def one_after_another(*kinds):
    """Return a synthetic piece for each cause and number of transfers, on one clock."""
    pieces, elapsed_s = [], 0
    for seed, (kind, count) in enumerate(kinds):
        piece = sb.kv.synthetic_dump(kind, transfers=count, seed=seed, utilisation=0.85)
        pieces.append(piece.assign(**{name: piece[name] + elapsed_s for name in STAMPS}))
        elapsed_s = pieces[-1]["t_done"].max()
    return pieces


def test_a_trouble_that_comes_twice_is_found_without_the_calm_between():
    pieces = one_after_another(*[("size", 1000), ("shared_link", 300)] * 2, ("size", 1200))
    budget = sb.explain(pd.concat(pieces, ignore_index=True))
    stage = budget.to_dict()["stages"][0]
    assert stage["cause"] == "shared_link" and stage["requests"] == pytest.approx(600, abs=20)
    assert budget.anomalies["kind"].tolist() == ["time"] and budget.parts["share"]["unexplained"] < 0.01


@pytest.mark.parametrize(("cause", "part"), [("shared_link", "link_wait"), ("decode_memory", "memory_wait")])
@pytest.mark.long
def test_a_trouble_in_a_twentieth_of_a_large_run_is_seen(cause, part):
    pieces = one_after_another(("size", 12_000), (cause, 1000), ("size", 7000))
    waited_s = (pieces[1]["kv_s"] - 0.08 - 21e-6 * pieces[1]["input_length"]).sum()
    requests = pd.concat(pieces, ignore_index=True)
    budget = sb.explain(requests)
    assert budget.parts["mean_s"][part] == pytest.approx(waited_s / 20_000, rel=0.1)
    [period] = budget.anomalies.query("kind == 'time'")["facts"]
    middle = pieces[1]["t_prefill_done"].dropna()
    assert [period["from_s"], period["to_s"]] == pytest.approx([middle.min(), middle.max()], abs=np.ptp(middle) / 10)
    assert sb.kv.diagnose(requests).cause == cause


@pytest.mark.parametrize("seed", seeds(12, 40))
def test_any_damaged_table_adds_up_and_reads_as_words(seed):
    rng = np.random.default_rng(seed)
    dump = simulate(System(seed=seed, transfers=int(rng.choice([1, 15, 25, 60])), link="shared", capacity=150_000))[0]
    dump["t_copy_start"], dump["t_copy_end"] = (
        dump["t_prefill_done"] + share * (dump["t_first_token"] - dump["t_prefill_done"])
        for share in np.sort(rng.choice([0, 0.3, 1], 2))
    )
    for name in dump.columns.drop(["synthetic", "route_class"]):
        if name in ("input_length", "output_length", "cache_hit") and rng.random() < 0.2:
            dump[name] = rng.choice([0, 1, 500])
        dump[name] = dump[name].mask(rng.random(len(dump)) < rng.choice([0, 0, 0, 0.2, 1]))
    requests = read(dump)
    budget, diagnosis = sb.explain(requests), sb.kv.diagnose(requests)
    assert_adds_up(budget)
    words = f"{budget.findings} {diagnosis.findings} {sb.kv.what_if(diagnosis, link_speed=2).findings}"
    assert not re.search(r"\b(nan|inf|None)\b", words)
    assert all(name not in requests or requests[name].isna().all() for name in budget.to_log)


def test_a_selection_still_sees_the_rest():
    dump = table(records_of(sb.kv.synthetic_dump("shared_link")))
    whole, some = sb.explain(dump).requests, sb.explain(sb.narrow(dump, workers=["d0"])).requests
    assert len(some) < 130 and some["link_wait_s"].mean() == pytest.approx(
        whole["link_wait_s"][some.index].mean(), rel=0.03
    )
