"""Which router a sweep speaks for."""

from dataclasses import dataclass

import pandas as pd

from ..core.stats import Estimate, mean_interval
from .routers import ORACLE
from .sweeps import MEASURES, SweepSettings, leading, router_table

_WORTH_A_CHANGE = 0.01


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
        sweep.pivot(index=["seed", "ranks", "load"], columns="router", values=list(MEASURES)),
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
