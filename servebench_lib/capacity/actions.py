"""A change as an operator makes it on one system: its words, the server's flags, and its cost in GPUs."""

import math
from typing import NamedTuple

from ..core.words import in_words
from ..pipeline.model import Model
from ..readers.limits import CAP, KV_CACHE
from .flags import flags_of, known_settings
from .levers import CHANGES, Cost, Levers, counts

_FP8_FLAGS = {"vllm": "--kv-cache-dtype fp8", "sglang": "--kv-cache-dtype fp8_e4m3"}
FP8_GAIN = 2  # times the tokens that a 16-bit KV cache holds


class MoreMemory(NamedTuple):
    """A way to get a larger KV cache.

    Attributes:
        fp8: Whether its values become 8 bits wide.
        tensor_parallelism: How many times as many GPUs each engine gets.
    """

    fp8: bool = False
    tensor_parallelism: int = 1

    def words(self, model: Model) -> str:
        """Return what to do, or "" if the cache does not grow."""
        steps = [_fp8_flag(model)] if self.fp8 else []
        if self.tensor_parallelism > 1:
            steps.append(f"{self.tensor_parallelism}× the tensor parallelism")
        return in_words(steps)


def can_use_fp8(model: Model) -> bool:
    """Return whether an fp8 KV cache would be smaller than today's, as it is unless the log says otherwise."""
    return (model.ran_with.kv_value_bytes or FP8_GAIN) > 1


def more_memory(model: Model, levers: Levers) -> MoreMemory:
    """Return the cheapest way to get the KV cache of this change. A cache of unknown size is not said to grow."""
    growth = levers.decode_memory
    if levers.kv_cache_tokens and KV_CACHE in model.known:
        growth *= levers.kv_cache_tokens / model.per_engine(KV_CACHE)
    if growth <= 1:
        return MoreMemory()
    fp8 = can_use_fp8(model)
    if fp8:
        growth = max(growth / FP8_GAIN, 1)
    return MoreMemory(fp8, 2 ** math.ceil(math.log2(growth)))


def engines(model: Model, levers: Levers) -> float:
    """Return the GPUs after a change, in units of one of today's engines. NaN if the run does not show them all."""
    *prefill, decode = (math.nan if count is None else count for count in counts(model, levers).values())
    return float(sum(prefill) + decode * more_memory(model, levers).tensor_parallelism)


def relative_gpus(model: Model, levers: Levers) -> float:
    """Return the GPUs after a change as a multiple of today's, or NaN if that is not known."""
    costs = {CHANGES[name].cost for name in levers.pulled}
    if Cost.UNKNOWN in costs:
        return math.nan
    if Cost.GPUS not in costs and more_memory(model, levers).tensor_parallelism == 1:
        return 1.0
    return engines(model, levers) / engines(model, Levers())


def adds_engines(model: Model | None, levers: Levers) -> bool:
    """Return whether a change raises a count of replicas or workers that the run shows."""
    if model is None:
        return False
    after = counts(model, levers)
    return any(count and (after.get(name) or 0) > count for name, count in counts(model).items())


def server_flags(model: Model, levers: Levers, scheduler: str | None = None) -> str:
    """Return the flags that make this change, by default in the run's own engine."""
    flags = flags_of(model, levers.pulled, scheduler)
    if more_memory(model, levers).fp8:
        flags += f" {_fp8_flag(model, scheduler)}"
    return flags.strip()


def describe(model: Model | None, levers: Levers, *, as_advice: bool = False) -> str:
    """Return a change in words. With `as_advice`, a larger KV cache is worded by the way to get it."""
    phrases = levers.phrases
    if model:
        phrases = {name: _phrase(model, levers, name, as_advice) for name in phrases}
    return in_words(list(phrases.values())) or "no change"


def stated_today(model: Model, levers: Levers) -> int | None:
    """Return today's value of the one flag that a change sets, as that flag states it, or None if it is not known.

    An inferred sequence limit may be the sum of several engines', so it is not the flag's value.
    """
    today = {name: value for name, value in known_settings(model).items() if name in levers.pulled}
    if len(today) != 1 or len(levers.pulled) != 1 or (CAP in today and model.known[CAP] != "given"):
        return None
    return int(flags_of(model, today).split()[-1])


def _phrase(model: Model, levers: Levers, name: str, as_advice: bool) -> str:
    change = CHANGES[name]
    value = getattr(levers, name)
    if name == "fix_faults" and model.fixes():
        return in_words(model.fixes())
    if change.flags:
        return flags_of(model, {name: value})
    if change.cost is Cost.MEMORY and as_advice:
        return more_memory(model, levers).words(model)
    if name == KV_CACHE and model.ranks > 1:
        return f"{change.phrase(value)} per rank"
    today = (counts(model) | {"clients": model.traffic.clients}).get(name)
    return f"{change.phrase(value)} (now {today:,})" if today else change.phrase(value)


def _fp8_flag(model: Model, scheduler: str | None = None) -> str:
    return _FP8_FLAGS[scheduler or model.scheduler or "vllm"]
