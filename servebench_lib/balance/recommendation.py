"""Which router a sweep speaks for."""

from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from ..core.display import Column, display_table, value_table
from ..core.results import Findings
from ..core.stats import Estimate, mean_interval
from ..core.words import in_words, percent, seconds, with_interval
from .findings import MEASURES, caveats
from .routers import ORACLE
from .sweep import SweepSettings

_LEAST_CHANGE = 0.01  # in latency or throughput, that matters
_STARVING_SHARE = 0.1  # of mean latency; a router that adds more to p99 queueing starves requests
_SHORT_REQUESTS_PER_RANK = 50
_signed = partial(with_interval, word="{:+z.1%}".format)


class Choice(NamedTuple):
    """The router to use, which is the `baseline` unless another is clearly better. Changes are relative to that."""

    router: str
    baseline: str
    latency_change: Estimate
    throughput_change: Estimate
    ties: list[str]  # the routers that the data cannot tell from it


def recommend(sweep: pd.DataFrame) -> Findings:
    """Return the router with the lowest mean E2E latency, unless it starves requests or costs throughput.

    Args:
        sweep: What `sweep_routers` returned.

    Returns:
        The findings. `numbers.router` is the router to use, and the other `numbers` are its evidence.

    Example:
        >>> import servebench_lib as sb
        >>> work = sb.balance.random_requests(40, 100, 10)
        >>> sweep = sb.balance.sweep_routers(work, max_total_tokens=1000, ranks=[2], loads=[0.5], progress=False)
        >>> sb.balance.recommend(sweep).numbers.baseline
        'round_robin'
    """
    cases = leading(sweep)
    choice = choose_router(cases)
    means = router_means(cases)
    settings = SweepSettings.of(sweep)
    ranks = sorted(set(cases["ranks"]))
    others = sweep[~sweep["own_rate"]] if "own_rate" in sweep else sweep
    by_load: list[dict[str, Any]] = []
    if sweep["load"].nunique() > 1:
        by_load = [{"load": load} | choose_router(rows)._asdict() for load, rows in others.groupby("load", sort=False)]

    verdict = f"no router is clearly better than {choice.baseline}"
    if choice.router != choice.baseline:
        change = _signed(choice.latency_change)
        verdict = f"use {choice.router}, which changes mean latency by {change} from {choice.baseline}"
    rows = [choice._asdict() | {"load": load_name(cases)}]
    rows += [row | {"load": f"{percent(row['load'])} load"} for row in by_load]
    choices = display_table(
        pd.DataFrame(rows),
        Column("at", "load"),
        Column("use", "router"),
        Column("mean latency", "latency_change", _signed),
        Column("output tok/s", "throughput_change", _signed),
        Column("too close to rank", "ties", ", ".join),
    )
    assumptions = {
        "KV capacity per rank (tokens)": f"{settings.max_total_tokens:,}",
        "age of load reports": seconds(settings.report_age_s),
        "step time": settings.step_time,
        "intervals are over": f"{cases['seed'].nunique()} stretches of up to {cases['requests'].max():,} requests",
    }
    return Findings.of(
        f"By simulation at {load_name(cases)}, {verdict}.",
        context=f"{settings.label}: simulated on {in_words(list(map(str, ranks)))} ranks",
        tables={
            f"Simulated change from {choice.baseline}": choices,
            f"Simulated at {load_name(cases)}": display_table(means, Column("router", "router"), *MEASURES.values()),
            "Assumptions": value_table(assumptions),
        },
        caveats=caveats(
            assumed_costs=not settings.step_per_prefill_token_s,
            short_trace=(cases["requests"] < _SHORT_REQUESTS_PER_RANK * cases["ranks"]).any(),
            oracle=ORACLE in set(cases["router"]),
        ),
        numbers={
            **choice._asdict(),
            "means": means,
            "own_rate": "own_rate" in sweep,
            "loads": sorted(set(cases["load"])),
            "ranks": ranks,
            "by_load": by_load,
        },
    )


def leading(sweep: pd.DataFrame) -> pd.DataFrame:
    """Return the cases that a recommendation is for: those at the trace's own rate, or else all."""
    return sweep[sweep["own_rate"]] if "own_rate" in sweep else sweep


def load_name(cases: pd.DataFrame) -> str:
    """Return the load of the leading cases in words."""
    loads = " to ".join(dict.fromkeys(map(percent, cases["load"].agg(["min", "max"]))))
    return f"the trace's own rate ({loads} load)" if "own_rate" in cases else f"{loads} load"


def router_means(cases: pd.DataFrame) -> pd.DataFrame:
    """Return each router's means. A sweep that was saved earlier may lack some measures."""
    return cases.filter(["router", *MEASURES]).groupby("router", sort=False, as_index=False).mean()


def choose_router(cases: pd.DataFrame) -> Choice:
    """Return the best router of these cases, from differences that are paired within a seed."""
    wide = cases.pivot(index=["seed", "ranks", "load"], columns="router")
    latency = wide["latency_mean_s"]
    throughput = wide["tokens_per_s"]
    baseline, *others = cases["router"].unique()
    candidates = [baseline]
    for router in others:
        added_wait_s = wide["wait_p99_s", router] - wide["wait_p99_s", baseline]
        starves = mean_interval(added_wait_s.groupby("seed").mean()).low > _STARVING_SHARE * latency[baseline].mean()
        slower = _change(throughput[baseline], throughput[router]).high < -_LEAST_CHANGE
        if router != ORACLE and not starves and not slower:
            candidates.append(router)
    best = latency[candidates].mean().idxmin()
    gain = _change(latency[baseline], latency[best])
    if not (gain.high < 0 and gain.value < -_LEAST_CHANGE):
        best = baseline
    return Choice(
        best,
        baseline,
        _change(latency[baseline], latency[best]),
        _change(throughput[baseline], throughput[best]),
        [name for name in candidates[1:] if name != best and not _change(latency[best], latency[name]).low > 0],
    )


def _change(before: "pd.Series[float]", after: "pd.Series[float]") -> Estimate:
    """Return the relative change of the mean, which agrees with the table, within the scatter between seeds."""
    by_seed = (after / before).groupby("seed").mean()
    return mean_interval(by_seed - by_seed.mean() + after.mean() / before.mean() - 1)
