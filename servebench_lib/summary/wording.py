"""What the first screen says of a budget, a comparison or many runs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import pandas as pd

from ..capacity.baseline import Baseline
from ..capacity.predictions import WhatIf, moves_the_tail
from ..capacity.questions import what_if
from ..compare.result import Comparison
from ..compare.runs import RunsAnalysis
from ..compare.wording import LEADING, what_moved
from ..core.table import rows_removed
from ..core.words import capitalised, in_words, number, percent, seconds
from ..pipeline.budget import Budget
from ..pipeline.causes import PARTS
from ..pipeline.engine_wording import limit_and_flag, tpot_headline
from ..pipeline.settings import LIMITS
from ..pipeline.wording import (
    close_second,
    headline,
    no_budget,
    population,
    stage_sentences,
    stages,
    time_name,
)
from .screen import Subject, Summary

_MOST_WORDS = 126  # which leaves room for the names in a terminal's bars
_MOST_WARNING_WORDS, _MOST_GAINS = 30, 3
_WORTH_TRYING, _AS_GOOD = 0.9, 0.05
_ACTS_ON = {"link_speed": "copy", "prefill_workers": "prefill_wait", "decode_memory": "memory_wait"}


def summarise(subject: Subject, levers: WhatIf | None = None) -> Summary:
    """The answer in at most 150 words, as it opens a review.

    Args:
        subject: What `explain`, `compare_runs` or `analyse_runs` gave.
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
    if isinstance(subject, RunsAnalysis):
        return _of_runs(subject)
    return _of_budget(subject, levers or what_if(subject))


def _of_runs(analysis: RunsAnalysis) -> Summary:
    found = analysis.findings
    verdict, said = found.numbers.headline, found.on("changed", "curve", "runs")
    lead = [text for text in said.on("changed").values() if text != verdict]
    if analysis.comparison:  # the chapter goes on to that comparison
        lead = [f"{capitalised(what_moved(analysis.comparison))}."] * (
            analysis.comparison.verdict in ("better", "worse")
        )
        others = [str(label) for label in found.numbers.changes["label"] if not verdict.startswith(f"At {label},")]
        lead += [
            f"Something also changed at {in_words(others[:_MOST_GAINS] + ['others'] * bool(others[_MOST_GAINS:]))}."
        ] * bool(others)
    sure = list(said.without("changed").values())
    return Summary.of(verdict, lead, sure, analysis, details=found.without("sweep", *said))


def _of_comparison(c: Comparison) -> Summary:
    """Topics go to the details, the least important first, until the rest fits."""
    found = c.findings
    topics = [topic for topic in (*LEADING, "noise") if topic in found]
    synthetic = ["Synthetic data."] if any(run.source.synthetic for side in c.budgets for run in side) else []
    while True:
        lead = [found[topic] for topic in topics[1:] if topic not in ("paired", "noise")]
        sure = [found[topic] for topic in topics if topic in ("paired", "noise")] + synthetic
        summary = Summary.of(found["verdict"], lead, sure, c, details=found.without(*topics))
        if summary.words <= _MOST_WORDS + 20 or len(topics) == 1:
            return summary
        topics.pop()


def _of_budget(budget: Budget, levers: WhatIf) -> Summary:
    found = budget.findings | levers.findings
    if budget.largest is None:
        verdict, *lead = no_budget(budget)
        if (stated_s := budget.source.summary.get("ttft_p50")) and budget.pipeline.requests.empty:
            verdict, lead = f"The file states a median TTFT of {seconds(stated_s)}, but has no requests to split.", []
        lead += _reading_warnings(budget)
        return Summary.of(verdict, lead, [f"From {budget.label}."], budget, details=budget.findings.without("verdict"))
    table, reason = lever_rows(budget, levers)
    mechanisms = _mechanisms(budget)
    warnings = _warnings(budget, levers)
    lead = [_numbers(budget), *(mechanisms + warnings if budget.pipeline.engine else warnings + mechanisms)]
    sure = [*([f"No prediction: {reason}."] if reason else []), *_basis(budget)]
    summary = Summary.of(f"{_action(budget, levers)}{headline(budget)}.", lead, sure, budget, levers=table)
    while summary.words > _MOST_WORDS and (len(summary.levers) > 2 or summary.lead[1:]):
        shorter_table = len(summary.levers) > 3 or not summary.lead[1:]
        summary = (
            replace(summary, levers=summary.levers[:-1])
            if shorter_table
            else replace(summary, findings=summary.findings.without(f"lead_{len(summary.lead) - 1}"))
        )
    details = found.without("verdict", *(topic for topic in found if found[topic] in summary.lead)) | {
        "stages": stages(budget, without=summary.lead)
    }
    return replace(summary, details=details if details["stages"] else details.without("stages"))


def _numbers(budget: Budget) -> str:
    text = (
        f"Over {population(budget)}, median {time_name(budget)} is {seconds(budget.time['p50_s'])} "
        f"and p90 {seconds(budget.time['p90_s'])}"
    )
    return f"{text}; {percent(budget.failed_share)} of all failed." if budget.failed_share > 0 else f"{text}."


def _warnings(budget: Budget, levers: WhatIf) -> list[str]:
    """Those that change the answer."""
    found = list(budget.findings.on("by", "slow_group").values()) or list(budget.findings.on("follows").values())
    if rows_removed(budget.pipeline.requests):
        found.append("Rows were removed after loading, so the split may be wrong.")
    if (rest := budget.without_episodes) and rest.largest:
        first = budget.episodes.sort_values("share").iloc[-1]
        without = (
            f"; without such bursts, {rest.part_names[rest.largest]} leads" if rest.largest != budget.largest else ""
        )
        found.append(f"One burst, {first['start_s']:,.0f} s in, holds {percent(first['share'])} of the time{without}.")
    found += budget.findings.on("stuck").values()
    found += filter(None, [close_second(budget)])
    if (model := levers.baseline.model) and model.traffic.clients_from == "arrivals" and model.traffic.clients > 1:
        found.append(
            f"This looks like a benchmark with {model.traffic.clients:,} clients that each wait for their answer."
        )
    return [*_reading_warnings(budget), *found]


def _reading_warnings(budget: Budget) -> list[str]:
    warnings = [text for text in budget.source.warnings if text not in budget.source.remarks]
    if len(" ".join(warnings).split()) > _MOST_WARNING_WORDS:
        return ["Read the warnings about this file first."]
    return [f"Warning: {text}." for text in warnings]


def _mechanisms(budget: Budget) -> list[str]:
    """How the largest wait comes about, and any slow worker; of one engine, its limit and its time per token."""
    effects, run = budget.effects, budget.pipeline.run
    if fit := budget.pipeline.engine:
        return [*([limit_and_flag(fit)] if fit.limit else []), f"{tpot_headline(budget)}."]
    if budget.largest == "copy" and (doubt := budget.pipeline.link_doubt):
        return [f"{capitalised(doubt)}."]
    inferred = [e for e in effects if e.share >= 0.1 and budget.parts["basis"][e.stage.part] == "inferred"]
    found = [stage_sentences(effect, run)[0] for effect in inferred[:1]]
    marks = [text for effect in effects for text in reversed(effect.stage.marks(run).values())]
    return list(dict.fromkeys([*marks[:1], *found]))


def _basis(budget: Budget) -> list[str]:
    largest = str(budget.parts["share"][next(iter(budget.resources.values()))].idxmax())
    unexplained, measured = budget.parts["share"]["unexplained"], budget.parts["basis"][largest] == "measured"
    if budget.unsplit:
        return ["To split it, keep every request, with the time at which it is sent."]
    if largest == "unexplained":
        return [f"To settle it, log {in_words(budget.to_log) or 'what each request waits for'}."]
    inferred = "Inferred from a client's timestamps" if budget.client_only else "Inferred by a model of the run"
    basis = "Measured by timestamps" if measured else inferred
    found = [f"{basis}; {percent(unexplained)} is unexplained." if unexplained >= 0.005 else f"{basis}."]
    if not measured and (missing := PARTS[largest].to_measure):
        found.append(f"To confirm, log {missing}.")
    return found


def _gains(budget: Budget, levers: WhatIf) -> list[Any]:
    """Best first, but for the limit that the run reached, which the lead names."""
    gains = [p for p in levers.made if levers.asked or p.effect in ("better", "tail")]
    return sorted(gains, key=lambda p: LIMITS.get(budget.limit or "") not in levers.changes[p.lever].pulled)


def _action(budget: Budget, levers: WhatIf) -> str:
    """Only a gain that the run can promise, and that is worth having, leads. One that is as good is named with it."""
    gains = [] if levers.asked else _gains(budget, levers)
    if not gains or (best := gains[0]).at_best:
        return ""
    if not min(best.p50_s / best.baseline_p50_s, best.p90_s / best.baseline_p90_s) < _WORTH_TRYING:
        return ""
    as_good = [p.change for p in gains[1:2] if abs(p.p50_s / best.p50_s - 1) < _AS_GOOD and not p.at_best]
    bursts_lead = budget.without_episodes and budget.without_episodes.largest != budget.largest
    whom = ", for the usual request" if bursts_lead and not moves_the_tail(best) else ""
    whom = ", for the slowest requests" if best.effect == "tail" else whom
    return f"Try first{whom}: {', or '.join([best.change, *as_good])}. "


def lever_rows(budget: Budget, levers: WhatIf) -> tuple[pd.DataFrame, str]:
    """The simulation of no change, the levers that buy most, and one that does not. If there are none, the reason."""
    pulled = {p.lever: levers.changes[p.lever].pulled for p in levers.made}
    gains = _gains(budget, levers)
    mended = [p for p in gains[_MOST_GAINS:] if "mend_slow_worker" in pulled[p.lever]]  # the lead names that worker
    gains = gains[: _MOST_GAINS - len(mended)] + mended
    idle = [p for name in _ACTS_ON for p in levers.made if p.effect == "none" and name in pulled[p.lever]]
    shown = gains + ([] if levers.asked else idle[:1]) or levers.made[:1]
    if not shown:
        return pd.DataFrame(), levers.baseline.declined or levers.predictions[0].declined
    rows = [
        _unchanged(shown[0], levers.baseline, with_p90=any(map(moves_the_tail, shown))),
        *((p.change, _buys(p), _sure(p, pulled[p.lever], budget)) for p in shown),
    ]
    whose = " of both routes" if shown[0].both_routes else ""
    return pd.DataFrame(rows, columns=["try", f"median {time_name(budget)}{whose} would be", "how sure"]), ""


def _unchanged(p: Any, baseline: Baseline, *, with_p90: bool) -> tuple[str, str, str]:
    other_requests = p.both_routes or baseline.requests < baseline.of_requests  # than those of the headline's median
    run = "the run" if other_requests else f"the run's {seconds(baseline.to_dict()['run_p50_s'])}"
    times = seconds(p.baseline_p50_s) + (f"; p90 {seconds(p.baseline_p90_s)}" if with_p90 else "")
    return "no change", times, f"matches {run} within {percent(max(baseline.miss, 0.01))}"


def _buys(p: Any) -> str:
    if p.effect == "none":
        return "no gain"
    if p.effect == "tail":
        return f"the same; p90 {seconds(p.p90_s)}, from {seconds(p.baseline_p90_s)}"
    scale = 1e3 if p.p50_s < 0.9995 else 1
    tail = f"; p90 {seconds(p.p90_s)}" if moves_the_tail(p) else ""
    return f"{seconds(p.p50_s)} ({number(p.p50_low_s * scale)} to {number(p.p50_high_s * scale)}){tail}"


def _sure(p: Any, pulled: Collection[str], budget: Budget) -> str:
    parts = [part for name, part in _ACTS_ON.items() if name in pulled]
    if p.effect == "none" and len(parts) == len(pulled) == 1:
        share = percent(round(budget.parts["share"][parts[0]], 3))
        return f"{budget.part_names[parts[0]]} is {share} of {time_name(budget)}"
    if p.at_best:
        return f"only if {p.only_if}"
    if p.tpot_effect in ("better", "worse"):
        return f"simulated; a token {'slows to' if p.tpot_effect == 'worse' else 'takes'} {seconds(p.tpot_p50_s)}"
    if p.utilisation >= 1 and p.effect == "worse":
        return "past saturation, so it keeps growing"
    return "may not move at all" if p.effect == "unsure" else "simulated"
