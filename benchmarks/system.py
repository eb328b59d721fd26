"""A disaggregated serving system on SimPy, with several troubles at once and its true budget.

Its queues share no code with the library, so it can judge the library's fits. All that it makes is synthetic.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import simpy

from servebench_lib.core.source import Source
from servebench_lib.core.tidy import tidy

TROUBLES = ("prefill", "memory", "link", "busy")
Process = Iterator[simpy.Event]


@dataclass(frozen=True)
class System:
    seed: int = 0
    troubles: tuple[str, ...] = ()  # that `troubled` gave it
    rerun: bool = False  # the same requests, with other noise in their costs
    transfers: int = 600
    per_s: float = 0.6
    longer: float = 1.0  # of every prompt
    noise: float = 0.1
    prefill_workers: int = 3
    decode_workers: int = 3
    prefill_s_per_1k: float = 0.015
    setup_s: float = 0.08
    copy_s_per_1k: float = 0.015
    link: str | None = None  # "shared" or "serial"
    link_per_worker: bool = True
    capacity: float = 1e12
    copy_first: bool = False  # the copy comes before admission
    in_place_s_per_1k: float = 0.004
    in_place_setup_s: float = 0.02
    step_s: float = 0.025
    slow_factor: float = 1.0  # of the first decode worker's copies
    sends_cached: bool = True
    block_tokens: int = 1  # a transfer sends whole blocks
    slots: int = 1_000_000  # on each decode worker
    poll_s: float = 0.0  # a decode worker looks for finished transfers this often
    attention_tokens: float = float("inf")  # the length at which a term in its square doubles a transfer's cost
    stall_s: float = 0.0  # each decode worker is by turns free and stalled, for about this long
    offload_above: float | None = None  # uncached tokens; by default, the long prompts are offloaded


def troubled(seed: int, troubles: tuple[str, ...] | None = None) -> System:
    """A random system in which each of one to three troubles keeps its resource 55 to 85% busy."""
    rng = np.random.default_rng([seed, 1])
    troubles = troubles or tuple(rng.choice(TROUBLES, rng.integers(1, 4), replace=False))
    system = System(
        seed=seed,
        troubles=troubles,
        per_s=rng.uniform(0.4, 1),
        noise=rng.uniform(0.06, 0.14),
        prefill_workers=int(rng.integers(1, 4)) if "prefill" in troubles else 3,
        decode_workers=int(rng.integers(2, 5)),
        setup_s=rng.uniform(0.03, 0.15),
        copy_s_per_1k=rng.uniform(0.01, 0.025),
        link_per_worker=rng.random() < 0.6,
        copy_first=rng.random() < 0.25,
        step_s=rng.uniform(0.02, 0.035),
    )
    busy_s = rng.uniform(0.55, 0.85, 4) / system.per_s  # for each request, on a resource with one server
    if "prefill" in troubles:
        system = replace(system, prefill_s_per_1k=busy_s[0] * system.prefill_workers / 45)
    if "link" in troubles:
        links = system.decode_workers if system.link_per_worker else 1
        system = replace(system, link=rng.choice(["shared", "serial"]), copy_s_per_1k=busy_s[1] * links / 48)
    if "busy" in troubles:
        system = replace(system, in_place_s_per_1k=0.7 * busy_s[2] * system.decode_workers / (0.6 * 8))
    if "memory" in troubles:
        stay_s = 310 * system.step_s + (48 * system.copy_s_per_1k * (1 + 2 * bool(system.link))) * (
            not system.copy_first
        )
        system = replace(system, capacity=max(48_000 * (0.5 + stay_s / system.decode_workers / busy_s[3]), 125_000))
    return system


def with_cause(cause: str, seed: int, transfers: int = 400, fastest_per_s: float = 100) -> System:
    """A random system in which one cause sets KV time, at one to `fastest_per_s` transfers a second."""
    rng = np.random.default_rng([seed, 3])
    per_s, used = fastest_per_s ** rng.random(), rng.uniform(0.55, 0.85)
    # A queue holds a higher rate only if its work shrinks. The other causes just overlap more.
    scale = 1 if cause in ("size", "blocks", "slow_worker", "unexplained") else 1 / per_s
    system = System(
        seed=seed,
        transfers=transfers,
        per_s=per_s,
        noise=rng.uniform(0.06, 0.14),
        prefill_workers=transfers,
        decode_workers=int(rng.choice([2, 4])),
        setup_s=rng.uniform(0.03, 0.15) * scale,
        copy_s_per_1k=used / 48 * scale,
        in_place_s_per_1k=0,
        in_place_setup_s=0,
        link_per_worker=False,
        step_s=0.015 * scale,
    )
    changes = {
        "shared_link": {"link": "shared"},
        "serial_link": {"link": "serial"},
        "blocks": {"block_tokens": int(rng.choice([4096, 8192, 16384]))},
        "slow_worker": {"slow_factor": rng.uniform(2, 5)},
        "decode_memory": {"capacity": rng.uniform(125_000, 170_000), "step_s": 0.006 * system.decode_workers * scale},
        "decode_slots": {"slots": 2, "step_s": 0.0022 * system.decode_workers * scale},
        "recompute": {"link": "serial", "attention_tokens": 50_000, "copy_s_per_1k": used / 48 * scale / 2.2},
        "polling": {"poll_s": 1.5 * scale},
        "decode_step": {"step_s": 5 * scale},
        "worker_stall": {"stall_s": 12 * scale},
        "unexplained": {"noise": 0.7},
    }
    return replace(system, **changes.get(cause, {}))


class SharedLink:
    """Every arrival and departure wakes all transfers, which then work out what they have left."""

    def __init__(self, env: simpy.Environment) -> None:
        self.env, self.count, self.changed = env, 0, env.event()

    def move(self, work_s: float) -> Process:
        self._change(1)
        while work_s > 1e-9:
            since, count = self.env.now, self.count
            yield self.env.timeout(work_s * count) | self.changed
            work_s -= (self.env.now - since) / count
        self._change(-1)

    def _change(self, by: int) -> None:
        self.count += by
        self.changed.succeed()
        self.changed = self.env.event()


class Simulation:
    def __init__(self, system: System) -> None:
        self.system, self.env = system, simpy.Environment()
        workers = range(system.decode_workers)
        self.prefill = simpy.Store(self.env)
        self.prefill.items = [f"p{number}" for number in range(system.prefill_workers)]
        self.memory = [simpy.Container(self.env, system.capacity, system.capacity) for _ in workers]
        self.slots = [simpy.Container(self.env, system.slots, system.slots) for _ in workers]
        self.serial = [simpy.Resource(self.env) for _ in workers]
        self.shared = [SharedLink(self.env) for _ in workers]
        self.blocked_until, self.decoding = [0.0 for _ in workers], [0 for _ in workers]

    def timed(self, row: dict[str, Any], part: str, event: simpy.Event) -> Process:
        since = self.env.now
        value = yield event
        row[part] = row.get(part, 0) + self.env.now - since
        return value

    def offloaded(self, row: dict[str, Any], errors: np.ndarray) -> Process:
        env, system, worker = self.env, self.system, row["worker"]
        length, uncached = row["input_length"], row["input_length"] - row["cache_hit"]
        noise = np.exp(system.noise * errors)
        yield env.timeout(row["t_proxy_recv"])
        yield from self.timed(row, "queue", env.timeout(row["gap_s"]))
        row["t_prefill_sent"] = env.now
        row["prefill_worker"] = yield from self.timed(row, "prefill_wait", self.prefill.get())
        cost_s = 0.02 + system.prefill_s_per_1k * uncached / 1000 * (1 + (length - uncached / 2) / 120_000)
        yield from self.timed(row, "prefill", env.timeout(cost_s * noise[0]))
        self.prefill.put(row["prefill_worker"])
        row["t_prefill_done"], tokens = env.now, min(length + row["output_length"], system.capacity)
        yield from self.timed(row, "slot_wait", self.slots[worker].get(1))
        if not system.copy_first:
            yield from self.timed(row, "memory_wait", self.memory[worker].get(tokens))
        blocks = -(-(length if system.sends_cached else uncached) // system.block_tokens)
        sent = blocks * system.block_tokens * (system.slow_factor if worker == 0 else 1)
        sent *= 1 + length / system.attention_tokens
        yield from self.copy(row, sent / 1000 * system.copy_s_per_1k * noise[1])
        if system.copy_first:
            yield from self.timed(row, "memory_wait", self.memory[worker].get(tokens))
        if system.poll_s:
            yield from self.timed(
                row, "worker_wait", env.timeout((worker / 7 * system.poll_s - env.now) % system.poll_s)
            )
        if self.decoding[worker] and self.blocked_until[worker] <= env.now:
            yield from self.timed(row, "worker_wait", env.timeout(system.step_s * row["phase"]))
        while self.blocked_until[worker] > env.now + 1e-9:
            yield from self.timed(row, "worker_wait", env.timeout(self.blocked_until[worker] - env.now))
        yield from self.timed(row, "worker_wait", env.timeout(system.step_s))
        yield from self.decode(row)
        self.memory[worker].put(tokens)
        self.slots[worker].put(1)

    def copy(self, row: dict[str, Any], work_s: float) -> Process:
        env, system, since = self.env, self.system, self.env.now
        link = row["worker"] if system.link_per_worker else 0
        yield env.timeout(system.setup_s)
        if system.link == "shared":
            yield from self.shared[link].move(work_s)
        elif system.link == "serial":
            with self.serial[link].request() as turn:
                yield turn
                yield env.timeout(work_s)
        else:
            yield env.timeout(work_s)
        row["copy"] = system.setup_s + work_s
        row["link_wait"] = env.now - since - row["copy"]

    def in_place(self, row: dict[str, Any], errors: np.ndarray) -> Process:
        yield self.env.timeout(row["t_proxy_recv"])
        tokens = row["input_length"] - row["cache_hit"]
        cost_s = (self.system.in_place_setup_s + tokens / 1000 * self.system.in_place_s_per_1k) * np.exp(
            self.system.noise * errors[0]
        )
        self.blocked_until[row["worker"]] = max(self.blocked_until[row["worker"]], self.env.now) + cost_s
        yield self.env.timeout(self.blocked_until[row["worker"]] - self.env.now)
        yield from self.decode(row)

    def stalls(self, worker: int, until_s: float) -> Process:
        rng = np.random.default_rng([self.system.seed, 2, worker])
        while self.env.now < until_s:
            free_s, stalled_s = rng.uniform(0.5, 1.5, 2) * self.system.stall_s
            yield self.env.timeout(free_s)
            self.blocked_until[worker] = max(self.blocked_until[worker], self.env.now + stalled_s)
            yield self.env.timeout(stalled_s)

    def decode(self, row: dict[str, Any]) -> Process:
        row["t_first_token"] = self.env.now
        self.decoding[row["worker"]] += 1
        yield self.env.timeout(row["output_length"] * self.system.step_s)
        self.decoding[row["worker"]] -= 1
        row["t_done"] = self.env.now


def simulate(system: System, *, named: bool = True) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The dump as a proxy would write it, and the true seconds in each part for its offloaded requests."""
    rng, count = np.random.default_rng(system.seed), round(system.transfers * 1.6)
    away = rng.permutation(count) < system.transfers
    pace = rng.lognormal(-0.125, 0.5, count // 15 + 1).repeat(15)[:count]  # bursts, with a mean of 1
    long = rng.lognormal(np.log(44_000), 0.45, count).clip(20_000, 119_000)
    length = (np.where(away, long, rng.uniform(1000, 15_000, count)) * system.longer).astype(int)
    traffic = {
        "route_class": np.where(away, "HEAVY_OFFLOAD", "MEDIUM"),
        "input_length": length,
        "cache_hit": (length * away * rng.choice([0, 0, 0, 0.3, 0.6, 0.9], count)).astype(int),
        "output_length": rng.integers(20, 600, count),
        "t_proxy_recv": rng.exponential(pace / system.per_s / 1.6).cumsum(),
        "worker": (rng.random(count) * system.decode_workers).astype(int),
        "gap_s": rng.uniform(0.001, 0.02, count),
        "phase": rng.random(count),
    }
    if system.offload_above is not None:
        away = length - traffic["cache_hit"] > system.offload_above
        traffic["route_class"] = np.where(away, "HEAVY_OFFLOAD", "MEDIUM")
    rows, run = pd.DataFrame(traffic).to_dict("records"), Simulation(system)
    drawn = rng.normal(size=(2, count, 2))[int(system.rerun)]
    for row, offloaded, errors in zip(rows, away, drawn, strict=True):
        run.env.process(run.offloaded(row, errors) if offloaded else run.in_place(row, errors))
    for worker in range(system.decode_workers) if system.stall_s else ():
        run.env.process(run.stalls(worker, rows[-1]["t_proxy_recv"]))
    run.env.run()
    table = pd.DataFrame(rows).assign(decode_worker=lambda t: "d" + t["worker"].astype(str), synthetic=True)
    parts = ["queue", "prefill_wait", "prefill", "slot_wait", "memory_wait", "link_wait", "copy", "worker_wait"]
    hidden = [*parts, "worker", "gap_s", "phase", *(() if named else ("prefill_worker", "decode_worker"))]
    return table.drop(columns=hidden), table.loc[away, parts]


def read(dump: pd.DataFrame) -> pd.DataFrame:
    """The request table of a dump that was never written to a file."""
    return tidy(dump, Source("simulation", "generated dump"))
