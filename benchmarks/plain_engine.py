"""One engine's step loop on SimPy, a step and a request at a time. It shares no code with the library's simulator.

It is the oracle of the tests, and the system on which predictions and plans are really tried. Its runs are synthetic.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import simpy


@dataclass(frozen=True)
class Server:
    step_s: float = 0.015
    per_sequence_s: float = 1e-4
    per_context_token_s: float = 1e-7
    per_prefill_token_s: float = 6e-5
    max_num_seqs: float = 256
    max_num_batched_tokens: float = 2048
    kv_cache_tokens: float = math.inf
    prefill_first: bool = False  # SGLang's order of steps and of preemption, and its reserve for outputs
    output_reserve: float = 4096  # the most that it then keeps free for one request
    replicas: int = 1
    noise: float = 0.0  # of each step's time
    round_robin: bool = False
    per_prefill_pair_s: float = 0.0  # of a prompt token and an earlier one
    # Faults
    first_replica_slowness: float = 1.0
    others_ready_s: float = 0.0  # until then, the first replica gets all requests
    cliff: tuple[float, float] = (math.inf, 0.0)  # a batch size, and what a step with more sequences takes longer
    stall: tuple[float, float] = (math.inf, 0.0)  # a period and a length
    doubles_after_s: float = math.inf  # steps slow down evenly
    front_end_per_token_s: float = 0.0  # in one process


@dataclass(eq=False)
class Sequence:
    prompt: int
    output: int
    finished: simpy.Event
    cached: int = 0
    made: int = 0
    left: int = 0  # tokens still to be computed before the next one is made
    first: float = math.nan
    tokens_at: list[float] = field(default_factory=list)


class Loop:
    def __init__(self, env: simpy.Environment, server: Server, seed: int, slowness: float = 1.0) -> None:
        self.slowness = slowness
        self.next_stall = server.stall[0]
        self.env, self.server, self.rng = env, server, np.random.default_rng(seed)
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.woken = env.event()
        env.process(self.run())

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        if not self.woken.triggered:
            self.woken.succeed()

    def admit(self, sequence: Sequence) -> int:
        """Return the tokens that it finds in the prefix cache."""
        return sequence.cached

    def memory(self, sequences: list[Sequence]) -> int:
        """What they hold once the next step has made its tokens."""
        return sum(each.prompt + each.made + 1 for each in sequences)

    def memory_to_admit(self, new: Sequence) -> float:
        if not self.server.prefill_first:
            return self.memory([*self.running, new])
        total = 0.0
        for each in [*self.running, new]:
            being_made = each is new or each.left > 0
            total += each.prompt + min(each.output, each.made + being_made + self.server.output_reserve)
        return total

    def schedule(self) -> tuple[list[Sequence], dict[Sequence, int]]:
        server, preempted = self.server, False
        while self.memory(self.running) > server.kv_cache_tokens and len(self.running) > 1:
            if server.prefill_first:
                self.waiting.append(min(reversed(self.running), key=lambda each: (each.made, -each.prompt)))
                self.running.remove(self.waiting[-1])
            else:
                self.waiting.insert(0, self.running.pop())
            preempted = True
        decoding, chunks = [each for each in self.running if not each.left], {}
        budget = server.max_num_batched_tokens - (0 if server.prefill_first else len(decoding))
        for each in [each for each in self.running if each.left] + ([] if preempted else self.waiting):
            if budget <= 0:
                break
            if each not in self.running:
                full = self.running and self.memory_to_admit(each) > server.kv_cache_tokens
                if full or len(self.running) >= server.max_num_seqs:
                    break
                self.running.append(self.waiting.pop(0))
                each.left = each.prompt + each.made - self.admit(each)
            chunks[each] = min(each.left, budget)
            budget -= chunks[each]
        return [] if chunks and server.prefill_first else decoding, chunks

    def run(self) -> Iterator[simpy.Event]:
        server = self.server
        while True:
            if not self.running and not self.waiting:
                self.woken = self.env.event()
                yield self.woken
            decoding, chunks = self.schedule()
            step_s = server.step_s + server.per_prefill_token_s * sum(chunks.values())
            step_s += sum(server.per_sequence_s + server.per_context_token_s * (s.prompt + s.made) for s in decoding)
            pairs = (chunk * (each.prompt + each.made - each.left + chunk / 2) for each, chunk in chunks.items())
            step_s += server.per_prefill_pair_s * sum(pairs)
            step_s += server.cliff[1] * (len(decoding) > server.cliff[0])
            step_s *= self.slowness * (1 + self.env.now / server.doubles_after_s)
            if self.env.now >= self.next_stall:
                step_s += server.stall[1]
                self.next_stall = self.env.now + server.stall[0]
            yield self.env.timeout(step_s * self.rng.lognormal(0, server.noise))
            for each, chunk in chunks.items():
                each.left -= chunk
            for each in decoding + [each for each in chunks if not each.left]:
                each.first, each.made = each.first if each.made else self.env.now, each.made + 1
                each.tokens_at.append(self.env.now)
                if each.made == each.output:
                    self.running.remove(each)
                    each.finished.succeed()


def traffic(
    count: int = 400, per_s: float = 4, seed: int = 0, prompt: float = 500, output: float = 120
) -> pd.DataFrame:
    """Poisson arrivals, and log-normal lengths with these medians."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "t_proxy_recv": rng.exponential(1 / per_s, count).cumsum(),
            "input_length": (prompt * rng.lognormal(0, 0.7, count)).astype(int) + 1,
            "output_length": (output * rng.lognormal(0, 0.5, count)).astype(int) + 1,
        }
    )


def serve(
    server: Server, requests: pd.DataFrame, *, clients: int = 0, seed: int = 0, extras: Iterable[str] = ()
) -> pd.DataFrame:
    """What a client would record, with any of the `extras` "decode_worker" and "gaps_s". `clients` ignore the arrivals.

    By default each request goes to the replica with the fewest.
    """
    env, rows = simpy.Environment(), requests.to_dict("records")
    slowness = [server.first_replica_slowness] + [1.0] * (server.replicas - 1)
    loops = [Loop(env, server, seed + number, factor) for number, factor in enumerate(slowness)]
    turns = itertools.cycle(loops)
    front_end = simpy.Resource(env)

    def route() -> Loop:
        if env.now < server.others_ready_s:
            return loops[0]
        return next(turns) if server.round_robin else min(loops, key=lambda loop: len(loop.running) + len(loop.waiting))

    def send(own: Iterator[dict[Any, Any]]) -> Iterator[simpy.Event]:
        for row in own:
            yield env.timeout(0 if clients else row["t_proxy_recv"])
            sequence, row["t_proxy_recv"] = Sequence(row["input_length"], row["output_length"], env.event()), env.now
            if server.front_end_per_token_s:
                with front_end.request() as turn:
                    yield turn
                    yield env.timeout(server.front_end_per_token_s * sequence.prompt)
            loop = route()
            loop.add(sequence)
            yield sequence.finished
            known = {"decode_worker": f"pod{loops.index(loop)}", "gaps_s": np.diff(sequence.tokens_at).tolist()}
            row |= {"t_first_token": sequence.first, "t_done": env.now} | {name: known[name] for name in extras}

    for own in itertools.repeat(iter(rows), clients) if clients else ([row] for row in rows):
        env.process(send(iter(own)))
    env.run()
    return pd.DataFrame(rows).assign(synthetic=True)
