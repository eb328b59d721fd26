"""Agent traffic on SimPy engines: an offload proxy, and sessions with a prefix cache of blocks. All of it is synthetic.

It shares no code with the library's simulator.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class Fleet:
    """Replicas for sessions. Between two turns, one driver process spends `reply_per_token_s` on the reply."""

    replicas: int = 1
    kv_cache_tokens: int = 120_000
    router: str = "round-robin"  # or "affinity"
    shared_tokens: int = 1024
    reply_per_token_s: float = 0.0


class CachingLoop(Loop):
    """An engine whose finished requests leave their blocks in an LRU cache, in the room that running ones leave."""

    def __init__(self, env: simpy.Environment, fleet: Fleet, seed: int) -> None:
        super().__init__(env, replace(ENGINE, kv_cache_tokens=fleet.kv_cache_tokens), seed)
        self.shared_blocks = fleet.shared_tokens // BLOCK
        self.blocks: OrderedDict[tuple[int, int], None] = OrderedDict()
        self.sessions: dict[Sequence, int] = {}
        self.hits: dict[Sequence, int] = {}

    def memory(self, sequences: list[Sequence]) -> int:
        return super().memory(sequences) - max(len(sequences) - 1, 0) * self.shared_blocks * BLOCK

    def admit(self, sequence: Sequence) -> int:
        room = (self.server.kv_cache_tokens - self.memory(self.running[:-1])) // BLOCK
        while self.blocks and len(self.blocks) > room:
            self.blocks.popitem(last=False)
        own = [(self.sessions[sequence], block) for block in range(self.shared_blocks, sequence.prompt // BLOCK)]
        found = len(list(itertools.takewhile(self.blocks.__contains__, own)))
        for block in own:
            self.blocks.pop(block, None)
        tokens = min((self.shared_blocks + found) * BLOCK, sequence.prompt - 1)
        self.hits.setdefault(sequence, tokens)
        return tokens

    def keep(self, sequence: Sequence) -> None:
        """Cache a finished request's blocks, with its first as the most recently used."""
        for block in reversed(range(self.shared_blocks, (sequence.prompt + sequence.output) // BLOCK)):
            self.blocks[self.sessions[sequence], block] = None


def session_traffic(count: int, per_s: float, seed: int, turns: int = 7) -> pd.DataFrame:
    """Return the turns of sessions whose prompts grow. With an infinite rate, all start together."""
    rng = np.random.default_rng(seed)
    rows = []
    for session, start_s in enumerate(rng.exponential(1 / per_s, count).cumsum()):
        prompt = int(rng.uniform(2000, 5000))
        for _ in range(rng.integers(2, 2 * turns - 1)):
            output = int(rng.lognormal(np.log(80), 0.5)) + 2
            tool_s = rng.lognormal(0.7, 0.8)
            rows.append((session, start_s, prompt, output, tool_s))
            prompt += output + int(rng.lognormal(np.log(1200), 0.6))
    return pd.DataFrame(rows, columns=["session_id", "start_s", "input_length", "output_length", "tool_s"])


def serve_sessions(fleet: Fleet, turns: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Return a dump of these sessions. Each turn is sent once the driver and then its tool are done with the last."""
    env = simpy.Environment()
    loops = [CachingLoop(env, fleet, seed + number) for number in range(fleet.replicas)]
    in_turn = itertools.cycle(range(fleet.replicas))
    driver = simpy.Resource(env)
    rows = turns.to_dict("records")

    def converse(own: list[dict[Any, Any]]) -> Process:
        yield env.timeout(own[0]["start_s"])
        for row in own:
            number = row["session_id"] % fleet.replicas if fleet.router == "affinity" else next(in_turn)
            sequence = Sequence(row["input_length"], row["output_length"], env.event())
            row |= {"t_proxy_recv": env.now, "decode_worker": f"w{number}"}
            loops[number].sessions[sequence] = row["session_id"]
            loops[number].add(sequence)
            yield sequence.finished
            loops[number].keep(sequence)
            row |= {"cache_hit": loops[number].hits[sequence], "t_first_token": sequence.first, "t_done": env.now}
            with driver.request() as turn:
                yield turn
                yield env.timeout(fleet.reply_per_token_s * (sequence.prompt + sequence.output))
            yield env.timeout(row["tool_s"])

    for _, own in itertools.groupby(rows, lambda row: row["session_id"]):
        env.process(converse(list(own)))
    env.run()
    return pd.DataFrame(rows).drop(columns="start_s").assign(synthetic=True)
