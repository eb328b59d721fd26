"""A change to the system: its names, one for programs and one for people, and the system that it gives."""

from dataclasses import replace
from typing import Any, NamedTuple

from ..core.words import counted
from ..engine.system import StepCost, System
from ..pipeline.model import Model

_PHRASES = {
    "link_speed": "a link {:g}× as fast",
    "skip_cached": "not sending cached prefixes",
    "traffic": "{:g}× the traffic",
    "decode_memory": "{:g}× the decode KV cache",
    "prefill_speed": "prefill {:g}× as fast",
    "mend_slow_worker": "the slow worker fixed",
    "offload_above": "offloading above {:,.0f} uncached tokens",
    "max_num_seqs": "--max-num-seqs {}",
    "max_num_batched_tokens": "--max-num-batched-tokens {}",
    "kv_cache_tokens": "a KV cache of {:,} tokens",
}
COUNTED = {
    "prefill_workers": "prefill worker",
    "decode_workers": "decode worker",
    "replicas": "replica",
    "clients": "client",
}
ENGINE_LEVERS = ("max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens")


class Levers(NamedTuple):
    """A change to the system. Those that rest at 1 are factors, and those that rest at None are the new value.

    The `ENGINE_LEVERS` are one engine's, so one data-parallel rank's.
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

    @property
    def pulled(self) -> dict[str, Any]:
        """The levers that are not at rest."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}

    @property
    def key(self) -> str:
        """For example "link_speed=2"."""
        return ",".join(name if value is True else f"{name}={value:.10g}" for name, value in self.pulled.items())

    @property
    def phrases(self) -> dict[str, str]:
        """Each lever that is pulled, in words."""
        pulled = self.pulled
        return {name: phrase.format(pulled[name]) for name, phrase in _PHRASES.items() if name in pulled} | {
            name: counted(pulled[name], noun) for name, noun in COUNTED.items() if name in pulled
        }

    def clients_of(self, model: Model) -> int:
        """A closed loop's traffic grows by more clients. An open loop has none."""
        today = model.traffic.clients
        return today and max(round((self.clients or today) * self.traffic), 1)


def with_settings(system: System, levers: Levers, ranks: int) -> System:
    link, speed = system.link, levers.prefill_speed
    link = replace(
        link,
        per_token_s=link.per_token_s / levers.link_speed,
        sends_cached=link.sends_cached and not levers.skip_cached,
        slow={} if levers.mend_slow_worker else link.slow,
    )
    limits = {name: value * ranks for name, value in levers.pulled.items() if name in ENGINE_LEVERS}
    system = replace(system, link=link).with_decode(**limits)
    engine = system.decode.engine
    system = system.with_decode(kv_cache_tokens=engine.kv_cache_tokens * levers.decode_memory)
    if pool := system.prefill:
        return replace(system, prefill=pool.with_engine(cost=StepCost(*(each / speed for each in pool.engine.cost))))
    return system.with_decode(cost=engine.cost.faster_prefill(speed))
