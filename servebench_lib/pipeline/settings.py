"""The settings that a run was made with, the values that its engine accepts, and the flags that set them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from statistics import fmean
from typing import Any, Self

from ..core.errors import InputError, Option
from ..readers.limits import BUDGET, CAP, KV_CACHE, Limits, Rules

SETTINGS = (CAP, BUDGET, KV_CACHE)
LIMITS = {"max_num_seqs": CAP, "kv_cache": KV_CACHE}  # what a run can reach, and its setting
LOWER_BOUND = "lower bound"  # how a KV cache is known whose sessions were never evicted
SCHEDULERS = {"vllm": "vLLM", "sglang": "SGLang"}
FLAGS = {
    "vllm": {CAP: "--max-num-seqs", BUDGET: "--max-num-batched-tokens", KV_CACHE: "--gpu-memory-utilization"},
    "sglang": {CAP: "--max-running-requests", BUDGET: "--chunked-prefill-size", KV_CACHE: "--mem-fraction-static"},
}
_LOWERING_FLAGS = {
    "vllm": {CAP: "--max-num-active-seqs", BUDGET: "--max-num-scheduled-tokens"},
    "sglang": {CAP: "--max-running-requests-cap"},
}
_ALIKE = 1.1  # the largest ratio between two workers' limits at which their mean stands for both


@dataclass(frozen=True)
class RanWith:
    """What the user or the logs say of the engines. An engine is one scheduler, so one data-parallel rank.

    Attributes:
        per_engine: Those of `SETTINGS` that are known. Of replicas that differ, it has the mean.
        replicas: The servers that the run does not tell apart.
        ranks: The engines of one server that the run does not tell apart.
    """

    per_engine: Mapping[str, float] = field(default_factory=dict)
    scheduler: str | None = None
    replicas: int = 1
    ranks: int = 1
    rules: Rules = field(default_factory=Rules)
    kv_value_bytes: float | None = None  # of the KV cache, if the logs state its type

    @classmethod
    def from_logs(cls, servers: Sequence[Limits], named_workers: int) -> Self:
        """Return what the servers' logs say of a run that names this many workers."""
        if len({server.scheduler for server in servers}) != 1:
            return cls()
        engines = [server.per_rank for server in servers for _ in range(server.ranks)]
        per_engine = {}
        for name in SETTINGS:
            values = [engine.get(name, 0) for engine in engines]
            if all(values) and (named_workers <= 1 or max(values) <= _ALIKE * min(values)):
                per_engine[name] = fmean(values)
        ranks = math.gcd(*(server.ranks for server in servers))
        replicas = len(engines) // ranks
        if named_workers > 1:
            ranks = min(ranks, max(len(engines) // named_workers, 1))
            replicas = 1
        return cls(per_engine, servers[0].scheduler, replicas, ranks, servers[0].rules)

    def overridden(self, given: Mapping[str, Any]) -> Self:
        """Return these settings with the user's `ran_with` in place of the logged ones."""
        _check(given)
        values = {name: int(value) for name, value in given.items() if name != "scheduler"}
        scheduler = given.get("scheduler", self.scheduler)
        rules = self.rules if scheduler == self.scheduler else Rules()
        if CAP in values:
            rules = replace(rules, default_cap=False)
        return replace(self, per_engine={**self.per_engine, **values}, scheduler=scheduler, rules=rules)

    @property
    def engines(self) -> int:
        """The number of engines that look like one in the run."""
        return self.replicas * self.ranks

    @property
    def summed(self) -> dict[str, int]:
        """The known limits of those engines together."""
        return {name: round(value * self.engines) for name, value in self.per_engine.items()}

    @property
    def given(self) -> dict[str, Any]:
        """The `summed` limits, and the scheduler if it is known."""
        return self.summed | ({"scheduler": self.scheduler} if self.scheduler else {})

    def accepted_budget(self, budget: float, cap: float) -> int:
        """Return the nearest token budget from `budget` upwards that an engine with this sequence cap starts with.

        An unknown scheduler is held to vLLM's rules, which are the stricter.
        """
        least = self.rules.least_budget
        if self.scheduler != "sglang":
            least = max(least, math.ceil(cap), self.rules.ceilings.get(CAP, 0))
        multiple = self.rules.budget_multiple
        return math.ceil(max(budget, least) / multiple) * multiple

    def flag(self, name: str, scheduler: str) -> str:
        """Return the flag that sets this limit."""
        if name in self.rules.ceilings:
            return _LOWERING_FLAGS[scheduler][name]
        if self._is_prefill_limit(name, scheduler):
            return "--max-prefill-tokens"
        return FLAGS[scheduler][name]

    def flags(self, per_engine: Mapping[str, int], scheduler: str) -> str:
        """Return the command-line flags that give each engine this sequence cap or token budget."""
        flags = []
        for name, value in per_engine.items():
            stated = value if self._is_prefill_limit(name, scheduler) else value * self.rules.divided_among
            if value > self.rules.ceilings.get(name, math.inf):
                flags.append(f"{FLAGS[scheduler][name]} {stated}")
            flags.append(f"{self.flag(name, scheduler)} {stated}")
        return " ".join(flags)

    def _is_prefill_limit(self, name: str, scheduler: str) -> bool:
        """Without chunked prefill, SGLang's token budget is another flag, which applies to each rank."""
        return name == BUDGET and scheduler == "sglang" and not self.rules.chunked_prefill


def _check(ran_with: Mapping[str, Any]) -> None:
    if not isinstance(ran_with, Mapping):
        raise InputError(f"{Option.RAN_WITH}: expected names and values, such as max_num_seqs=128, not {ran_with!r}")
    for name, value in ran_with.items():
        if name not in (*SETTINGS, "scheduler"):
            raise InputError(f"{Option.RAN_WITH}: no setting {name!r}; there are {', '.join(SETTINGS)} and scheduler")
        if name == "scheduler" and value not in SCHEDULERS:
            raise InputError(f"{Option.RAN_WITH}: scheduler={value!r} must be {' or '.join(SCHEDULERS)}")
        if name != "scheduler" and not (
            isinstance(value, Real) and 1 <= float(value) < math.inf and float(value).is_integer()
        ):
            raise InputError(f"{Option.RAN_WITH}: {name}={value!r} must be a whole number, 1 or more")
