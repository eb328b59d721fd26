"""What is simulated: an engine's costs and limits, the layout of a system, and the requests that it gets."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ..core.stats import Array
from .stalls import Stalls

PREFILL: Any = slice(3, 7)  # the costs of prompts, in `StepCost`


class StepCost(NamedTuple):
    """A step's time is the sum of these, each times how much of it the step holds."""

    step_s: float = 0.0
    per_sequence_s: float = 0.0  # that decodes a token
    per_context_token_s: float = 0.0  # of those sequences
    per_prefill_token_s: float = 0.0
    per_prefill_pair_s: float = 0.0  # attention: a prefilled token and one before it
    per_prompt_s: float = 0.0  # that the step finishes
    per_prefill_step_s: float = 0.0  # once, if it holds any prompt, as when such a step has no full CUDA graph
    per_root_sequence_s: float = 0.0  # times the batch's square root, as when each sequence wakes fewer new experts

    def scaled(self, factor: float) -> "StepCost":
        """Return the costs of an engine that takes this many times as long."""
        return StepCost(*(cost * factor for cost in self))

    def faster_prefill(self, factor: float) -> "StepCost":
        """Return the costs with prefill this many times as fast."""
        costs = np.array(self)
        costs[PREFILL] /= factor
        return StepCost(*costs.tolist())

    def prefill_s(self, prompt: Any, uncached: Any) -> Any:
        """What a prompt adds to the steps that it is in."""
        return self.per_prompt_s + uncached * (
            self.per_prefill_token_s + self.per_prefill_pair_s * (prompt - uncached / 2)
        )


@dataclass(frozen=True)
class Engine:
    """One step loop. The limits have vLLM's names."""

    cost: StepCost = field(default_factory=StepCost)
    free_tokens: float = 0  # up to which a step is bound by memory bandwidth, not compute; 0 for plain linear costs
    max_num_seqs: float = inf
    max_num_batched_tokens: float = inf
    kv_cache_tokens: float = inf
    long_prefill_token_threshold: float = inf  # the most that one prompt gets of a step
    chunked_prefill: bool = True  # otherwise a step takes whole prompts, and at least one
    prefill_first: bool = False  # as in SGLang: decoding stops while a prompt can be prefilled
    async_scheduling: bool = False  # the next step is fixed while this one runs
    # A request's KV memory grows with its output and may be preempted, or is reserved as it is admitted.
    memory: Literal["grows", "prompt", "prompt and output"] = "grows"
    # Where memory grows, admission keeps room for each request's remaining output up to this many tokens, as in SGLang.
    output_reserve: float = 0
    host_cache_tokens: float = 0  # a second tier for sessions' histories
    host_per_token_s: float = 0.0  # to reload one, while the steps go on
    cached_first: bool = False  # the waiting request with the longest cached prefix goes first
    all_experts_batch: float = inf  # beyond which `per_root_sequence_s` adds no more
    cliff_batch: float = inf  # a step with more sequences takes `cliff_s` longer
    cliff_s: float = 0.0


@dataclass(frozen=True)
class Pool:
    """Engines of one kind behind a router. With no `count`, every request finds one free."""

    engine: Engine
    count: int | None = 1
    # For the requests that name no worker, the router picks the one with the least of this, or the next in turn.
    # With affinity, a session stays where its first turn went, which is the one with the fewest tokens.
    load: Literal["requests", "tokens", "seconds", "round robin", "affinity"] = "requests"
    overlap: float = 0.0  # the share of a prompt's time for which it keeps no other waiting, as in a pipeline
    slowness: Mapping[int, float] = field(default_factory=dict)  # of the slow engines, by number
    ready_s: Mapping[int, float] = field(default_factory=dict)  # when the late engines take their first request
    lockstep: bool = False  # all engines begin and end each step together

    def with_engine(self, **changes: Any) -> Self:
        return replace(self, engine=replace(self.engine, **changes))


@dataclass(frozen=True)
class Link:
    """What carries KV from a prefill worker to a decode worker."""

    setup_s: float = 0.0  # during which a transfer does not occupy the link
    fixed_s: float = 0.0
    per_token_s: float = 0.0
    sharing: Literal["none", "processor sharing", "fcfs"] = "none"
    per: Literal["prefill worker", "decode worker", "pair", None] = None  # None is one link for all
    sends_cached: bool = True
    block_tokens: float = 1
    slow: Mapping[tuple[int | None, int | None], float] = field(default_factory=dict)  # by prefill and decode worker
    handshake_s: float = 0.0  # before decode memory is asked for
    reserves_first: bool = True  # decode memory is granted before the transfer, not after it
    waits_for_step: bool = True  # a decode worker notices a transfer only between steps
    waits_for_local_prefill: bool = False  # and not while `System.local_prefill` works for it
    poll_s: float = 0.0  # and only at ticks this far apart


@dataclass(frozen=True)
class System:
    """Replicas that serve requests whole, or prefill and decode workers with a link between them.

    Attributes:
        decode: The engines that decode. They also prefill the requests that are not offloaded.
        local_prefill: Prefills those requests instead, beside each decode worker, so that its steps are not held up.
        local_memory: Whether they then count towards its KV memory and its sequence cap.
        overhead_s: Before an engine has a request, as in the HTTP server and the tokeniser.
        slow_overhead_per_token_s: What a request adds to that for each unit of `slowness` beyond 1, as its prefill does
            on a slow replica.
        front_end_queues: Whether one process does that work, for one request at a time.
        replies_queue: Whether one process handles every reply between a session's turns.
        slow_requests: Whether the workload's `slowness` applies.
    """

    decode: Pool
    prefill: Pool | None = None
    link: Link = field(default_factory=Link)
    local_prefill: Pool | None = None
    local_memory: bool = True
    overhead_s: float = 0.0
    overhead_per_token_s: float = 0.0
    slow_overhead_per_token_s: float = 0.0
    front_end_queues: bool = False
    replies_queue: bool = True
    stalls: Stalls | None = None
    slow_requests: bool = True

    @property
    def overhead(self) -> tuple[float, float, float]:
        return self.overhead_s, self.overhead_per_token_s, self.slow_overhead_per_token_s * self.slow_requests

    def with_overhead(self, costs: ArrayLike) -> Self:
        fixed_s, per_token_s, slow_s = np.asarray(costs, float).tolist()
        return replace(self, overhead_s=fixed_s, overhead_per_token_s=per_token_s, slow_overhead_per_token_s=slow_s)

    def without_faults(self) -> Self:
        """Return the system with every fault that the residual check can find removed."""
        decode = replace(self.decode.with_engine(cliff_s=0.0), slowness={}, ready_s={}, lockstep=False)
        link = replace(self.link, slow={})
        return replace(self, decode=decode, link=link, front_end_queues=False, stalls=None, slow_requests=False)

    def with_decode(self, **changes: Any) -> Self:
        """With these fields of the decode engine changed."""
        return replace(self, decode=self.decode.with_engine(**changes))


@dataclass(frozen=True)
class Workload:
    """Arrays have an element a request, in order of arrival.

    Attributes:
        arrival_s: From the start. With `clients`, how long the client thinks before it sends this request.
        follows: Whether a request is the next turn of the one before it. Its `arrival_s` is then the gap between them,
            after that one's `reply_s`. Only the first turns are in order of arrival.
        reusable: Given the `shared_tokens` of all sessions, the most that a later turn can find of its history. Each
            engine's prefix cache then decides what it does find.
        steps: The decode steps after the first token: one a token, but for speculation or a residual.
        slowness: Multiplies those steps, for a fault that the run shows in its requests but not in its engines.
        prefill_worker: Its number, or -1 to let the router choose. So is `decode_worker`.
        prefill_factor: Of the prompt's fitted cost, as `copy_factor` is of the transfer's.
        overhead_factor: Of the system's overhead.
        between_s: Time between prefill and the transfer.
        blocks: The hashes of each prompt's blocks. Given these, each engine's prefix cache decides what is `uncached`.
        clients: Of a closed loop, which each wait for their answer; 0 for an open loop.
    """

    arrival_s: Array
    prompt: Array
    uncached: Array
    output: Array
    steps: Array
    slowness: Array
    offloaded: Array
    prefill_worker: Array
    decode_worker: Array
    prefill_factor: Array
    copy_factor: Array
    overhead_factor: Array
    between_s: Array
    session: Array
    follows: Array
    reply_s: Array
    reusable: Array
    shared_tokens: float | None = None
    blocks: Array | None = None
    block_tokens: int = 1
    clients: int = 0

    @classmethod
    def of(cls, arrival_s: ArrayLike, prompt: ArrayLike, output: ArrayLike, **others: Any) -> Self:
        """Any array may be one value for all. By default nothing is cached or offloaded, and the routers choose."""
        given = {"arrival_s": arrival_s, "prompt": prompt, "uncached": prompt, "output": output, "offloaded": False}
        given |= {"steps": np.subtract(output, 1), "prefill_worker": -1, "decode_worker": -1}
        given |= {"prefill_factor": 1.0, "copy_factor": 1.0, "overhead_factor": 1.0, "slowness": 1.0, "between_s": 0.0}
        given |= {"session": np.arange(np.size(arrival_s)), "follows": False, "reply_s": 0.0, "reusable": 0.0}
        arrays: dict[str, Any] = {
            name: np.broadcast_to(others.pop(name, value), np.shape(arrival_s)) for name, value in given.items()
        }
        return cls(**arrays, **others)

    def __len__(self) -> int:
        return len(self.prompt)

    def overhead_terms(self) -> Array:
        """Return a row for each request, with what each cost in `System.overhead` multiplies."""
        return np.column_stack([np.ones(len(self)), self.prompt, (self.slowness - 1) * self.prompt])

    def take(self, rows: Array) -> Self:
        arrays: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)
