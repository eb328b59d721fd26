"""Synthetic dumps whose cause is known."""

from dataclasses import replace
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
_TYPICAL_K = 48.5  # the mean offloaded prompt, in thousands of tokens
_STEP_OVER_COPY = 6  # under `decode_step`
_SLOTS = 2  # under `decode_slots`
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
    """Return a synthetic request table in which one known cause sets KV time.

    Args:
        cause: Any cause that `diagnose` names. `unexplained` is noise, and under `decode_step` a step takes as long
            as six typical transfers.
        transfers: How many requests are offloaded. Half as many again are colocated.
        seed: The same seed gives the same traffic.
        setup_s: A transfer's fixed cost.
        s_per_1k: Its cost for 1,000 tokens.
        noise: The spread of the log of that cost.
        utilisation: The share of the time for which the bursty arrivals would keep one link busy.
        link_speed: Divides the cost per token and changes nothing else.
        workers: The number of decode workers.
        block_tokens: The block size, under `blocks`.
        slow_factor: How much slower the worker d1 is, under `slow_worker`.
        capacity_tokens: Each worker's KV cache, under `decode_memory`.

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
    rng = np.random.default_rng(seed)
    rows = _offloaded(transfers, s_per_1k, utilisation, workers, rng)
    tokens, output, worker = rows[["input_length", "output_length", "decode_worker"]].to_numpy().T
    step_s = _STEP_OVER_COPY * (setup_s + _TYPICAL_K * s_per_1k) if cause == "decode_step" else s_per_1k
    decode_s = output * step_s * rng.lognormal(0, 0.05, transfers)
    copy_factor = rng.lognormal(0, noise, transfers)
    if cause == "unexplained":
        copy_factor *= rng.lognormal(0.5, 0.7, transfers)
    if cause == "recompute":
        copy_factor *= (1 + tokens / (_TYPICAL_K * 1000)) / 2.2

    link_settings: dict[str, dict[str, Any]] = {
        "shared_link": {"sharing": "processor sharing"},
        "serial_link": {"sharing": "fcfs"},
        "blocks": {"block_tokens": block_tokens},
        "slow_worker": {"slow": {(None, 1): slow_factor}},
        "polling": {"poll_s": 100 * s_per_1k},
        "recompute": {"sharing": "fcfs"},
        "unexplained": {"setup_s": 0.0, "fixed_s": setup_s},
    }
    link = Link(setup_s, per_token_s=s_per_1k / 1000 / link_speed, waits_for_step=cause == "decode_step")
    link = replace(link, **link_settings.get(cause, {}))
    tick_s = step_s if link.waits_for_step else _TICK_S
    engine = Engine(StepCost(tick_s), memory="prompt")
    if cause == "decode_memory":
        engine = replace(engine, kv_cache_tokens=capacity_tokens)
    if cause == "decode_slots":
        engine = replace(engine, max_num_seqs=_SLOTS)

    ready = rows["t_prefill_done"].to_numpy()
    workload = Workload.of(
        ready,
        tokens,
        output,
        offloaded=True,
        steps=np.rint(decode_s / tick_s).astype(int),
        decode_worker=worker,
        copy_factor=copy_factor,
    )
    order = ready.argsort()
    stamps = simulate(System(Pool(engine, workers), link=link), workload.take(order))
    first = stamps.first[order.argsort()]
    if cause == "worker_stall":
        first = _after_stalls(first, worker, 600 * s_per_1k, rng)
    rows["t_first_token"] = first
    rows["t_done"] = stamps.done[order.argsort()] if link.waits_for_step else first + decode_s

    rows = pd.concat([rows, _colocated(transfers // 2, rows["t_proxy_recv"].max(), workers, rng)])
    rows = rows.sort_values("t_proxy_recv", ignore_index=True)
    rows["decode_worker"] = "d" + rows["decode_worker"].astype(str)
    rows["request_id"] = "req-" + rows.index.astype(str)
    return tidy(rows.assign(synthetic=True), Source(f"{cause}, seed {seed}", "generated dump"))


def _offloaded(n: int, s_per_1k: float, utilisation: float, workers: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return long prompts that arrive in bursts, with their timestamps up to the end of prefill."""
    tokens = np.clip(rng.lognormal(np.log(44_000), 0.45, n), 20_000, 119_000).astype(int)
    cached = (tokens * rng.choice([0, 0, 0.2, 0.5], n)).astype(int)
    rows = pd.DataFrame({"route_class": OFFLOAD_CLASS, "input_length": tokens, "cache_hit": cached})
    rows["output_length"] = rng.integers(50, 500, n)
    rows["decode_worker"] = rng.integers(0, workers, n)
    pace = np.repeat(rng.lognormal(-0.18, 0.6, n // 10 + 1), 10)[:n]  # mean 1, held for a burst
    rows["t_proxy_recv"] = rng.exponential(pace * _TYPICAL_K * s_per_1k / utilisation).cumsum()
    rows["t_prefill_sent"] = rows["t_proxy_recv"] + rng.uniform(0.002, 0.012, n)
    rows["t_prefill_done"] = rows["t_prefill_sent"] + (0.1 + 4e-5 * (tokens - cached)) * rng.lognormal(0, 0.05, n)
    return rows


def _after_stalls(ready: Array, worker: Array, stall_s: float, rng: np.random.Generator) -> Array:
    """Return when each transfer is noticed by a worker that is free and stalled by turns, for about `stall_s`."""
    edges = rng.uniform(0.5, 1.5, (worker.max() + 1, 2 * int(ready.max() / stall_s) + 4)).cumsum(axis=1) * stall_s
    passed = (edges[worker] <= ready[:, None]).sum(axis=1)
    return np.where(passed % 2, edges[worker, passed], ready) + rng.uniform(0, stall_s / 3000, len(ready))


def _colocated(n: int, span_s: float, workers: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return shorter prompts that are prefilled on their decode worker."""
    tokens = np.clip(rng.lognormal(np.log(9_000), 0.8, n), 200, 60_000).astype(int)
    cached = (tokens * rng.choice([0, 0.5, 0.9], n)).astype(int)
    rows = pd.DataFrame({"input_length": tokens, "cache_hit": cached})
    rows["route_class"] = np.take(["WARM", "MEDIUM", "HEAVY_COLO"], np.digitize(tokens - cached, [2_000, 20_000]))
    rows["output_length"] = rng.integers(50, 500, n)
    rows["t_proxy_recv"] = rng.uniform(0, span_s, n)
    rows["t_first_token"] = rows["t_proxy_recv"] + (0.05 + (tokens - cached) * 1.2e-4) * rng.lognormal(0, 0.15, n)
    rows["t_done"] = rows["t_first_token"] + rows["output_length"] * 0.02
    rows["decode_worker"] = rng.integers(0, workers, n)
    return rows
