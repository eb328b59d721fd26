"""The changes that can be simulated. `CHANGES` declares each one, and a `Levers` holds values for some of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.errors import InputError, require_positive
from ..core.words import counted
from ..engine.system import System
from ..pipeline.run import DECODE_WORKER, PREFILL_WORKER
from ..pipeline.settings import FLAGS
from ..readers.limits import BUDGET, CAP, KV_CACHE

if TYPE_CHECKING:
    from ..pipeline.model import Model
    from ..pipeline.traffic import Routing

OBJECTIVES = ("ttft", "tpot", "throughput", "makespan")
ROUTERS: dict[str, Routing] = {"round-robin": "round robin", "least-loaded": "requests", "affinity": "affinity"}
NEVER = math.inf  # as a threshold for offloading
LINK_EFFICIENCY = 0.8  # assumed of a link that is given by its rate, as is its setup
LINK_SETUP_S = 0.005
_OWN_WORDS = {NEVER: "never offloading", "affinity": "session affinity"}
_MAX_COUNT = 100_000
_MAX_TOKENS = 10**10
_SMALLEST_USEFUL_BUDGET = 256
_COMMON_BUDGET = 2048  # the smallest default of vLLM and SGLang
_LARGEST_USEFUL_BUDGET = 16_384  # their largest
BUDGET_STEP = 4


class Levers(NamedTuple):
    """The values of some `CHANGES`, made together. A field at its default changes nothing.

    An engine's settings are those of one engine, so of one data-parallel rank.
    """

    link_speed: float = 1.0
    traffic: float = 1.0
    decode_memory: float = 1.0
    skip_cached: bool = False
    prefill_workers: int | None = None
    decode_workers: int | None = None
    prefill_speed: float = 1.0
    mend_slow_worker: bool = False
    offload_above: float | None = None
    clients: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    replicas: int | None = None
    fix_faults: bool = False
    link_gbps: float | None = None
    router: str | None = None
    host_cache_tokens: int | None = None
    host_gbps: float | None = None
    gap_speed: float = 1.0
    parallel_replies: bool = False

    @classmethod
    def checked(cls, arguments: Mapping[str, Any]) -> Levers:
        """Return the changes among a function's arguments, or raise an `InputError` for a meaningless value."""
        names = [name for name in CHANGES if arguments.get(name) is not None]
        return cls(**{name: CHANGES[name].kind.checked(name, arguments[name]) for name in names})

    @property
    def pulled(self) -> dict[str, Any]:
        """The fields that change something, with their values."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}

    @property
    def removes_a_fault(self) -> bool:
        """Whether the change is a repair."""
        return self.fix_faults or self.mend_slow_worker

    @property
    def key(self) -> str:
        """The name of this change for programs, such as "link_speed=2"."""
        pulled = self.pulled.items()
        return ",".join(name if value is True else f"{name}={_key_text(value)}" for name, value in pulled) or "none"

    @property
    def decoders(self) -> int | None:
        """The number of engines that decode, if the change sets it."""
        return self.replicas or self.decode_workers

    @property
    def phrases(self) -> dict[str, str]:
        """Each change in words that hold for any run, in the order of `CHANGES`."""
        pulled = self.pulled
        return {name: change.phrase(pulled[name]) for name, change in CHANGES.items() if name in pulled}

    def clients_of(self, model: Model) -> int:
        """Return a closed loop's clients after the change, which grow with the traffic. An open loop has none."""
        today = model.traffic.clients
        return today and max(round((self.clients or today) * self.traffic), 1)


def _key_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "never" if value == NEVER else f"{value:.10g}"


class Kind(NamedTuple):
    """The values that a change takes. A switch has no `metavar`."""

    parse: Callable[[str], Any]
    metavar: str
    checked: Callable[[str, Any], Any]


def checked_count(name: str, value: int | None, most: int = _MAX_COUNT) -> int | None:
    """Return the value as an `int`, or raise an `InputError` unless it is None or a whole number from 1 to `most`."""
    if value is not None and not (isinstance(value, Real) and 1 <= value <= most and value % 1 == 0):
        raise InputError(f"{name}={value!r}: must be a whole number from 1 to {most:,}")
    return value and int(value)


def _checked_factor(name: str, value: float) -> float:
    require_positive(**{name: value})
    return value


def _checked_threshold(name: str, value: Any) -> float:
    if value == "never":
        return NEVER
    if not (isinstance(value, Real) and float(value) >= 0):
        raise InputError(f'{name}={value!r}: must be a number of tokens, 0 or more, or "never"')
    return float(value)


def _checked_router(name: str, value: str) -> str:
    router = str(value).replace("_", "-")
    if router not in ROUTERS:
        raise InputError(f"{name}={value!r}: must be one of {', '.join(ROUTERS)}")
    return router


ROUTER = Kind(str, "NAME", _checked_router)
FACTOR = Kind(float, "K", _checked_factor)
COUNT = Kind(int, "N", checked_count)
TOKENS = Kind(int, "N", lambda name, value: checked_count(name, value, _MAX_TOKENS))
RATE = FACTOR._replace(metavar="G")
THRESHOLD = Kind(lambda text: text if text == "never" else float(text), "TOKENS", _checked_threshold)
SWITCH = Kind(bool, "", lambda _, value: bool(value))


class Target(Enum):
    """What a change acts on. It applies to a run that has that, and shows it."""

    ANYTHING = auto()
    PREFILL = auto()
    PREFILL_WORKERS = auto()
    LINK = auto()
    DECODE = auto()
    REPLICAS = auto()
    SESSIONS = auto()


class Cost(Enum):
    """What a change takes."""

    FREE = auto()
    GPUS = auto()  # its value is a number of engines
    MEMORY = auto()  # an fp8 KV cache, or else more GPUs for each engine
    NETWORK = auto()
    UNKNOWN = auto()  # no setting or purchase gives exactly that


@dataclass(frozen=True)
class Change:
    """One thing that can be changed. Its name is a field of `Levers`, a keyword of `what_if` and a flag of `explain`.

    Attributes:
        help: What follows "what if" in the flag's help.
        wording: A template for its value, or the noun that it counts.
        apply: Returns the system with the change made. `scenarios` makes those that resend or reroute requests.
        usual: Returns the values to rank when the user asks for no change. Only an operator's actions have any.
        setting: Whether it is a limit of one engine, under the name that `Engine` has for it.
        flags: The server's flag that sets it, by engine.
    """

    help: str
    wording: str
    kind: Kind
    target: Target
    cost: Cost = Cost.FREE
    apply: Callable[[System, Any], System] = lambda system, _: system
    usual: Callable[[Model], Sequence[Any]] = lambda _: ()
    setting: bool = False
    flags: Mapping[str, str] | None = None

    def phrase(self, value: Any) -> str:
        """Return the change to this value in words."""
        if self.flags:
            return f"{self.flags['vllm']} {value}"
        if value in _OWN_WORDS:
            return _OWN_WORDS[value]
        return counted(value, self.wording) if self.kind is COUNT else self.wording.format(value)


def _with_link(system: System, **fields: Any) -> System:
    return replace(system, link=replace(system.link, **fields))


def _with_more_memory(system: System, factor: float) -> System:
    return system.with_decode(kv_cache_tokens=system.decode.engine.kv_cache_tokens * factor)


def _with_faster_prefill(system: System, factor: float) -> System:
    if system.prefill is None:
        return system.with_decode(cost=system.decode.engine.cost.faster_prefill(factor))
    faster = system.prefill.engine.cost.scaled(1 / factor)
    return replace(system, prefill=system.prefill.with_engine(cost=faster))


def _a_quarter_more(count: int | None) -> list[int]:
    return [count + math.ceil(count / 4)] if count else []


def _doubled(model: Model, setting: str, limit: str) -> list[int]:
    """Return twice the setting, if the run reached the limit that it sets or evicted sessions."""
    evicts = limit == "kv_cache" and model.cache_tokens.value > 0
    if not (model.limit == limit or evicts) or setting not in model.known:
        return []
    return [2 * round(model.per_engine(setting))]


def larger_budget(budget: float) -> int:
    """Return the token budget to try above this one. One far below the engines' defaults goes straight to those."""
    return round(min(max(BUDGET_STEP * budget, _COMMON_BUDGET), max(budget, _LARGEST_USEFUL_BUDGET)))


def _usual_budgets(model: Model) -> list[int]:
    """Return a smaller and a larger token budget. Above one that is only assumed, it may be what the server has."""
    if not model.colocated:
        return []
    today = model.per_engine(BUDGET)
    smaller = round(min(today, _LARGEST_USEFUL_BUDGET) / BUDGET_STEP)
    budgets = []
    if model.ran_with.rules.chunked_prefill and smaller >= _SMALLEST_USEFUL_BUDGET:
        budgets.append(smaller)
    if BUDGET in model.known and larger_budget(today) > today:
        budgets.append(larger_budget(today))
    return budgets


def _usual_replicas(model: Model) -> list[int]:
    """Return a quarter more replicas, and for an RL step also twice as many."""
    today = counts(model).get("replicas")
    return _a_quarter_more(today) + ([2 * today] if today and model.sessions and model.senders.at_once else [])


def _usual_routers(model: Model) -> list[str]:
    scatters = (model.workers[DECODE_WORKER] or 1) > 1 and model.routing[DECODE_WORKER][0] != "affinity"
    return ["affinity"] if scatters and model.simulates_sessions_cache else []


def _flags(setting: str) -> dict[str, str]:
    return {engine: flags[setting] for engine, flags in FLAGS.items()}


CHANGES = {
    "fix_faults": Change(
        "the faults that the run shows were removed",
        "removing the faults",
        SWITCH,
        Target.ANYTHING,
        apply=lambda system, _: system.without_faults(),
        usual=lambda model: [True] if model.fixes("fix_faults") else [],
    ),
    "link_speed": Change(
        "the link were K times as fast",
        "a link {:g}× as fast",
        FACTOR,
        Target.LINK,
        Cost.NETWORK,
        apply=lambda system, factor: _with_link(system, per_token_s=system.link.per_token_s / factor),
        usual=lambda _: [2],
    ),
    "link_gbps": Change(
        "each decode worker's link had a rate of G Gb/s",
        "a link of {:g} Gb/s",
        RATE,
        Target.LINK,
        Cost.NETWORK,
    ),
    "skip_cached": Change(
        "cached prefixes were not sent",
        "not sending cached prefixes",
        SWITCH,
        Target.LINK,
        apply=lambda system, _: _with_link(system, sends_cached=False),
        usual=lambda model: [True] if model.system.link.sends_cached else [],
    ),
    "traffic": Change("there were K times the traffic", "{:g}× the traffic", FACTOR, Target.ANYTHING),
    "decode_memory": Change(
        "there were K times the decode memory",
        "{:g}× the decode KV cache",
        FACTOR,
        Target.DECODE,
        Cost.MEMORY,
        apply=_with_more_memory,
        usual=lambda model: [2] if KV_CACHE in model.known and not model.colocated else [],
    ),
    "prefill_speed": Change(
        "prefill were K times as fast",
        "prefill {:g}× as fast",
        FACTOR,
        Target.PREFILL,
        Cost.UNKNOWN,
        apply=_with_faster_prefill,
    ),
    "mend_slow_worker": Change(
        "no worker transferred slowly",
        "fixing the slow worker",
        SWITCH,
        Target.LINK,
        apply=lambda system, _: _with_link(system, slow={}),
        usual=lambda model: [True] if model.system.link.slow else [],
    ),
    "offload_above": Change(
        "only prompts with more uncached tokens were offloaded, or none with never",
        "offloading above {:,.0f} uncached tokens",
        THRESHOLD,
        Target.PREFILL_WORKERS,
    ),
    CAP: Change(
        "an engine ran at most N sequences",
        "",
        COUNT,
        Target.DECODE,
        usual=lambda model: _doubled(model, CAP, "max_num_seqs"),
        setting=True,
        flags=_flags(CAP),
    ),
    BUDGET: Change(
        "a step held at most N tokens",
        "",
        TOKENS,
        Target.DECODE,
        usual=_usual_budgets,
        setting=True,
        flags=_flags(BUDGET),
    ),
    KV_CACHE: Change(
        "an engine's KV cache held N tokens",
        "a KV cache of {:,} tokens",
        TOKENS,
        Target.DECODE,
        Cost.MEMORY,
        usual=lambda model: _doubled(model, KV_CACHE, "kv_cache") if model.colocated else [],
        setting=True,
    ),
    "prefill_workers": Change(
        "there were N prefill workers",
        "prefill worker",
        COUNT,
        Target.PREFILL_WORKERS,
        Cost.GPUS,
        usual=lambda model: _a_quarter_more(counts(model).get("prefill_workers")),
    ),
    "decode_workers": Change(
        "there were N decode workers",
        "decode worker",
        COUNT,
        Target.DECODE,
        Cost.GPUS,
        usual=lambda model: _a_quarter_more(counts(model).get("decode_workers")),
    ),
    "replicas": Change(
        "N engines shared the traffic",
        "replica",
        COUNT,
        Target.REPLICAS,
        Cost.GPUS,
        usual=_usual_replicas,
    ),
    "router": Change(
        f"the router were {', '.join(ROUTERS)}",
        "{} routing",
        ROUTER,
        Target.REPLICAS,
        usual=_usual_routers,
    ),
    "host_cache_tokens": Change(
        "each engine kept N tokens of KV in host memory",
        "a host cache of {:,} tokens",
        TOKENS,
        Target.SESSIONS,
        apply=lambda system, tokens: system.with_decode(host_cache_tokens=tokens),
    ),
    "host_gbps": Change("those were reloaded at G Gb/s", "reloads at {:g} Gb/s", RATE, Target.SESSIONS),
    "gap_speed": Change(
        "the gaps between turns were K times as short",
        "gaps between turns {:g}× as short",
        FACTOR,
        Target.SESSIONS,
        Cost.UNKNOWN,
    ),
    "parallel_replies": Change(
        "replies did not queue for one process between turns",
        "handling replies in parallel",
        SWITCH,
        Target.SESSIONS,
        apply=lambda system, _: replace(system, replies_queue=False),
        usual=lambda model: [True] if model.sessions and model.sessions.reply_cost else [],
    ),
    "clients": Change("a closed loop had N clients", "client", COUNT, Target.ANYTHING),
}


def counts(model: Model, levers: Levers | None = None) -> dict[str, int | None]:
    """Return the replicas, or the workers of both kinds, today or after an `effective` change. None is unknown."""
    levers = levers or Levers()
    decode = levers.decoders or model.workers[DECODE_WORKER]
    if model.colocated and levers.offload_above is None:
        return {"replicas": decode}
    prefill = levers.prefill_workers or model.workers[PREFILL_WORKER]
    return {"prefill_workers": 0 if levers.offload_above == NEVER else prefill, "decode_workers": decode}


def effective(model: Model, levers: Levers) -> Levers:
    """Return the change as it is simulated. Without offloading, links do nothing and prefill workers decode too."""
    if levers.offload_above != NEVER:
        return levers
    idle = levers._replace(link_speed=1.0, link_gbps=None, skip_cached=False, prefill_workers=None, replicas=None)
    prefill = levers.prefill_workers or model.workers[PREFILL_WORKER] or 0
    return idle._replace(decode_workers=(levers.decoders or model.workers[DECODE_WORKER] or 1) + prefill)


def with_settings(system: System, levers: Levers, ranks: int) -> System:
    """Return the system with the changes made. Each of its engines stands for `ranks` of them."""
    pulled = levers.pulled
    limits = {name: value * ranks for name, value in pulled.items() if CHANGES[name].setting}
    system = system.with_decode(**limits)
    for name, value in pulled.items():
        system = CHANGES[name].apply(system, value)
    return system
