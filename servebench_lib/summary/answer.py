"""One answer for a run, a comparison or many runs. That of a run joins its budget with its predictions."""

from dataclasses import dataclass, field

import pandas as pd

from ..capacity.advice import helps
from ..capacity.predictions import WhatIf
from ..capacity.questions import sweep_offload, what_if
from ..compare.result import Comparison
from ..compare.runs import RunsAnalysis
from ..core.models import ModelLike
from ..core.results import Findings, Result
from ..pipeline import session_findings
from ..pipeline.budget import Budget, budget_from
from ..pipeline.findings import leading_anomaly
from ..pipeline.sessions import Sessions
from .payloads import payload_bill, payload_table

Subject = Budget | Comparison | RunsAnalysis


@dataclass(frozen=True)
class Summary(Result):
    """The answer for a `subject`, which `summary.show` and `summary.plot_slide` display with its figure."""

    findings: Findings
    subject: Subject = field(repr=False)
    sweep: WhatIf | None = field(default=None, repr=False)  # which is then the figure

    @property
    def label(self) -> str:
        """The name of the data, for a figure."""
        return self.subject.label


def summarise(subject: Subject, levers: WhatIf | None = None, *, model: ModelLike | None = None) -> Summary:
    """Give the answer that opens a review. For a budget, that is the bottleneck and what to try.

    Args:
        subject: What `explain`, `compare_runs` or `analyse_runs` returned.
        levers: The predictions to show. By default, the usual changes are ranked for a budget, and the offload policy
            is swept for two runs whose routes differ.
        model: A preset or a `config.json`, for the routing payloads of an RL step that mostly waits between turns.

    Returns:
        The summary. `summary.show` displays it with its figure, and `summary.plot_slide` makes a slide of it.

    Example:
        >>> import servebench_lib as sb
        >>> "Try a link 2× as fast" in sb.summarise(sb.explain(sb.load_requests(sb.sample()))).headline
        True
    """
    if isinstance(subject, Comparison) and not subject.cohorts.empty:
        return _of_policy(subject, levers)
    if not isinstance(subject, Budget):
        return Summary(subject.findings, subject)
    measured = subject.findings
    predictions = levers or what_if(subject)
    simulated = predictions.findings
    tables = dict(measured.tables)
    details = simulated.details | measured.details
    if predictions.swept and predictions.made:  # its table is long, and may be of other requests than the budget's
        details |= tables
        tables = {}
    elif simulated.tables:  # its first row repeats the measured latency
        details = {"Latency": tables.pop("Latency")} | details
    caveats = [*measured.coded(), *simulated.coded()]
    advice = simulated.headline if subject.largest else ""
    sessions = subject.sessions
    anomaly = leading_anomaly(subject)
    simulated_cure = predictions.advice and anomaly and (anomaly.fix or subject.limit)
    if anomaly and not predictions.asked and not simulated_cure:
        caveats.append(("other_advice" if predictions.made else "declined", advice))
        advice = anomaly.action
    elif sessions and session_findings.headline(sessions) and not predictions.asked:
        advice, displaced = _session_advice(sessions, predictions)
        caveats += displaced
    bill = payload_bill(sessions, model) if sessions and sessions.waits_outside else pd.DataFrame()
    headline = f"{measured.headline} {advice}".strip()
    findings = Findings.of(
        headline,
        context=measured.context,
        tables=simulated.tables | tables | payload_table(bill),
        details=details,
        caveats=caveats,
        numbers=vars(measured.numbers) | vars(simulated.numbers) | {"summary": {"verdict": headline}, "payloads": bill},
    )
    return Summary(findings, subject, predictions if predictions.swept and predictions.made else None)


def _session_advice(sessions: Sessions, predictions: WhatIf) -> tuple[str, list[tuple[str, str]]]:
    """Return what to do about the cache or the gaps, and as a caveat any other advice that this displaces."""
    advice = predictions.headline
    leading = predictions.leading
    if leading and leading.gpus == 1 and sessions.waits_outside:
        more_gpus = [each for each in predictions.made if each.gpus > 1]
        useless = more_gpus and not any(helps(predictions, each) for each in more_gpus)
        return f"{advice[:-1]}; more replicas would not help." if useless else advice, []
    if leading and (sessions.waits_outside or leading.hit_rate > leading.baseline_hit_rate):
        return advice, []
    code = "other_advice" if leading else "declined"
    return session_findings.next_step(sessions), [(code, advice)] if leading or not predictions.made else []


def _of_policy(comparison: Comparison, sweep: WhatIf | None) -> Summary:
    """Return the comparison with a sweep of the policy, from the run that has both routes."""
    budgets = [side[0] for side in reversed(comparison.budgets)]
    offloading = next((budget for budget in budgets if budget.offloaded_only), budgets[0])
    sweep = sweep or sweep_offload(budget_from(offloading.pipeline.whole))
    return Summary(comparison.findings, comparison, sweep if sweep.made else None)
