"""The entry points of `capacity`. Each checks its arguments, and returns a result with its findings."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import pandas as pd

from ..core.errors import InputError, Option, require_positive
from ..core.models import ModelLike, token_bytes
from ..core.watch import Tasks
from ..core.words import in_words
from ..pipeline.budget import Budget
from ..pipeline.fitted import FittedRun
from ..readers.server_logs import Logs, kv_value_bytes_of
from . import cache
from .advice import advised, usual_changes
from .baseline import Baseline
from .cache_findings import cache_findings
from .disaggregation import Layouts, compare_layouts
from .evidence import cannot_simulate
from .levers import OBJECTIVES, Levers, checked_count
from .outcomes import PERCENTILES
from .plan_findings import layout_findings, plan_findings
from .plans import Plan, make_plan
from .predictions import WhatIf, predict
from .sustained import Slo
from .sweep_findings import sweep_findings
from .sweeps import against_slo, combinations, lists_in, policy_grid, recommended, values_of
from .what_if_findings import what_if_findings

T = TypeVar("T")
Several: TypeAlias = T | Sequence[T] | None
_ASSUMED_SLO = 1.1  # times the run's own TTFT
_NO_TTFT = Baseline(None, "with no t_proxy_recv there is no TTFT to hold to an SLO", "kv")


def what_if(
    budget: Budget,
    *,
    link_speed: Several[float] = 1.0,
    traffic: Several[float] = 1.0,
    decode_memory: Several[float] = 1.0,
    skip_cached: Several[bool] = False,
    prefill_workers: Several[int] = None,
    decode_workers: Several[int] = None,
    prefill_speed: Several[float] = 1.0,
    mend_slow_worker: Several[bool] = False,
    offload_above: Several[float | str] = None,
    clients: Several[int] = None,
    max_num_seqs: Several[int] = None,
    max_num_batched_tokens: Several[int] = None,
    kv_cache_tokens: Several[int] = None,
    replicas: Several[int] = None,
    fix_faults: Several[bool] = False,
    link_gbps: Several[float] = None,
    router: Several[str] = None,
    host_cache_tokens: Several[int] = None,
    host_gbps: Several[float] = None,
    gap_speed: Several[float] = 1.0,
    parallel_replies: Several[bool] = False,
    instances: int | None = None,
    model: ModelLike | None = None,
    kv_value_bytes: float | None = None,
    kv_bytes_per_token: float | None = None,
    optimize: str | None = None,
    slo_ttft_s: float | None = None,
    slo_tpot_s: float | None = None,
    percentile: float = 90,
    closed_loop: int | None = None,
    executor: Executor | None = None,
) -> WhatIf:
    """Predict TTFT, TPOT and throughput with the given changes made together, or rank the usual changes.

    Any change may be a list. Each combination is then predicted, and the best is recommended. Of a run that times only
    its transfers, KV time is predicted.

    Args:
        budget: What `explain` gave.
        link_speed: How many times as fast the link is.
        traffic: How many times as many requests arrive each second, or as many clients as a closed loop has.
        decode_memory: How many times as much room each decode worker has.
        skip_cached: Whether cached prefixes are no longer sent.
        prefill_workers: How many there are.
        decode_workers: How many there are.
        prefill_speed: How many times as fast prefill is.
        mend_slow_worker: Whether the slow workers transfer as fast as the others.
        offload_above: Offload the prompts with more uncached tokens than this, and keep the rest colocated. With
            "never", the prefill workers serve whole requests too.
        clients: How many a closed loop has.
        max_num_seqs: The most sequences that an engine runs at once.
        max_num_batched_tokens: The most tokens in one step.
        kv_cache_tokens: The size of an engine's KV cache.
        replicas: How many engines share the traffic.
        fix_faults: Whether the faults that the run shows, such as a slow worker or stalls, are removed.
        link_gbps: The rate of each decode worker's link, in Gb/s. A colocated run needs it in order to offload.
        router: How replicas get their requests: "round-robin", "least-loaded", or "affinity" for sessions.
        host_cache_tokens: How many tokens of its sessions' KV each engine also keeps in host memory.
        host_gbps: The rate at which those are reloaded, in Gb/s.
        gap_speed: How many times as short the gaps between a session's turns are.
        parallel_replies: Whether replies no longer queue for one process between turns.
        instances: The prefill and decode workers together, in place of `decode_workers`.
        model: A preset or a `config.json`, for the bytes that a token's KV takes.
        kv_value_bytes: The bytes of one KV value. By default, what the servers' logs say, or else 2.
        kv_bytes_per_token: The KV bytes of one token, instead of `model`.
        optimize: What to rank the changes by: "ttft", "tpot", "throughput" or "makespan". By default it is TTFT, and
            the makespan for sessions that start together.
        slo_ttft_s: The longest TTFT that is acceptable. The best setting of a sweep meets the SLOs.
        slo_tpot_s: The longest TPOT that is acceptable.
        percentile: Where the SLOs apply: 50, 90 or 99.
        closed_loop: How many clients the run itself had, or 0 for an open loop. By default, the run shows it.
        executor: Runs a large run's simulations in parallel.

    Returns:
        The predictions, each beside its baseline. One that the run gives no evidence on is declined with the reason.

    Example:
        >>> import servebench_lib as sb
        >>> budget = sb.explain(sb.load_requests(sb.sample()))
        >>> sb.capacity.what_if(budget).made[0].change
        'a link 2× as fast'
    """
    arguments = dict(locals())
    changes = combinations(arguments, instances)
    swept = lists_in(arguments)
    asked = bool(swept or changes[0].pulled)
    slo = Slo.checked(slo_ttft_s, slo_tpot_s, percentile) if (slo_ttft_s, slo_tpot_s) != (None, None) else None
    if slo and percentile not in PERCENTILES:
        raise InputError(f"percentile={percentile!r}: a what-if gives only {in_words(list(map(str, PERCENTILES)))}")
    baseline = baseline_of([budget], closed_loop, executor)
    optimize = _objective(optimize, baseline)
    if any(levers.link_gbps or levers.host_gbps for levers in changes):
        value_bytes = kv_value_bytes or budget.pipeline.ran_with.kv_value_bytes or 2
        baseline = baseline.with_token_size(_token_size("a rate in Gb/s", model, value_bytes, kv_bytes_per_token))
    for levers in changes:
        baseline.require_simulable(levers)
    if not asked:
        changes = usual_changes(baseline.model) if baseline.model and not baseline.declined else []
    rows = predict(baseline, changes, usual=not asked)
    baseline = baseline.without_executor()
    if swept:
        rows = values_of(changes, swept).join(rows)
    by_key = {each.key: each for each in changes}
    result = against_slo(WhatIf(rows, baseline, asked, budget.label, by_key, optimize, swept=swept, slo=slo))
    if swept:
        result = recommended(result)
        return replace(result, findings=sweep_findings(result, budget))
    if not asked:
        result = advised(result, budget)
    return replace(result, findings=what_if_findings(result, budget))


def sweep_offload(budget: Budget, **options: Any) -> WhatIf:
    """Sweep the offload policy: the threshold, the link speed and the split of today's instances, and "never".

    Args:
        budget: What `explain` gave for a run with both routes, or for a colocated one.
        **options: Any of `what_if`. A list replaces the usual values. A colocated run needs `link_gbps`, and `model`
            or `kv_bytes_per_token`.

    Returns:
        A prediction over all requests for each setting, and the best of them.

    Example:
        >>> import servebench_lib as sb
        >>> budget = sb.explain(sb.load_requests(sb.sample("offload_after.csv")))
        >>> sweep = sb.capacity.sweep_offload(budget, link_speed=1, prefill_workers=2)
        >>> sweep.table["offload_above"].tolist()
        [10000.0, 20000.0, 40000.0, 60000.0, inf]
    """
    given = {name: value for name, value in options.items() if value is not None}
    return what_if(budget, **policy_grid(budget.pipeline, given))


def _objective(given: str | None, baseline: Baseline) -> str:
    """Return what to optimize, or raise an `InputError` if the run does not have it."""
    model = baseline.model
    if given is None:
        return "makespan" if model and model.sessions and model.senders.at_once and not baseline.clients else "ttft"
    if given not in OBJECTIVES:
        raise InputError(f"optimize={given!r}: must be one of {', '.join(OBJECTIVES)}")
    if given == "makespan" and model and not model.sessions:
        raise InputError(f"optimize={given!r}: it takes a session_id, and a run in which one engine served each turn")
    return given


def _token_size(purpose: str, model: ModelLike | None, value_bytes: float, given: float | None) -> float:
    """Return the KV bytes of one token, or raise an `InputError` that says what needs them."""
    per_token, shape = token_bytes(model or None, value_bytes, given)
    if math.isnan(per_token):
        why = f"{shape.name}: {shape.kv_caveat or 'its KV size is not known'}" if shape else "no model is given"
        raise InputError(
            f"{purpose} needs the size of a token's KV, but {why}; give {Option.MODEL} or {Option.KV_BYTES}"
        )
    return per_token


def plan(
    budget: Budget | Sequence[Budget],
    *,
    slo_ttft_s: float | None = None,
    slo_tpot_s: float | None = None,
    percentile: float = 90,
    traffic: float = 1.0,
    gpus: float = 1,
    gpu_hour_price: float | None = None,
    closed_loop: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Plan:
    """Find the rate that today's system sustains within its SLOs, and what to deploy for a target traffic.

    Args:
        budget: What `explain` gave. Several runs of one server are fitted together, and the first is today's traffic.
        slo_ttft_s: The longest TTFT that is acceptable. With no SLO at all, a tenth above today's.
        slo_tpot_s: The longest TPOT that is acceptable.
        percentile: Where the SLOs apply, between 0 and 100.
        traffic: The factor of today's traffic that the options must hold.
        gpus: The GPUs of one replica or worker.
        gpu_hour_price: In any currency, for the cost of a million output tokens.
        closed_loop: How many clients the run itself had, or 0 for an open loop. By default, the run shows it.
        executor: Runs the simulations in parallel.
        progress: Show progress.

    Returns:
        The most traffic, what gives out first, and the options.

    Example:
        >>> import servebench_lib as sb
        >>> budget = sb.explain(sb.load_requests(sb.sample()))
        >>> sb.capacity.plan(budget, slo_ttft_s=20, progress=False).gives_out
        'link_wait'
    """
    require_positive(traffic=traffic, gpus=gpus, gpu_hour_price=gpu_hour_price)
    Slo.checked(slo_ttft_s, slo_tpot_s, percentile)
    first, *others = [budget] if isinstance(budget, Budget) else budget
    baseline = baseline_of([first, *others], closed_loop) if first.covers == "ttft" else _NO_TTFT
    baseline.require_simulable(Levers(traffic=traffic))
    if slo_tpot_s and baseline.model and not baseline.model.has_tpot:
        baseline = replace(baseline, declined="the run does not show what sets TPOT")
    assumed = slo_ttft_s is None and slo_tpot_s is None
    if assumed:
        today_s = first.requests["total_s"].quantile(percentile / 100)
        slo_ttft_s = float(f"{_ASSUMED_SLO * today_s:.2g}")
    result = Plan(
        slo_ttft_s,
        slo_tpot_s,
        percentile,
        traffic,
        baseline,
        first.label,
        slo_assumed=assumed,
        runs=1 + len(others),
        gpus=gpus,
        gpu_hour_price=gpu_hour_price,
        scheduler=first.pipeline.scheduler,
        declined=baseline.declined,
    )
    if not baseline.declined:
        with Tasks("Simulations", executor, progress) as tasks:
            result = make_plan(result, tasks)
    return replace(result, findings=plan_findings(result, first.pipeline.requests))


def baseline_of(
    budgets: Sequence[Budget], closed_loop: int | None = None, executor: Executor | None = None
) -> Baseline:
    """Return the baseline of the first run, with the costs and limits that all of the runs give."""
    first, *others = (budget.pipeline for budget in budgets)
    for other in others:
        reason = cannot_simulate(other, kv_only=False)
        if reason:
            return Baseline(None, reason, "ttft")
    if not others or cannot_simulate(first, kv_only=False):
        return Baseline.of(first, closed_loop, anomalies=budgets[0].found, executor=executor)
    return Baseline.of(FittedRun.joined([first, *others]), closed_loop)


def layouts(
    plan: Plan,
    *,
    link_gbps: float,
    model: ModelLike | None = None,
    kv_value_bytes: float = 2,
    kv_bytes_per_token: float | None = None,
    replicas: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Layouts:
    """From one server's run, simulate the same GPUs as replicas and split into prefill and decode workers.

    Args:
        plan: What `plan` gave. Its SLOs and prices hold here too.
        link_gbps: The rate of each decode worker's link, in Gb/s.
        model: A preset or a `config.json`, for the bytes that a token's KV takes.
        kv_value_bytes: The bytes of one KV value: 2, or 1 for fp8.
        kv_bytes_per_token: The KV bytes of one token, instead of `model`.
        replicas: How many engines to divide. By default those of the plan's first option, and at least two.
        executor: Runs the simulations in parallel.
        progress: Show progress.

    Returns:
        The sustained rate of each layout with its own best settings, and which serves more.

    Example:
        >>> import servebench_lib as sb
        >>> plan = sb.capacity.plan(sb.explain(sb.load_requests(sb.sample())), slo_ttft_s=20, progress=False)
        >>> sb.capacity.layouts(plan, link_gbps=400, model="deepseek-v3").declined
        'it takes a run in which one engine served each request'
    """
    require_positive(link_gbps=link_gbps)
    per_token = _token_size("a layout", model, kv_value_bytes, kv_bytes_per_token)
    if checked_count("replicas", replicas) == 1:
        raise InputError("replicas=1: one engine cannot be split")
    planned = plan.options["replicas"].dropna().head(1)
    engines = replicas or max(2, *planned, plan.baseline.today["replicas"] or 1)
    result = Layouts(plan, int(engines), link_gbps, per_token)
    if plan.baseline.declined:
        result = replace(result, declined=plan.baseline.declined)
    elif not plan.model.colocated:
        result = replace(result, declined="it takes a run in which one engine served each request")
    else:
        with Tasks("Simulations", executor, progress) as tasks:
            result = compare_layouts(result, tasks)
    return replace(result, findings=layout_findings(result))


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
    """Return the hit rate of one least-recently-used prefix cache against its capacity.

    Args:
        requests: A trace with block hashes in `hash_ids`, as Mooncake's and Dynamo's have, or with sessions.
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
    for size in () if capacities is None else capacities:
        if not 0 <= size < 1e18:
            raise InputError(f"capacity {size!r}: must be a number of tokens, 0 or more")
    result = cache.measure(requests, capacities, checked_count("block_tokens", block_tokens), per_token)
    return replace(result, findings=cache_findings(result, requests, shape))
