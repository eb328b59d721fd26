"""Routers simulated side by side, across loads and rank counts."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import astuple, dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.source import Source, Stored
from ..core.watch import progress_bar
from .findings import MEASURES
from .lockstep import token_steps
from .metrics import ATTENTION, BATCH
from .routers import ROUTERS, Router, router_name
from .simulator import simulate
from .step_time import DEFAULT_STEP_TIME, StepTime
from .workloads import as_workload

_SUMMARY_KEYS = {"token_balance": f"{ATTENTION}_work_weighted", "batch_balance": f"{BATCH}_work_weighted"}


@dataclass
class SweepSettings(Stored):
    """What a sweep assumed. It is stored with the sweep's table."""

    label: str
    step_time: str
    max_total_tokens: int
    report_age_s: float
    step_base_s: float | None = None
    step_per_token_s: float | None = None
    step_per_sequence_s: float | None = None
    step_per_prefill_token_s: float | None = None


def sweep_routers(
    requests: pd.DataFrame,
    *,
    max_total_tokens: int,
    ranks: Sequence[int] = (4, 8),
    loads: Sequence[float] = (0.3, 0.6, 0.9),
    routers: Sequence[str | Router] | None = None,
    seeds: int = 5,
    requests_per_rank: int = 200,
    step_time: StepTime = DEFAULT_STEP_TIME,
    report_age_s: float = 0.0,
    executor: Executor | None = None,
    progress: bool = True,
    own_rate: bool = False,
) -> pd.DataFrame:
    """Simulate several routers at several loads and rank counts.

    Each seed takes a separate stretch of the workload, so deterministic routers get intervals too. All routers of one
    seed see the same requests.

    Args:
        requests: A workload, or any request table with both lengths.
        max_total_tokens: The KV capacity of each rank.
        ranks: The rank counts to try.
        loads: The loads to try. 1 is the work that always-full ranks would do.
        routers: Names or functions, the baseline first. The default is all.
        seeds: The number of stretches.
        requests_per_rank: The most that a stretch holds.
        step_time: How long a step takes. The default is an assumption.
        report_age_s: The age of the load reports that routers see. They also count their own dispatches since.
        executor: Runs the cases in parallel.
        progress: Show a progress bar.
        own_rate: Also try the arrivals as they are, if the requests have any. Those rows are marked `own_rate`.

    Returns:
        A row for each rank count, load, seed and router.

    Example:
        >>> import servebench_lib as sb
        >>> work = sb.balance.random_requests(40, 100, 10)
        >>> sweep = sb.balance.sweep_routers(work, max_total_tokens=1000, ranks=[2], loads=[0.5], progress=False)
        >>> sweep["seed"].nunique()
        5
    """
    require_positive(seeds=seeds, requests_per_rank=requests_per_rank)
    work = as_workload(requests).sort_values("arrival_s", kind="stable")
    routers = routers or usual_routers(work)
    if len(work) < seeds or len(set(map(router_name, routers))) < len(routers):
        raise InputError("a sweep needs a request for each seed, and routers with different names")
    span_s = np.ptp(work["arrival_s"].to_numpy())
    own_rate = own_rate and span_s > 0
    stride = len(work) // seeds
    cases = []
    for count, load, seed in product(ranks, [None, *loads] if own_rate else loads, range(seeds)):
        stretch = work.iloc[seed * stride :].head(min(count * requests_per_rank, stride))
        keys: dict[str, Any] = {"ranks": count, "load": load, "seed": seed}
        if own_rate:
            keys["own_rate"] = load is None
        if load is None:
            keys["load"] = _full_load_s(work, count, max_total_tokens, step_time) / span_s
            stretch = stretch.assign(arrival_s=stretch["arrival_s"] - stretch["arrival_s"].min())
        else:
            stretch = paced(stretch, load, count, max_total_tokens, step_time, seed)
        cases.append((stretch, keys))
    run = partial(_run_case, routers, max_total_tokens=max_total_tokens, step_time=step_time, report_age_s=report_age_s)
    rows = []
    with progress_bar(len(cases), "Routers", progress) as bar:
        for result in (executor.map if executor else map)(run, cases):
            rows += result
            bar.update()
    settings = SweepSettings(Source.of(work).label, str(step_time), max_total_tokens, report_age_s, *astuple(step_time))
    return settings.attach(pd.DataFrame(rows))


def usual_routers(work: pd.DataFrame, current: str | None = None) -> list[str]:
    """Return the built-in routers, the `current` one first. Without groups, sticky would only repeat random."""
    names = [name for name in ROUTERS if name != "sticky" or work["group"].notna().any()]
    return sorted(names, key=lambda name: name != current)


def paced(
    work: pd.DataFrame, load: float, ranks: int, max_total_tokens: int, step_time: StepTime, seed: int = 0
) -> pd.DataFrame:
    """Return the workload with its arrivals stretched to `load`. If it has none, they are a Poisson process."""
    require_positive(load=load)
    work = work.sort_values("arrival_s", kind="stable")
    times = work["arrival_s"].to_numpy()
    if not times[-1] > times[0]:
        times = np.random.default_rng(seed).exponential(size=len(work) + 1).cumsum()[1:]
    progress = (times - times[0]) / (np.ptp(times) or 1)
    return work.assign(arrival_s=progress * _full_load_s(work, ranks, max_total_tokens, step_time) / load)


def _full_load_s(work: pd.DataFrame, ranks: int, max_total_tokens: int, step_time: StepTime) -> float:
    """Return how long always-full ranks would take over this work."""
    require_positive(ranks=ranks, max_total_tokens=max_total_tokens)
    inputs = work["input_length"]
    outputs = work["output_length"]
    per_token_s = step_time.base_s / max_total_tokens + step_time.per_token_s
    tokens_s = token_steps(inputs, outputs.clip(1)).sum() * per_token_s
    others_s = step_time.per_sequence_s * outputs.sum() + step_time.per_prefill_token_s * inputs.sum()
    return float(tokens_s + others_s) / ranks


def _run_case(
    routers: Sequence[str | Router], case: tuple[pd.DataFrame, dict[str, Any]], **settings: Any
) -> list[dict[str, Any]]:
    """Return a row for each router on one stretch."""
    work, keys = case
    rows = []
    for router in routers:
        run = simulate(work, ranks=keys["ranks"], router=router, arrivals="trace", seed=keys["seed"], **settings)
        measures = {name: run.summary[_SUMMARY_KEYS.get(name, name)] for name in MEASURES}
        rows.append(keys | {"router": router_name(router), "requests": len(work)} | measures)
    return rows
