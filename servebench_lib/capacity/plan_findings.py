"""Plans and layouts as a headline, tables and caveats."""

import math
from collections.abc import Iterator

import pandas as pd

from ..core.display import Column, display_table, value_table
from ..core.records import reading_caveats, records_table
from ..core.results import Findings
from ..core.source import count_records
from ..core.words import counted, in_words, number, percent, seconds, times, with_interval
from ..pipeline.causes import PARTS, TIME_NAMES
from ..pipeline.settings import LOWER_BOUND, SCHEDULERS
from ..readers.limits import BUDGET, KV_CACHE
from .assumptions import change_caveats, lower_bound_caveat, simulation_caveats
from .baseline import Baseline
from .disaggregation import Layouts
from .evidence import no_arrival_rate
from .levers import LINK_EFFICIENCY, LINK_SETUP_S, Levers
from .plans import Plan, option_flags
from .scenarios import PREFILL_SETTINGS
from .sustained import MOST_TRAFFIC

_COST = Column("cost/1M tok", "cost_per_million_tokens")


def plan_findings(plan: Plan, requests: pd.DataFrame) -> Findings:
    """Return the rate that the system sustains and the ways to meet the SLO. `requests` is today's run."""
    headline = f"No plan: {plan.baseline.declined}."
    if not plan.baseline.declined:
        headline = f"{capacity_headline(plan)}. {options_headline(plan)}."
    others = f", fitted together with {counted(plan.runs - 1, 'other run')}" if plan.runs > 1 else ""
    untried = [(name.replace("_", " "), reason) for name, reason in plan.untried.items()]
    return Findings.of(
        headline,
        context=f"{plan.label}{others}. SLO: {slo_of(plan)}",
        tables={
            "Today's system, simulated (95% CI)": _capacity_table(plan),
            f"Options at {_target(plan)}": _options_table(plan),
        },
        details={
            "Flags of each option": _flags_table(plan),
            "Check of the simulation": _replay_table(plan.baseline),
            "Not tried": pd.DataFrame(untried, columns=["change", "reason"]),
            "Records": records_table(requests),
        },
        caveats=[*reading_caveats(requests), *_caveats(plan)],
        numbers=plan.to_dict() | {"records": count_records(requests)},
    )


def slo_of(plan: Plan) -> str:
    """Return the SLO, such as "TTFT p90 ≤ 2 s and TPOT p90 ≤ 40 ms"."""
    limits = {"TTFT": plan.slo_ttft_s, "TPOT": plan.slo_tpot_s}
    text = in_words([f"{name} p{plan.percentile:g} ≤ {seconds(limit)}" for name, limit in limits.items() if limit])
    return f"{text or 'none'} for offloaded requests" if plan.of_offloaded else text or "none"


def capacity_headline(plan: Plan) -> str:
    """Return how much load today's system sustains."""
    most = plan.max_requests_per_s.value
    if math.isnan(most):
        return f"The run cannot tell how much load meets the SLO: {plan.declined}"
    if most == 0:
        return "Today's system misses the SLO at any load"
    rate = f"{number(most)} req/s"
    if plan.max_sessions > 0:
        rate = f"{number(plan.max_sessions_per_s.value)} sessions/s ({rate})"
    if plan.max_traffic.value > 0.98 * MOST_TRAFFIC:
        return f"Today's system meets the SLO at {rate} or more"
    if plan.thrash_sessions_per_s.low <= plan.max_sessions_per_s.value <= plan.thrash_sessions_per_s.high:
        return f"Today's system meets the SLO up to {rate}, where the prefix cache begins to thrash"
    limit = "TPOT" if plan.gives_out == "tpot" else PARTS[str(plan.gives_out)].resource
    return f"Today's system meets the SLO up to {rate}, where {limit} is the bottleneck"


def options_headline(plan: Plan) -> str:
    """Return what it takes to meet the SLO at the target traffic."""
    if no_arrival_rate(plan.baseline.model):
        return "The run was sent all at once, so there is no traffic to size a deployment for"
    if math.isnan(plan.unchanged.value):
        return f"Nothing can be predicted at {_target(plan)}"
    if plan.options.empty:
        return f"No change that was tried meets the SLO at {_target(plan)}"
    return f"At {_target(plan)}, the SLO is met with {plan.options['change'].iloc[0]}"


def _target(plan: Plan) -> str:
    return "today's traffic" if plan.traffic == 1 else f"{plan.traffic:g}× the traffic"


def _capacity_table(plan: Plan) -> pd.DataFrame:
    stat = f"p{plan.percentile:g}"
    clients = plan.baseline.clients
    values = {}
    if plan.max_requests_per_s.value > 0:
        values = {
            "sustained req/s within the SLO": with_interval(plan.max_requests_per_s),
            "as a multiple of today's traffic": with_interval(plan.max_traffic, times),
            f"as clients (the run had {clients:,})": number(round(plan.max_traffic.value * clients, 0) or math.nan),
            "as sessions/s": with_interval(plan.max_sessions_per_s),
            "sessions in flight at that rate": number(round(plan.max_sessions, 0)),
            "output tok/s at that rate": with_interval(plan.max_output_tokens_per_s),
            "cost per 1M output tokens at that rate": number(plan.cost_at_limit),
        }
    values["sessions/s from which the cache thrashes"] = with_interval(plan.thrash_sessions_per_s)
    values[f"TTFT {stat} if today's traffic is sustained"] = with_interval(plan.today, seconds)
    values[f"TPOT {stat} if today's traffic is sustained"] = with_interval(plan.today_tpot, seconds)
    if plan.options.empty and plan.tried:
        values[f"TTFT {stat} with {plan.most_factor:g}× of every resource tried"] = seconds(plan.best_s)
    return value_table(values)


def _options_table(plan: Plan) -> pd.DataFrame:
    stat = f"p{plan.percentile:g}"
    return display_table(
        plan.options,
        Column("change", "change"),
        Column("GPUs", "gpus"),
        Column(f"TTFT {stat}", "ttft_s", seconds, ("ttft_low_s", "ttft_high_s")),
        Column(f"TPOT {stat}", "tpot_s", seconds, ("tpot_low_s", "tpot_high_s")),
        _COST,
    )


def _flags_table(plan: Plan) -> pd.DataFrame:
    """Return each option's settings in the engine's own flags, or in both engines' if that is not known."""
    schedulers = [plan.scheduler] if plan.scheduler else SCHEDULERS
    rows = [
        (place, SCHEDULERS[scheduler], option_flags(plan.model, levers, scheduler))
        for place, levers in enumerate(plan.changes, 1)
        for scheduler in schedulers
    ]
    return pd.DataFrame(rows, columns=["option", "engine", "flags"]).query("flags != ''")


def _replay_table(baseline: Baseline) -> pd.DataFrame:
    """Return the simulation with no change beside the same requests of the run."""
    if baseline.model is None:
        return pd.DataFrame()
    numbers = baseline.to_dict()
    time = TIME_NAMES[baseline.covers]
    names = {"p50_s": f"{time} p50", "p90_s": f"{time} p90", "tpot_p50_s": "TPOT p50"}
    rows = [(name, numbers[f"run_{key}"], numbers[f"replay_{key}"]) for key, name in names.items()]
    return display_table(
        pd.DataFrame(rows, columns=["metric", "run", "replay"]).dropna(),
        Column("metric", "metric"),
        Column("measured", "run", seconds),
        Column("simulated, no change", "replay", seconds),
    )


def _caveats(plan: Plan) -> Iterator[tuple[str, str]]:
    if plan.baseline.declined:
        return
    if plan.slo_assumed:
        yield "slo_assumed", "No SLO was given, so it is set a tenth above the run's own TTFT."
    if plan.declined and not math.isnan(plan.max_traffic.value):
        yield "declined", f"No options: {plan.declined}."
    if plan.saturates_first:
        yield "saturates_first", "Above that rate a backlog grows, so only a short run would meet the SLO."
    first = plan.options.head(1)
    ttft_at_risk = first["ttft_high_s"] > (plan.slo_ttft_s or math.inf)
    tpot_at_risk = first["tpot_high_s"] > (plan.slo_tpot_s or math.inf)
    if (ttft_at_risk | tpot_at_risk).any():
        yield "near_slo", "The first option's interval extends beyond the SLO."
    if not plan.slo_tpot_s and (first["tpot_low_s"] > plan.today_tpot.high).any():
        yield "tpot_rises", "The first option raises TPOT, which has no SLO."
    if plan.model.known.get(KV_CACHE) == LOWER_BOUND:
        yield lower_bound_caveat(plan.model)
    for levers in plan.changes:
        yield from change_caveats(plan.model, levers)
    adds_load = plan.traffic > 1 or plan.max_traffic.value > 1
    yield from simulation_caveats(plan.baseline, Levers(), plan.past_busiest, adds_load=adds_load)


def layout_headline(result: Layouts) -> str:
    """Return whether the replicas or the best split into prefill and decode workers serve more."""
    if result.declined:
        return f"No layouts are compared: {result.declined}"
    replicas = result.table.iloc[0]
    split = result.table.iloc[1:].sort_values("max_traffic", ascending=False, kind="stable").iloc[0]
    if not (replicas["max_traffic"] or split["max_traffic"]):
        return "No simulated layout meets the SLO"
    if result.better is None:
        return f"In simulation, {split['layout']} serve about as much as {replicas['layout']}"
    if result.better == "disaggregated":
        return f"In simulation, {split['layout']} serve more within the SLO than {replicas['layout']}"
    return f"In simulation, {replicas['layout']} serve more within the SLO than {split['layout']}"


def layout_findings(result: Layouts) -> Findings:
    """Return the sustained rate of each layout, and what the simulation of a split assumes."""
    table = result.table.copy()
    assumptions = {}
    if not result.declined:
        if 0 < result.gain.value < math.inf:
            table.loc[table["max_traffic"][1:].idxmax(), "gain"] = with_interval(result.gain, times)
        assumptions = {
            "link of each decode worker": f"{result.link_gbps:g} Gb/s",
            "share of that rate for transfers": percent(LINK_EFFICIENCY),
            "setup of a transfer": seconds(LINK_SETUP_S),
            "least token budget of a prefill worker": number(PREFILL_SETTINGS[BUDGET]),
            "KV bytes per token, all sent after prefill": number(result.kv_bytes_per_token),
        }
    columns = [
        Column("layout", "layout"),
        Column("req/s", "requests_per_s"),
        Column("output tok/s", "output_tokens_per_s"),
        _COST,
        Column("gain (95% CI)", "gain"),
        Column("tuned with", "flags"),
    ]
    caveat = ("layout_assumed", "Prefill and decode workers are assumed to have this engine's costs.")
    return Findings.of(
        f"{layout_headline(result)}.",
        tables={"Layouts, each with its best settings": display_table(table, *columns)},
        details={"The layouts assume": value_table(assumptions)},
        caveats=[] if result.declined else [caveat],
        numbers={"layouts": result.to_dict()},
    )
