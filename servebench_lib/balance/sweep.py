"""Routers side by side across load levels and rank counts, and which of them that speaks for."""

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
from ..core.stats import Estimate, mean_interval
from ..core.watch import progress_bar
from .lockstep import StepTime, token_steps
from .metrics import ATTENTION, BATCH
from .routers import ORACLE, ROUTERS, Router, router_name
from .simulator import DEFAULT_STEP_TIME, simulate
from .workloads import as_workload

MEASURES = {
    "token_balance": f"{ATTENTION}_work_weighted",
    "batch_balance": f"{BATCH}_work_weighted",
    **{name: name for name in ("tokens_per_s", "tpot_mean_s", "wait_mean_s", "wait_p99_s", "latency_mean_s")},
}
_WORTH_A_CHANGE = 0.01


@dataclass
class SweepSettings(Stored):
    label: str
    step_time: str
    max_total_tokens: int
    report_age_s: float
    step_base_s: float | None = None
    step_per_token_s: float | None = None
    step_per_sequence_s: float | None = None
    step_per_prefill_token_s: float | None = None


def paced(
    requests: pd.DataFrame,
    *,
    load: float,
    ranks: int,
    max_total_tokens: int,
    step_time: StepTime = DEFAULT_STEP_TIME,
    seed: int = 0,
) -> pd.DataFrame:
    """The workload with its arrivals stretched to `load`, or Poisson if it has none.

    A load of 1 is the work that the ranks would do if all were always full.
    """
    require_positive(load=load)
    work = as_workload(requests).sort_values("arrival_s", kind="stable")
    times = work["arrival_s"].to_numpy()
    if not len(work) or not times[-1] > times[0]:
        times = np.random.default_rng(seed).exponential(size=len(work) + 1).cumsum()[1:]
    times = (times - times[:1]) / (np.ptp(times) if len(times) > 1 else 1)
    return work.assign(arrival_s=times * _full_load_s(work, ranks, max_total_tokens, step_time) / load)


def _full_load_s(work: pd.DataFrame, ranks: int, max_total_tokens: int, step_time: StepTime) -> float:
    """How long always-full ranks would take over this work."""
    demand = np.sum(token_steps(work["input_length"].to_numpy(), np.maximum(work["output_length"].to_numpy(), 1)))
    own_s = (
        step_time.per_sequence_s * work["output_length"].sum()
        + step_time.per_prefill_token_s * work["input_length"].sum()
    )
    return float(demand * (step_time.base_s / max_total_tokens + step_time.per_token_s) + own_s) / ranks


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

    A seed picks a stretch of the workload as well as the router's dice, so routers without dice get intervals too,
    and all routers of one seed see the same requests.

    Args:
        requests: A workload, or any request table with both lengths.
        max_total_tokens: The KV capacity of each rank.
        ranks: The rank counts to try.
        loads: The loads to try; 1 is the work that always-full ranks would do.
        routers: Names or functions, the baseline first. By default, all.
        seeds: The number of stretches.
        requests_per_rank: The most that a stretch holds.
        step_time: How long a step takes. The default is an assumption.
        report_age_s: How old the loads are that routers see. They also count their own dispatches since.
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
    routers = usual_routers(work) if routers is None else routers
    if len(work) < seeds or len(set(map(router_name, routers))) < len(routers):
        raise InputError("a sweep needs a request for each seed, and routers with different names")
    cases, span_s = [], work["arrival_s"].max() - work["arrival_s"].min()
    own: list[float | None] = [None] if own_rate and span_s > 0 and work["arrival_s"].notna().all() else []
    for count, load, seed in product(ranks, [*own, *loads], range(seeds)):
        size = min(count * requests_per_rank, len(work) // seeds)  # stretches never overlap
        stretch = work.iloc[seed * (len(work) // seeds) :][:size]
        system: dict[str, Any] = {"ranks": count, "max_total_tokens": max_total_tokens, "step_time": step_time}
        if load is None:
            timed = stretch.assign(arrival_s=stretch["arrival_s"] - stretch["arrival_s"].min())
        else:
            timed = paced(stretch, load=load, seed=seed, **system)
        keys = {"ranks": count, "load": load or _full_load_s(work, **system) / span_s, "seed": seed}
        cases.append((timed, keys | ({"own_rate": load is None} if own else {})))
    run = partial(
        _run_case, routers=routers, max_total_tokens=max_total_tokens, step_time=step_time, report_age_s=report_age_s
    )
    rows = []
    with progress_bar(len(cases), "Routers", progress) as bar:
        for result in (executor.map if executor else map)(run, cases):
            rows += result
            bar.update()
    settings = SweepSettings(Source.of(work).label, str(step_time), max_total_tokens, report_age_s, *astuple(step_time))
    return settings.attach(pd.DataFrame(rows))


def usual_routers(work: pd.DataFrame, today: str | None = None) -> list[str | Router]:
    """Today's first, if it is one of them. With no groups, sticky is random again."""
    names = [name for name in ROUTERS if name != "sticky" or work["group"].notna().any()]
    return [*sorted(names, key=lambda name: name != today)]


def _run_case(
    case: tuple[pd.DataFrame, dict[str, Any]], routers: Sequence[str | Router], **settings: Any
) -> list[dict[str, Any]]:
    work, keys = case
    ranks, seed = keys["ranks"], keys["seed"]
    rows = []
    for router in routers:
        summary = simulate(work, ranks=ranks, router=router, arrivals="trace", seed=seed, **settings).summary
        rows.append(
            keys
            | {"router": router_name(router), "requests": len(work)}
            | {name: summary[key] for name, key in MEASURES.items()}
        )
    return rows


def _measures(sweep: pd.DataFrame) -> list[str]:
    """A saved sweep may lack some."""
    return [name for name in MEASURES if name in sweep]


def leading(sweep: pd.DataFrame) -> pd.DataFrame:
    """The cases that a recommendation is for: those at the trace's own rate, or else all."""
    return sweep[sweep["own_rate"]] if "own_rate" in sweep else sweep


def router_table(sweep: pd.DataFrame) -> pd.DataFrame:
    """Each router's means over the `leading` cases."""
    return leading(sweep).groupby("router", sort=False)[_measures(sweep)].mean().reset_index()


@dataclass(frozen=True)
class Choice:
    """`router` is the one to use: the `baseline` unless another is clearly better. Changes are relative to that."""

    router: str
    baseline: str
    latency_change: Estimate
    throughput_change: Estimate
    ties: list[str]  # that the data cannot tell from it
    means: pd.DataFrame
    settings: SweepSettings
    stretches: int
    stretch_requests: int
    short: bool  # under 50 requests a rank
    own_rate: bool  # whether it is for the trace's own arrivals
    loads: list[float]  # that it is for
    ranks: list[int]


def choose_router(sweep: pd.DataFrame) -> Choice:
    """The lowest latency, waiting included, unless it starves the tail or throughput.

    Differences are paired within a seed, over the `leading` cases. A relative one is of those cases' means, so that
    it agrees with the table.
    """
    sweep = leading(sweep)
    wide, baseline = (
        sweep.pivot(index=["seed", "ranks", "load"], columns="router", values=_measures(sweep)),
        sweep["router"].iloc[0],
    )

    def change(measure: str, router: str, against: str, relative: bool = True) -> Estimate:
        ours, theirs = wide[measure][router], wide[measure][against]
        if not relative:
            return mean_interval((ours - theirs).groupby("seed").mean())
        ratio, by_seed = ours.mean() / theirs.mean(), (ours / theirs).groupby("seed").mean()
        return mean_interval(by_seed - by_seed.mean() + ratio - 1)

    def harmless(router: str) -> bool:
        starves = change("wait_p99_s", router, baseline, False).low > 0.1 * wide["latency_mean_s"][baseline].mean()
        return not starves and not change("tokens_per_s", router, baseline).high < -_WORTH_A_CHANGE

    names = [name for name in sweep["router"].unique() if name == baseline or (name != ORACLE and harmless(name))]
    best = min(names, key=lambda name: change("latency_mean_s", name, baseline).value)
    gain = change("latency_mean_s", best, baseline)
    if not (gain.high < 0 and gain.value < -_WORTH_A_CHANGE):
        best = baseline
    return Choice(
        router=best,
        baseline=baseline,
        latency_change=change("latency_mean_s", best, baseline),
        throughput_change=change("tokens_per_s", best, baseline),
        ties=[n for n in names if n not in (best, baseline) and not change("latency_mean_s", n, best).low > 0],
        means=router_table(sweep),
        settings=SweepSettings.of(sweep),
        stretches=sweep["seed"].nunique(),
        stretch_requests=int(sweep["requests"].max()),
        own_rate="own_rate" in sweep,
        loads=sorted(sweep["load"].unique().tolist()),
        ranks=sorted(sweep["ranks"].unique().tolist()),
        short=bool((sweep["requests"] < 50 * sweep["ranks"]).any()),
    )


def choices_by_load(sweep: pd.DataFrame) -> dict[float, Choice]:
    """For each load that was set, unless it is the only one."""
    paced = sweep[~sweep["own_rate"]].drop(columns="own_rate") if "own_rate" in sweep else sweep
    loads = paced["load"].unique().tolist() if sweep["load"].nunique() > 1 else []
    return {load: choose_router(paced[paced["load"] == load]) for load in loads}
