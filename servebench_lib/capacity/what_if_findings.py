"""Predictions as a headline, tables and caveats. A plan shares the caveats about its simulation."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from ..core.display import Column, display_table
from ..core.errors import Option
from ..core.results import Findings
from ..core.words import counted, in_words, percent, seconds, times
from ..pipeline.budget import Budget
from ..pipeline.causes import PARTS, TIME_NAMES
from ..pipeline.model import Model
from ..pipeline.settings import LIMITS
from ..readers.limits import BUDGET, CAP, KV_CACHE
from .baseline import Baseline
from .flags import flags_of
from .levers import Levers
from .outcomes import measured
from .predictions import WhatIf

_WORTH_TRYING = 0.9  # of today's p50 or p90
_TAIL_LEADS = 1.3  # how many times as far p90 must move as p50, for the headline to give it too
_VERBS = {"better": "falls to", "worse": "rises to", "unsure": "may move to", "none": "stays at", "tail": "stays at"}
_FAR_PAST = 1.5  # times the run's largest batch
_HARDWARE = {"link_speed", "prefill_speed", "decode_memory"}  # changes whose cost in GPUs is not known


def what_if_findings(result: WhatIf, budget: Budget) -> Findings:
    """Return the change to try, and each change that helps beside the run and its simulation."""
    rows = _with_notes(result)
    helps = rows["effect"].isin(["better", "tail"]) | (rows["tpot_effect"] == "better") | result.asked
    helps |= rows["lever"].isin([key for key in result.changes if _lifts_the_limit(result, key)])
    declined = pd.DataFrame(result.to_dict()["declined"])
    best = _best(result)
    numbers = result.to_dict()
    if best:
        numbers["tpot_change"] = best.tpot_p50_s / best.baseline_tpot_p50_s - 1
    return Findings.of(
        _headline(result, best),
        context=f"{result.label}: simulated from {counted(result.baseline.requests, 'request')}",
        tables={"Measured and simulated (95% CI)": _table(pd.concat([_today(result, budget), rows[helps]]), result)},
        details={
            "Changes that do not help": _table(rows[~helps], result),
            "Changes that cannot be predicted": display_table(
                declined, Column("change", "change"), Column("reason", "reason")
            ),
        },
        caveats=_caveats(result, best),
        numbers=numbers,
    )


def _best(result: WhatIf) -> Any:
    """Return the prediction to lead with. A change to the limit that the run reached comes before larger gains."""
    if result.asked:
        return next(iter(result.made), None)
    gains = [
        p
        for p in result.made
        if p.effect in ("better", "tail")
        and not p.at_best
        and "prefill_speed" not in result.changes[p.lever].pulled  # nobody can set that
        and min(p.p50_s / p.baseline_p50_s, p.p90_s / p.baseline_p90_s) < _WORTH_TRYING
    ]
    return max(gains, key=lambda p: _lifts_the_limit(result, p.lever), default=None)


def _lifts_the_limit(result: WhatIf, lever: str) -> bool:
    model = result.baseline.model
    return bool(model and model.limit and LIMITS[model.limit] in result.changes[lever].pulled)


def _headline(result: WhatIf, best: Any) -> str:
    time = TIME_NAMES[result.baseline.covers]
    if not result.made:
        return f"No prediction: {result.baseline.declined or result.predictions[0].declined}."
    if best is None:
        return f"No simulated setting or worker count reliably cuts {time} p50 or p90 by a tenth."
    effects = [f"{time} p50 {_VERBS[best.effect]} {seconds(best.p50_s)}"]
    p90_ratio = best.p90_s / best.baseline_p90_s
    if abs(math.log(p90_ratio)) > abs(math.log(best.p50_s / best.baseline_p50_s)) + math.log(_TAIL_LEADS):
        effects.append(f"p90 {_VERBS['better' if p90_ratio < 1 else 'worse']} {seconds(best.p90_s)}")
    costs = []
    if best.tpot_effect == "worse":
        costs.append(f"TPOT rises {percent(best.tpot_p50_s / best.baseline_tpot_p50_s - 1)}")
    if _overloaded(best.utilisation, result.baseline):
        costs.append("the queue keeps growing")
    if costs and best.effect in ("better", "tail"):
        outcome = f"{in_words(effects)}, but {in_words(costs)}"
    else:
        outcome = in_words(effects + costs)
    return f"With {best.change}, {outcome}." if result.asked else f"Try {best.change}: {outcome}."


def _overloaded(utilisation: float, baseline: Baseline) -> bool:
    """Return whether requests arrive faster than they are served. That takes a steady open loop."""
    return bool(utilisation >= 1 and baseline.model and not (baseline.clients or baseline.model.traffic.at_once))


def _with_notes(result: WhatIf) -> pd.DataFrame:
    """Return the predictions that were made, each with its cost in GPUs and what qualifies it."""
    baseline = result.baseline
    gpus = []
    notes = []
    for p in result.made:
        levers = result.changes[p.lever]
        priced = _HARDWARE.isdisjoint(levers.pulled)
        gpus.append(baseline.engines(levers) / baseline.engines(Levers()) if priced else math.nan)
        marks = {
            "overloaded": _overloaded(p.utilisation, baseline),
            "at best": p.at_best,
            "uncertain": p.effect == "unsure",
        }
        notes.append(", ".join(mark for mark, applies in marks.items() if applies))
    return result.rows.head(len(notes)).assign(gpus=gpus, note=notes)


def _today(result: WhatIf, budget: Budget) -> pd.DataFrame:
    """Return the run and its simulation with no change, in the columns of a prediction."""
    baseline = result.baseline
    if not (baseline.model and result.made):
        return pd.DataFrame()
    both_routes = result.made[0].both_routes
    run = measured(baseline.model, baseline.among(both_routes))
    unchanged = baseline.unchanged(both_routes=both_routes).iloc[0].to_dict()
    rows = pd.DataFrame([run, unchanged]).rename(columns=lambda name: name.removeprefix(f"{baseline.covers}_"))
    rows.loc[0, "tpot_p50_s"] = budget.tpot["p50_s"]  # a long run is simulated in stretches
    if not both_routes:
        rows.loc[0, ["p50_s", "p90_s"]] = budget.time["p50_s"], budget.time["p90_s"]
    overloaded = _overloaded(unchanged["utilisation"], baseline)
    return rows.assign(
        change=["measured, all routes" if both_routes else "measured", "simulated, no change"],
        gpus=baseline.engines(Levers()) / baseline.engines(Levers()),
        note=["", "overloaded" * overloaded],
    )


def _table(rows: pd.DataFrame, result: WhatIf) -> pd.DataFrame:
    time = TIME_NAMES[result.baseline.covers]
    has_tokens = rows["output_tokens_per_s"].notna().any()
    return display_table(
        rows,
        Column("change", "change"),
        Column(f"{time} p50", "p50_s", seconds, ("p50_low_s", "p50_high_s")),
        Column(f"{time} p90", "p90_s", seconds),
        Column("TPOT p50", "tpot_p50_s", seconds),
        Column("output tok/s", "output_tokens_per_s") if has_tokens else Column("req/s", "requests_per_s"),
        Column("GPUs", "gpus", times),
        Column("note", "note"),
    )


def _caveats(result: WhatIf, best: Any) -> Iterator[tuple[str, str]]:
    if not result.made:
        return
    for p in result.made:
        if p.at_best and (result.asked or p.effect in ("better", "tail")):
            yield "at_best", f'A gain marked "at best" holds only if {p.only_if}.'
    levers = result.changes[best.lever] if best else Levers()
    model = result.baseline.model
    if model and model.colocated and model.limit == "kv_cache":
        flag = model.ran_with.flag(KV_CACHE, model.scheduler or "vllm")
        yield "kv_cache_size", f"A larger KV cache takes a higher {flag}, an fp8 cache or more GPUs."
    adds_load = result.asked and best.effect != "better"
    yield from simulation_caveats(result.baseline, levers, best.past_busiest if best else 0, adds_load=adds_load)


def simulation_caveats(
    baseline: Baseline, levers: Levers, past_busiest: float, *, adds_load: bool
) -> Iterator[tuple[str, str]]:
    """Yield what a simulation with these changes takes for granted."""
    model = baseline.model
    if model is None:
        return
    if model.traffic.clients_from == "arrivals":
        clients = counted(baseline.clients, "client")
        yield "closed_loop", f"Arrivals look like a closed loop of {clients}. If not, set {Option.CLOSED_LOOP}."
    if baseline.requests < baseline.of_requests:
        yield "sampled", f"The simulation uses {baseline.requests:,} of the {baseline.of_requests:,} requests."
    if model.colocated:
        yield from _settings_caveats(model, levers)
    elif adds_load and (unlimited := _unlimited_resources(model, levers)):
        yield "no_limit_seen", f"The run shows no limit to {in_words(unlimited)}; more load may reach one."
    if past_busiest > _FAR_PAST and model.has_tpot:
        yield "extrapolated", f"This extrapolates to {times(past_busiest)} the run's largest batch size."


def _settings_caveats(model: Model, levers: Levers) -> Iterator[tuple[str, str]]:
    assumed = []
    for name in (CAP, BUDGET, KV_CACHE):
        if name not in model.known and name not in levers.pulled:
            value = model.per_engine(name)
            unlimited = "unlimited KV cache" if name == KV_CACHE else "no sequence limit"
            assumed.append(flags_of(model, {name: value}) if value < math.inf else unlimited)
    if assumed:
        yield "assumed_settings", f"The simulation assumes {in_words(assumed)}."
    if assumed or "inferred" in model.known.values():
        yield "no_log", f"Pass the server log ({Option.LOGS}) to confirm the engine's limits."


def _unlimited_resources(model: Model, levers: Levers) -> list[str]:
    system = model.system
    has_limit = {
        "prefill_wait": not system.prefill or system.prefill.count,
        "link_wait": model.client_only or system.link.sharing != "none",
        "memory_wait": model.client_only or model.per_engine(KV_CACHE) < math.inf or levers.kv_cache_tokens,
    }
    return [PARTS[part].resource for part, limited in has_limit.items() if not limited]


def replay_table(baseline: Baseline) -> pd.DataFrame:
    """Return the simulation with no change beside the same requests of the run."""
    if baseline.model is None:
        return pd.DataFrame()
    numbers = baseline.to_dict()
    time = TIME_NAMES[baseline.covers]
    names = {"p50_s": f"{time} p50", "p90_s": f"{time} p90", "tpot_p50_s": "TPOT p50"}
    rows = [(name, numbers[f"run_{key}"], numbers[f"replay_{key}"]) for key, name in names.items()]
    table = pd.DataFrame(rows, columns=["metric", "run", "replay"]).dropna()
    columns = Column("measured", "run", seconds), Column("simulated, no change", "replay", seconds)
    return display_table(table, Column("metric", "metric"), *columns)
