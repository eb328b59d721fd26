"""A sweep as a headline, tables and caveats."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from ..core.display import Column, display_table, plain
from ..core.results import Findings
from ..core.words import counted, times
from ..pipeline.budget import Budget
from .actions import describe
from .advice import metrics_of, score
from .assumptions import change_caveats, lower_bound_caveat, simulation_caveats
from .levers import NEVER, Levers, counts, effective
from .predictions import WhatIf, with_ends
from .sweeps import LOADS, beyond_today, falls_behind
from .what_if_findings import metric_name, objective_name, outcome_of, rows_of_today, session_metrics, value_of

_MOST_SHOWN = 10
_HEADINGS = {"offload_above": "offload above", "link_gbps": "link (Gb/s)", "host_gbps": "host link (Gb/s)"}


def sweep_findings(result: WhatIf, budget: Budget) -> Findings:
    """Return the best setting, and a row for each one. Of many, the details have all and the table the best."""
    made = _distinct(result)
    shown = made
    title = "Measured and simulated (95% CI)"
    numbers = result.to_dict()
    if len(made) > _MOST_SHOWN:
        shown = _best_of_many(result, made)
        title += f": {len(shown)} of {len(made)} settings; the details have all"
    declined = pd.DataFrame(numbers["declined"], columns=["change", "reason"])
    every = made if len(shown) < len(made) else []
    return Findings.of(
        f"{sweep_headline(result)}.",
        context=f"{result.label}: simulated from the run's own requests",
        tables={title: _table(result, shown, rows_of_today(result, budget))},
        details={"All settings": _table(result, every, []), "Changes that cannot be predicted": declined},
        caveats=_caveats(result),
        numbers=numbers,
    )


def heading_of(name: str) -> str:
    """Return the display name of a change that is swept."""
    return _HEADINGS.get(name, name.replace("_", " ").replace("kv", "KV"))


def value_text(value: Any) -> str:
    """Return a change's value as a cell or a label."""
    return "never" if value == NEVER else plain(value)


def best_setting(result: WhatIf) -> str:
    """Return the advised setting in words, by how it differs from today's."""
    model = result.baseline.model
    assert model and result.advice
    if result.changes[result.advice].offload_above == NEVER:
        return "never offloading"
    levers = beyond_today(model, result.changes[result.advice])
    chosen = Levers(**{name: value for name, value in levers.pulled.items() if name in result.swept})
    return describe(model, chosen if chosen.pulled else levers) if levers.pulled else "today's"


def sweep_headline(result: WhatIf) -> str:
    """Return a sentence, with no full stop, that names the best setting or the range over the loads."""
    made = _distinct(result)
    if not made:
        return f"No prediction: {result.baseline.declined or result.predictions[0].declined}"
    best = result.leading
    if best is None:
        metric = metrics_of(result.optimize, made[0])[-1]
        low, high = (value_of(metric, end(getattr(each, metric) for each in made)) for end in (min, max))
        meeting = f"; {sum(each.meets_slo for each in made)} meet the SLO" if result.slo else ""
        return f"Over {counted(len(made), 'case')}, {metric_name(result, metric)} is from {low} to {high}{meeting}"
    setting = best_setting(result)
    effect = "" if _is_today(result, best) else f": {outcome_of(result, best)}"
    settings = counted(len(made), "setting")
    if result.slo and not best.meets_slo:
        return f"None of {settings} meets the SLO, and the closest is {setting}{effect}"
    goal = "that meets the SLO" if result.slo else f"for {objective_name(result)}"
    return f"Of {settings}, the best {goal} is {setting}{effect}"


def _distinct(result: WhatIf) -> list[Any]:
    """Return the predictions without those that repeat another, as links do when nothing is offloaded."""
    model = result.baseline.model
    found: dict[Levers, Any] = {}
    for each in result.made:
        assert model
        found.setdefault(effective(model, result.changes[each.lever]), each)
    return list(found.values())


def _best_of_many(result: WhatIf, made: list[Any]) -> list[Any]:
    """Return the advised setting, today's, one that never offloads, and then the others by their score."""
    never = [each for each in made if result.changes[each.lever].offload_above == NEVER]
    first = [each for each in made if each.lever == result.advice or _is_today(result, each)] + never[:1]
    others = sorted((each for each in made if each not in never), key=lambda each: score(result, each))
    chosen = list(dict.fromkeys(each.lever for each in first + others))[:_MOST_SHOWN]
    return [each for each in made if each.lever in chosen]


def _is_today(result: WhatIf, prediction: Any) -> bool:
    model = result.baseline.model
    return bool(model and prediction.gpus == 1 and not beyond_today(model, result.changes[prediction.lever]).pulled)


def _table(result: WhatIf, predictions: Sequence[Any], today: list[dict[str, Any]]) -> pd.DataFrame:
    if not predictions:
        return pd.DataFrame()
    first, *_ = result.swept
    rows = [row | {first: row["change"]} for row in today] + [_row(result, each) for each in predictions]
    lead = metrics_of(result.optimize, predictions[0])[-1]
    metrics = dict.fromkeys(["p50_s", "p90_s", "tpot_p50_s", "tpot_p90_s", lead, *session_metrics(result)])
    columns = [Column(heading_of(name), name) for name in result.swept]
    for metric in metrics:
        interval = with_ends(metric)[1:] if metric == lead else None
        columns.append(Column(metric_name(result, metric), metric, partial(value_of, metric), interval))
    table = pd.DataFrame(rows)
    if (table["gpus"] != 1).any():
        columns.append(Column("GPUs", "gpus", times))
    return display_table(table, *columns, Column("note", "note"))


def _row(result: WhatIf, prediction: Any) -> dict[str, Any]:
    assert result.baseline.model
    levers = effective(result.baseline.model, result.changes[prediction.lever])
    values = levers._asdict() | counts(result.baseline.model, levers)
    marks = {
        "best": prediction.lever == result.advice,
        "today": _is_today(result, prediction),
        "misses the SLO": result.slo and not prediction.meets_slo,
        "overloaded": falls_behind(result, prediction),
        "at best": prediction.at_best,
        "at worst": prediction.at_worst,
    }
    cells = {name: value_text(values[name]) for name in result.swept}
    row: dict[str, Any] = prediction._asdict()
    return row | cells | {"note": ", ".join(mark for mark, applies in marks.items() if applies)}


def _caveats(result: WhatIf) -> Iterator[tuple[str, str]]:
    model = result.baseline.model
    made = _distinct(result)
    if not (model and made):
        return
    declined = [each.declined for each in result.predictions if each.declined]
    if declined:
        yield "declined", f"No prediction for {counted(len(declined), 'setting')}: {declined[0]}."
    best = result.leading or made[-1]
    if result.advice and not result.slo:
        metric = metrics_of(result.optimize, best)[-1]
        low, high = (getattr(best, end) for end in with_ends(metric)[1:])
        close = sum(low <= getattr(each, metric) <= high for each in made) - 1
        if close > 0:
            yield "close_ranking", f"The best setting's interval also holds {counted(close, 'other')}."
    if any(each.at_worst for each in made):
        yield lower_bound_caveat(model)
    if best.at_best:
        yield "at_best", f'A gain marked "at best" holds only if {best.only_if}.'
    levers = result.changes[best.lever]
    yield from change_caveats(model, levers)
    yield from simulation_caveats(result.baseline, levers, best.past_busiest, adds_load=bool(LOADS & set(result.swept)))
