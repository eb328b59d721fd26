"""Synthetic dumps whose cause is known."""

from dataclasses import replace
from math import inf
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.source import Source
from ..core.stats import Array
from ..core.table import OFFLOAD_CLASS
from ..core.tidy import tidy
from ..engine.simulation import simulate
from ..engine.system import Engine, Link, Pool, StepCost, System, Workload
from ..pipeline.causes import CAUSES

KNOWN_CAUSES = [cause for cause in CAUSES if cause != "too_few"]
_STEP_OVER_COPY, _SLOTS = 6, 2
_TICK_S = 1e-6  # a step so short that it only counts out each request's own decode time


def synthetic_dump(
    cause: str,
    *,
    transfers: int = 400,
    seed: int = 0,
    setup_s: float = 0.08,
    s_per_1k: float = 0.021,
    noise: float = 0.05,
    utilisation: float = 0.7,
    link_speed: float = 1.0,
    workers: int = 4,
    block_tokens: int = 8192,
    slow_factor: float = 3.0,
    capacity_tokens: int = 140_000,
) -> pd.DataFrame:
    """A synthetic request table in which one known cause sets KV time.

    Args:
        cause: Any cause that `diagnose` names. `unexplained` is noise, and under `decode_step` a step takes as long
            as six typical copies.
        transfers: How many requests are offloaded. Half as many again are served in place.
        seed: The same seed gives the same traffic.
        setup_s: A transfer's fixed cost.
        s_per_1k: Its cost for 1,000 tokens.
        noise: The spread of the log of that cost.
        utilisation: The share of the time for which the bursty arrivals would keep one link busy.
        link_speed: Divides the cost per token and changes nothing else.
        workers: The number of decode workers.
        block_tokens: The block size, under `blocks`.
        slow_factor: How much slower the worker d1 is, under `slow_worker`.
        capacity_tokens: Each worker's room, under `decode_memory`.

    Returns:
        The request table, labelled as synthetic.

    Example:
        >>> import servebench_lib as sb
        >>> sb.kv.diagnose(sb.kv.synthetic_dump("slow_worker")).worker
        'd1'
    """
    if cause not in KNOWN_CAUSES:
        raise InputError(f"cause={cause!r}: expected one of {', '.join(KNOWN_CAUSES)}")
    require_positive(
        transfers=transfers,
        s_per_1k=s_per_1k,
        utilisation=utilisation,
        link_speed=link_speed,
        workers=workers,
        block_tokens=block_tokens,
        capacity_tokens=capacity_tokens,
    )
    rng, n = np.random.default_rng(seed), transfers
    tokens = np.clip(rng.lognormal(np.log(44_000), 0.45, n), 20_000, 119_000).astype(int)
    cached = (tokens * rng.choice([0, 0, 0.2, 0.5], n)).astype(int)
    output = rng.integers(50, 500, n)
    worker = rng.integers(0, workers, n)
    pace = np.repeat(rng.lognormal(-0.18, 0.6, n // 10 + 1), 10)[:n]  # mean 1, held for a burst
    received = rng.exponential(pace * 48.5 * s_per_1k / utilisation).cumsum()
    queue_s, prefill_noise = rng.uniform(0.002, 0.012, n), rng.lognormal(0, 0.05, n)
    step_s = _STEP_OVER_COPY * (setup_s + 48.5 * s_per_1k) if cause == "decode_step" else s_per_1k
    decode_s, copy_noise = output * step_s * rng.lognormal(0, 0.05, n), rng.lognormal(0, noise, n)
    offloaded = pd.DataFrame(
        {
            "route_class": OFFLOAD_CLASS,
            "input_length": tokens,
            "cache_hit": cached,
            "output_length": output,
            "decode_worker": [f"d{w}" for w in worker],
            "t_proxy_recv": received,
        }
    )
    prefill_done = received + queue_s + (0.1 + 4e-5 * (tokens - cached)) * prefill_noise
    link = Link(setup_s, per_token_s=s_per_1k / 1000 / link_speed, waits_for_step=cause == "decode_step")
    changes: dict[str, dict[str, Any]] = {
        "shared_link": {"sharing": "processor sharing"},
        "serial_link": {"sharing": "fcfs"},
        "blocks": {"block_tokens": block_tokens},
        "slow_worker": {"slow": {(None, 1): slow_factor}},
        "polling": {"poll_s": 100 * s_per_1k},
        "recompute": {"sharing": "fcfs"},
        "unexplained": {"setup_s": 0.0, "fixed_s": setup_s},
    }
    if cause == "unexplained":
        copy_noise *= rng.lognormal(0.5, 0.7, n)
    if cause == "recompute":
        copy_noise *= (1 + tokens / 48_500) / 2.2
    tick_s = step_s if link.waits_for_step else _TICK_S
    engine = Engine(
        StepCost(tick_s), kv_cache_tokens=capacity_tokens if cause == "decode_memory" else inf, memory="prompt"
    )
    engine = replace(engine, max_num_seqs=_SLOTS) if cause == "decode_slots" else engine
    order = prefill_done.argsort()
    workload = Workload.of(
        prefill_done,
        tokens,
        output,
        offloaded=True,
        steps=np.rint(decode_s / tick_s).astype(int),
        decode_worker=worker,
        copy_factor=copy_noise,
    )
    stamps = simulate(System(Pool(engine, workers), link=replace(link, **changes.get(cause, {}))), workload.take(order))
    first = stamps.first[order.argsort()]
    if cause == "worker_stall":
        first = _after_stalls(first, worker, 600 * s_per_1k, rng)
    offloaded = offloaded.assign(
        t_prefill_sent=received + queue_s,
        t_prefill_done=prefill_done,
        t_first_token=first,
        t_done=stamps.done[order.argsort()] if link.waits_for_step else first + decode_s,
    )
    rows = pd.concat([offloaded, _in_place(n // 2, received[-1], workers, rng)])
    rows = rows.sort_values("t_proxy_recv", ignore_index=True)
    rows = rows.assign(request_id=[f"req-{i}" for i in range(len(rows))], synthetic=True)
    return tidy(rows, Source(f"{cause}, seed {seed}", "generated dump"))


def _after_stalls(ready: Array, worker: Array, stall_s: float, rng: np.random.Generator) -> Array:
    """Each worker is free and stalled by turns, for about `stall_s` each. After a stall it notices them one by one."""
    edges = rng.uniform(0.5, 1.5, (worker.max() + 1, 2 * int(ready.max() / stall_s) + 4)).cumsum(axis=1) * stall_s
    passed = (edges[worker] <= ready[:, None]).sum(axis=1)
    return np.where(passed % 2, edges[worker, passed], ready) + rng.uniform(0, stall_s / 3000, len(ready))


def _in_place(n: int, span_s: float, workers: int, rng: np.random.Generator) -> pd.DataFrame:
    tokens = np.clip(rng.lognormal(np.log(9_000), 0.8, n), 200, 60_000).astype(int)
    cached = (tokens * rng.choice([0, 0.5, 0.9], n)).astype(int)
    output, received = rng.integers(50, 500, n), rng.uniform(0, span_s, n)
    first = received + (0.05 + (tokens - cached) * 1.2e-4) * rng.lognormal(0, 0.15, n)
    classes = np.array(["WARM", "MEDIUM", "HEAVY_COLO"])
    return pd.DataFrame(
        {
            "route_class": classes[np.digitize(tokens - cached, [2_000, 20_000])],
            "input_length": tokens,
            "cache_hit": cached,
            "output_length": output,
            "decode_worker": [f"d{w}" for w in rng.integers(0, workers, n)],
            "t_proxy_recv": received,
            "t_first_token": first,
            "t_done": first + output * 0.02,
        }
    )
