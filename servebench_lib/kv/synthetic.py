"""Synthetic dumps whose cause is known."""

import numpy as np
import pandas as pd

from ..errors import InputError, require_positive
from ..readers.tidy import tidy
from ..source import Source
from ..stats import Array
from ..table import OFFLOAD_CLASS
from . import links

CAUSES = ("size", "shared_link", "serial_link", "blocks", "slow_worker", "decode_memory", "worker_stall", "unexplained")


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
    """A request table in which `cause` sets KV time, with half as many requests served in place.

    Arrivals are bursty and would keep one link busy for `utilisation` of the time. `link_speed`
    divides the per-token cost and changes nothing else, so one seed gives the same traffic on a
    faster link. `noise` is the spread of log cost. The slow worker is d1; `unexplained` is noise.
    """
    if cause not in CAUSES:
        raise InputError(f"cause={cause!r}: expected one of {', '.join(CAUSES)}")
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
    sent = received + rng.uniform(0.002, 0.012, n)
    start = sent + (0.1 + (tokens - cached) * 4e-5) * rng.lognormal(0, 0.05, n)
    decode_s = output * s_per_1k * rng.lognormal(0, 0.05, n)
    moved = np.ceil(tokens / block_tokens) * block_tokens if cause == "blocks" else tokens
    need = moved / 1000 * s_per_1k / link_speed * rng.lognormal(0, noise, n)
    end = start + setup_s + need
    if cause == "shared_link":
        end = links.shared_ends(start + setup_s, need, np.zeros(n))
    elif cause == "serial_link":
        end = links.serial_ends(start + setup_s, need, np.zeros(n))
    elif cause == "slow_worker":
        end += need * (slow_factor - 1) * (worker == 1)
    elif cause == "decode_memory":
        end = links.memory_ends(start, setup_s + need, decode_s, tokens, worker, capacity_tokens)
    elif cause == "worker_stall":
        end = _after_stalls(end, worker, 600 * s_per_1k, rng)
    elif cause == "unexplained":
        end = start + (setup_s + need) * rng.lognormal(0.5, 0.7, n)
    offloaded = pd.DataFrame(
        {
            "route_class": OFFLOAD_CLASS,
            "input_length": tokens,
            "cache_hit": cached,
            "output_length": output,
            "decode_worker": [f"d{w}" for w in worker],
            "t_proxy_recv": received,
            "t_prefill_sent": sent,
            "t_prefill_done": start,
            "t_first_token": end,
            "t_done": end + decode_s,
        }
    )
    rows = pd.concat([offloaded, _in_place(n // 2, received[-1], workers, rng)])
    rows = rows.sort_values("t_proxy_recv", ignore_index=True)
    rows = rows.assign(request_id=[f"req-{i}" for i in range(len(rows))], synthetic=True)
    return tidy(rows, Source(f"{cause}, seed {seed}", "generated dump"))


def _after_stalls(end: Array, worker: Array, stall_s: float, rng: np.random.Generator) -> Array:
    """Each worker alternates between free and busy; what ends while it is busy is seen after."""
    end = end.copy()
    for label in np.unique(worker):
        cycles = int(end.max() / stall_s) + 2
        edges = (rng.uniform(0.5, 1.5, 2 * cycles) * stall_s).cumsum()
        period = np.searchsorted(edges, end)
        stalled = (worker == label) & (period % 2 == 1)
        end[stalled] = edges[period[stalled]] + rng.uniform(0, 0.004, stalled.sum())
    return end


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
