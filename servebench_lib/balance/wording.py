"""A router sweep and expert balance in words."""

import pandas as pd

from ..core.findings import Findings
from ..core.source import Source
from ..core.words import in_words, percent, seconds, times, with_interval
from .choice import Choice, choices_by_load, choose_router
from .experts import ExpertLayout
from .routers import ORACLE

_SHORT = "With under 50 requests a rank, filling and draining dominate each run; a longer trace would say more."


def recommend(sweep: pd.DataFrame) -> Findings:
    """The router with the lowest latency, waiting included, unless it starves the tail or throughput.

    Args:
        sweep: What `sweep_routers` gave.

    Returns:
        Sentences. `numbers.router` is the router to use, and the other `numbers` its evidence.

    Example:
        >>> import servebench_lib as sb
        >>> work = sb.balance.random_requests(40, 100, 10)
        >>> sweep = sb.balance.sweep_routers(work, max_total_tokens=1000, ranks=[2], loads=[0.5], progress=False)
        >>> sb.balance.recommend(sweep).numbers.baseline
        'round_robin'
    """
    choice, by_load = choose_router(sweep), choices_by_load(sweep)
    about, balance = choice.settings, choice.means.set_index("router")["token_balance"]
    oracle = (
        f"The oracle, which knows output lengths and cannot be deployed, reaches {percent(balance.get(ORACLE, 0))} "
        "token balance. It bounds only its own greedy rule, so a real router can beat it."
    )
    return Findings.of(
        vars(choice)
        | {
            "by_load": [
                {"load": load, "router": c.router, "latency_change": c.latency_change} for load, c in by_load.items()
            ]
        },
        router=_router(choice),
        loads=_by_load(by_load),
        model=f"The simulation assumes {about.max_total_tokens:,} tokens a rank, load reports "
        f"{seconds(about.report_age_s)} old, and a step of {about.step_time}; prefill takes no time. "
        f"Intervals are over {choice.stretches} stretches of up to {choice.stretch_requests:,} requests.",
        short=_SHORT if choice.short else "",
        oracle=oracle if ORACLE in balance else "",
    )


def load_words(choice: Choice) -> str:
    loads = " to ".join(dict.fromkeys(map(percent, (choice.loads[0], choice.loads[-1]))))
    if choice.own_rate:
        return f"at the trace's own rate, a load of {loads}"
    return f"on average over loads of {loads}" if choice.loads[1:] else f"at a load of {loads}"


def _by_load(choices: dict[float, Choice]) -> str:
    each = []
    for load, c in choices.items():
        gain = f"{c.router} changes mean latency by {with_interval(c.latency_change, '{:+.1%}'.format)}"
        each.append(f"at {percent(load)}, {'no router is clearly better' if c.router == c.baseline else gain}")
    return f"With arrivals paced to other loads: {'; '.join(each)}." if each else ""


def _router(choice: Choice) -> str:
    best, baseline = choice.router, choice.baseline
    opening = (
        f"Simulated on {choice.settings.label} {load_words(choice)} on {in_words(list(map(str, choice.ranks)))} ranks"
    )
    if best == baseline:
        return f"{opening}: no router is clearly better than {baseline}, so the data gives no reason to change."
    means, signed = choice.means.set_index("router"), "{:+.1%}".format
    text = (
        f"{opening}: use {best}. Against {baseline}, mean latency changes by "
        f"{with_interval(choice.latency_change, signed)} and throughput by "
        f"{with_interval(choice.throughput_change, signed)}; token balance goes from "
        f"{percent(means['token_balance'][baseline])} to {percent(means['token_balance'][best])}, and p99 waiting from "
        f"{seconds(means['wait_p99_s'][baseline])} to {seconds(means['wait_p99_s'][best])}."
    )
    return f"{text} The data cannot tell it from {', '.join(choice.ties)}." if choice.ties else text


def expert_findings(table: pd.DataFrame) -> Findings:
    """The range of balance over the layers of `expert_balance`."""
    layout, worst = ExpertLayout.of(table), table.iloc[int(table["balancedness"].argmin())]
    text = (
        f"{Source.of(table).label}: over {layout.ep_size} expert-parallel ranks, balance in the {len(table)} MoE "
        f"layers runs from {percent(worst['balancedness'])} (layer {int(worst['layer'])}) to "
        f"{percent(table['balancedness'].max())}. The hottest expert takes {times(table['hottest_over_mean'].max())} "
        f"the mean, and with experts rearranged the worst layer is at {percent(table['rearranged'].min())}."
    )
    text += "".join(f" Warning: {warning}." for warning in Source.of(table).warnings)
    if layout.steps == 1:
        text += " The counts are summed over the run, so single steps are less even than this."
    return Findings.of({"layers": table, "moe_layers": len(table), "ep_size": layout.ep_size}, experts=text)
