"""The theme's three questions, each from its input to a result with its words."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace

import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.models import ModelLike, token_bytes
from ..core.source import accounting
from ..pipeline.budget import Budget
from ..readers.server_logs import Logs, kv_value_bytes_of
from . import cache, wording
from .baseline import Baseline
from .levers import Levers
from .plans import Plan, make_plan
from .predictions import WhatIf, predict, usual_levers

_MOST_COUNT, _MOST_TOKENS = 100_000, 10**10
_NO_TTFT = Baseline(None, "with no t_proxy_recv there is no TTFT to hold to an SLO", "kv")


def what_if(
    budget: Budget,
    *,
    link_speed: float = 1.0,
    traffic: float = 1.0,
    decode_memory: float = 1.0,
    skip_cached: bool = False,
    prefill_workers: int | None = None,
    decode_workers: int | None = None,
    prefill_speed: float = 1.0,
    mend_slow_worker: bool = False,
    offload_above: float | None = None,
    clients: int | None = None,
    max_num_seqs: int | None = None,
    max_num_batched_tokens: int | None = None,
    kv_cache_tokens: int | None = None,
    replicas: int | None = None,
    closed_loop: int | None = None,
) -> WhatIf:
    """Predict TTFT, time per token and throughput with the given changes made together, or rank the usual levers.

    Of a run that times only its transfers, it predicts KV time.

    Args:
        budget: What `explain` gave.
        link_speed: How many times as fast the link is.
        traffic: How many times as many requests arrive each second, or as many clients as a closed loop has.
        decode_memory: How many times as much room each decode worker has.
        skip_cached: Whether cached prefixes are no longer sent.
        prefill_workers: How many there are.
        decode_workers: How many there are.
        prefill_speed: How many times as fast prefill is.
        mend_slow_worker: Whether the slow workers copy as fast as the others.
        offload_above: Offload the prompts with more uncached tokens than this, and serve the rest in place.
        clients: How many a closed loop has.
        max_num_seqs: The most sequences that an engine runs at once.
        max_num_batched_tokens: The most tokens in one step.
        kv_cache_tokens: The size of an engine's KV cache.
        replicas: How many engines share the traffic.
        closed_loop: How many clients the run itself had, or 0 for an open loop. By default, the run shows it.

    Returns:
        The predictions, each beside its baseline. One that the run gives no evidence on is declined with the reason.

    Example:
        >>> import servebench_lib as sb
        >>> budget = sb.explain(sb.load_requests(sb.sample()))
        >>> sb.capacity.what_if(budget).made[0].change
        'a link 2× as fast'
    """
    require_positive(link_speed=link_speed, traffic=traffic, decode_memory=decode_memory, prefill_speed=prefill_speed)
    if offload_above is not None and not 0 <= offload_above < math.inf:
        raise InputError(f"offload_above={offload_above!r}: must be a number of tokens, 0 or more")
    levers = Levers(
        link_speed=link_speed,
        traffic=traffic,
        decode_memory=decode_memory,
        skip_cached=skip_cached,
        prefill_workers=_count("prefill_workers", prefill_workers),
        decode_workers=_count("decode_workers", decode_workers),
        prefill_speed=prefill_speed,
        mend_slow_worker=mend_slow_worker,
        offload_above=offload_above,
        clients=_count("clients", clients),
        max_num_seqs=_count("max_num_seqs", max_num_seqs),
        max_num_batched_tokens=_count("max_num_batched_tokens", max_num_batched_tokens, _MOST_TOKENS),
        kv_cache_tokens=_count("kv_cache_tokens", kv_cache_tokens, _MOST_TOKENS),
        replicas=_count("replicas", replicas),
    )
    baseline = Baseline.of(budget.pipeline, closed_loop)
    usual = usual_levers(baseline.model) if baseline.model and not baseline.declined else []
    changes = {each.key: each for each in ([levers] if levers.pulled else usual)}
    result = WhatIf(predict(baseline, list(changes.values())), baseline, bool(levers.pulled), budget.label, changes)
    return replace(result, findings=wording.what_if_findings(result))


def plan(
    budget: Budget,
    *,
    slo_ttft_s: float | None = None,
    percentile: float = 90,
    traffic: float = 1.0,
    closed_loop: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Plan:
    """Find how much traffic today's system holds within an SLO, and the smallest changes that meet it.

    Args:
        budget: What `explain` gave.
        slo_ttft_s: The longest TTFT that is acceptable. By default, a tenth above today's.
        percentile: Where the SLO applies, between 0 and 100.
        traffic: The factor of today's traffic that the options must hold.
        closed_loop: How many clients the run itself had, or 0 for an open loop. By default, the run shows it.
        executor: Runs the searches in parallel.
        progress: Show progress bars.

    Returns:
        The most traffic, the stage that gives out first, and the options.

    Example:
        >>> import servebench_lib as sb
        >>> budget = sb.explain(sb.load_requests(sb.sample()))
        >>> sb.capacity.plan(budget, slo_ttft_s=20, progress=False).gives_out
        'link_wait'
    """
    require_positive(slo_ttft_s=slo_ttft_s, traffic=traffic)
    if not 1 <= percentile < 100:
        raise InputError(f"percentile={percentile!r}: must be from 1 to below 100, such as 90")
    baseline = Baseline.of(budget.pipeline, closed_loop) if budget.covers == "ttft" else _NO_TTFT
    slo_s = slo_ttft_s or float(f"{1.1 * budget.requests['total_s'].quantile(percentile / 100):.2g}")
    result = Plan(slo_s, percentile, traffic, baseline, budget.label, slo_ttft_s is None, declined=baseline.declined)
    if not baseline.declined:
        result = make_plan(baseline, result, executor, progress)
    return replace(result, findings=wording.plan_findings(result))


def cache_curve(
    requests: pd.DataFrame,
    *,
    capacities: Sequence[float] | None = None,
    block_tokens: int | None = None,
    model: ModelLike | None = None,
    kv_value_bytes: float | None = None,
    kv_bytes_per_token: float | None = None,
    logs: Logs = (),
    utc_offset_h: float = 0.0,
) -> cache.CacheCurve:
    """The hit rate of one least-recently-used prefix cache against its capacity.

    Args:
        requests: A trace with block hashes in `hash_ids`, as Mooncake's and Dynamo's have.
        capacities: In tokens. By default, round sizes up to one that holds everything.
        block_tokens: The tokens that one hash stands for. By default, the trace shows it.
        model: A preset or a `config.json`, for sizes in GB.
        kv_value_bytes: The bytes of one KV value. By default, what the servers' logs say, or else 2.
        kv_bytes_per_token: The KV bytes of one token, instead of `model`.
        logs: The servers' logs, as for `load_logs`. Logs in the run's folder count too.
        utc_offset_h: How many hours the logs' clock is ahead of UTC.

    Returns:
        The curve, its ceiling and where it flattens.

    Example:
        >>> import servebench_lib as sb
        >>> trace = sb.load_requests(sb.sample("conversations.jsonl"))
        >>> sb.capacity.cache_curve(trace).curve["hit_rate"].is_monotonic_increasing
        True
    """
    value_bytes = kv_value_bytes_of(requests, kv_value_bytes, logs, utc_offset_h)
    per_token, shape = token_bytes(model or None, value_bytes, kv_bytes_per_token)
    if wrong := [size for size in (() if capacities is None else capacities) if not 0 <= size < 1e18]:
        raise InputError(f"capacity {wrong[0]!r}: must be a number of tokens, 0 or more")
    result = cache.measure(requests, capacities, _count("block_tokens", block_tokens), per_token)
    return replace(result, findings=wording.cache_findings(result, shape) | accounting(requests))


def _count(name: str, value: int | None, most: int = _MOST_COUNT) -> int | None:
    if value is not None and not (1 <= value <= most and value % 1 == 0):
        raise InputError(f"{name}={value!r}: must be a whole number from 1 to {most:,}")
    return value and int(value)
