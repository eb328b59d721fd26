"""Routers side by side across load levels and rank counts, and which to recommend."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from ..display import progress_bar
from ..errors import InputError, require_positive
from ..findings import Findings, percent, seconds, with_interval
from ..source import source_of
from ..stats import Estimate, mean_interval
from .engine import StepTime, token_steps
from .recorders import ATTENTION, BATCH
from .routers import ORACLE, ROUTERS, Router, router_name
from .simulator import DEFAULT_STEP_TIME, simulate
from .workloads import as_workload

_MEASURES = {
    "token_balance": f"{ATTENTION}_work_weighted",
    "batch_balance": f"{BATCH}_work_weighted",
    **{name: name for name in ("tokens_per_s", "wait_mean_s", "wait_p99_s", "latency_mean_s")},
}
_WORTH_A_CHANGE = 0.01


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
    demand = np.sum(token_steps(work["input_length"].to_numpy(), np.maximum(work["output_length"].to_numpy(), 1)))
    capacity = ranks * max_total_tokens / (step_time.base_s + step_time.per_token_s * max_total_tokens)
    times = (times - times[:1]) / (np.ptp(times) if len(times) > 1 else 1)
    return work.assign(arrival_s=times * demand / capacity / load)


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
) -> pd.DataFrame:
    """A row for each rank count, load, seed and router. The first router is the baseline.

    A seed picks a stretch of the workload as well as the router's dice, so routers without dice
    get intervals too, and all routers of one seed see the same requests.
    """
    require_positive(seeds=seeds, requests_per_rank=requests_per_rank)
    work = as_workload(requests).sort_values("arrival_s", kind="stable")
    if routers is None:  # with no groups, sticky is random again
        routers = [name for name in ROUTERS if name != "sticky" or work["group"].notna().any()]
    if len(work) < seeds or len(set(map(router_name, routers))) < len(routers):
        raise InputError("a sweep needs a request for each seed, and routers with different names")
    cases = []
    for count, load, seed in product(ranks, loads, range(seeds)):
        size = min(count * requests_per_rank, len(work) // seeds)  # stretches never overlap
        stretch = work.iloc[seed * (len(work) // seeds) :][:size]
        timed = paced(
            stretch, load=load, ranks=count, max_total_tokens=max_total_tokens, step_time=step_time, seed=seed
        )
        cases.append((timed, count, load, seed))
    run = partial(
        _run_case, routers=routers, max_total_tokens=max_total_tokens, step_time=step_time, report_age_s=report_age_s
    )
    rows = []
    with progress_bar(len(cases), "Routers", progress) as bar:
        for result in (executor.map if executor else map)(run, cases):
            rows += result
            bar.update()
    table = pd.DataFrame(rows)
    table.attrs = {
        "label": source_of(work).label,
        "step_time": str(step_time),
        "max_total_tokens": max_total_tokens,
        "report_age_s": report_age_s,
    }
    return table


def _run_case(
    case: tuple[pd.DataFrame, int, float, int], routers: Sequence[str | Router], **settings: Any
) -> list[dict[str, Any]]:
    work, ranks, load, seed = case
    rows = []
    for router in routers:
        summary = simulate(work, ranks=ranks, router=router, arrivals="trace", seed=seed, **settings).summary
        keys = {"ranks": ranks, "load": load, "seed": seed, "router": router_name(router), "requests": len(work)}
        rows.append(keys | {name: summary[key] for name, key in _MEASURES.items()})
    return rows


def router_table(sweep: pd.DataFrame) -> pd.DataFrame:
    """Each router's means over the whole sweep."""
    return sweep.groupby("router", sort=False)[list(_MEASURES)].mean().reset_index()


def recommend(sweep: pd.DataFrame) -> Findings:
    """The router with the lowest latency, waiting included, unless it starves the tail or throughput.

    Differences are paired: each is within one seed, averaged over loads and rank counts.
    """
    wide = sweep.pivot(index=["seed", "ranks", "load"], columns="router", values=list(_MEASURES))
    baseline, about = sweep["router"].iloc[0], sweep.attrs

    def change(measure: str, router: str, against: str, relative: bool = True) -> Estimate:
        ours, theirs = wide[measure][router], wide[measure][against]
        return mean_interval((ours / theirs - 1 if relative else ours - theirs).groupby("seed").mean())

    def harmless(router: str) -> bool:
        starves = change("wait_p99_s", router, baseline, False).low > 0.1 * wide["latency_mean_s"][baseline].mean()
        return not starves and not change("tokens_per_s", router, baseline).high < -_WORTH_A_CHANGE

    names = [name for name in sweep["router"].unique() if name == baseline or (name != ORACLE and harmless(name))]
    best = min(names, key=lambda name: change("latency_mean_s", name, baseline).value)
    gain, means, signed = (
        change("latency_mean_s", best, baseline),
        router_table(sweep).set_index("router"),
        "{:+.1%}".format,
    )
    text = (
        f"Simulated: no router is clearly better than {baseline} on {about['label']}, "
        "so the data gives no reason to change."
    )
    if gain.high < 0 and gain.value < -_WORTH_A_CHANGE:
        text = (
            f"Simulated on {about['label']}: use {best}. Against {baseline}, "
            f"mean latency changes by {with_interval(gain, signed)} "
            f"and throughput by {with_interval(change('tokens_per_s', best, baseline), signed)}; "
            "token balance goes from "
            f"{percent(means['token_balance'][baseline])} to {percent(means['token_balance'][best])}, "
            "and p99 waiting from "
            f"{seconds(means['wait_p99_s'][baseline])} to {seconds(means['wait_p99_s'][best])}."
        )
        if ties := [n for n in names if n not in (best, baseline) and not change("latency_mean_s", n, best).low > 0]:
            text += f" The data cannot tell it from {', '.join(ties)}."
    found = Findings(router=text)
    found["model"] = (
        f"The simulation assumes {about['max_total_tokens']:,} tokens a rank, "
        f"load reports {seconds(about['report_age_s'])} old, "
        f"and a step of {about['step_time']}; prefill takes no time. "
        f"Intervals are over {sweep['seed'].nunique()} stretches of "
        f"up to {sweep['requests'].max():,} requests."
    )
    if (sweep["requests"] < 50 * sweep["ranks"]).any():
        found["short"] = (
            "With under 50 requests a rank, filling and draining dominate each run; a longer trace would say more."
        )
    if ORACLE in means.index:
        found["oracle"] = (
            "The oracle, which knows output lengths and cannot be deployed, "
            f"reaches {percent(means['token_balance'][ORACLE])} "
            "token balance. It bounds only its own greedy rule, so a real router can beat it."
        )
    return found
