"""Agent traffic on SimPy engines: an offload proxy, and sessions with a prefix cache of blocks. All of it is synthetic.

It shares no code with the library's simulator.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import simpy
from plain_engine import Loop, Sequence, Server
from system import SharedLink

Process = Iterator[simpy.Event]
ENGINE = Server(0.012, 1.5e-4, 2e-8, 5e-5, max_num_batched_tokens=8192, noise=0.03, per_prefill_pair_s=8e-10)
BLOCK = 256


@dataclass(frozen=True)
class Policy:
    """Prompts with more uncached tokens than `offload_above` go to a prefill worker. With none, those decode too."""

    offload_above: float = math.inf
    prefill_workers: int = 2
    instances: int = 6
    link_tokens_per_s: float = 40_000
    setup_s: float = 0.05


def heavy_traffic(count: int, per_s: float, seed: int) -> pd.DataFrame:
    """Return Poisson arrivals of long prompts, most of which are largely cached."""
    rng = np.random.default_rng(seed)
    length = rng.lognormal(np.log(30_000), 0.6, count).clip(2000, 120_000).astype(int)
    cached_share = np.where(rng.random(count) < 0.7, rng.uniform(0.85, 0.99, count), rng.uniform(0, 0.3, count))
    return pd.DataFrame(
        {
            "request_id": [f"r{number}" for number in range(count)],
            "t_proxy_recv": rng.exponential(1 / per_s, count).cumsum(),
            "input_length": length,
            "cache_hit": (length * cached_share).astype(int),
            "output_length": rng.lognormal(np.log(250), 0.5, count).astype(int) + 2,
        }
    )


def _least_loaded(loads: list[float], rng: np.random.Generator) -> int:
    return int(rng.choice(np.flatnonzero(np.array(loads) == min(loads))))


def serve_with_offloading(policy: Policy, requests: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Return the proxy's dump. It sends each request to the decoder with the fewest, over that decoder's own link."""
    env = simpy.Environment()
    rng = np.random.default_rng(seed)
    prefill_workers = policy.prefill_workers if policy.offload_above < math.inf else 0
    decoders = [Loop(env, ENGINE, seed + number) for number in range(policy.instances - prefill_workers)]
    prefillers = [Loop(env, ENGINE, seed + 100 + number) for number in range(prefill_workers)]
    links = [SharedLink(env) for _ in decoders]
    in_flight = [0.0] * len(decoders)
    tokens_queued = [0.0] * prefill_workers

    def offload(row: dict[Any, Any], decoder: int) -> Process:
        worker = _least_loaded(tokens_queued, rng)
        prompt = Sequence(row["input_length"], 1, env.event(), cached=row["cache_hit"])
        row |= {"route_class": "HEAVY_OFFLOAD", "prefill_worker": f"p{worker}", "t_prefill_sent": env.now}
        tokens_queued[worker] += prompt.prompt - prompt.cached
        prefillers[worker].add(prompt)
        yield prompt.finished
        tokens_queued[worker] -= prompt.prompt - prompt.cached
        row["t_prefill_done"] = env.now
        yield env.timeout(policy.setup_s)
        yield from links[decoder].move(row["input_length"] / policy.link_tokens_per_s)

    def serve(row: dict[Any, Any]) -> Process:
        yield env.timeout(row["t_proxy_recv"])
        decoder = _least_loaded(in_flight, rng)
        in_flight[decoder] += 1
        sequence = Sequence(row["input_length"], row["output_length"], env.event(), cached=row["cache_hit"])
        uncached = row["input_length"] - row["cache_hit"]
        row["route_class"] = "WARM" if uncached < 5000 else "COLD"
        if uncached > policy.offload_above:
            yield from offload(row, decoder)
            sequence.cached = sequence.prompt - 1
        decoders[decoder].add(sequence)
        yield sequence.finished
        in_flight[decoder] -= 1
        row |= {"decode_worker": f"d{decoder}", "t_first_token": sequence.first, "t_done": env.now}

    rows = requests.to_dict("records")
    for row in rows:
        env.process(serve(row))
    env.run()
    return pd.DataFrame(rows).assign(synthetic=True)
