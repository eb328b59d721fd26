"""Choosing the few sentences of the first screen. Their numbers are those of the results behind them."""

from dataclasses import replace

import pandas as pd

from ..capacity.predictions import WhatIf
from ..capacity.questions import what_if
from ..compare.result import Comparison
from ..compare.wording import LEADING
from ..core.words import in_words, percent, seconds
from ..pipeline.budget import Budget
from ..pipeline.effects import effects_of
from ..pipeline.wording import headline, no_budget, part_name, ranked_parts, stage_sentences, stages, time_name
from .levers import lever_rows
from .result import Summary

_MOST_WORDS = 126  # which leaves room for the names in a terminal's bars
_MOST_WARNING_WORDS = 30
_WOULD_MEASURE = {
    "prefill_wait": "when prefill starts",
    "prefill": "when prefill starts",
    "memory_wait": "when each request gets its decode memory",
    "link_wait": "when each copy starts and ends",
    "copy": "when each copy starts and ends",
    "worker_wait": "when each copy ends",
}


def summarise(subject: Budget | Comparison, levers: WhatIf | None = None) -> Summary:
    """The answer in at most 150 words, as it opens a review.

    Args:
        subject: What `explain` or `compare_runs` gave.
        levers: The predictions to show for a budget. By default, the usual levers are ranked.

    Returns:
        The summary. `summary.show` displays it with its figure, and `summary.plot_slide` makes a slide of it.

    Example:
        >>> import servebench_lib as sb
        >>> sb.summarise(sb.explain(sb.load_requests(sb.sample()))).levers["try"][1]
        'a link 2× as fast'
    """
    if isinstance(subject, Comparison):
        return _of_comparison(subject)
    return _of_budget(subject, levers or what_if(subject))


def _of_comparison(c: Comparison) -> Summary:
    """Topics go to the details, the least important first, until the rest fits."""
    found, label = c.findings, " against ".join(c.mix["runs"][::-1])
    topics = [topic for topic in (*LEADING, "noise") if topic in found]
    synthetic = ["Synthetic data."] if any(run.source.synthetic for side in c.budgets for run in side) else []
    while True:
        lead = [found[topic] for topic in topics[1:] if topic not in ("paired", "noise")]
        sure = [found[topic] for topic in topics if topic in ("paired", "noise")] + synthetic
        summary = Summary(found["verdict"], lead, pd.DataFrame(), sure, label, c, found.without(*topics))
        if summary.words <= _MOST_WORDS + 20 or len(topics) == 1:
            return summary
        topics.pop()


def _of_budget(budget: Budget, levers: WhatIf) -> Summary:
    found = budget.findings | levers.findings
    if budget.largest is None:
        verdict, *lead = no_budget(budget)
        if stated_s := budget.source.summary.get("ttft_p50"):
            verdict, lead = f"The file states a median TTFT of {seconds(stated_s)}, but has no requests to split.", []
        lead += _reading_warnings(budget)
        return Summary(
            verdict,
            lead,
            pd.DataFrame(),
            [f"From {budget.label}."],
            budget.label,
            budget,
            budget.findings.without("verdict"),
        )
    table, reason = lever_rows(budget, levers)
    mechanisms = _mechanisms(budget)
    lead = [_numbers(budget), *_warnings(budget, levers), *mechanisms]
    sure = [*([f"No prediction: {reason}."] if reason else []), *_basis(budget)]
    summary = Summary(f"{headline(budget)}.", lead, table, sure, budget.label, budget)
    while summary.words > _MOST_WORDS and (len(summary.levers) > 2 or summary.lead[1:]):
        shorter_table = len(summary.levers) > 3 or not summary.lead[1:]
        summary = (
            replace(summary, levers=summary.levers[:-1]) if shorter_table else replace(summary, lead=summary.lead[:-1])
        )
    details = found.without("verdict") | {"stages": stages(budget, without=summary.lead)}
    return replace(summary, details=details if details["stages"] else details.without("stages"))


def _numbers(budget: Budget) -> str:
    whose = "offloaded requests" if budget.offloaded_only else "requests"
    kind = "synthetic " if budget.source.synthetic else "selected " if budget.source.narrowed else ""
    text = (
        f"Over {len(budget.requests):,} {kind}{whose}, median {time_name(budget)} is {seconds(budget.time['p50_s'])} "
        f"and p90 {seconds(budget.time['p90_s'])}"
    )
    return f"{text}; {percent(budget.failed_share)} of all failed." if budget.failed_share > 0 else f"{text}."


def _warnings(budget: Budget, levers: WhatIf) -> list[str]:
    """Those that change the answer."""
    ranked, found = ranked_parts(budget.parts), []
    if budget.rows_removed:
        found.append("Rows were removed after loading, so the split may be wrong.")
    if (rest := budget.without_episodes) and rest.largest:
        first = budget.episodes.sort_values("share").iloc[-1]
        without = (
            f"; without such bursts, {part_name(rest, rest.largest)} leads" if rest.largest != budget.largest else ""
        )
        found.append(f"One burst, {first['start_s']:,.0f} s in, holds {percent(first['share'])} of the time{without}.")
    if len(ranked) > 1 and not budget.lead.low > 0:
        found.append(f"Another run could put {part_name(budget, ranked[1])} first.")
    if levers.match.clients_from == "arrivals" and levers.match.clients > 1:
        found.append(f"The arrivals look like {levers.match.clients:,} clients that wait for their answers.")
    return [*_reading_warnings(budget), *found]


def _reading_warnings(budget: Budget) -> list[str]:
    warnings = [text for text in budget.source.warnings if text not in budget.source.remarks]
    if len(" ".join(warnings).split()) > _MOST_WARNING_WORDS:
        return ["Read the warnings about this file first."]
    return [f"Warning: {text}." for text in warnings]


def _mechanisms(budget: Budget) -> list[str]:
    """How the largest wait comes about, and any slow worker."""
    assert budget.pipeline
    effects, run = effects_of(budget.pipeline), budget.pipeline.run
    inferred = [e for e in effects if e.share >= 0.1 and budget.parts["basis"][e.stage.part] == "inferred"]
    found = [stage_sentences(effect, run)[0] for effect in inferred[:1]]
    marks = [text for effect in effects for text in reversed(effect.stage.marks(run).values())]
    return list(dict.fromkeys([*marks[:1], *found]))


def _basis(budget: Budget) -> list[str]:
    assert budget.largest
    unexplained, measured = budget.parts["share"]["unexplained"], budget.parts["basis"][budget.largest] == "measured"
    if budget.largest == "unexplained":
        return [f"To settle it, log {in_words(budget.to_log) or 'what each request waits for'}."]
    inferred = "Inferred from a client's stamps" if budget.client_only else "Inferred by a model of the run"
    basis = "Measured by stamps" if measured else inferred
    found = [f"{basis}; {percent(unexplained)} is unexplained." if unexplained >= 0.005 else f"{basis}."]
    if not measured and budget.largest in _WOULD_MEASURE:
        found.append(f"To confirm, log {_WOULD_MEASURE[budget.largest]}.")
    return found
