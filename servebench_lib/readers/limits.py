"""The limits that a server's scheduler works under, as vLLM and SGLang derive them from their settings.

In vLLM 0.36, each flag applies to each data-parallel rank. The default sequence limit follows the default token budget,
so it is unknown if a flag set the budget. In SGLang 1.0.1, the limit and the chunk size are divided among attention-DP
ranks, and apply whole to plain DP replicas. A limit that is changed while SGLang runs is not read.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

CAP = "max_num_seqs"
BUDGET = "max_num_batched_tokens"
KV_CACHE = "kv_cache_tokens"

# vLLM's API server picks both defaults by the GPU's memory. The log names no GPU, but it does give the budget.
_DEFAULT_CAP_BY_BUDGET = {2048: 256, 8192: 1024, 16_384: 1024}
_CPU_BUDGET_PER_SEQUENCE = 16
_SAME_SIZE = 0.02


@dataclass(frozen=True)
class Rules:
    """How a server's flags set the limits of its ranks, and which values it starts with.

    Attributes:
        least_budget: The smallest token budget that it accepts, whatever the sequence cap.
        budget_multiple: A rank's token budget must be a multiple of this.
        divided_among: The number of ranks among which the value of a flag is divided.
        ceilings: For each limit that a second flag lowers, the value of the first flag for one rank, or 0 if unknown.
        default_cap: Whether no flag sets the sequence cap, so that vLLM lowers it to fit a small budget.
    """

    chunked_prefill: bool = True
    least_budget: int = 1
    budget_multiple: int = 1
    divided_among: int = 1
    ceilings: Mapping[str, int] = field(default_factory=dict)
    default_cap: bool = False


@dataclass(frozen=True)
class Limits:
    """What one start of a server came to. `per_rank` has the limits that are known, under vLLM's names."""

    scheduler: str
    per_rank: Mapping[str, int] = field(default_factory=dict)
    ranks: int = 1
    rules: Rules = field(default_factory=Rules)


def agreed(starts: Sequence[Limits]) -> Limits:
    """Return the limits on which all of these starts agree. A KV cache's measured size may differ a little."""
    last = starts[-1]
    if any((start.scheduler, start.ranks) != (last.scheduler, last.ranks) for start in starts):
        return Limits(last.scheduler)
    per_rank = {
        name: value
        for name, value in last.per_rank.items()
        if all(math.isclose(start.per_rank.get(name, 0), value, rel_tol=_SAME_SIZE) for start in starts)
    }
    strictest = max((start.rules for start in reversed(starts)), key=lambda rules: rules.least_budget)
    return replace(last, per_rank=per_rank, rules=strictest)


def vllm_limits(arguments: Mapping[str, Any], logged: Mapping[str, Any], *, server_defaults: bool) -> Limits:
    """Return the limits of a vLLM server, whose flags all apply to each data-parallel rank.

    Args:
        arguments: What the server was started with.
        logged: What the engine reported as it started.
        server_defaults: Whether a setting that is missing from `arguments` had the API server's default.
    """
    given = _counts(arguments)
    known = _counts(logged) | given
    chunked = logged.get("enable_chunked_prefill", arguments.get("enable_chunked_prefill")) is not False
    max_model_len = known.get("max_seq_len") or known.get("max_model_len", 1)
    factor = 2 if arguments.get("performance_mode") == "throughput" else 1
    cap = given.get(CAP, 0)
    budget = known.get(BUDGET, 0)
    if not chunked and BUDGET not in given and max_model_len >= factor * max(_DEFAULT_CAP_BY_BUDGET):
        budget = max_model_len  # the default is raised to hold a whole prompt
    if server_defaults and chunked and not cap and BUDGET not in given:
        cap = factor * _default_cap(budget // factor, logged.get("device"))
    values = {CAP: cap, BUDGET: budget, KV_CACHE: known.get(KV_CACHE, 0)}
    lowered = {CAP: given.get("max_num_active_seqs"), BUDGET: given.get("max_num_scheduled_tokens")}
    lowered_to = {name: value for name, value in lowered.items() if value}
    rules = Rules(
        chunked_prefill=chunked,
        least_budget=1 if chunked else max_model_len,
        ceilings={name: values[name] for name in lowered_to},
        default_cap=server_defaults and CAP not in given,
    )
    return Limits("vllm", _counts(values | lowered_to), known.get("data_parallel_size", 1), rules)


def _default_cap(default_budget: int, device: str | None) -> int:
    """Return the sequence cap that goes with this default token budget, or 0 if the budget does not tell."""
    if device == "CPU":
        return default_budget // _CPU_BUDGET_PER_SEQUENCE
    return _DEFAULT_CAP_BY_BUDGET.get(default_budget, 0)


def sglang_limits(settings: Mapping[str, Any], logged: Mapping[str, int]) -> Limits:
    """Return the limits of an SGLang server from its `server_args` and the line that a rank logs once it has memory.

    The flags are divided among attention-DP ranks, but apply whole to each replica of plain data parallelism. The
    logged `chunked_prefill_size` has already been divided.
    """
    given = _counts(settings)
    dp_size = given.get("dp_size", 1)
    attention_ranks = given.get("attn_dp_size", 1)
    ranks = max(dp_size, attention_ranks)
    if settings.get("enable_dp_attention"):
        attention_ranks = ranks

    def share(name: str) -> int:
        return max(given[name] // attention_ranks, 1) if name in given else 0

    cap = logged.get("max_running_requests") or share("max_running_requests")
    ceilings = {}
    lower_cap = share("max_running_requests_cap")
    if lower_cap:
        ceilings[CAP] = cap
        cap = min(lower_cap, cap or lower_cap)
    resolved = {**settings, **logged}
    chunk = resolved.get("chunked_prefill_size")
    chunked = not isinstance(chunk, int) or chunk > 0
    values = {
        CAP: cap,
        BUDGET: chunk if chunked else resolved.get("max_prefill_tokens"),
        KV_CACHE: logged.get("max_total_num_tokens") or given.get("max_total_tokens"),
    }
    rules = Rules(
        chunked_prefill=chunked,
        budget_multiple=given.get("page_size", 1) if chunked else 1,
        divided_among=attention_ranks,
        ceilings=ceilings,
    )
    return Limits("sglang", _counts(values), ranks, rules)


def _counts(settings: Mapping[str, Any]) -> dict[str, int]:
    """Return the settings that are positive whole numbers."""
    return {name: value for name, value in settings.items() if type(value) is int and value > 0}
