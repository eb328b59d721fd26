"""Whatever can be said about balance from the inputs at hand, in words."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from ..core.findings import Findings
from ..core.models import ModelLike
from ..core.source import Source, accounting
from ..core.table import succeeded
from ..core.words import in_words, number, percent, seconds, times, with_interval
from ..readers.sglang_log import ServerSize
from .experts import ExpertLayout, expert_balance
from .lockstep import StepTime
from .measured import RankLoads, loads_from_log, loads_from_requests
from .routers import ORACLE, Router
from .simulator import DEFAULT_STEP_TIME, simulate
from .sweep import Choice, choices_by_load, choose_router, paced, router_table, sweep_routers, usual_routers
from .workloads import as_workload

_TOPICS = (
    "ceiling",
    "server",
    "balance",
    "method",
    "ranks",
    "router",
    "loads",
    "model",
    "short",
    "oracle",
    "simulated",
    "experts",
)
_EVIDENCE = ("router", "baseline", "latency_change", "throughput_change", "ties", "means", "own_rate", "loads", "ranks")
_EXAMPLE_REQUESTS = 3000
_MOST_BEFORE_DECODE = 0.25  # of end-to-end time
_SHORT = "With under 50 requests a rank, filling and draining dominate each run; a longer trace would say more."


@dataclass(frozen=True)
class Study:
    """A part that the inputs cannot give is None, and `findings` says what it needs."""

    findings: Findings
    summary: Findings
    measured: RankLoads | None = field(repr=False)
    simulated: RankLoads | None = field(repr=False)
    sweep: pd.DataFrame | None = field(repr=False)
    routers: pd.DataFrame | None = field(repr=False)
    experts: pd.DataFrame | None = field(repr=False)

    @property
    def router(self) -> str | None:
        """The router to use, if a sweep was run and speaks to this run's trouble."""
        return getattr(self.findings.numbers, "router", None)


def study(
    requests: pd.DataFrame | None = None,
    *,
    log: str | os.PathLike[str] | None = None,
    experts: str | os.PathLike[str] | None = None,
    ranks: Sequence[int] | None = None,
    max_total_tokens: int | None = None,
    loads: Sequence[float] = (0.3, 0.6, 0.9),
    routers: Sequence[str | Router] | None = None,
    seeds: int = 5,
    step_time: StepTime = DEFAULT_STEP_TIME,
    report_age_s: float = 0.0,
    hash_groups: bool = False,
    ep_size: int = 8,
    model: ModelLike | None = None,
    utc_offset_h: float = 0.0,
) -> Study:
    """Measure balance from `log` or else `requests`, sweep routers, and read expert counts.

    The log is read over the time of `requests`. It gives the `ranks`, the KV size and the router to beat, which are
    otherwise 4 and 8 ranks, a million tokens and round robin. `simulated` is one example: that router at the largest
    rank count and the highest load.
    """
    found, measured, simulated, sweep, layers = Findings.of({}, **dict.fromkeys(_TOPICS, "")), None, None, None, None
    if requests is not None:
        counted = accounting(requests)
        found |= Findings.of({"requests": counted.numbers.records}, **{f"requests_{k}": v for k, v in counted.items()})
        measured = None if log else loads_from_requests(requests)
    if measured := loads_from_log(log, during=requests, utc_offset_h=utc_offset_h) if log else measured:
        about = measured.findings
        same_records = requests is not None and not log and about.numbers.records == found.numbers.requests
        found = about.on("ceiling") | found | (about.without(*counted) if same_records else about)
    else:
        found["balance"] = (
            "Balance was not measured: that takes an SGLang log, or requests with decode_worker, "
            "t_first_token and t_done."
        )
    if requests is not None and len(requests[["input_length", "output_length"]].dropna()) >= 10 * seeds:
        work, server = as_workload(requests, hash_groups=hash_groups), measured.server if measured else ServerSize()
        ranks = ranks or ([server.ranks] if server.ranks and server.ranks > 1 else [4, 8])
        max_total_tokens = max_total_tokens or server.max_total_tokens or 1_000_000
        routers = routers or usual_routers(work, server.router)
        sweep = sweep_routers(
            work,
            max_total_tokens=max_total_tokens,
            ranks=ranks,
            loads=loads,
            routers=routers,
            seeds=seeds,
            step_time=step_time,
            report_age_s=report_age_s,
            own_rate=True,
        )
        found |= _left_out(requests, measured, step_time) or recommend(sweep)
        example = paced(
            work[:_EXAMPLE_REQUESTS],
            load=max(loads),
            ranks=max(ranks),
            max_total_tokens=max_total_tokens,
            step_time=step_time,
        )
        simulated = simulate(
            example,
            ranks=max(ranks),
            max_total_tokens=max_total_tokens,
            arrivals="trace",
            step_time=step_time,
            router=routers[0],
        ).loads
        simulated = replace(simulated, label=f"{simulated.label}, paced to a load of {percent(max(loads))}")
        about = simulated.findings
        found |= Findings.of({"simulated": about.numbers, "simulated_load": max(loads)}, simulated=about["balance"])
    else:
        found["router"] = f"No router was simulated: that takes {10 * seeds} requests with input and output lengths."
    if experts:
        layers = expert_balance(experts, ep_size=ep_size, model=model)
        found |= expert_findings(layers)
    summary, means = (found.without("method", "oracle", "simulated"), None if sweep is None else router_table(sweep))
    return Study(found, summary, measured, simulated, sweep, means, layers)


def _left_out(requests: pd.DataFrame, measured: RankLoads | None, step_time: StepTime) -> Findings:
    """Why no router is recommended, if the trouble lies where the simulation has nothing."""
    rows = succeeded(requests)[["ttft_s", "e2e_s"]].dropna() if "ttft_s" in requests else pd.DataFrame()
    share = rows["ttft_s"].sum() / rows["e2e_s"].sum() if rows.any(axis=None) else 0.0
    reason = f"{percent(share)} of end-to-end time comes before the first token" if share > _MOST_BEFORE_DECODE else ""
    reason = "" if step_time.per_prefill_token_s else reason
    reason = "the measured ranks are prefill ranks" if measured and measured.of_prefill else reason
    if measured and getattr(measured.notes.numbers, "one_reply_sets_the_end", False):
        return Findings.of({}, router="No router is recommended: none would end the batch before its longest reply.")
    text = f"No router is recommended: {reason}, and the simulation leaves out prefill and KV transfer."
    return Findings.of({"ttft_share": share}, router=text if reason else "")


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
        {name: getattr(choice, name) for name in _EVIDENCE}
        | {
            "by_load": [
                {"load": load, "router": c.router, "latency_change": c.latency_change} for load, c in by_load.items()
            ]
        },
        router=_router(choice),
        loads=_by_load(by_load),
        model=f"The simulation assumes {about.max_total_tokens:,} tokens a rank, load reports "
        f"{seconds(about.report_age_s)} old, and a step of {about.step_time}"
        + ("" if about.step_per_prefill_token_s else "; prefill takes no time")
        + ". "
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
        text = f"{opening}: no router is clearly better than {baseline}, so the data gives no reason to change."
        return text + _speed(choice, [baseline])
    means, signed = choice.means.set_index("router"), "{:+.1%}".format
    text = (
        f"{opening}: use {best}. Against {baseline}, mean latency changes by "
        f"{with_interval(choice.latency_change, signed)} and throughput by "
        f"{with_interval(choice.throughput_change, signed)}; token balance goes from "
        f"{percent(means['token_balance'][baseline])} to {percent(means['token_balance'][best])}, and p99 waiting from "
        f"{seconds(means['wait_p99_s'][baseline])} to {seconds(means['wait_p99_s'][best])}."
    )
    text += _speed(choice, [baseline, best])
    return f"{text} The data cannot tell it from {', '.join(choice.ties)}." if choice.ties else text


def _speed(choice: Choice, routers: list[str]) -> str:
    """Only with fitted costs do the times themselves mean much."""
    if not (choice.settings.step_per_sequence_s or choice.settings.step_per_prefill_token_s):
        return ""
    means = choice.means.set_index("router")
    return "".join(
        f" With {name}, a token takes {seconds(means['tpot_mean_s'][name])} at {number(means['tokens_per_s'][name])} "
        "tokens a second."
        for name in routers
    )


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
