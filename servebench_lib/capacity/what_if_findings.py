"""Predictions as a headline, tables and caveats."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from ..core.display import Column, display_table
from ..core.errors import Option
from ..core.results import Findings
from ..core.stats import Estimate
from ..core.words import counted, in_words, number, percent, seconds, times, with_interval
from ..pipeline.budget import Budget
from ..pipeline.causes import TIME_NAMES
from ..readers.limits import BUDGET
from .actions import adds_engines, stated_today
from .advice import (
    TPOT,
    TTFT,
    gains,
    is_overloaded,
    keeps_up,
    lifts_the_limit,
    losses,
    metrics_of,
    ratio,
    score,
    small_budget,
)
from .assumptions import change_caveats, lower_bound_caveat, simulation_caveats
from .flags import flags_of
from .levers import NEVER, Levers
from .predictions import RATES, WhatIf, with_ends

_TAIL_LEADS = 1.3  # how many times as far p90 must move as p50, for the headline to give it too
_NAMES = {
    "p50_s": "{} p50",
    "p90_s": "{} p90",
    "p99_s": "{} p99",
    "tpot_p50_s": "TPOT p50",
    "tpot_p90_s": "TPOT p90",
    "tpot_p99_s": "TPOT p99",
    "session_p50_s": "session p50",
    "makespan_s": "makespan",
    "hit_rate": "hit rate",
    "output_tokens_per_s": "output tok/s",
    "requests_per_s": "req/s",
}
_ROUGH = 2.0  # times a prediction, at the high end of its interval
_UNCLEAR = 0.02  # a smaller move than this is none


def what_if_findings(result: WhatIf, budget: Budget) -> Findings:
    """Return the change to try, and each change that helps beside the run and its simulation."""
    numbers = result.to_dict() | _headline_numbers(result, budget)
    shown = [each for each in result.made if result.asked or _matters(result, each)]
    others = [each for each in result.made if each.lever not in {row.lever for row in shown}]
    declined = pd.DataFrame(numbers["declined"], columns=["change", "reason"])
    return Findings.of(
        _headline(result, budget, numbers),
        context=f"{result.label}: simulated from {counted(result.baseline.requests, 'request')}",
        tables={
            "Measured and simulated (95% CI)": _table(result, rows_of_today(result, budget) + _rows(result, shown))
        },
        details={"Other changes": _table(result, _rows(result, others)), "Changes that cannot be predicted": declined},
        caveats=_caveats(result, shown),
        numbers=numbers,
    )


def metric_name(result: WhatIf, metric: str) -> str:
    """Return a metric's display name, such as "TTFT p50"."""
    return _NAMES[metric].format(TIME_NAMES[result.baseline.covers])


def value_of(metric: str, value: float) -> str:
    """Return a metric's value with its unit."""
    if metric == "hit_rate":
        return percent(value)
    return number(value) if metric in RATES else seconds(value)


def session_metrics(result: WhatIf) -> list[str]:
    """Return what a table shows of a run with sessions, in place of its throughput."""
    model = result.baseline.model
    if not (model and model.sessions):
        return []
    time = "makespan_s" if model.senders.at_once else "session_p50_s"
    return [time, "hit_rate"] if model.simulates_sessions_cache else [time]


def objective_name(result: WhatIf) -> str:
    """Return the display name of what is optimized."""
    return {"tpot": "TPOT", "throughput": "throughput", "makespan": "the makespan"}.get(
        result.optimize, TIME_NAMES[result.baseline.covers]
    )


def _headline_numbers(result: WhatIf, budget: Budget) -> dict[str, Any]:
    model = result.baseline.model
    leading = result.leading
    if model is None:
        return {}
    if leading is None:
        return {"small_budget": None if result.asked else small_budget(model, budget)}
    return {
        "tpot_change": ratio(leading, "tpot_p50_s") - 1,
        "setting_today": stated_today(model, result.changes[leading.lever]),
    }


def _headline(result: WhatIf, budget: Budget, numbers: Mapping[str, Any]) -> str:
    leading = result.leading
    if leading:
        today = _now(result, numbers["setting_today"])
        if result.asked and leading.at_worst:
            return (
                f"With {leading.change}, the KV cache's unknown size decides; at worst, {outcome_of(result, leading)}."
            )
        if result.asked:
            return f"With {leading.change}{today}, {outcome_of(result, leading)}."
        conditional = budget.assumes_remote_prefill and result.changes[leading.lever].prefill_workers
        opening = "If prefill is disaggregated, try" if conditional else "Try"
        return f"{opening} {leading.change}{today}: {outcome_of(result, leading)}."
    if result.baseline.declined or result.asked:
        reason = result.baseline.declined or result.predictions[0].declined
        return f"{_budget_advice(result, numbers.get('small_budget'))}No prediction: {reason}."
    if result.healthy:
        return f"The run is healthy: it reached no limit, and no free change improves {objective_name(result)}."
    if keeps_up(result):
        return "Throughput follows the arrival rate, so no change raises it; a plan finds the highest rate."
    if result.predictions and not result.made:
        return f"No prediction: {result.predictions[0].declined}."
    for prediction in result.predictions:
        if prediction.declined and lifts_the_limit(result, prediction):
            return f"No prediction for {prediction.change}: {prediction.declined}."
    return f"No simulated setting or worker count clearly improves {objective_name(result)}."


def _now(result: WhatIf, value: int | None) -> str:
    """Return today's value of the flag that the headline changes, in brackets, or "" if it is not known."""
    model = result.baseline.model
    if not (model and value):
        return ""
    [setting] = result.changes[result.leading.lever].pulled
    return f" (now {value})" if model.known[setting] == "given" else f" (now about {value})"


def _budget_advice(result: WhatIf, budget: Mapping[str, int] | None) -> str:
    """Return a sentence on a token budget that is too small, which holds although nothing can be simulated."""
    model = result.baseline.model
    if not (model and budget):
        return ""
    today = flags_of(model, {BUDGET: budget["today"]})
    larger = flags_of(model, {BUDGET: budget["larger"]})
    return f"Try {larger} (now {today.split()[-1]}). "


def outcome_of(result: WhatIf, prediction: Any) -> str:
    """Return what a change does to the objective, and then what it makes worse."""
    stated = _stated_metrics(result, prediction)
    effects = [_movement(result, prediction, metric) for metric in stated if metric not in prediction.worse]
    costs = [_movement(result, prediction, metric) for metric in stated if metric in prediction.worse]
    for metric in losses(prediction) if result.optimize != "makespan" else ():
        if any(
            metric in family and set(family) & set(stated) & set(prediction.worse) for family in (TTFT, TPOT, RATES)
        ):
            continue
        if metric == "tpot_p50_s":
            costs.append(f"TPOT rises {percent(ratio(prediction, metric) - 1)}")
        else:
            costs.append(_movement(result, prediction, metric))
    if is_overloaded(result.baseline, prediction.utilisation):
        costs.append("the queue keeps growing")
    if not (costs and set(stated) & set(prediction.better)):
        return in_words(effects + costs)
    if score(result, prediction) > 1 and set(stated) & set(prediction.worse):  # a gain must not lead over a larger loss
        return f"{in_words(costs)}, although {in_words(effects)}"
    return f"{in_words(effects)}, but {in_words(costs)}"


def _stated_metrics(result: WhatIf, prediction: Any) -> list[str]:
    """Return the metrics that the headline gives: the median, and the tail where that moves further."""
    if prediction.both_routes:  # an offload policy trades one tail for the other
        return [name for name in ("p90_s", "tpot_p90_s") if getattr(prediction, name) > 0]
    wanted = gains(result, prediction)
    if result.asked:
        known = [name for name in metrics_of(result.optimize, prediction) if getattr(prediction, name) > 0]
        wanted = list(dict.fromkeys((known or list(TTFT)) + wanted))
    for median, tail in (TTFT, TPOT):
        if median in wanted and tail in wanted and not tail_leads(prediction, median, tail, _TAIL_LEADS):
            wanted.remove(tail)
    return wanted


def tail_leads(prediction: Any, median: str, tail: str, factor: float) -> bool:
    """Return whether the tail moves over `factor` times as far as the median, in either direction."""
    median_ratio = ratio(prediction, median)
    tail_ratio = ratio(prediction, tail)
    return max(tail_ratio, 1 / tail_ratio) > factor * max(median_ratio, 1 / median_ratio)


def _movement(result: WhatIf, prediction: Any, metric: str) -> str:
    """Return a clause such as "TTFT p50 falls to 164 ms". A time that may be far longer has its interval."""
    value = getattr(prediction, metric)
    change = value / getattr(prediction, f"baseline_{metric}") - 1
    if metric in prediction.better + prediction.worse:
        verb = "rises to" if change > 0 else "falls to"
    else:
        verb = "stays at" if abs(change) < _UNCLEAR else "may move to"
    if metric in RATES:
        return f"throughput {verb} {number(value)} {metric_name(result, metric)}"
    estimate = Estimate(*(getattr(prediction, column) for column in with_ends(metric)))
    rough = estimate.high > _ROUGH * value
    return f"{metric_name(result, metric)} {verb} {with_interval(estimate, seconds) if rough else seconds(value)}"


def _matters(result: WhatIf, prediction: Any) -> bool:
    """Return whether a usual change belongs in the main table. One that adds GPUs shows what they would buy."""
    clearly_better = set(metrics_of(result.optimize, prediction)) & set(prediction.better)
    adds_gpus = prediction.gpus != 1
    if adds_gpus and result.optimize == "makespan":  # that they buy nothing is an answer too
        return True
    return bool(gains(result, prediction) or lifts_the_limit(result, prediction) or (adds_gpus and clearly_better))


def _rows(result: WhatIf, predictions: Sequence[Any]) -> list[dict[str, Any]]:
    """Return each prediction with a note of what it makes worse, and of what qualifies it."""
    rows = []
    for prediction in predictions:
        levers = result.changes[prediction.lever]
        notes = [f"worse {metric_name(result, metric).removesuffix(' p50')}" for metric in losses(prediction)]
        marks = {
            "overloaded": is_overloaded(result.baseline, prediction.utilisation),
            "more GPUs": math.isnan(prediction.gpus) and adds_engines(result.baseline.model, levers),
            "at best": prediction.at_best,
            "at worst": prediction.at_worst,
            "misses the SLO": result.slo and not prediction.meets_slo,
            "uncertain": result.optimize == "ttft" and prediction.effect == "unsure" and not prediction.better,
        }
        notes += [mark for mark, applies in marks.items() if applies]
        rows.append(prediction._asdict() | {"note": ", ".join(notes)})
    return rows


def rows_of_today(result: WhatIf, budget: Budget) -> list[dict[str, Any]]:
    """Return the run and its simulation with no change, in the columns of a prediction."""
    baseline = result.baseline
    if not (baseline.model and result.made):
        return []
    both_routes = result.made[0].both_routes
    run: dict[str, Any] = dict(baseline.measured(both_routes=both_routes))
    run["change"] = "measured, all routes" if both_routes else "measured"
    run["tpot_p50_s"] = budget.tpot["p50_s"]  # a long run is simulated in stretches
    run["tpot_p90_s"] = budget.tpot["p90_s"]
    if not both_routes:
        run |= {f"{baseline.covers}_{name}": budget.time[name] for name in TTFT}
    unchanged: dict[str, Any] = dict(baseline.unchanged(both_routes=both_routes).iloc[0], change="simulated, no change")
    if is_overloaded(baseline, unchanged["utilisation"]):
        unchanged["note"] = "overloaded"
    prefix = f"{baseline.covers}_"
    rows = ({name.removeprefix(prefix): row[name] for name in row} for row in (run, unchanged))
    return [row | {"gpus": 1, "hit_rate": 1 - row["miss_rate"]} for row in rows]


def _table(result: WhatIf, rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Return the rows for reading. The objective's first metric has its interval."""
    if not rows:
        return pd.DataFrame()
    example = result.made[0]
    tails = {"tpot": ["tpot_p90_s"], "makespan": []}.get(result.optimize, ["p90_s"])
    latencies = ["p50_s", "tpot_p50_s", *tails]
    in_headline = _stated_metrics(result, result.leading) if result.leading else []
    wanted = {*latencies, *in_headline, *metrics_of(result.optimize, example)}
    wanted |= set(session_metrics(result) or metrics_of("throughput", example))
    columns = [Column("change", "change")]
    for metric in [name for name in _NAMES if name in wanted]:
        column = Column(metric_name(result, metric), metric, partial(value_of, metric))
        if metric == metrics_of(result.optimize, example)[0]:
            column = column._replace(interval=with_ends(metric)[1:])
        columns.append(column)
    table = pd.DataFrame(rows).reindex(columns=[*result.rows.columns, "note"])
    return display_table(table, *columns, Column("GPUs", "gpus", times), Column("note", "note"))


def _caveats(result: WhatIf, shown: Sequence[Any]) -> Iterator[tuple[str, str]]:
    model = result.baseline.model
    if not (model and result.made):
        return
    for prediction in shown:
        if prediction.at_best:
            yield "at_best", f'A gain marked "at best" holds only if {prediction.only_if}.'
        if prediction.at_worst:
            yield lower_bound_caveat(model)
        yield from change_caveats(model, result.changes[prediction.lever])
    if not result.asked and 0 < model.offload_above < NEVER and model.fits_local:
        yield "offload_policy", f"To judge the offload threshold over all requests, use {Option.SWEEP_OFFLOAD}."
    leading = result.leading
    if leading is None:
        yield from simulation_caveats(result.baseline, Levers(), 0, adds_load=False)
        return
    levers = result.changes[leading.lever]
    adds_load = result.asked and leading.effect != "better"
    yield from simulation_caveats(result.baseline, levers, leading.past_busiest, adds_load=adds_load)
